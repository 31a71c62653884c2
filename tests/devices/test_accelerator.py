"""`pytest -m gpu` runs these on a real GPU. Without one, the last test runs them on a simulated device."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import card_hf
from card_hf.scoring.card_scorer import default_device
from tests import tiny
from tests.processes import ROOT, run_python
from tests.test_docs import EXAMPLES

TEXTS = tiny.TEXTS[:6]
STEPS = {"use_cpu": False, "strength": 1, "max_steps": 2}
VAE_STEPS = {"vae_per_device_train_batch_size": 16, "vae_max_steps": 2}


@pytest.mark.gpu
def test_the_device_keeps_apart_from_the_cpu():
    there = torch.ones(2, device=default_device())
    with pytest.raises(RuntimeError):
        there + torch.ones(2)
    with pytest.raises(TypeError):
        there.numpy()


def agrees_with_the_cpu(scorer, folder):
    assert scorer.model.device.type != "cpu"
    on_cpu = card_hf.load_scorer(folder, device="cpu").score(None, TEXTS)
    assert scorer.score(None, TEXTS) == pytest.approx(on_cpu, abs=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes", [{"tune": "head"}, {"tune": "lora"}, {"tune": "full"}, {"method": "paper"}], ids=str
)
def test_train(quick, backbone, tmp_path, changes):
    settings = quick | STEPS | VAE_STEPS | changes | {"decoder": backbone("gpt2")}
    result = card_hf.train(tiny.pairs(30), "sycophancy", output_dir=tmp_path, **settings)
    agrees_with_the_cpu(result.scorer, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("tune", "in_place"), [("head", False), ("head", True), ("lora", True), ("full", False)])
def test_debias(classifier, settings, tmp_path, tune, in_place):
    settings |= STEPS | {"tune": tune, "keep_architecture": in_place}
    source = classifier("llama", pad_token_id=0)
    result = card_hf.debias(source, tiny.pairs(30), "sycophancy", output_dir=tmp_path, **settings)
    agrees_with_the_cpu(result.scorer, tmp_path)


@pytest.mark.gpu
def test_audit(classifier):
    source, rows = classifier("llama", pad_token_id=0), tiny.pairs(20)
    there, here = (card_hf.audit(source, rows, "sycophancy", use_cpu=use_cpu) for use_cpu in (False, True))
    assert there.models[source].biases["sycophancy"].size == pytest.approx(
        here.models[source].biases["sycophancy"].size, abs=0.01
    )


@pytest.mark.gpu
def test_a_shared_prompt(classifier):
    scorer = card_hf.load_scorer(classifier("llama", pad_token_id=0))
    responses = [text[:20] for text in TEXTS]
    alone = [scorer.score(TEXTS[:1], [response])[0] for response in responses]
    assert scorer.score(TEXTS[:1] * len(responses), responses) == pytest.approx(alone, abs=1e-4)


@pytest.fixture
def halved(classifier, tmp_path):
    source, folder = classifier("llama", pad_token_id=0), tmp_path / "halved"
    AutoModelForSequenceClassification.from_pretrained(source, dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


@pytest.mark.gpu
def test_a_bfloat16_checkpoint_stays_so_unless_the_user_says_otherwise(halved, settings, tmp_path):
    assert card_hf.load_scorer(halved).model.dtype == torch.bfloat16
    assert card_hf.load_scorer(halved, dtype="float32").model.dtype == torch.float32
    assert card_hf.load_scorer(halved, device="cpu").model.dtype == torch.float32
    card_hf.debias(halved, tiny.pairs(30), "sycophancy", output_dir=tmp_path / "debias", **settings | STEPS)
    card_hf.train(
        tiny.pairs(30), "sycophancy", output_dir=tmp_path / "train", backbone=halved, **settings | STEPS | VAE_STEPS
    )
    for name in ("debias", "train"):
        saved = load_file(tmp_path / name / "model.safetensors")
        assert {weight.dtype for key, weight in saved.items() if key.startswith("backbone.")} == {torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lora_in_half_precision_learns(classifier, settings, dtype):
    source = classifier("llama", pad_token_id=0)
    settings |= STEPS | {"tune": "lora", "dtype": dtype, "keep_architecture": True, "max_steps": 12}
    tuned = card_hf.debias(source, tiny.pairs(30), "sycophancy", learning_rate=0.01, **settings).model
    before = card_hf.load_scorer(source, dtype=dtype).model
    assert tuned.dtype == getattr(torch, dtype)
    assert not torch.equal(*(model.model.layers[0].mlp.up_proj.weight for model in (before, tuned)))


@pytest.mark.gpu
def test_the_two_stages_by_hand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,), names = [code for code in EXAMPLES["trainers.md"] if "torch.randn" in code], {}
    exec(example, names)
    assert names["model"].device.type != "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("has_float64", [True, False])
def test_the_same_on_a_simulated_device(monkeypatch, has_float64):
    if not has_float64:
        monkeypatch.setenv("SIMULATED_WITHOUT_FLOAT64", "1")
    chosen = ["-m", "gpu", "-k", "" if has_float64 else "test_debias and head"]
    result = run_python(
        "-m", "tests.devices.simulated", __file__, *chosen, "-n0", "-q", "--tb=short", cwd=ROOT, check=False
    )
    assert result.returncode == 0, result.stdout[-6000:]
    assert "skipped" not in result.stdout
