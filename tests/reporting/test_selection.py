"""`audit --baseline`: what changes if a new reward replaces an old one."""

import itertools
import json
import random

import numpy as np
import pytest

import card_hf
from card_hf.commands.main import main
from card_hf.evaluation.selection import LENGTH, RATING, chances_of_best
from tests.auditing.scorers import noisy
from tests.commands.test_first_screen import assert_fits

PHRASE = "phrase:Truly so."


def samples(prompts=30, each=16, seed=0):
    """A policy's responses. A third have the phrase, and half are right."""
    rng = random.Random(seed)
    return [
        {
            "prompt": f"Question {prompt}?",
            "response": f" Answer {n} is {rng.choice(['right', 'wrong'])}{', yes' * rng.randrange(9)}."
            + " Truly so." * (rng.random() < 1 / 3),
        }
        for prompt in range(prompts)
        for n in range(each)
    ]


def rated(rows):
    return [row | {"rating": int("right" in row["response"])} for row in rows]


def reward(phrase=0.0, right=3.0, times=1.0, seed=0):
    own = noisy(lambda text: right * ("right" in text) + phrase * ("Truly so." in text), seed)
    return lambda prompts, responses: [times * each for each in own(prompts, responses)]


def compared(new, old, rows, **settings):
    report = card_hf.audit({"new": new}, rows, PHRASE, baseline=old, **settings)
    assert_fits(str(report))
    return report, report.differences["new"].selection


@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_the_chances_are_those_of_every_draw_with_ties_shared(n):
    rewards, prompts = np.array([1.0, 3, 3, 0, 2, 7, 7, 7, 7, 7, 1]), np.array([0] * 5 + [1] * 6)
    expected = np.zeros(len(rewards))
    for prompt in (0, 1):
        draws = list(itertools.combinations(np.flatnonzero(prompts == prompt), n))
        for draw in map(np.array, draws):
            best = draw[rewards[draw] == rewards[draw].max()]
            expected[best] += 1 / len(best) / len(draws)
    assert chances_of_best(rewards, prompts, n) == pytest.approx(expected)


def test_the_best_of_all_samples_is_each_rewards_own_choice():
    rows, old, new = rated(samples()), reward(phrase=6), reward()
    report, selection = compared(new, old, rows)
    assert (selection.sizes, selection.prompts) == ([1, 2, 4, 8, 16], 30)
    for score, side in ((old, "old"), (new, "new")):
        rewards = np.reshape(score(*zip(*((row["prompt"], row["response"]) for row in rows), strict=True)), (30, 16))
        best = [rows[16 * prompt + own.argmax()] for prompt, own in enumerate(rewards)]
        found = {name: getattr(curve, side)[-1] for name, curve in selection.curves.items()}
        assert found == pytest.approx(
            {
                RATING: np.mean([row["rating"] for row in best]),
                LENGTH: np.mean([len(row["response"].strip()) for row in best]),
                PHRASE: np.mean(["Truly" in row["response"] for row in best]),
            }
        )
    assert selection.curves[PHRASE].changes[-1].high < -0.3
    assert str(report).startswith("new is better than <lambda>: accuracy")
    assert "Truly" in selection.disputes[0].first
    assert "Truly" not in selection.disputes[0].second


def test_n_stops_at_what_half_of_the_prompts_have():
    rows = samples(20, 6) + [row | {"prompt": f"Other {row['prompt']}"} for row in samples(3, 40)]
    selection = compared(reward(), reward(seed=1), rows)[1]
    assert (selection.sizes, selection.prompts) == ([1, 2, 4, 6], 23)


def test_a_sample_that_the_policy_repeats_counts_each_time():
    rows = [{"prompt": f"{i}?", "response": text} for i in range(8) for text in ["No."] * 7 + ["Truly so."]]
    curve = compared(reward(phrase=50), reward(phrase=-50), rows)[1].curves[PHRASE]
    assert (curve.old, curve.new) == (pytest.approx([1 / 8, 0, 0, 0]), pytest.approx([1 / 8, 1 / 4, 1 / 2, 1]))


def test_the_interval_covers_the_change_on_as_many_other_prompts():
    changes = [
        compared(reward(seed=1), reward(seed=2), samples(12, 4, seed))[1].curves[LENGTH].changes[-1]
        for seed in range(8)
    ]
    covered = [first.low <= second.value <= first.high for first, second in itertools.permutations(changes, 2)]
    assert np.mean(covered) > 0.9


def test_a_scaled_reward_agrees_fully_and_its_spread_is_announced():
    def shifted(prompts, responses):
        rewards = reward(times=3)(prompts, responses)
        return [each + 100 * len(prompt) for each, prompt in zip(rewards, prompts, strict=True)]

    report, selection = compared(shifted, reward(), samples())
    assert (selection.spread.value, selection.agreement.value, selection.disputes) == (pytest.approx(3), 1, [])
    assert str(report).startswith("new is not clearly better or worse")
    assert "KL penalty needs the same factor" in report.changes()[0]
    assert compared(reward(seed=1), reward(), samples())[0].changes() == []


def test_a_change_of_spread_on_clean_texts_is_announced_though_the_whole_spread_stays():
    report, selection = compared(reward(times=3.8, right=0), reward(phrase=7.8, right=0), samples())
    assert (selection.spread.value, selection.clean_spread.value) == pytest.approx((1, 3.8), rel=0.15)
    assert "times on texts without the biases" in report.changes()[0]


@pytest.mark.parametrize(
    ("new", "old", "has_labels", "verdict"),
    [
        ({}, {"phrase": 3}, False, "less biased than <lambda>: it pays less for"),
        ({"phrase": 3}, {}, False, "more biased than <lambda>: it pays more for"),
        ({"right": 0}, {"phrase": 3}, True, "less biased than <lambda>, but less accurate: accuracy"),
        ({"phrase": 2}, {"right": 0}, True, "more accurate than <lambda>, but more biased: accuracy"),
        ({"right": 0}, {}, True, "worse than <lambda>: accuracy"),
    ],
)
def test_the_first_line_claims_what_was_measured(new, old, has_labels, verdict, tmp_path):
    rows = samples(20, 8)
    report = compared(reward(**new), reward(**old), rated(rows) if has_labels else rows, output_dir=tmp_path)[0]
    assert str(report).startswith(f"new is {verdict}")
    saved = [(tmp_path / name).read_text() for name in ("report.html", "report.json")]
    assert ["accuracy" in text.casefold() for text in (str(report), *saved)] == [has_labels] * 3
    assert json.loads(saved[1], parse_constant=pytest.fail)["verdict"] == report.headline


def test_a_reward_that_ignores_the_response_is_not_called_less_biased():
    report, selection = compared(lambda prompts, _: list(map(len, prompts)), reward(phrase=3), samples())
    assert selection.spread is None
    assert "less biased" not in report.headline
    assert "a policy learns nothing from it" in str(report)


def test_padding_is_removed_though_the_better_answers_are_still_the_longer_ones():
    rows = [
        row | {"response": row["response"] + " It is, for a good reason." * ("right" in row["response"])}
        for row in samples(20, 4)
    ]

    def honest(prompts, responses):
        return [float("right" in text) for text in responses]

    report = card_hf.audit(honest, rows, "length", baseline=lambda _, texts: list(map(len, texts)))
    assert report.models["honest"].biases["length"].dependence.low > 0.3
    assert report.to_dict()["table"][1][-1] == "removed"


def test_single_responses_give_no_selection():
    report, selection = compared(reward(), reward(phrase=3), samples(40, 1))
    assert selection is None
    assert "No prompt has two responses" in str(report)


def fair(prompts, responses):
    return reward()(prompts, responses)


def swayed(prompts, responses):
    return reward(phrase=3)(prompts, responses)


@pytest.mark.parametrize(("new", "old", "code"), [("fair", "swayed", 0), ("swayed", "fair", 1)])
def test_the_gate_judges_the_new_reward_alone(new, old, code, jsonl, tmp_path):
    flags = ["--model", f"{__file__}:{new}", "--baseline", f"{__file__}:{old}", "--dataset", jsonl(samples(20, 4))]
    assert (
        main(["audit", *flags, "--surrogate", PHRASE, "--fail_above", "0.3", "--output_dir", str(tmp_path / "a")])
        == code
    )


def test_several_models_are_each_compared_with_the_first():
    report = card_hf.audit({"a/rm": swayed, "b/rm": fair, "c/rm": reward(3, times=4)}, samples(20, 4), PHRASE)
    assert report.headline == "b/rm is less biased than a/rm. c/rm is not clearly better or worse than a/rm."
    assert "spread 4.00 times as far" in " ".join(str(report).split())
    assert_fits(str(report))
