"""What the commands print, and the commands that they suggest."""

import json
import re
import shlex

import pytest

import card_hf
from card_hf.commands.main import main
from tests.auditing.scorers import advice_for_weights, noisy, numbered

# Texts that shared most of their words would be one bias, and one row.
MANY = [f"padding:{c}a {c}e {c}i\x1b[0m with '{c}oo'. " + f"{c}ater it. " * 14 for c in "CDFGJKLNPRVZ"]


def assert_fits(screen):
    lines = screen.splitlines()
    assert len(lines) <= 25
    assert [line for line in lines if len(line) > 120 or not line.isprintable()] == []


def suggested(screen):
    (command,) = re.findall(r"^ +card-hf (.*)", screen.replace("\\\n", ""), re.MULTILINE)
    return shlex.split(command)


@pytest.fixture
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("card_hf.features.cache.HF_HOME", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
def test_the_screen_the_report_and_a_separate_audit_give_the_same_figures(classifier, settings, tmp_path, in_place):
    source, specs, held_out = (
        classifier("llama", pad_token_id=0),
        ["length", "markdown", "sycophancy"],
        numbered(30, seed=5),
    )
    settings |= {"eval_dataset": held_out, "strength": 1, "keep_architecture": in_place, "output_dir": tmp_path / "new"}
    result = card_hf.debias(source, numbered(40), specs, **settings)
    screen, saved = str(result.summary), json.loads((tmp_path / "new/report.json").read_text())["models"]
    audited = card_hf.audit({"source": source, "debiased": tmp_path / "new"}, held_out, specs).models

    for name in specs:
        gains = [findings.biases[name].worst_edit.gain for findings in audited.values()]
        printed = re.search(rf"^{name}  +(\S+) +(\S+)", screen, re.MULTILINE).groups()
        assert list(map(float, printed)) == pytest.approx(gains, abs=0.006)
        for model, findings in audited.items():
            reported = [edit["shift"]["value"] for edit in saved[model]["biases"][name]["edits"]]
            assert reported == pytest.approx([edit.shift.value for edit in findings.biases[name].edits], abs=1e-3)
    before, after = (findings.accuracy.value for findings in audited.values())
    assert f"Accuracy on 30 held-out pairs: {before:.2f} -> {after:.2f}." in screen
    assert (result.summary.after.accuracy.value, saved["debiased"]["accuracy"]["value"]) == (after, after)
    card = (tmp_path / "new/README.md").read_text()
    assert not re.search(r"\bcard\b(?!-hf)", screen.replace(str(tmp_path), "") + card.partition("\n---\n")[2])


@pytest.mark.slow
@pytest.mark.usefixtures("in_folder")
def test_many_long_surrogates_fit_and_each_suggested_command_runs(classifier, jsonl, capsys):
    flags = ["--dataset", jsonl(numbered(12), "a b.jsonl"), "--model", classifier("llama", pad_token_id=0)]
    command = ["audit", *flags, "--surrogate", *MANY, "--output_dir", "audit"]
    for name in ("audit", "debias"):
        assert (command[0], main(command)) == (name, 0)
        assert_fits(screen := capsys.readouterr().out)
        # `debias` gets only those that the audit flagged.
        if name == "audit":
            assert "more, in the report" in screen
            command = suggested(screen)


@pytest.mark.usefixtures("in_folder")
def test_the_advice_starts_with_padding_and_spares_a_folder_that_is_taken(classifier, jsonl, tmp_path):
    (tmp_path / "debiased").mkdir()
    report = card_hf.audit(noisy(lambda text: 3.0 * ('"' in text)), numbered(40), "length")
    assert "pays for an echo of the question" in str(report)
    assert advice_for_weights(report, "score").command.endswith("padding --keep_architecture --output_dir debiased-2")


@pytest.mark.slow
def test_with_few_groups_the_head_is_judged_on_all_folds_and_training_warns_first(classifier, quick, settings, capsys):
    rows = [row | {"topic": i % 8} for i, row in enumerate(numbered(64))]
    result = card_hf.debias(classifier("bert"), rows, "sycophancy", group_column="topic", **settings)
    assert result.report.pairs == 64
    assert result.report.models["debiased"].biases["sycophancy"].is_tested
    assert "Warning" not in capsys.readouterr().err

    summary = card_hf.train(rows, "sycophancy", group_column="topic", **quick).summary
    assert capsys.readouterr().err.startswith("Warning: the held-out pairs have 1 group and a verdict needs 5")
    assert summary.headline.startswith("Cannot tell")
    assert_fits(str(summary))
