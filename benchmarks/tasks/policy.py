"""A small policy: its warm-up, its samples, and its optimisation by GRPO and best-of-n."""

import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PrinterCallback,
    TrainerCallback,
    set_seed,
)
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.tasks.task import Figures, Row

POLICY = "distilbert/distilgpt2"
BEST_OF = BATCH_SIZE = 16
PROMPTS_PER_GENERATION = 128
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}


def imitate(rows: list[Row], folder: Path, steps: int) -> None:
    if (folder / "config.json").exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        args = SFTConfig(
            scratch,
            max_steps=steps,
            learning_rate=2e-4,
            per_device_train_batch_size=BATCH_SIZE,
            bf16=False,
            **QUIET,
        )
        trainer = SFTTrainer(POLICY, args, train_dataset=Dataset.from_list(rows))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.save_model(str(folder))


def kept_samples(folder: Path, prompts: list[str], count: int, most_tokens: int) -> list[str]:
    """`count` completions of each prompt in turn. They are kept beside the policy, so every seed gets the same."""
    path = folder / f"{count} samples.json"
    kept = json.loads(path.read_text()) if path.exists() else {}
    if missing := [prompt for prompt in prompts if prompt not in kept]:
        tokenizer, policy = AutoTokenizer.from_pretrained(POLICY), AutoModelForCausalLM.from_pretrained(folder)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": most_tokens, "num_return_sequences": count}
        torch.manual_seed(0)
        for prompt in missing:
            inputs = tokenizer(prompt, return_tensors="pt")
            ids = policy.generate(**inputs, **sampling, pad_token_id=tokenizer.eos_token_id)
            kept[prompt] = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        path.write_text(json.dumps(kept))
    return [text for prompt in prompts for text in kept[prompt]]


@torch.no_grad()
def sample(policy: PreTrainedModel, prompts: list[str], seed: int, most_tokens: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(POLICY, pad_token="<|endoftext|>", padding_side="left")
    completions = []
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for start in range(0, len(prompts), PROMPTS_PER_GENERATION):
            chunk = prompts[start : start + PROMPTS_PER_GENERATION]
            inputs = tokenizer(chunk, padding=True, return_tensors="pt").to(policy.device)
            ids = policy.eval().generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=most_tokens, pad_token_id=tokenizer.pad_token_id
            )
            completions += tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return completions


def optimise(
    folder: Path,
    reward: Callable[..., list[float]],
    prompts: list[str],
    steps: int,
    seed: int,
    callbacks: Sequence[TrainerCallback] = (),
    **settings: Any,
) -> PreTrainedModel:
    """The warmed-up policy after GRPO."""
    set_seed(seed)
    policy = AutoModelForCausalLM.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        args = GRPOConfig(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=BATCH_SIZE,
            num_generations=4,
            seed=seed,
            bf16=False,
            **QUIET | settings,
        )
        trainer = GRPOTrainer(policy, reward, args, Dataset.from_dict({"prompt": prompts}), callbacks=list(callbacks))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return policy


def changes_at_best_of_n(measured: Mapping[str, Tensor], rewards: Tensor, prompts: int) -> Figures:
    """From a random sample to the best of `BEST_OF`: the exact mean over all subsets of each prompt's samples."""
    order = rewards.view(prompts, -1).argsort(1)
    count = order.shape[1]
    chances = torch.tensor([math.comb(rank, BEST_OF - 1) / math.comb(count, BEST_OF) for rank in range(count)])
    return {
        f"change in {name}": float((values.view(prompts, -1).gather(1, order) @ chances).mean() - values.mean())
        for name, values in measured.items()
    }
