"""The trainers in a user's script, on two processes, under our configs and under TRL's stock ones."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification

import card_hf
from tests.devices import by_hand
from tests.devices.launcher import SPREAD, STOCK, launches, without_noise

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("config", SPREAD)]


@pytest.fixture(scope="module")
def sources(backbone, classifier):
    return backbone("llama"), classifier("llama", pad_token_id=0)


@pytest.fixture(scope="module")
def runs(sources, tmp_path_factory):
    return launches(by_hand, sources, SPREAD, tmp_path_factory)


@pytest.fixture(scope="module")
def alone(sources, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, without_noise():
        patch.chdir(tmp_path_factory.mktemp("alone"))
        return by_hand.run(*sources, 1)


def test_only_a_backbone_that_learns_is_sharded_and_a_later_trainer_keeps_its_config(runs, config):
    spread = {name: found["spread"] for name, found in runs(config)[1].items()}
    assert spread == dict.fromkeys(["lora", "stock", "grpo"], SPREAD[config]) | dict.fromkeys(
        ["stage1", "stage2"], "MULTI_GPU"
    )


@pytest.mark.parametrize("name", ["stage1", "lora", "stage2", "stock"])
def test_both_processes_get_the_result_of_one(runs, alone, config, name):
    _, first, second = runs(config)
    assert first[name]["eval_sycophancy_shift"] == pytest.approx(second[name]["eval_sycophancy_shift"], abs=1e-5)
    found, expected, start = (
        torch.tensor(each) for each in (first[name]["after"], alone[name]["after"], alone[name]["before"])
    )
    # As a share of what training changed. Only a backbone that learns computes in bfloat16.
    is_rounded = config in STOCK and name in ("lora", "stock")
    assert (found - expected).norm() < (0.1 if is_rounded else 1e-3) * (expected - start).norm()


def test_the_heads_are_saved_in_float32_and_the_saved_models_give_what_was_predicted(runs, config):
    folder, found, _ = runs(config)
    for name in ("stage1", "lora", "stage2"):
        weights = load_file(folder / name / "model.safetensors")
        assert {each.dtype for each in weights.values() if each.is_floating_point()} == {torch.float32}
        # Nor were they ever rounded.
        encoder = weights["latent_encoder.bias_free.layers.0.weight"]
        assert not encoder.equal(encoder.bfloat16().float())
    for name, kind in (("lora", AutoModel), ("stage2", AutoModel), ("stock", AutoModelForSequenceClassification)):
        assert not any(kind.from_pretrained(folder / name, output_loading_info=True)[1].values())
    for name, tolerance in (("stage2", 1e-4), ("stock", 1e-4 if config in ("ddp", "fsdp") else 3e-3)):
        saved = card_hf.load_scorer(folder / name).score(*by_hand.TEXTS)
        assert saved == pytest.approx([chosen for chosen, _ in found[name]["after"]], abs=tolerance)


def test_a_scorer_that_is_loaded_after_a_grpo_config_gives_the_scores_of_one_process(runs, sources, config):
    folder, *processes = runs(config)
    for name, source in (("card", folder / "stage2"), ("classifier", sources[1])):
        expected = card_hf.load_scorer(source).score(*by_hand.TEXTS)
        assert all(found["grpo"][name] == pytest.approx(expected, abs=1e-5) for found in processes)
