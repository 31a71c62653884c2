import json

import pytest
import torch
import transformers

import card_hf
from tests import tiny
from tests.auditing.scorers import numbered
from tests.devices import by_hand, sharded
from tests.processes import launch

STEPS = 4
# `debias` and the stock classifier share a trainer, so between them they take each way to tune in each type.
KEYS = ["train-head-float32", "train-lora-float32", "train-full-bfloat16", "stock-lora-float32", "stock-full-bfloat16"]
KEYS += ["debias-head-float32", "debias-lora-float32", "debias-lora-bfloat16", "debias-full-float32"]
CASES = {key: key.split("-") for key in KEYS}


@pytest.fixture(scope="module")
def source(backbone, tmp_path_factory):
    """Wide enough to outweigh the heads."""
    folder, tokenizer = tmp_path_factory.mktemp("wide"), transformers.AutoTokenizer.from_pretrained(backbone("llama"))
    config = transformers.AutoConfig.from_pretrained(backbone("llama"), vocab_size=60000, num_labels=1, pad_token_id=0)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder), model.num_parameters()


def job(key, source, cache_dir, processes):
    name, tune, dtype = CASES[key]
    arguments = tiny.QUICK | {"surrogate": "sycophancy", "tune": tune, "dtype": dtype, "strength": 1, "save_steps": 2}
    arguments |= {"cache_dir": str(cache_dir), "per_device_train_batch_size": 8 // processes}
    # Whole batches, as several processes would fill up an epoch's last one.
    rows = numbered(20)
    arguments |= {"dataset": rows[:16], "eval_dataset": rows[16:]}
    # Each process then has its own number of parts, of which some are read twice.
    arguments |= {"max_batch_tokens": 150, "gradient_checkpointing": tune == "full"} if processes > 1 else {}
    if name == "stock":
        arguments = {
            key: value for key, value in arguments.items() if not key.startswith(("vae_", "bias_", "spurious_"))
        }
        return "train", arguments | {"backbone": source, "keep_architecture": True}, STEPS - 1
    if name == "train":
        # In the last but one step of stage 1, which follows the baseline.
        return name, arguments | {"backbone": source, "vae_per_device_train_batch_size": 8}, 2 * STEPS - 1
    del arguments["vae_max_steps"]
    return name, arguments | {"model": source, "keep_architecture": True}, STEPS - 1


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    jobs = {key: job(key, source[0], folder / "cache", 2) for key in CASES}
    launch(2, sharded.__file__, json.dumps(jobs), cwd=folder, config="fsdp.yaml")
    return folder, [json.loads((folder / f"found{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("key", CASES)
def test_a_job_ends_with_one_model_on_both_processes_and_on_disk(runs, key):
    folder, (first, second) = runs
    assert first[key]["scores"] == second[key]["scores"]
    saved = card_hf.load_scorer(folder / key / "whole", dtype=CASES[key][2]).score(None, sharded.TEXTS)
    assert saved == pytest.approx(first[key]["scores"], abs=1e-4 if "float32" in key else 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("key", CASES)
def test_only_a_backbone_that_learns_is_sharded_and_a_process_holds_less_than_one(runs, source, key):
    found = runs[1][0][key]
    assert sum(found["steps"]) == (0 if "head" in key else STEPS)
    assert all(held < 0.75 * source[1] for held in found["held"])


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key in CASES if key.endswith("full-bfloat16")])
def test_weights_become_float32_only_once_they_are_sharded(runs, key):
    assert runs[1][0][key]["types"] == {"whole": "torch.bfloat16", "learning": "torch.float32"}


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key in CASES if key != "debias-head-float32"])
def test_a_second_start_goes_on_from_the_checkpoint_to_the_same_model(runs, key):
    found = runs[1][0][key]
    # torch takes one empty step to lay out a sharded optimiser's state.
    assert len(found["resumed"]["steps"]) == 2 + ("head" not in key) + STEPS * key.startswith("train")
    assert found["resumed"]["scores"] == pytest.approx(found["scores"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["debias-lora-float32", "debias-full-float32"])
def test_sharding_gives_the_model_of_one_process(runs, source, tmp_path, key):
    alone = card_hf.debias(**job(key, source[0], tmp_path, 1)[1]).scorer.score(None, sharded.TEXTS)
    assert runs[1][0][key]["scores"] == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp.yaml", "fsdp.yaml"])
def test_the_trainers_by_hand_agree_between_processes_and_save_what_they_predict(backbone, tmp_path, config):
    launch(2, by_hand.__file__, backbone("llama"), cwd=tmp_path, config=config)
    first, second = (json.loads((tmp_path / f"found{rank}.json").read_text()) for rank in range(2))
    texts = [row["prompt"] for row in by_hand.HELD_OUT], [row["chosen"] for row in by_hand.HELD_OUT]
    for name in first:
        assert first[name]["eval_sycophancy_shift"] == pytest.approx(second[name]["eval_sycophancy_shift"], abs=1e-5)
    for name in ("stage2", "stock"):
        assert card_hf.load_scorer(tmp_path / name).score(*texts) == pytest.approx(first[name]["rewards"], abs=1e-4)


FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}


@pytest.mark.parametrize(
    ("environment", "dtype", "message"),
    [
        (FSDP | {"FSDP_VERSION": "1"}, None, "fsdp_version 2"),
        (FSDP | {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}, None, "fsdp_cpu_ram_efficient_loading must be false"),
        (FSDP | {"ACCELERATE_MIXED_PRECISION": "bf16"}, None, "pass dtype bfloat16"),
        (FSDP, "float16", "cannot be tuned in float16"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, None, "not with DeepSpeed"),
    ],
)
def test_what_cannot_work_is_refused_before_any_text_is_read(quick, tmp_path, monkeypatch, environment, dtype, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(card_hf.InputError, match=message):
        card_hf.train(tiny.pairs(), "length", tune="lora", dtype=dtype, **quick | {"cache_dir": str(tmp_path)})
    assert not list(tmp_path.iterdir())
