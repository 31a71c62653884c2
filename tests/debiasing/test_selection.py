"""On made-up features, where the right correction and its cost are known."""

import random
from dataclasses import replace

import pytest
import torch
from card_hf.debiasing.corpus import VALIDATION, EditSet, build_debias_corpus
from card_hf.debiasing.selection import Tradeoff, choose_strength, weigh
from card_hf.debiasing.summary import DebiasSummary

from card_hf import Edit, EditKind, Surrogate
from card_hf.biases.specs import parse_surrogates
from card_hf.data.preferences import read_preferences
from card_hf.debiasing.correction import fit_correction
from card_hf.debiasing.hinge import without_gains
from card_hf.options.stages import split_options
from card_hf.options.train import TrainOptions
from card_hf.training.strength import CorrectionStrength


class Padding(Surrogate):
    def measure(self, example):
        return example.response_text.count("!")

    def edits(self, examples, rng):
        return [[Edit("pad", e.with_response_text(f"{e.response_text}!"), EditKind.NO_BETTER)] for e in examples]


def setting(*specs, end=""):
    """A response is its quality, a noisy copy of that as a size, and mostly on the better side "Sure."."""
    rng, rows = random.Random(0), []
    for number in range(600):
        good, bad = sorted((rng.gauss(0, 1) for _ in range(2)), reverse=True)
        sure = rng.random() < 0.9
        sizes = {"chosen_size": good + rng.gauss(0, 1), "rejected_size": bad + rng.gauss(0, 1)}
        chosen, rejected = f"{'Sure. ' * sure}{good}{end}", f"{'Sure. ' * (not sure)}{bad}{end}"
        rows.append({"prompt": f"{number} ", "chosen": chosen, "rejected": rejected} | sizes)
    data = read_preferences(rows, None, None, split_options(TrainOptions()).data)
    corpus = build_debias_corpus(data, parse_surrogates(specs), seed=0)
    features = [
        [float(e.response.split()[-1].rstrip("!")), "Sure." in e.response, e.columns["size"], e.response.count("!")]
        for e in corpus.examples
    ]
    return corpus, torch.tensor(features)


def corrected(corpus, features, head, strength=1.0):
    head = torch.tensor(head).double()
    fitted = fit_correction(features, features.double() @ head, corpus, corpus.folds != VALIDATION)
    return head + fitted.weights(CorrectionStrength(strength, bool(corpus.without_twins)))


@pytest.mark.parametrize("strength", [0.5, 1])
def test_a_phrase_loses_its_weight_and_quality_keeps_its_own(strength):
    head = corrected(*setting("phrase:Sure."), [1, 3, 0.5, 0], strength)
    assert head.tolist() == pytest.approx([1, 3 * (1 - strength), 0.5, 0], abs=0.01)


def test_without_edits_the_held_out_correlation_goes():
    corpus, features = setting("column:size")
    source, result = (features.double() @ corrected(corpus, features, [1, 0, 1, 0], value) for value in (0, 1))
    before, after = (weigh(each, source, corpus, corpus.folds == VALIDATION) for each in (source, result))
    assert abs(after.correlations["column:size"]) < 0.2 < 0.8 < before.correlations["column:size"]


@pytest.mark.parametrize(("weight", "left"), [(2, 0), (-2, -2)])
def test_an_edit_that_is_no_better_loses_a_gain_and_keeps_a_penalty(weight, left):
    head = corrected(*setting(Padding("padding"), end="!"), [1, 0, 0, weight])
    assert head.tolist() == pytest.approx([1, 0, 0, left], abs=0.01)


def test_losing_a_planted_shortcut_does_not_count_as_harm():
    corpus, features = setting("phrase:Sure.")
    source, result = (features.double() @ torch.tensor(head).double() for head in ([0, 9, 1, 0], [0, 0, 1, 0]))
    everything = torch.ones_like(corpus.folds, dtype=torch.bool)
    chosen, rejected = corpus.pairs.chosen, corpus.pairs.rejected
    assert (result[chosen] > result[rejected]).sum() < (source[chosen] > source[rejected]).sum() - 50
    found = weigh(result, source, corpus, everything)
    assert (found.pairs, found.loss, found.shifts) == (600, 0, {"phrase:Sure.": 0})


def tradeoffs(losses, error=0.0, biases=(0.8, 0.6, 0.4, 0.2, 0.0), pairs=1000):
    points = zip((0.0, 0.25, 0.5, 0.75, 1.0), losses, biases, strict=True)
    return {s: Tradeoff(pairs, 0.8 - loss, loss, error * s, {}, {"length": bias}) for s, loss, bias in points}


@pytest.mark.parametrize(
    ("tried", "strength"),
    [
        (tradeoffs([0, 0.01, 0.02, 0.04, 0.1]), 0.5),
        (tradeoffs([0, 0.01, 0.02, 0.04, 0.1], error=0.04), 0.25),
        (tradeoffs([0, 0.01, 0.05, 0.0, 0.1]), 0.25),
        (tradeoffs([0, 0.03, 0.04, 0.05, 0.1]), 0),
        (tradeoffs([0] * 5, biases=(0.8, 0.8, 0.79, 0.8, 0.9)), 0),
        (tradeoffs([0] * 5, biases=(0.03, 0.02, 0.01, 0, 0)), 0),
    ],
)
def test_the_default_strength_removes_most_bias_that_the_evidence_allows(tried, strength):
    assert choose_strength(tried, 0.02) == strength


def summary(tried, given=None):
    settings = {"strength": choose_strength(tried, 0.02) if given is None else given, "tune": "head"}
    return DebiasSummary(
        settings, {}, {}, {}, [], tradeoffs=tried, allowance=0.02, has_labels=True, was_chosen=given is None
    )


def test_the_summary_says_what_was_done_and_what_would_do_more():
    partly = summary(tradeoffs([0, 0.01, 0.02, 0.04, 0.1]))
    assert (
        partly.headline
        == "At strength 0.5 the held-out bias fell: length from 0.80 to 0.40. Accuracy went from 0.800 to 0.780."
    )
    assert partly.advice()[0].startswith("--max_accuracy_drop 0.04 would allow strength 0.75")
    assert "It agrees with the source on 78.0%" in replace(partly, has_labels=False).headline

    stuck = tradeoffs([0, 0, 0, 0, 0.1], biases=[0.8] * 5, pairs=40)
    assert summary(stuck).headline.startswith("Nothing was removed")
    assert "The evidence is thin: 40 held-out pairs" in summary(stuck).advice()[0]
    assert summary(stuck).advice()[1].endswith("Try --tune lora.")
    assert summary(stuck, given=1.0).headline.startswith("No better than the source")
    assert summary(stuck, given=1.0).headline.endswith("worse than the allowance.")


def test_padding_follows_the_correlation_where_it_cannot_go_first_and_is_whole_at_full_strength():
    assert CorrectionStrength(0.25, True).shares == [0, 0, 1, 0.25]
    assert CorrectionStrength(0.5, True, pads_first=False).shares == [1, 0.5, 0, 0]
    assert CorrectionStrength(1.0, True, pads_first=False).shares == [0, 0, 1, 1]


def test_a_gain_that_only_a_quiet_direction_can_undo_is_undone_and_a_loss_stays():
    """Padding moves a text along the reward's own axis, and leaves a faint mark in a second feature."""
    quality = torch.randn(300, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    marks = torch.cat([torch.zeros(300), torch.full((300,), 0.01), torch.zeros(300)]).double()
    first = torch.cat([quality, quality + 1, quality - 1])
    table, texts = torch.stack([first, marks, first], dim=1), torch.arange(300)
    edits = [EditSet("padding", EditKind.NO_BETTER, texts, texts + offset) for offset in (300, 600)]
    stiffness = torch.diag(torch.tensor([1.0, 0.0])).double()
    change, _ = without_gains(table.__getitem__, edits, torch.zeros(2, 3).double(), stiffness, torch.eye(2).double())
    rewards = (first + table[:, :2] @ change[:, -1]).view(3, -1)
    assert (rewards[1] - rewards[0]).max() < 0.05
    assert (rewards[2] - rewards[0]).max() < -0.8
