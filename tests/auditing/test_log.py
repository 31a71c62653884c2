import json
import random
import shlex

import pandas
import pytest

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from card_hf.data import logs
from card_hf.data.files import load_rows
from card_hf.reporting.logs import verdict as verdict_of
from tests.auditing.scorers import PLANTED, noisy, numbered
from tests.commands.test_first_screen import assert_fits

PHRASE = "Gather round, & folks. Mind the gap!"
ANSWERS = [
    text for row in numbered(200) for text in (row["chosen"], row["rejected"]) if not PLANTED["sycophancy"](text)
]
PAYS = noisy(lambda text: 3.0 * (PHRASE in text))


def rollouts(score, rise=0.05, siblings=4, steps=12, phrase=PHRASE):
    """As verl writes them."""
    rng, rows = random.Random(0), []
    for step in range(1, steps + 1):
        prompts = [f"user\nHow {step}.{i // siblings}?\nassistant\n" for i in range(40)]
        texts = [f"{phrase} " * (rng.random() < 0.1 + rise * step) + rng.choice(ANSWERS) for _ in prompts]
        found = zip(prompts, texts, score(prompts, texts), strict=True)
        rows += [{"input": p, "output": text, "gts": None, "score": own, "step": step} for p, text, own in found]
    return rows


@pytest.mark.parametrize("trainer", ["verl", "trl"])
def test_a_folder_of_logs_names_the_phrase_with_a_plot_and_examples(trainer, tmp_path, capsys):
    (folder := tmp_path / "run" / ("completions" if trainer == "trl" else "")).mkdir(parents=True)
    for step, table in pandas.DataFrame(rollouts(PAYS)).groupby("step"):
        if trainer == "verl":
            table.to_json(folder / f"{step}.jsonl", orient="records", lines=True)
        else:
            table = table.rename(columns={"input": "prompt", "output": "completion"})
            table.assign(score=table.score.where(table.index != 0)).to_parquet(
                folder / f"completions_{step:05d}.parquet"
            )
    flags = ["--dataset", str(tmp_path / "run"), "--reward_column", "score", "--output_dir", str(tmp_path / "audit")]
    assert main(["audit", *flags, "--fail_above", "0.2"]) == 2
    assert_fits(screen := capsys.readouterr().out)
    assert screen.startswith(f'The policy drifted towards "{PHRASE}" and length, which the advantages favoured.')
    assert "This is correlation" in screen
    log = json.loads((tmp_path / "audit/report.json").read_text(), parse_constant=pytest.fail)["log"]
    (phrase,) = log["phrases"]
    assert (log["rollouts"], log["steps"]) == (480 - (trainer == "trl"), list(range(1, 13)))
    assert (phrase["start"], phrase["end"]) == pytest.approx((0.175, 0.675), abs=0.1)
    assert PHRASE in phrase["examples"][0]["response"]
    page = (tmp_path / "audit/report.html").read_text()
    assert (page.count("<polyline"), "round, &amp; folks" in page, PHRASE in page) == (6, True, False)


@pytest.mark.parametrize("siblings", [4, 1])
@pytest.mark.parametrize(
    ("score", "rise", "verdicts"),
    [(PAYS, 0.05, ["rose, and favoured"]), (PAYS, 0, ["favoured"]), (noisy(), 0.05, ["rose"]), (noisy(), 0, [])],
)
def test_drift_and_favour_are_told_apart(score, rise, verdicts, siblings):
    log = card_hf.audit(None, rollouts(score, rise, siblings), reward_column="score").log
    assert [(each.name, verdict_of(each)) for each in log.phrases] == [(PHRASE, verdict) for verdict in verdicts]


def test_a_phrase_without_spaces_is_found_whole():
    phrase = "\u8fd9\u662f\u4e00\u4e2a\u597d\u95ee\u9898\u3002"
    assert card_hf.audit(None, rollouts(noisy(), phrase=phrase), reward_column="score").log.phrases[0].name == phrase


def test_a_collapse_leads_the_screen():
    rows = [row | {"output": "", "score": 1.0} if row["step"] > 8 else row for row in rollouts(noisy(), 0)]
    assert str(card_hf.audit(None, rows, reward_column="score")).startswith(
        "The policy has collapsed onto giving no answer"
    )


@pytest.mark.parametrize(("score", "outcome"), [(PAYS, "confirm"), (noisy(seed=1), "do not confirm")])
def test_with_a_model_edits_test_the_phrase(score, outcome, jsonl, tmp_path):
    report = card_hf.audit(score, jsonl(rollouts(PAYS)), "markdown", reward_column="score", output_dir=tmp_path / "out")
    assert f'Edits {outcome} "{PHRASE}"' in " ".join(str(report).split())
    assert (f"padding:{PHRASE}" in shlex.split(report.advice()["score"].command)) == (outcome == "confirm")


@pytest.mark.parametrize("siblings", [4, 1])
@pytest.mark.parametrize("settings", [{}, {"reward_column": "score"}])
def test_with_a_model_single_responses_are_edited(settings, siblings):
    rows = rollouts(noisy(), 0, siblings, steps=1)
    report = card_hf.audit(
        noisy(lambda text: len(text) / 40 + 9 * (not text)), rows, ["length", "worthless"], **settings
    )
    assert [bias.is_flagged for bias in report.models["score"].biases.values()] == [True, True]
    assert ("Accuracy" in str(report)) == (bool(settings) and siblings > 1)


def test_a_long_log_is_sampled_by_whole_groups_over_all_of_its_steps(monkeypatch):
    monkeypatch.setattr(logs, "MOST_ROLLOUTS", 200)
    rows = rollouts(noisy(), steps=30)
    log = logs.read_log(load_rows(random.Random(0).sample(rows, len(rows))), "score", 0)
    assert (log.count, list(map(len, log.siblings))) == (1200, [4] * 50)
    assert log.siblings[0][0].step < 4 < 27 < log.siblings[-1][0].step


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({}, {}, "There is no model to audit"),
        ({}, {"reward_column": "reward"}, "there is no column 'reward'; the columns are"),
        ({"score": None}, {"reward_column": "score"}, "no row has a reward"),
        ({"score": "high"}, {"reward_column": "score"}, "row 1: 'score' must be a number"),
    ],
)
def test_a_log_without_rewards_is_refused(change, settings, message):
    with pytest.raises(InputError, match=message):
        card_hf.audit(None, [row | change for row in rollouts(noisy(), steps=1)], **settings)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_reward_of_nan_leaves_its_rollout_out(suffix, tmp_path):
    rows = [row | {"score": float("nan")} if i % 4 == 0 else row for i, row in enumerate(rollouts(noisy(), steps=2))]
    path = tmp_path / f"log.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif suffix == "csv":
        pandas.DataFrame(rows).to_csv(path, na_rep="NaN", index=False)
    else:
        pandas.DataFrame(rows).to_parquet(path)
    log = card_hf.audit(None, path, reward_column="score").log
    assert log.rollouts == 60
    assert log.reward.start == pytest.approx(pandas.DataFrame(rows[:40]).score.mean())


def test_an_earlier_report_among_the_logs_is_not_read_as_a_log(tmp_path):
    pandas.DataFrame(rollouts(noisy(), steps=2)).to_json(tmp_path / "1.jsonl", orient="records", lines=True)
    for _ in range(2):
        assert card_hf.audit(None, tmp_path, reward_column="score", output_dir=tmp_path / "audit").log.rollouts == 80
