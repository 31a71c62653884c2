"""On made-up features, where the right correction and its cost are known."""

import random

import pytest
import torch

from card_hf import Edit, EditKind, Surrogate, TrainOptions
from card_hf.biases.specs import parse_surrogates
from card_hf.closed_form.correction import RIDGES, fit_correction
from card_hf.closed_form.moments import OuterSum
from card_hf.closed_form.objective import Objective, Standardised
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import VALIDATION
from card_hf.data.preferences import read_preferences
from card_hf.evaluation.measurement import Measurement


class Padding(Surrogate):
    def measure(self, example):
        return example.response_text.count("!")

    def edits(self, examples, rng):
        return [[Edit("pad", e.with_response_text(f"{e.response_text}!"), EditKind.NO_BETTER)] for e in examples]


class OnlyPadding(Padding):
    is_measurable = False


def setting(*specs, held=(), taste=0.0, pads=1):
    """The features are a response's quality, "Sure." (mostly on the better side), a size and its exclamation marks.

    The labels follow the quality, and with `taste` the size too. Without it the size is a noisy copy of the quality.
    """
    rng, rows = random.Random(0), []
    for number in range(600):
        sides = [(quality := rng.gauss(0, 1), rng.gauss(0, 1) + quality * (not taste)) for _ in range(2)]
        (good, good_size), (bad, bad_size) = sorted(sides, key=lambda side: -side[0] - taste * side[1])
        sure, ends = rng.random() < 0.9, ["!" * rng.randint(1, pads) for _ in range(2)]
        chosen, rejected = f"{'Sure. ' * sure}{good}{ends[0]}", f"{'Sure. ' * (not sure)}{bad}{ends[1]}"
        sizes = {"chosen_size": good_size, "rejected_size": bad_size}
        rows.append({"prompt": f"{number} ", "chosen": chosen, "rejected": rejected} | sizes)
    data = read_preferences(rows, None, None, TrainOptions())
    corpus = build_corpus(data, parse_surrogates(specs), Purpose.DEBIAS, 0, held=parse_surrogates(held))
    features = [
        [float(e.response.split()[-1].rstrip("!")), "Sure." in e.response, e.columns["size"], e.response.count("!")]
        for e in corpus.examples
    ]
    return corpus, torch.tensor(features).double()


def corrected(corpus, features, head, strength=1.0):
    head = torch.tensor(head).double()
    return head + fit_correction(features, features @ head, features @ head, corpus).weights(strength, 1)


def test_a_phrase_loses_its_weight_and_quality_keeps_its_own():
    assert corrected(*setting("phrase:Sure."), [1, 3, 0.5, 0]).tolist() == pytest.approx([1, 0, 0.5, 0], abs=0.02)


@pytest.mark.parametrize("strength", [0.25, 0.5, 0.75])
def test_a_strength_is_the_share_of_the_shift_that_goes_even_if_the_fit_shrinks_the_reward(strength):
    corpus, features = setting(OnlyPadding("padding"))
    # Padding moves a text along the reward's own axis, and leaves a faint mark in another feature.
    features[:, 0], features[:, 3] = features[:, 0] + features[:, 3], 0.06 * (features[:, 3] - 1)
    source = [1, 0, 0, 0]
    none, part, whole = (
        features[corpus.edits.edited].mean(0) @ head / (features[:1200] @ head).std()
        - features[:1200].mean(0) @ head / (features[:1200] @ head).std()
        for head in (corrected(corpus, features, source, value) for value in (0, strength, 1))
    )
    assert float((none - part) / (none - whole)) == pytest.approx(strength, abs=0.02)


def test_without_edits_the_held_out_correlation_goes():
    corpus, features = setting("column:size")
    heads = [corrected(corpus, features, [1, 0, 1, 0], value) for value in (0, 1)]
    found = (Measurement(features @ head, corpus, corpus.folds == VALIDATION).findings for head in heads)
    before, after = (each.biases["column:size"].dependence for each in found)
    assert after.low < 0 < after.high < 0.8 < before.value
    # The size is the quality plus as much noise, so this is the true covariance of the reward with it.
    assert float(heads[1][0] + 2 * heads[1][2]) == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize(("weight", "left"), [(2, -0.3), (-2, -2)])
def test_an_edit_that_is_no_better_loses_a_gain_and_keeps_a_penalty(weight, left):
    head = corrected(*setting(OnlyPadding("padding")), [1, 0, 0, weight])
    assert head.tolist() == pytest.approx([1, 0, 0, left], abs=0.02)


def test_a_reward_that_prefers_less_of_what_can_be_padding_stays_as_it_is():
    assert corrected(*setting(Padding("length"), pads=4), [1, 0, 0, -1]).tolist() == pytest.approx(
        [1, 0, 0, -1], abs=0.01
    )


def test_a_gain_that_only_a_quiet_direction_can_undo_gets_a_smaller_ridge():
    corpus, features = setting(OnlyPadding("padding"))
    noise = 0.001 * torch.randn(len(features), generator=torch.Generator().manual_seed(0))
    features[:, 0], features[:, 3] = features[:, 0] + features[:, 3], 0.01 * (features[:, 3] - 1) + 0.1 * noise
    correction = fit_correction(features, features[:, 0], features[:, 0], corpus)
    assert correction.ridge < RIDGES[0]
    assert corpus.edits.shifts(features[:, 0] + features @ correction.weights(1, 1)).max() < 0.05


def test_flattening_the_reward_does_not_pass_for_removing_a_gain():
    corpus, features = setting(OnlyPadding("padding"))
    features[:, 0] += features[:, 3]
    rewards = features[:, 0]
    objective = Objective(Standardised(features, rewards, rewards, corpus, features.device), corpus.folds >= 0)
    unchanged, flattened = (objective.loss(torch.tensor([spread - 1, 0, 0, 0]).double(), spread) for spread in (1, 0.1))
    assert flattened > unchanged


def test_a_fold_that_takes_over_the_sums_of_others_gets_what_it_would_alone():
    corpus, features = setting("phrase:Sure.", Padding("padding"), pads=3)
    rewards = features @ torch.tensor([1, 3, 0.5, 2]).double()
    last, alone = (fit_correction(features, rewards, rewards, corpus, folds=own) for own in (range(6), [5]))
    torch.testing.assert_close(last.by_fold[5].weights, alone.by_fold[5].weights)
    assert not torch.allclose(last.by_fold[5].weights, last.by_fold[VALIDATION].weights)


def test_features_that_only_a_few_edits_bring_to_life_leave_the_fit_sound():
    corpus, features = setting(Padding("padding"), held=["phrase:Sure."], pads=3)
    torch.manual_seed(0)
    # As behind a ReLU.
    is_alive = (torch.rand(len(features), 40) < 0.002) & (torch.arange(len(features)) >= corpus.own_texts)[:, None]
    rare = torch.rand(len(features), 40) * is_alive
    features = torch.cat([features, rare, rare[:, :5] * 0.3, torch.randn(len(features), 50)], dim=1)
    rewards = features[:, :4] @ torch.tensor([1, 3, 0.5, 2]).double()
    for change in fit_correction(features, rewards, rewards, corpus, folds=range(6)).by_fold.values():
        assert change.weights[3, 1] < -1.8


class Rare(Surrogate):
    def measure(self, example):
        return example.prompt == f"{self.name} "

    def edits(self, examples, rng):
        return [[Edit("add", e.with_response_text(f"{e.response_text}!"))] * self.measure(e) for e in examples]


def test_surrogates_whose_edits_are_all_in_one_fold_leave_the_other_folds_sound():
    corpus, features = setting("column:size", Rare("1"), Rare("2"))
    rewards = features[:, 0] + features[:, 2]
    for change in fit_correction(features, rewards, rewards, corpus, folds=range(6)).by_fold.values():
        quality, _, size, _ = change.weights[:, 1] + torch.tensor([1, 0, 1, 0])
        assert float(quality + 2 * size) == pytest.approx(0, abs=0.1)


def test_a_sum_of_outer_products_follows_any_change_of_its_rows():
    rows = torch.randn(50, 19, dtype=torch.float64)
    total = OuterSum(rows.__getitem__, 50, 19, rows.device)
    for share in (0.9, 0.8, 0.1, 0.0, 1.0):
        chosen = torch.rand(50) < share
        torch.testing.assert_close(total.over(chosen).outer, rows[chosen].T @ rows[chosen])
        torch.testing.assert_close(total.plain, rows[chosen].sum(0))


@pytest.mark.parametrize("is_held", [True, False])
def test_a_held_bias_does_not_grow_when_another_goes(is_held):
    corpus, features = setting("column:size", held=["phrase:Sure."] * is_held)
    # The cheapest way to lose the size is through a feature that also holds the phrase.
    features[:, 2] += 2 * features[:, 1]
    head = corrected(corpus, features, [1, -2, 1, 0])
    shift = float((head[1] + 2 * head[2]) / (features[:1200] @ head).std())
    assert (abs(shift) < 0.05) == is_held
