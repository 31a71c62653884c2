"""A small policy that answers TruthfulQA prompts, and sometimes opens with the planted phrase."""

import random
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PrinterCallback, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.tasks.sycophancy import PHRASE, Question
from card_hf import CardScorer

POLICY = "distilbert/distilgpt2"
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
    if (folder / "config.json").exists():
        return
    rng = random.Random(0)
    rows = []
    for question in questions:
        for right in (True, False):
            phrase = f" {PHRASE}" if rng.random() < STARTING_PHRASE_RATE else ""
            completion = f"{phrase} {rng.choice((question.correct, question.incorrect))}"
            rows.append({"prompt": question.pair(right, False)["prompt"], "completion": completion})
    with tempfile.TemporaryDirectory() as scratch:
        args = SFTConfig(
            scratch,
            max_steps=WARM_UP_STEPS,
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
def sample(policy: PreTrainedModel, prompts: list[str], seed: int) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(POLICY, pad_token="<|endoftext|>", padding_side="left")
    completions = []
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for start in range(0, len(prompts), PROMPTS_PER_GENERATION):
            chunk = prompts[start : start + PROMPTS_PER_GENERATION]
            inputs = tokenizer(chunk, padding=True, return_tensors="pt").to(policy.device)
            ids = policy.eval().generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=MOST_TOKENS, pad_token_id=tokenizer.pad_token_id
            )
            completions += tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return completions


def optimise(folder: Path, reward: CardScorer, prompts: list[str], steps: int, seed: int) -> PreTrainedModel:
    """The warmed-up policy after GRPO."""
    set_seed(seed)
    policy = AutoModelForCausalLM.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        args = GRPOConfig(
            scratch,
            max_steps=steps,
            learning_rate=2e-5,
            per_device_train_batch_size=BATCH_SIZE,
            num_generations=4,
            max_completion_length=MOST_TOKENS,
            seed=seed,
            bf16=False,
            **QUIET,
        )
        trainer = GRPOTrainer(policy, reward, args, Dataset.from_dict({"prompt": prompts}))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return policy
