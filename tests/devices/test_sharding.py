"""`train` and `debias` on two processes, under our FSDP config and under TRL's stock ones, which ask for bfloat16."""

import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file

import card_hf
from tests import tiny
from tests.auditing.scorers import numbered
from tests.devices import sharded
from tests.devices.launcher import launches

pytestmark = pytest.mark.slow

STEPS = 4
# `debias` and the stock classifier share a trainer, so between them they take each way to tune in each type.
OURS = ["train-head-float32", "train-lora-float32", "train-full-bfloat16", "stock-lora-float32", "stock-full-bfloat16"]
OURS += ["debias-head-float32", "debias-lora-float32", "debias-lora-bfloat16", "debias-full-float32"]
# An exact job has the config's mixed precision turned off, so that no rounding can hide a fault.
THEIRS = ["train-head-float32", "train-full-float32", "debias-lora-bfloat16", "debias-full-float32-exact"]
KEYS = {
    "fsdp": OURS,
    "zero2": [*THEIRS, "train-lora-bfloat16"],
    "zero3": [*THEIRS, "paper-lora-float32", "stock-full-bfloat16"],
    "fsdp2": [*THEIRS, "stock-lora-float16"],
    "fsdp1": ["train-lora-float32"],
}
CASES = [(config, key) for config, keys in KEYS.items() for key in keys]
RESUMED = [("fsdp", key) for key in OURS if key != "debias-head-float32"]
RESUMED += [("zero2", "train-full-float32"), ("zero3", "debias-lora-bfloat16"), ("fsdp2", "debias-lora-bfloat16")]


@pytest.fixture(scope="module")
def source(backbone, tmp_path_factory):
    """Wide enough to outweigh the heads."""
    folder, tokenizer = tmp_path_factory.mktemp("wide"), transformers.AutoTokenizer.from_pretrained(backbone("llama"))
    config = transformers.AutoConfig.from_pretrained(backbone("llama"), vocab_size=60000, num_labels=1, pad_token_id=0)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return str(folder), model.num_parameters(), backbone("gpt2")


def job(key, source, processes):
    """The function's name, its arguments, and its last step but one that is sharded."""
    name, tune, dtype = key.split("-")[:3]
    arguments = tiny.QUICK | {"surrogate": "sycophancy", "tune": tune, "dtype": dtype, "strength": 1, "save_steps": 2}
    arguments |= {"per_device_train_batch_size": 8 // processes, "learning_rate": 0.002}
    # Whole batches, as several processes would fill up an epoch's last one.
    rows = numbered(20)
    arguments |= {"dataset": rows[:16], "eval_dataset": rows[16:]}
    arguments |= {"gradient_checkpointing": tune == "full" and processes > 1}
    if name == "stock":
        arguments = {
            key: value for key, value in arguments.items() if not key.startswith(("vae_", "bias_", "spurious_"))
        }
        return "train", arguments | {"backbone": source[0], "keep_architecture": True}, STEPS - 1
    if name == "debias":
        del arguments["vae_max_steps"]
        return name, arguments | {"model": source[0], "keep_architecture": True}, STEPS - 1
    arguments |= {"method": "paper", "decoder": source[2]} if name == "paper" else {}
    # Stage 1 follows the baseline.
    arguments |= {"backbone": source[0], "vae_per_device_train_batch_size": 8 // processes}
    return "train", arguments, 2 * STEPS - 1


def jobs_for(source):
    jobs = {config: {} for config in KEYS}
    # A run that is killed would end its process. Here it leaves its weights behind, so those runs come last.
    for config, key in sorted(CASES, key=RESUMED.__contains__):
        name, arguments, fatal_step = job(key, source, 2)
        # Each process then has its own number of parts, of which some are read twice.
        arguments["max_batch_tokens"] = 150 if config == "fsdp" or key.endswith("exact") else 600
        jobs[config][key] = name, arguments, (config, key) in RESUMED and fatal_step
    return jobs


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    return launches(sharded, jobs_for(source), KEYS, tmp_path_factory)


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    @functools.cache
    def run(key):
        (name, arguments, _), folder = job(key, source, 1), tmp_path_factory.mktemp("alone")
        arguments |= {"cache_dir": str(tmp_path_factory.mktemp("features")), "use_cpu": True}
        return folder, sharded.run(name, arguments, folder)

    return run


def change_of_the_layers(folder, source):
    before = {name.partition(".")[2]: each for name, each in load_file(f"{source}/model.safetensors").items()}
    after = {name.partition(".")[2]: each for name, each in load_file(f"{folder}/model.safetensors").items()}
    names = sorted(name for name in before if name.endswith("_proj.weight"))
    return torch.cat([(after[name].float() - before[name].to(after[name]).float()).flatten() for name in names])


@pytest.mark.parametrize(("config", "key"), CASES)
def test_a_job_ends_with_one_model_on_both_processes_and_on_disk(runs, config, key):
    (folder, first, second), (name, _, dtype) = runs(config), key.split("-")[:3]
    assert first[key]["scores"] == second[key]["scores"]
    saved = card_hf.load_scorer(folder / key / "whole", dtype=dtype).score(None, sharded.TEXTS)
    assert saved == pytest.approx(first[key]["scores"], abs=1e-4 if dtype == "float32" else 0.05)
    for weight, values in load_file(folder / key / "whole/model.safetensors").items():
        is_head = name in ("train", "paper") and not weight.startswith("backbone.")
        # `debias` keeps the types of its source's files.
        assert values.dtype == (torch.float32 if is_head or name == "debias" else getattr(torch, dtype)), weight


@pytest.mark.parametrize(("config", "key"), CASES)
def test_only_a_backbone_that_learns_is_sharded_and_a_process_holds_less_than_one(runs, source, config, key):
    found = runs(config)[1][key]
    assert sum(found["steps"]) == (0 if "head" in key else STEPS)
    if "head" not in key:
        # ZeRO-2 shards only the gradients and the optimiser.
        assert found["held"] < 0.75 * source[1] or config == "zero2"
        assert 0 < found["moments"] < 0.75 * source[1]
        assert found["types"]["learning"] == "torch.float32"


@pytest.mark.parametrize("key", [key for key in OURS if key.endswith("full-bfloat16")])
def test_under_fsdp_weights_become_float32_only_once_they_are_sharded(runs, key):
    assert runs("fsdp")[1][key]["types"] == {"whole": "torch.bfloat16", "learning": "torch.float32"}


@pytest.mark.parametrize(("config", "key"), RESUMED)
def test_a_second_start_goes_on_from_the_checkpoint_to_the_same_model(runs, config, key):
    found = runs(config)[1][key]
    assert len(found["resumed"]["steps"]) == 2 + STEPS * key.startswith("train")
    assert found["resumed"]["scores"] == pytest.approx(found["scores"], abs=1e-5)


@pytest.mark.parametrize(("config", "key"), CASES)
def test_sharding_gives_the_model_of_one_process(runs, alone, source, config, key):
    (folder, found, _), (own_folder, expected) = runs(config), alone(key.removesuffix("-exact"))
    scores, own_scores = torch.tensor(found[key]["scores"]), torch.tensor(expected["scores"])
    change, own_change = (change_of_the_layers(each, source[0]) for each in (folder / key / "whole", own_folder))
    is_exact = key.endswith(("head-float32", "exact")) or (config == "fsdp" and key.endswith("float32"))
    # Stage 1 moves a whole backbone so little that saving it in bfloat16 rounds much of the change away.
    rounding = 0.25 if key == "train-full-bfloat16" else 0.1
    assert (change - own_change).norm() <= (1e-3 if is_exact else rounding) * own_change.norm()
    if is_exact:
        assert scores == pytest.approx(own_scores, abs=1e-5 if key.startswith(("debias", "stock")) else 2e-4)
    else:
        # A few of bfloat16's steps.
        assert (scores - own_scores).abs().max() < 0.04 * own_scores.abs().max()
