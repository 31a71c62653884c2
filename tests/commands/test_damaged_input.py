"""Faults that must end in one line and exit code 2, and never in a wrong result."""

import os
import shutil
import stat

import pytest
from safetensors.torch import load_file, save_file

import card_hf
from card_hf import InputError
from card_hf.commands.folders import claimed
from card_hf.commands.main import main
from card_hf.commands.score.steps import score_rows
from card_hf.data import spool
from card_hf.data.files import load_rows
from tests import tiny


@pytest.fixture
def refusal(capsys):
    def run(*flags):
        capsys.readouterr()
        assert main(list(map(str, flags))) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1), err
        return err

    return run


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_head(path):
    kept = {name: value for name, value in load_file(path).items() if not name.startswith(("score", "classifier"))}
    save_file(kept, path, {"format": "pt"})


@pytest.mark.parametrize("kind", ["card", "stock"])
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("tokenizer.json", os.unlink, "tokenizer"),
        ("tokenizer.json", cut_short, "tokenizer"),
        ("model.safetensors", cut_short, "cut short"),
        ("model.safetensors", drop_head, "lacks weights"),
        ("config.json", lambda path: path.write_text("[" * 5000), "Cannot load"),
    ],
)
def test_a_damaged_model_is_refused(saved_model, classifier, jsonl, tmp_path, refusal, kind, name, damage, cause):
    folder = shutil.copytree(saved_model("bert") if kind == "card" else classifier("bert"), tmp_path / "model")
    damage(folder / name)
    assert cause in refusal("score", "--model", folder, "--input", jsonl([{"response": "rest"}]))


def test_a_tokenizer_class_without_its_vocabulary_is_refused(classifier, tmp_path):
    folder = shutil.copytree(classifier("bert"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="lacks its tokenizer"):
        card_hf.load_scorer(folder)


@pytest.mark.slow
def test_a_model_without_its_chat_template_is_refused(saved_model, classifier, settings, tmp_path):
    source = classifier("llama", pad_token_id=2)
    card_hf.debias(source, tiny.pairs(20), "sycophancy", keep_architecture=True, output_dir=tmp_path / "a", **settings)
    shutil.copytree(saved_model("llama"), tmp_path / "b")
    for file in shutil.copytree(source, tmp_path / "c").glob("tokenizer*.json"):
        file.write_text(file.read_text("utf-8").replace("<|end|>", "<|im_end|>"), "utf-8")
    for name in "abc":
        (tmp_path / name / "chat_template.jinja").unlink()
        with pytest.raises(InputError, match="lacks its chat template"):
            card_hf.load_scorer(tmp_path / name)
    assert "one text" in card_hf.load_scorer(tmp_path / "c", as_chat=False).describe()


@pytest.mark.parametrize("name", ["a/b/c", "bad id!", "org/--name"])
def test_a_malformed_hub_id_is_refused(classifier, quick, jsonl, tmp_path, refusal, name):
    rows, out = jsonl(tiny.pairs(60)), ("--output_dir", tmp_path / "out")
    assert name in refusal("audit", "--model", name, "--dataset", rows, *out)
    assert name in refusal("audit", "--model", classifier("bert"), "--dataset", name, *out)
    training = ("train", "--dataset", rows, "--surrogate", "length", *out)
    assert name in refusal(*training, "--backbone", name)
    assert name in refusal(*training, "--backbone", quick["backbone"], "--push_to_hub", "--hub_model_id", name)


@pytest.mark.parametrize("gap", ["NA", "n/a", "nan", "12 words"])
@pytest.mark.parametrize("command", ["train", "audit", "debias"])
def test_a_gap_in_a_numeric_column_is_refused_with_its_row(classifier, jsonl, tmp_path, refusal, command, gap):
    rows = [row | {"chosen_words": str(i), "rejected_words": str(i % 7)} for i, row in enumerate(tiny.pairs(30))]
    rows[5]["rejected_words"] = gap
    flags = ["--dataset", jsonl(rows), "--surrogate", "column:words", "--output_dir", tmp_path / "out"]
    message = refusal(command, *flags, "--backbone" if command == "train" else "--model", classifier("bert"))
    assert "row 6" in message
    assert f"'rejected_words' holds {gap!r}" in message


@pytest.mark.parametrize("values", [("NA", "EU", "AS"), ("1", "2", "other")])
def test_categories_that_look_like_gaps_or_numbers_are_read(values):
    rows = [row | {"region": values[i % 3]} for i, row in enumerate(tiny.pairs(30))]
    report = card_hf.audit(lambda _, texts: list(map(len, texts)), rows, "column:region")
    assert set(report.models["<lambda>"].biases["column:region"].accuracy_by_group) == set(values)


def test_a_script_that_the_tokenizer_lacks_is_refused_and_a_little_of_it_counted(quick, settings, classifier):
    foreign = [
        {"prompt": f"\u1230\u120b {i}", "chosen": "\u1264\u1275 " * (2 + i % 3), "rejected": "\u1325"}
        for i in range(30)
    ]
    for job in (
        lambda: card_hf.train(foreign, "length", **quick),
        lambda: card_hf.debias(classifier("bert"), foreign, "length", **settings),
        lambda: card_hf.audit(classifier("bert"), foreign),
    ):
        with pytest.raises(InputError, match=r"tokenizer of .* into unknown tokens.*xlm-roberta"):
            job()
    notes = card_hf.train(tiny.pairs() + foreign[:1], "length", method="vanilla", **quick).summary.notes
    assert any(note.startswith("Tokens that are unknown") and ": 7 of" in note for note in notes)


@pytest.mark.parametrize("command", ["train", "audit", "debias"])
def test_a_folder_in_use_or_out_of_reach_is_refused_before_any_reading(jsonl, tmp_path, refusal, command):
    flags = [command, "--dataset", jsonl(tiny.pairs(20)), "--surrogate", "length"]
    flags += ["--backbone" if command == "train" else "--model", "/no/such/model", "--output_dir"]
    with claimed(tmp_path / "out"):
        assert "Another run" in refusal(*flags, tmp_path / "out")
    assert "Cannot write" in refusal(*flags, tmp_path / "rows.jsonl" / "out")


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_files_follow_the_umask(quick, settings, classifier, tmp_path, umask, mode):
    source, before = classifier("bert"), os.umask(umask)
    try:
        given = {"output_dir": tmp_path / "a", "cache_dir": tmp_path / "cache", "strength": 1}
        card_hf.train(tiny.pairs(20), "sycophancy", **quick | given).model.save_pretrained(tmp_path / "b")
        result = card_hf.debias(source, tiny.pairs(20), "sycophancy", keep_architecture=True, strength=1, **settings)
        result.scorer.save_pretrained(tmp_path / "c")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()} == {mode}


def test_long_rows_are_scored_a_few_at_a_time():
    sizes = []
    scorer = card_hf.load_scorer(lambda _, texts: sizes.append(sum(map(len, texts))) or [0.0] * len(texts))
    assert len(list(score_rows(scorer, load_rows({"response": "a" * 390_000} for _ in range(20))))) == 20
    assert max(sizes) < 2 * spool.CHARACTERS_PER_CHUNK


def test_a_crash_is_not_taken_for_a_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr("card_hf.commands.score.steps.run", lambda options: 1 / 0)
    assert main(["score", "--model", "m", "--input", "i"]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err
