import json
import sysconfig
from dataclasses import fields
from pathlib import Path

import pytest

from card_hf import CardConfig, CardScorer, load_scorer
from card_hf.commands.main import COMMANDS, main, options_of
from tests import tiny
from tests.processes import run_python

SCRIPT = Path(sysconfig.get_path("scripts"), "card-hf")


@pytest.fixture
def train_flags(quick, jsonl, tmp_path):
    settings = quick | {
        "dataset": jsonl(tiny.pairs()),
        "output_dir": tmp_path / "model",
        "cache_dir": tmp_path / "cache",
    }
    return ["train", *(part for name, value in settings.items() for part in (f"--{name}", str(value)))]


def test_train_prints_only_its_summary_on_stdout(train_flags, capsys):
    flags = ["--surrogate", "length", "--surrogate", "phrase:What a great question!", "--disable_tqdm", "false"]
    assert main([*train_flags, *flags]) == 0
    out, err = capsys.readouterr()
    assert out.split("\n\n")[1].split()[:3] == ["bias", "vanilla", "result"]
    for text in ("\nlength ", '\n"What a great ', "Accuracy on 9 held-out pairs"):
        assert text in out
    assert "loss" not in out
    assert "stage 1" in err.lower()


@pytest.mark.slow
def test_flags_override_a_yaml_file(train_flags, tmp_path):
    (tmp_path / "run.yaml").write_text("surrogate: [markdown]\nseed: 7\nstrength: 0.25\nlearning_rate: 1e-4\n")
    assert main([*train_flags, "--config", str(tmp_path / "run.yaml"), "--surrogate", "length", "--seed", "8"]) == 0
    settings = CardConfig.from_pretrained(tmp_path / "model").training_summary["settings"]
    assert [settings[name] for name in ("surrogates", "seed", "strength", "learning_rate")] == [
        ["length"],
        8,
        0.25,
        1e-4,
    ]


def test_score_prints_one_line_per_row_in_order(saved_model, jsonl, capsys):
    rows = [{"id": i, "prompt": "How?", "response": text} for i, text in enumerate(["rest", "swim " * 99, "", "rest"])]
    model = saved_model("gpt2")
    assert main(["score", "--model", model, "--input", jsonl(rows)]) == 0
    out, err = capsys.readouterr()
    printed = [json.loads(line) for line in out.splitlines()]
    expected = CardScorer.from_pretrained(model).score(None, ["How?" + row["response"] for row in rows])
    assert [row.pop("reward") for row in printed] == pytest.approx(expected, abs=1e-4)
    assert printed == rows
    assert "1 read in several windows" in err


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"chosen": "a", "other": "b"}], ["--surrogate", "length"], "no column 'rejected'"),
        ([], ["--surrogate", "length"], "no rows"),
        (None, ["--surrogate", "markdown"], "markdown is constant"),
        (None, ["--surrogate", "size"], "Unknown surrogate 'size'"),
        (None, ["--to_label", "pairs.csv"], "ends in .jsonl"),
        (None, ["--surrogate", "length", "--backbone", "/no/such/model"], "no such folder"),
        (None, ["--surrogate", "length", "--group_column", "topic"], "no column 'topic'"),
        (None, ["--surrogate", "length", "--unlabeled", "absent.jsonl"], "unlabeled: Cannot read absent.jsonl"),
        (None, ["--surrogate", "length", "--strength", "2"], "between 0 and 1"),
        (None, ["--surrogate", "length", "--method", "best"], "invalid choice"),
        (None, ["--surrogate", "length", "--use_peft", "--lora_target_modules", "absent"], "absent"),
        (None, ["--surrogate", "length", "--report_to", "tensorbored"], "tensorbored"),
        (None, ["--surrogates", "length"], "--surrogates"),
        (None, ["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(train_flags, jsonl, tmp_path, capsys, rows, flags, cause):
    data = [] if rows is None else ["--dataset", jsonl(rows, "bad.jsonl")]
    capsys.readouterr()
    assert main([*train_flags, *data, *flags]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert not Path(tmp_path / "cache").exists()
    assert not Path(tmp_path / "model").exists()


def test_score_takes_any_reward_model_and_refuses_a_bare_backbone(backbone, classifier, jsonl, capsys):
    rows = jsonl([{"response": "rest"}])
    assert main(["score", "--model", classifier("bert"), "--input", rows]) == 0
    assert [json.loads(capsys.readouterr().out)["reward"]] == load_scorer(classifier("bert")).score(None, ["rest"])
    assert main(["score", "--model", backbone("bert"), "--input", rows]) == 2
    assert "Cannot load the model" in capsys.readouterr().err


def test_score_reads_other_column_names_and_prints_the_rows_own(saved_model, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Asked;Answer;response\nHow?;NA;other\nHow?;;007\n")
    flags = ["--prompt_column", "asked", "--response_column", "answer"]
    assert main(["score", "--model", saved_model("gpt2"), "--input", str(tmp_path / "rows.csv"), *flags]) == 0
    out, err = capsys.readouterr()
    rewards = CardScorer.from_pretrained(saved_model("gpt2")).score(None, ["How?NA", "How?"])
    assert [json.loads(line) for line in out.splitlines()] == [
        {"Asked": "How?", "Answer": "NA", "response": "other", "reward": pytest.approx(rewards[0], abs=1e-4)},
        {"Asked": "How?", "Answer": "", "response": "007", "reward": pytest.approx(rewards[1], abs=1e-4)},
    ]
    assert "Rows with an empty response, read as it is: 1." in err


@pytest.mark.slow
def test_train_reads_other_column_names_and_counts_what_it_skips(train_flags, jsonl, capsys):
    rows = [{"q": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in tiny.pairs()]
    data = ["--dataset", jsonl([*rows, rows[0] | {"bad": ""}]), "--unlabeled", jsonl([{"q": "a", "b": "c"}], "u.jsonl")]
    columns = ["--prompt_column", "q", "--chosen_column", "good", "--rejected_column", "bad", "--response_column", "b"]
    assert main([*train_flags, *data, *columns, "--surrogate", "length"]) == 0
    assert "Rows skipped because a response is empty: 1." in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ([SCRIPT, "--help"], 0),
        ([SCRIPT, "train", "--help"], 0),
        ([SCRIPT, "score"], 2),
        ([SCRIPT, "debias", "--model", "m", "--dataset", "d", "--output_dir", "o", "--strength", "2"], 2),
        ([SCRIPT, "audit", "--model", "m", "--dataset", "d", "--output_dir", "o", "--surrogate", "size"], 2),
    ],
)
def test_help_and_argument_errors_load_no_torch(command, status):
    result = run_python("-X", "importtime", *command, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "card_hf.commands.parsing" in imported
    assert "torch" not in imported


@pytest.mark.slow
def test_a_reward_function_can_import_the_package_under_the_command(jsonl, tmp_path):
    code = "from card_hf import load_scorer\ndef reward(prompts, responses): return [2.5]"
    (tmp_path / "mine.py").write_text(code)
    result = run_python(
        SCRIPT, "score", "--model", "mine.py:reward", "--input", jsonl([{"response": "a"}]), cwd=tmp_path
    )
    assert json.loads(result.stdout)["reward"] == 2.5


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_flag(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    shown = capsys.readouterr().out
    assert [flag.name for flag in fields(options_of(command)) if f"  --{flag.name}" not in shown] == []


def test_debias_shows_the_usual_flags_first_and_refuses_those_of_train(capsys):
    with pytest.raises(SystemExit):
        main(["debias", "--help"])
    shown = capsys.readouterr().out
    assert shown.index("usual flags") < shown.index("  --surrogate") < shown.index("choosing the strength")
    assert main(["debias", "--model", "m", "--dataset", "d", "--output_dir", "o", "--backbone", "b"]) == 2
    assert "--backbone" in capsys.readouterr().err
