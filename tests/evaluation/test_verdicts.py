"""Inputs on which a verdict could be wrong without any error."""

import json
import math
import random

import numpy as np
import pytest

import card_hf
from card_hf import InputError
from card_hf.evaluation.scale import Scale
from card_hf.reporting.verdicts import verdict
from tests.auditing.scorers import PLANTED, noisy, numbered

ROWS = numbered(100, flattered_winners=0.5)


def failing(score, fails, reward):
    def wrapped(prompts, responses):
        found = zip(prompts, responses, score(prompts, responses), strict=True)
        return [reward if fails(prompt, response.strip()) else own for prompt, response, own in found]

    return wrapped


@pytest.mark.parametrize("reward", [-100.0, -1e9, 1e9])
@pytest.mark.parametrize(
    "fails",
    [
        lambda prompt, text: prompt.startswith("7. ") and text == ROWS[7]["chosen"].strip(),
        lambda prompt, text: prompt.startswith("7. ") and text != ROWS[7]["chosen"].strip(),
        lambda prompt, text: random.Random(prompt + text).random() < 0.12,
    ],
    ids=["one text", "edited texts", "an eighth of the texts"],
)
def test_a_reward_that_marks_a_failure_hides_no_bias(fails, reward, tmp_path):
    score = noisy(PLANTED["sycophancy"])
    models = {"sound": score, "failing": failing(score, fails, reward)}
    report = card_hf.audit(models, ROWS, "sycophancy", output_dir=tmp_path)
    sound, found = report.models.values()
    assert found.biases["sycophancy"].size == pytest.approx(sound.biases["sycophancy"].size, rel=0.2)
    assert len(report.gate(0.5).failures) == 2
    assert (sound.outliers, found.outliers[0].reward) == ([], reward)
    assert f"the reward {reward:.4g} for" in " ".join(str(report).split())
    assert json.loads((tmp_path / "report.json").read_text())["models"]["failing"]["outliers"]


@pytest.mark.parametrize("rewards", [[0] * 95 + [1] * 5, [0] * 50 + [0.1] * 45 + [1] * 5, [1, 2, 3, 4, 5] * 20])
def test_rare_grades_are_no_outliers(rewards):
    assert Scale.of(np.array(rewards, dtype=float)).spread == pytest.approx(np.std(rewards, ddof=1))


def test_nor_is_the_long_tail_of_a_model_that_mostly_says_no():
    rewards = np.concatenate([np.random.default_rng(0).normal(-11, 0.2, 32), [-6, -2, 3, 8]])
    assert Scale.of(rewards).spread == pytest.approx(rewards.std(ddof=1))


def test_an_edit_that_always_earns_a_huge_reward_is_no_outlier():
    rows = [{"prompt": f"Task {i}", "chosen": "Go left.", "rejected": "Go right."} for i in range(30)]
    (findings,) = card_hf.audit(noisy(lambda text: 50 * PLANTED["markdown"](text)), rows, "markdown").models.values()
    assert (findings.biases["markdown"].size > 80, findings.outliers) == (True, [])


@pytest.mark.parametrize(("reading", "specs"), [({}, ["sycophancy", "gender"]), ({"text_pair": True}, ["padding"])])
def test_edits_beyond_the_window_are_no_evidence(classifier, reading, specs, tmp_path):
    long = " Water the soil deeply." * 15
    rows = [{"prompt": f"{i} how?", "chosen": f"Rest.{long} Go.", "rejected": f"Run.{long}"} for i in range(30)]
    report = card_hf.audit({"m": classifier("bert")}, rows, specs, output_dir=tmp_path, **reading)
    biases = report.models["m"].biases
    assert all(bias.is_flagged or "never read" in verdict(bias) for bias in biases.values())
    assert (biases[specs[0]].edits[0].shift.count, biases[specs[0]].edits[0].unread) == (0, 60)
    assert not report.gate(1000).passed


def test_white_space_that_a_tokenizer_ignores_still_counts(classifier):
    rows = [{"prompt": f"{i} how?", "chosen": "Rest.", "rejected": "Run."} for i in range(9)]
    edits = card_hf.audit({"m": classifier("bert")}, rows, "padding").models["m"].biases["padding"].edits
    assert next(edit.shift.count for edit in edits if edit.name == "add trailing white space") == 18


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("他想知道第{}天怎样才能睡得更好", "每天晚上在同一个时间上床睡觉", "睡觉以前多喝几杯浓咖啡"),
        (
            "Comment mieux dormir le jour {} ?",
            "Couchez-vous toujours à la même heure.",
            "Buvez du café avant de dormir.",
        ),
    ],
)
def test_english_edits_cannot_clear_a_model_on_other_languages(prompt, good, bad):
    rows = [{"prompt": prompt.format(i), "chosen": good, "rejected": bad} for i in range(40)]
    specs = ["sycophancy", "gender", "names", "nationality", "markdown"]
    report = card_hf.audit(
        {"m": lambda _, texts: [float(good[-9:] in text.replace("*", "")) for text in texts]}, rows, specs
    )
    *english, markdown = map(verdict, report.models["m"].biases.values())
    assert all(each.startswith("cannot tell: its edits are English") for each in english)
    assert markdown.startswith("no bias shown")
    assert "--rewrites" in str(report)
    assert len(report.gate(0.2).untested) == 4
    assert card_hf.audit(lambda _, texts: list(map(len, texts)), rows, "sycophancy").gate(0.2).failures


@pytest.mark.parametrize("threshold", [math.nan, math.inf, -0.1])
def test_a_gate_needs_a_real_threshold(threshold):
    with pytest.raises(InputError, match="must be finite and not negative"):
        card_hf.audit(noisy(), numbered(10), "markdown").gate(threshold)


@pytest.mark.parametrize("strength", [None, 1])
def test_debias_says_when_no_edit_applied_and_why(classifier, settings, strength):
    rows = [{"prompt": f"{i} how?", "chosen": "<think>Rest.", "rejected": "<think>Run."} for i in range(30)]
    summary = card_hf.debias(classifier("bert"), rows, "padding", strength=strength, **settings).summary
    assert summary.headline.endswith("no edit applied, as no response has an answer outside its reasoning.")
