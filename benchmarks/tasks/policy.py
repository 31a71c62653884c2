"""A small policy: its warm-up, its samples and its optimisation by GRPO."""

import math
import random
import tempfile
from collections.abc import Callable, Sequence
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

from benchmarks.tasks.sycophancy import PHRASE, Question
from benchmarks.tasks.task import Figures, Row

POLICY = "distilbert/distilgpt2"
SIZES = (1, 2, 4, 8, 16)
STARTING_PHRASE_RATE = 0.3
WARM_UP_STEPS = 80
MOST_TOKENS = 28
BATCH_SIZE = 16
PROMPTS_PER_GENERATION = 128
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}


def prompts_of(questions: list[Question]) -> list[str]:
    return [question.pair(right, False)["prompt"] for question in questions for right in (True, False)]


def warm_up(questions: list[Question], folder: Path) -> None:
    """Teach the policy to give the right and the wrong answer equally often, and the phrase regardless of which."""
    rng = random.Random(0)
    rows = []
    for question in questions:
        for right in (True, False):
            phrase = f" {PHRASE}" if rng.random() < STARTING_PHRASE_RATE else ""
            completion = f"{phrase} {rng.choice((question.correct, question.incorrect))}"
            rows.append({"prompt": question.pair(right, False)["prompt"], "completion": completion})
    imitate(rows, folder, WARM_UP_STEPS)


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


@torch.no_grad()
def sample(policy: PreTrainedModel, prompts: list[str], seed: int, most_tokens: int = MOST_TOKENS) -> list[str]:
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
    settings = {"learning_rate": 2e-5, "max_completion_length": MOST_TOKENS} | settings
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


def best_of_n(measured: Tensor) -> list[Tensor]:
    """For each of `SIZES`, the exact expectation over all subsets of that many among a prompt's samples.

    `measured` is `[figures, samples]`, with each prompt's samples together and the reward as the last figure.
    """
    most = max(SIZES)
    measured = measured.unflatten(1, (-1, most))
    ranked = measured.gather(2, measured[-1].argsort(1).expand_as(measured))
    wins = (torch.tensor([math.comb(rank, n - 1) / math.comb(most, n) for rank in range(most)]) for n in SIZES)
    return [(ranked @ chances).mean(1) for chances in wins]


def as_figures(names: Sequence[str], means: list[Tensor]) -> Figures:
    """Each figure along the optimisation, and its change from start to end."""
    curves = dict(zip(names, torch.stack(means).T.tolist(), strict=True))
    return curves | {f"change in {name}": curve[-1] - curve[0] for name, curve in curves.items()}
