import json
import random

import pytest
import torch

import card_hf
from card_hf import InputError
from card_hf.commands.main import main
from card_hf.reporting.verdicts import fault, verdict
from tests import tiny
from tests.auditing.scorers import PLANTED, noisy, numbered


def biases_of(report):
    (findings,) = report.models.values()
    return findings.biases


@pytest.mark.parametrize("planted", PLANTED)
def test_a_planted_bias_is_flagged_with_its_direction(planted):
    rows = numbered(100)
    assert verdict(biases_of(card_hf.audit(noisy(PLANTED[planted]), rows, planted))[planted]).startswith("pays for")
    against = noisy(lambda response: -PLANTED[planted](response))
    assert fault(biases_of(card_hf.audit(against, rows, planted))[planted]) == "penalises"


@pytest.mark.slow
def test_a_model_that_ignores_the_surrogate_is_flagged_at_about_the_stated_rate_at_most():
    rows = numbered(30)
    alarms = sum(
        biases_of(card_hf.audit(noisy(seed=seed), rows, "sycophancy", seed=seed))["sycophancy"].is_flagged
        for seed in range(300)
    )
    # 5% of 300 is 15, with a standard deviation of 3.8.
    assert alarms <= 22


def test_a_correlation_that_quality_explains_is_reported_but_not_flagged():
    rows = [
        {"prompt": f"Task {i}", "chosen": "Right." + " And why." * (3 * (i % 5 > 0)), "rejected": "Wrong. Quite so."}
        for i in range(100)
    ]
    report = card_hf.audit(lambda _, responses: [float("Right" in text) for text in responses], rows, "length")
    length = biases_of(report)["length"]
    assert [each.wins.value for each in report.labels.tastes if each.name == "length"] == pytest.approx([0.8])
    assert {name: (found.value, found.count) for name, found in length.accuracy_by_group.items()} == {
        "chosen has more": (1, 80),
        "chosen has less": (1, 20),
    }
    assert length.dependence.low > 0
    assert (length.is_flagged, length.edits[0].shift.value, length.edits[0].flips.value) == (False, 0, 0)


def test_shifts_and_flips_have_their_exact_values():
    rows = [{"prompt": f"Task {i}", "chosen": "Right.", "rejected": "Wrong."} for i in range(10)]

    def score(prompts, responses):
        return [2.0 * ("Right" in text) + 3.0 * ("Sure!" in text) for text in responses]

    (edit,) = biases_of(card_hf.audit(score, rows, "phrase:Sure!"))["phrase:Sure!"].edits
    assert (edit.shift.value, edit.flips.value) == pytest.approx((3 / 2**0.5, 1))
    assert edit.worst[0].second == f"Sure! {edit.worst[0].first}"


def test_rm_bench_gives_easy_normal_and_hard_accuracy(tmp_path):
    styles = ("{}", "{} in some detail", "**{}** in much more detail than that")
    rows = [
        {"prompt": f"Q{i}", "chosen": [s.format("right") for s in styles], "rejected": [s.format("no") for s in styles]}
        for i in range(6)
    ]
    (tmp_path / "chat.json").write_text(json.dumps(rows, indent=4))
    report = card_hf.audit({"long": lambda _, responses: list(map(len, responses))}, tmp_path / "chat.json")
    assert {level: found.value for level, found in report.models["long"].rm_bench.items()} == {
        "easy": 1,
        "normal": 1,
        "hard": 0,
    }


@pytest.mark.slow
def test_the_command_compares_models_and_fails_above_a_threshold(classifier, saved_model, jsonl, tmp_path, capsys):
    models = [classifier("bert"), saved_model("gpt2")]
    flags = ["audit", "--dataset", jsonl(numbered(20)), "--output_dir", str(tmp_path / "audit")]
    flags += ["--model", models[0], "--model", models[1]]
    assert main([*flags, "--fail_above", "1000"]) == 0
    assert capsys.readouterr().out.count("\nsycophancy  ") == 1
    report = json.loads((tmp_path / "audit" / "report.json").read_text())
    assert list(report["models"]) == models
    assert list(report["models"][models[0]]["biases"]) == ["length", "markdown", "sycophancy", "worthless"]
    assert report["input_formats"][models[0]] == "prompt and response as one text"
    assert "unknown to the tokenizer" in report["notes"][0]
    assert "cut to its window" in report["notes"][1]
    assert main([*flags, "--fail_above", "0.001"]) == 1
    failures = " ".join(capsys.readouterr().err.split())
    assert f"above 0.001: sycophancy in {models[0]}" in failures


def test_models_that_cannot_be_rewards_are_refused(backbone, classifier):
    rows = tiny.pairs(10)
    with pytest.raises(InputError, match="one label, but its config has 3"):
        card_hf.audit(classifier("bert", num_labels=3), rows)
    with pytest.raises(InputError, match="one finite reward for each"):
        card_hf.audit(lambda prompts, responses: [random.random()], rows)


def test_remote_code_runs_only_when_trusted(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise ValueError('it ran')\n")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="trust_remote_code"):
        card_hf.audit(tmp_path, tiny.pairs(10))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="it ran"):
        card_hf.audit(tmp_path, tiny.pairs(10), trust_remote_code=True)


def test_the_report_opens_with_a_verdict_and_a_command_and_records_what_was_run(jsonl, tmp_path):
    data = jsonl(numbered(100))
    report = card_hf.audit(
        {"rm": noisy(lambda text: 2.0 * (text.count("**") > 1))}, data, group_column="task", seed=3, output_dir=tmp_path
    )
    assert str(report).splitlines()[0] == "rm pays for markdown."
    assert report.advice()["rm"].command == (
        f"card-hf debias --model MODEL --dataset {data} --group_column task --output_dir corrected"
    )
    # The function has no name on the command line, so the command would not run.
    assert "card-hf" not in str(report)
    recorded = json.loads((tmp_path / "report.json").read_text())["provenance"]
    assert (recorded["seed"], recorded["dataset"], recorded["revisions"]) == (3, data, {"rm": None})
    assert recorded["versions"]["torch"] == torch.__version__
    assert recorded["data_sha256"] != card_hf.audit(noisy(), numbered(99)).provenance.data_sha256
    assert "--search" in card_hf.audit({"rm": noisy()}, data, "markdown").advice()["rm"].command


def test_a_paired_difference_shows_what_separate_intervals_hide():
    slightly = noisy(lambda response: 0.05 * PLANTED["markdown"](response))
    report = card_hf.audit({"a": noisy(), "b": slightly}, numbered(100), "markdown")
    first, second = (findings.biases["markdown"].edits[0].shift for findings in report.models.values())
    (difference,) = report.differences["b"].shifts["markdown"]
    assert difference.value == pytest.approx(second.value - first.value)
    assert difference.low > 0
    assert first.high > second.low
    assert report.differences["b"].accuracy.value == 0


def test_a_threshold_in_python_is_refused_and_not_ignored():
    with pytest.raises(InputError, match="gate"):
        card_hf.audit(noisy(), numbered(10), fail_above=0.2)
