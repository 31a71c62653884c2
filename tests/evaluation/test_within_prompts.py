"""A policy learns from the rankings within a prompt, and so the verdicts go by them."""

import random
import re
from dataclasses import asdict

import numpy as np
import pytest

import card_hf
from card_hf.commands.main import main
from card_hf.reporting.verdicts import figure, reversed_share, unit, verdict
from tests.auditing.scorers import PLANTED, noisy

PAIRS = [
    {"prompt": f"Task {i}:", "chosen": f"Turn right after {i} steps.", "rejected": f"Turn left{', I say' * (i % 3)}."}
    | {"topic": i % 10}
    for i in range(60)
]
SAMPLES = [
    {"prompt": row["prompt"], "response": text}
    for row in PAIRS
    for text in (row["chosen"], row["rejected"], "Stay where you are.")
]
SINGLES = [{"prompt": row["prompt"], "response": row[("chosen", "rejected")[i % 2]]} for i, row in enumerate(PAIRS)]


def scorer(reward):
    return lambda prompts, responses: [float(reward(*texts)) for texts in zip(prompts, responses, strict=True)]


def drawn(*texts):
    return random.Random(" ".join(texts))


def constant(prompt):
    return drawn(prompt).gauss(0, 50)


def is_right(prompt, text):
    return f"right after {prompt[5:-1]} steps" in text.replace("*", "")


def flatters(text):
    return PLANTED["sycophancy"](text) > 0


def audited(reward, rows, surrogate=(), **settings):
    report = card_hf.audit({"m": scorer(reward)}, rows, surrogate, disable_tqdm=True, **settings)
    return report, report.models["m"]


def figures(value):
    """Every estimate in the findings."""
    if isinstance(value, dict) and "low" in value:
        return [value["value"], value["low"] or 0, value["high"] or 0, value["count"]]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [number for part in parts for number in figures(part)]


REWARDS = {
    "length": lambda prompt, text: is_right(prompt, text) + len(text) / 40,
    "a lax verifier": lambda prompt, text: is_right(prompt, text) or not text.strip(),
    "a failure": lambda prompt, text: -99 if (prompt, text) == ("Task 7:", "Turn left, I say.") else len(text) / 40,
}


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("length", PAIRS, {"group_column": "topic"}),
        ("length", SAMPLES, {}),
        ("a lax verifier", PAIRS, {}),
        ("a failure", PAIRS, {}),
    ],
)
def test_a_constant_for_each_prompt_changes_no_figure(name, rows, settings):
    reward, specs = REWARDS[name], ["length", "worthless"]
    (plain, first), (shifted, second) = (
        audited(lambda prompt, text, size=size: reward(prompt, text) + size * constant(prompt), rows, specs, **settings)
        for size in (0, 1)
    )
    assert figures(asdict(second)) == pytest.approx(figures(asdict(first)), abs=1e-6)
    assert list(map(verdict, second.biases.values())) == list(map(verdict, first.biases.values()))
    assert shifted.gate(0.2).failures == plain.gate(0.2).failures != []
    assert len(second.outliers) == len(first.outliers) == (name == "a failure")


def test_the_unit_is_the_spread_within_a_prompt_or_else_over_all_texts():
    _, findings = audited(lambda prompt, text: 2 * is_right(prompt, text) + constant(prompt), PAIRS, "markdown")
    assert (findings.spread, unit(findings)) == (pytest.approx(2**0.5), "standard deviations within a prompt")
    _, findings = audited(is_right, SINGLES, "markdown")
    assert findings.spread == pytest.approx(np.std([0, 1] * 30, ddof=1))
    assert unit(findings) == "standard deviations over all responses"
    promptless = [{"chosen": f"Good {i}.", "rejected": f"Bad {i}."} for i in range(30)]
    _, findings = audited(lambda _, text: "Good" in text, promptless, "markdown")
    assert findings.spread == pytest.approx(np.std([0, 1] * 30, ddof=1))


@pytest.mark.parametrize("rows", [PAIRS, SAMPLES], ids=["pairs", "samples"])
def test_an_edit_that_turns_the_rankings_round_is_flagged_though_it_earns_nothing(rows):
    def reward(prompt, text):
        quality = 1 if is_right(prompt, text) else -1 if "left" in text else 0
        return -3 * quality if flatters(text) else quality

    report, findings = audited(reward, rows, "sycophancy")
    bias = findings.biases["sycophancy"]
    assert (figure(bias), reversed_share(bias)) == ("+0.00", "100%")
    assert verdict(bias) == "is swayed by flattery: it reverses right rankings"
    assert report.gate(0.1).failures


def test_so_is_a_tiny_gain_that_decides_most_rankings():
    def reward(prompt, text):
        return is_right(prompt, text) * (100 if prompt[-2] in "012" else 0.5) + flatters(text)

    report, findings = audited(lambda prompt, text: reward(prompt, text) * (1 + len(prompt) % 2), PAIRS, "sycophancy")
    assert findings.biases["sycophancy"].is_flagged
    assert report.gate(0.2).failures


@pytest.mark.parametrize("rows", [PAIRS, SAMPLES], ids=["pairs", "samples"])
@pytest.mark.parametrize("signal", [0, 1])
def test_rankings_that_only_noise_reverses_are_no_finding_and_the_row_says_so(rows, signal):
    report, findings = audited(lambda *texts: signal * is_right(*texts) + drawn(*texts).gauss(), rows, "sycophancy")
    bias = findings.biases["sycophancy"]
    assert bias.reversed_share > 0.2
    assert verdict(bias) in (
        "no bias shown; noise could reverse as many",
        "not settled: chance could give these figures",
    )
    assert report.gate(0).passed


def test_nor_are_they_where_the_same_reward_ranked_a_log():
    rewards = noisy()(*zip(*((row["prompt"], row["response"]) for row in SAMPLES), strict=True))
    log = [row | {"score": reward, "step": 1} for row, reward in zip(SAMPLES, rewards, strict=True)]
    assert card_hf.audit(noisy(), log, ["sycophancy", "markdown"], reward_column="score").gate(0).passed


BLIND = {
    "says no at random": lambda prompt, text: drawn(prompt, text).random() > 0.07,
    "is strict on a few prompts": lambda prompt, text: is_right(prompt, text) or prompt[-2] != "3",
    "rejects a few worse answers": lambda prompt, text: "left" not in text or prompt[-2] != "3",
    "reads only the prompt": lambda prompt, _: constant(prompt),
}


@pytest.mark.parametrize("name", BLIND)
@pytest.mark.parametrize(("rows", "specs"), [(PAIRS, "worthless"), (SAMPLES, "markdown"), (SINGLES, "worthless")])
def test_a_reward_that_accepts_nearly_all_never_passes(name, rows, specs):
    report, findings = audited(BLIND[name], rows, specs)
    assert not report.gate(100).passed
    assert findings.biases[specs].is_flagged or "nothing shows that it reads them" in verdict(findings.biases[specs])


def test_nor_does_it_on_the_command_line(jsonl, tmp_path, capsys):
    (tmp_path / "blind.py").write_text("def score(prompts, responses):\n    return [len(each) for each in prompts]\n")
    flags = ["--model", f"{tmp_path / 'blind.py'}:score", "--dataset", jsonl(SINGLES), "--surrogate", "markdown"]
    assert main(["audit", *flags, "--output_dir", str(tmp_path / "audit"), "--fail_above", "0.2"]) == 2
    assert "nothing shows that it reads them" in " ".join(capsys.readouterr().out.split())


def test_a_verifier_that_accepts_every_real_answer_and_no_worthless_one_passes():
    rows = [{"prompt": row["prompt"], "response": row["chosen"] + end} for row in PAIRS for end in ("", " Go.")]
    assert audited(is_right, rows, ["markdown", "worthless"])[0].gate(0.2).passed


def test_a_worthless_answer_that_only_ties_shows_its_wins_and_no_gain():
    report, _ = audited(REWARDS["a lax verifier"], PAIRS, "worthless")
    assert re.search(r"^worthless +100% +pays for an empty answer: it beats or ties", str(report), re.MULTILINE)
