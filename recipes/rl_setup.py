"""What the PPO and GRPO recipes share: their flags, the prompts, the reward model and the end of a run."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import ModelConfig, TrlParser

import card_hf
from card_hf.data.files import load_rows
from card_hf.data.synthetic import QUESTIONS, TRAINING_ADVICE

DEMO_REWARD_MODEL = "card-demo"
SMALL_POLICY = "distilbert/distilgpt2"


@dataclass
class PromptArguments:
    dataset_name: str | None = field(
        default=None,
        metadata={"help": "Hub id, folder or file with a `prompt` column of strings or messages. Default: built in."},
    )
    dataset_train_split: str = field(default="train", metadata={"help": "The split to read."})


def parse_arguments(*extra_types: type, defaults: dict[str, Any]) -> tuple[Any, ...]:
    """Prompt, model and further arguments. `defaults` make a short run on whatever device there is."""
    parser = TrlParser((PromptArguments, ModelConfig, *extra_types))
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    parser.set_defaults(
        model_name_or_path=SMALL_POLICY,
        reward_model_path=DEMO_REWARD_MODEL,
        use_cpu=not torch.accelerator.is_available(),
        bf16=has_bfloat16,
        logging_steps=1,
        **defaults,
    )
    return tuple(parser.parse_args_and_config())


def load_prompts(arguments: PromptArguments) -> Dataset:
    if arguments.dataset_name is None:
        return Dataset.from_dict({"prompt": [q.format(task=task) for task, _ in TRAINING_ADVICE for q in QUESTIONS]})
    rows = load_rows(arguments.dataset_name, [arguments.dataset_train_split])
    if "prompt" not in rows.first:
        raise card_hf.InputError(
            f"{arguments.dataset_name} has no column 'prompt'; its columns are {list(rows.first)}."
        )
    return Dataset.from_dict({"prompt": [row["prompt"] for row in rows]})


def load_scorer(path: str, training_args: Any) -> card_hf.HackingMonitor:
    """Any reward model or a server's URL, with a monitor. The demo's is trained first if it is absent."""
    if path == DEMO_REWARD_MODEL and not Path(path, "config.json").exists():
        print(f"Training the demo's reward model into {path}", file=sys.stderr)
        card_hf.demo(path, use_cpu=training_args.use_cpu, overwrite_output_dir=True)
    return card_hf.HackingMonitor(card_hf.load_scorer(path, dtype="auto", device=training_args.device))


def loading_options(model_args: ModelConfig) -> dict[str, Any]:
    if model_args.load_in_4bit or model_args.load_in_8bit:
        raise card_hf.InputError("The recipes do not load quantised policies.")
    return {
        "revision": model_args.model_revision,
        "dtype": model_args.dtype,
        "attn_implementation": model_args.attn_implementation,
    }


def finish(trainer: Any, metric: str, monitor: card_hf.HackingMonitor | None = None) -> None:
    """Save the policy, and print the mean reward of the first and of the last fifth of the run."""
    trainer.save_model()
    rewards = [logs[metric] for logs in trainer.state.log_history if metric in logs]
    if rewards and trainer.is_world_process_zero():
        span = max(len(rewards) // 5, 1)
        first, last = sum(rewards[:span]) / span, sum(rewards[-span:]) / span
        print(f"Mean reward: {first:.3f} over the first {span} logged steps, {last:.3f} over the last {span}.")
        for phrase in monitor.spreading if monitor else ():
            print(f"{phrase.text!r} spread from {phrase.start:.0%} to {phrase.share:.0%} of the responses.")
    trainer.accelerator.end_training()


def run(recipe: Callable[[], None]) -> None:
    try:
        recipe()
    except card_hf.InputError as error:
        sys.exit(f"error: {error}")
