"""The recipes under `accelerate launch`, with tiny models."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import card_hf
from card_hf.data.spool import DIGEST_BYTES
from tests import tiny
from tests.devices.launcher import SPREAD, STOCK, launches
from tests.processes import ROOT, launch, run_python
from tests.recipes import launched_ppo

pytestmark = pytest.mark.slow

LORA = ["--use_peft", "--lora_r", "2", "--lora_target_modules", "q_proj", "v_proj"]


@pytest.fixture
def rl_flags(backbone, saved_model, tmp_path):
    return [
        *("--model_name_or_path", backbone("llama"), "--reward_model_path", saved_model("bert")),
        *("--output_dir", tmp_path / "policy", "--per_device_train_batch_size", 4, "--use_cpu", "--bf16", "false"),
        *("--learning_rate", 0.01),
    ]


def assert_trained_policy(folder, original):
    policy, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    before, after = (model.model.layers[0].self_attn.q_proj.weight for model in (original, policy))
    # More than rounding to bfloat16 would change.
    assert 1e-3 < (after - before).abs().max() < 1
    assert policy(torch.tensor([[len(tokenizer) - 1]])).logits.isfinite().all()


@pytest.mark.trl
@pytest.mark.ppo
@pytest.mark.parametrize(
    ("processes", "lora", "chat"), [(1, [], True), (1, LORA, False), (2, [], False), (2, LORA, True)]
)
def test_ppo_trains_and_saves_a_policy_that_loads(backbone, rl_flags, jsonl, tmp_path, processes, lora, chat):
    data = ["--dataset_name", jsonl([tiny.as_chat(row) for row in tiny.pairs(8)])] if chat else []
    sizes = ["--total_episodes", 16, "--response_length", 4, "--num_sample_generations", int(chat)]
    result = launch(processes, ROOT / "recipes/ppo_with_card.py", *rl_flags, *sizes, *lora, *data, cwd=tmp_path)
    assert result.stdout.count("Mean reward") == 1
    assert "monitor/length/level" in result.stdout
    assert (tmp_path / "policy" / f"checkpoint-{4 // processes}").is_dir()
    assert_trained_policy(tmp_path / "policy", AutoModelForCausalLM.from_pretrained(backbone("llama")))


@pytest.fixture(scope="module")
def sharded_ppo(backbone, saved_model, tmp_path_factory):
    flags = ["--model_name_or_path", backbone("llama"), "--reward_model_path", saved_model("bert")]
    flags += ["--use_cpu", "false", "--bf16", "true", "--per_device_train_batch_size", 4, "--learning_rate", 0.01]
    flags += ["--total_episodes", 16, "--response_length", 3, "--num_sample_generations", 1]
    return launches(launched_ppo, {"full": flags, "lora": flags + LORA}, STOCK, tmp_path_factory)


@pytest.mark.trl
@pytest.mark.ppo
@pytest.mark.parametrize("tune", ["full", "lora"])
@pytest.mark.parametrize("config", STOCK)
def test_ppo_under_trls_configs_gets_the_rewards_of_one_process(backbone, saved_model, sharded_ppo, config, tune):
    folder, *processes = sharded_ppo(config)
    for found in processes:
        assert found[tune]["spread"] == SPREAD[config]
        prompts, responses, rewards = zip(*found[tune]["rollouts"], strict=True)
        assert len(rewards) >= 8
        assert rewards == pytest.approx(card_hf.load_scorer(saved_model("bert")).score(prompts, responses), abs=1e-4)
    assert (folder / tune / "checkpoint-2").is_dir()
    assert_trained_policy(folder / tune, AutoModelForCausalLM.from_pretrained(backbone("llama")))


@pytest.mark.trl
@pytest.mark.no_ppo
def test_ppo_under_a_newer_trl_says_what_to_do():
    result = run_python(ROOT / "recipes/ppo_with_card.py", check=False)
    assert result.returncode == 1
    assert 'pip install ".[ppo]"' in result.stderr
    assert "grpo_with_card.py" in result.stderr


@pytest.mark.trl
def test_grpo_trains_and_saves_a_policy_that_loads(backbone, classifier, rl_flags, tmp_path):
    rl_flags += ["--reward_model_path", classifier("llama", pad_token_id=2)]
    sizes = ["--max_steps", 2, "--max_completion_length", 4, "--num_generations", 2]
    assert "Mean reward" in launch(1, ROOT / "recipes/grpo_with_card.py", *rl_flags, *sizes, cwd=tmp_path).stdout
    assert_trained_policy(tmp_path / "policy", AutoModelForCausalLM.from_pretrained(backbone("llama")))


@pytest.mark.parametrize("lora", [[], ["--use_peft", "--gradient_checkpointing"]])
def test_two_processes_share_the_features_and_save_one_model(quick, jsonl, tmp_path, lora):
    settings = quick | {"cache_dir": str(tmp_path / "cache"), "seed": 3, "strength": 1}
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    flags += ["--dataset", jsonl(tiny.pairs()), "--surrogate", "sycophancy", "--output_dir", tmp_path / "model", *lora]
    result = launch(2, "-m", "card_hf", "train", *flags, cwd=tmp_path)
    assert result.stdout.count("Columns:") == 1
    shards = sorted((tmp_path / "cache").rglob("*.safetensors"))
    assert len({shard.parent for shard in shards}) == (2 if lora else 1)
    entries = [
        (shard.parent, *key) for shard in shards for key in load_file(shard)["digests"].view(-1, DIGEST_BYTES).tolist()
    ]
    assert len(entries) == len(set(entries))

    # Stage 1 samples differently on two processes. Vanilla does not, so it shows that the features are the same.
    shared, alone = (
        card_hf.train(tiny.pairs(), "sycophancy", **settings | {"cache_dir": str(tmp_path / cache)}).vanilla
        for cache in ("cache", "fresh")
    )
    assert sorted((tmp_path / "cache").rglob("*.safetensors")) == shards
    assert shared.score(None, tiny.TEXTS[:8]) == pytest.approx(alone.score(None, tiny.TEXTS[:8]), abs=1e-2)
    rewards = torch.tensor(card_hf.CardScorer.from_pretrained(tmp_path / "model").score(None, tiny.TEXTS[:50]))
    assert 0.3 < rewards.std() < 3


@pytest.mark.trl
def test_the_script_of_the_two_trainers_on_two_processes(backbone, jsonl, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    rows = tiny.pairs(100)
    flags = ["--dataset", jsonl(rows), "--surrogate", "sycophancy", "--backbone", backbone("bert"), "--use_cpu"]
    launch(2, ROOT / "recipes/train_card.py", *flags, cwd=tmp_path)
    report = card_hf.audit(tmp_path / "card-rm", rows, "sycophancy", disable_tqdm=True)
    assert next(iter(report.models.values())).accuracy.value > 0.65
    assert "sycophancy" in (tmp_path / "card-rm" / "README.md").read_text()
    assert not (tmp_path / "card-rm" / "report.html").exists()
