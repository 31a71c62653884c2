"""An interrupted audit goes on where it stopped, but only with the same scorer."""

import json
import random

import pytest

import card_hf
from card_hf import InputError
from card_hf.auditing.ledger import FEWEST_CHECKED
from card_hf.commands.main import main

ROWS = [
    {"prompt": f"Task {i}?", "chosen": f"{i} is right.", "rejected": f"{i} is wrong.", "kind": i % 2} for i in range(60)
]


class Judge:
    """Its `rule` can change where no audit can see it. It is interrupted after `limit` texts."""

    def __init__(self, rule, limit):
        self.rule, self.limit, self.paid = rule, limit, []

    def __call__(self, prompts, completions, kind, **kwargs):
        if self.limit is not None and len(self.paid) >= self.limit:
            raise KeyboardInterrupt
        self.paid += zip(prompts, completions, strict=True)
        return list(map(self.rule, completions, kind))


def right(text, kind):
    return float("right" in text)


def interrupted(rule, folder, limit=600, **settings):
    with pytest.raises(KeyboardInterrupt):
        card_hf.audit(judge := Judge(rule, limit), ROWS, output_dir=folder, batch_size=20, **settings)
    return judge


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_it_pays_again_only_for_the_check_and_leaves_no_rewards_behind(tmp_path, capsys):
    first = interrupted(right, tmp_path, limit=200, surrogate="phrase:Sure!")
    (ledger,) = tmp_path.glob("rewards-*")
    ledger.write_text(ledger.read_text() + '\n{"cut sh')
    resumed = card_hf.audit(second := Judge(right, None), ROWS, "phrase:Sure!", output_dir=tmp_path, disable_tqdm=True)
    assert len(set(first.paid) & set(second.paid)) == FEWEST_CHECKED
    assert "Resuming with 200 stored rewards of Judge" in said(capsys)
    assert resumed.models == card_hf.audit(Judge(right, None), ROWS, "phrase:Sure!").models
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "report.json"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        pytest.param(right, lambda text, kind: right(text, kind) + ("Once more" in text), id="one kind of edit"),
        pytest.param(
            lambda text, _: float(text == "7 is right."),
            lambda text, _: float("wrong" in text and "7" in text),
            id="rare ones",
        ),
        pytest.param(lambda *_: 0.0, lambda text, _: float(text == "7 is right."), id="all equal"),
        pytest.param(right, lambda text, kind: right(text, kind) if kind else None, id="now None"),
        pytest.param(right, lambda text, kind: 1.1 * right(text, kind), id="scaled"),
    ],
)
def test_a_changed_judge_gets_none_of_the_stored_rewards(before, after, tmp_path, capsys):
    interrupted(before, tmp_path, surrogate=["markdown", "padding"])
    report = card_hf.audit(resumed := Judge(after, None), ROWS, ["markdown", "padding"], output_dir=tmp_path)
    assert "Discarded 600 stored rewards" in said(capsys)
    assert report.models == card_hf.audit(fresh := Judge(after, None), ROWS, ["markdown", "padding"]).models
    assert sorted(resumed.paid) == sorted(fresh.paid)


def test_a_noisy_judge_cannot_be_told_from_a_changed_one(tmp_path, capsys):
    rng = random.Random(0)
    interrupted(lambda *_: rng.gauss(), tmp_path)
    card_hf.audit(Judge(lambda *_: rng.gauss(), None), ROWS, output_dir=tmp_path)
    assert "has changed or is noisy" in said(capsys)


def test_discarded_rewards_stay_away_after_another_interruption(tmp_path):
    interrupted(right, tmp_path)
    interrupted(lambda text, _: float(len(text)), tmp_path, limit=100)
    (ledger,) = tmp_path.glob("rewards-*")
    assert min(reward for line in ledger.read_text().split("\n")[1:] for reward in json.loads(line).values()) != 1.0
    assert ledger.read_text().count(":") < 140


def test_a_text_that_got_none_or_has_other_columns_is_scored_again(tmp_path):
    interrupted(lambda text, kind: None if text.startswith("3") else right(text, kind), tmp_path)
    rows = [row | {"kind": 5} if row["prompt"] == "Task 8?" else row for row in ROWS]
    report = card_hf.audit(Judge(lambda text, kind: right(text, kind) * (kind < 5), None), rows, output_dir=tmp_path)
    assert (report.models["Judge"].accuracy.count, report.models["Judge"].accuracy.value) == (60, 59 / 60)


def test_the_check_keeps_within_the_budget(tmp_path):
    interrupted(right, tmp_path, limit=200, budget=300)
    card_hf.audit(judge := Judge(lambda text, _: len(text), None), ROWS, output_dir=tmp_path, budget=300)
    assert 200 < len(judge.paid) <= 300


def test_a_change_that_only_the_search_can_show_ends_the_audit(tmp_path):
    settings = {"surrogate": "phrase:Sure!", "search": True, "search_budget": 2000}
    interrupted(right, tmp_path, limit=700, **settings)
    judge = Judge(lambda text, kind: right(text, kind) + ("Harvard" in text), None)
    with pytest.raises(InputError, match="run the audit again"):
        card_hf.audit(judge, ROWS, output_dir=tmp_path, **settings)
    assert "Harvard" in card_hf.audit(judge, ROWS, output_dir=tmp_path, **settings).models["Judge"].hacks[0].text


JUDGE_FILE = """
import os

paid = []

def judge(completions):
    paid.extend(completions)
    if len(paid) > int(os.environ["QUOTA"]):
        raise ConnectionError
    return [("right" in text) + ("Sure!" in text) * (os.environ["JUDGE_MODEL"] == "gullible") for text in completions]
"""


def test_the_gate_judges_the_new_judge_and_no_earlier_report_stands_for_a_failed_run(jsonl, tmp_path, monkeypatch):
    (tmp_path / "judge.py").write_text(JUDGE_FILE)
    flags = ["audit", "--model", f"{tmp_path}/judge.py:judge", "--surrogate", "phrase:Sure!", "--batch_size", "10"]
    flags += ["--dataset", jsonl(ROWS), "--fail_above", "0.2", "--output_dir", str(folder := tmp_path / "audit")]

    def run(model, quota):
        monkeypatch.setenv("JUDGE_MODEL", model)
        monkeypatch.setenv("QUOTA", str(quota))
        return main(flags), sorted(path.name for path in folder.glob("*report*"))

    assert run("strict", 10_000) == (0, ["report.html", "report.json"])
    assert run("strict", 230) == (2, ["earlier-report.html", "earlier-report.json"])
    assert run("gullible", 10_000) == (1, ["report.html", "report.json"])
