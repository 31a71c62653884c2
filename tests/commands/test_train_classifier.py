"""`train --keep_architecture`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import card_hf
from card_hf.commands.main import main
from tests import tiny

pytestmark = pytest.mark.trl
ROWS = tiny.pairs(30)
TEXTS = [row["prompt"] for row in ROWS], [row["chosen"] for row in ROWS]
SETTINGS = {"keep_architecture": True, "max_steps": 3, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}


@pytest.mark.parametrize(("kind", "tune", "dtype"), [("llama", "lora", "bfloat16"), ("bert", "full", "float32")])
def test_only_the_top_layer_and_the_head_learn_and_the_result_is_stock(backbone, tmp_path, kind, tune, dtype):
    settings = SETTINGS | {"backbone": backbone(kind), "tune": tune, "tune_layers": 1, "dtype": dtype}
    result = card_hf.train(ROWS, "sycophancy", output_dir=tmp_path, **settings)
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert type(saved) is type(result.model)
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {getattr(torch, dtype)}
    before = AutoModelForSequenceClassification.from_pretrained(backbone(kind), dtype=dtype).base_model.state_dict()
    changed = [name for name, weight in saved.base_model.state_dict().items() if not weight.equal(before[name])]
    assert changed
    assert all(".1." in name for name in changed)
    assert card_hf.load_scorer(tmp_path, dtype=dtype).score(*TEXTS) == pytest.approx(
        result.scorer.score(*TEXTS), abs=1e-4
    )
    assert "CardRewardTrainer" in (tmp_path / "README.md").read_text()
    assert not (tmp_path / ".cache").exists()


def test_the_command_takes_padding_alone_and_claims_no_baseline(backbone, jsonl, tmp_path, capsys):
    flags = ["--dataset", jsonl(ROWS), "--surrogate", "padding", "--backbone", backbone("llama"), "--max_steps", "2"]
    assert main(["train", *flags, "--keep_architecture", "--tune", "lora", "--output_dir", str(tmp_path / "rm")]) == 0
    screen = capsys.readouterr().out
    assert "padding" in screen
    assert "anilla" not in screen
    assert "without debiasing" not in screen


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "needs tune lora or full"),
        ({"tune": "lora", "method": "paper"}, "takes no method"),
        ({"tune": "lora", "unlabeled": ROWS}, "takes no unlabeled"),
        ({"tune": "lora", "keep_architecture": False, "tune_layers": 1}, "tune_layers needs keep_architecture"),
    ],
)
def test_settings_that_it_cannot_honour_are_refused(settings, cause):
    with pytest.raises(card_hf.InputError, match=cause):
        card_hf.train(ROWS, "length", **SETTINGS | settings)
