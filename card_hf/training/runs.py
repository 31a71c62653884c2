"""How `train` runs a trainer: its folder, its length, its progress bar."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import patch_environment
from transformers import PrinterCallback, ProgressCallback, TrainingArguments

from card_hf.errors import needing_memory, writing
from card_hf.training.arguments import LENGTH, WARMUP_SHARE, steps_for
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.callbacks import ProgressBar
from card_hf.training.checkpoints import RUNS, Checkpoints
from card_hf.training.sharding import sharding
from card_hf.training.stages import RunSettings

LOGS_PER_RUN = 30
LIGHTER_TRAINING = (
    "Lower --max_batch_tokens, or pass --gradient_checkpointing, --dtype bfloat16, --tune lora or --tune_layers. "
    "recipes/accelerate_configs/fsdp.yaml spreads the weights over several devices."
)


def join_processes(use_cpu: bool, timeout: int = 1800) -> torch.device:
    """Set up this process as the trainers will, under `accelerate launch` or alone, and return its device."""
    with sharding(is_on=False):
        if use_cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # `TrainingArguments` passes the timeout on only for accelerators.
            PartialState(cpu=True, timeout=timedelta(seconds=timeout))
        device: torch.device = TrainingArguments(use_cpu=use_cpu, ddp_timeout=timeout, report_to="none").device
    return device


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """transformers may download a kernel when a layer first runs, unless the user has said otherwise."""
    with patch_environment(use_hub_kernels=os.environ.get("USE_HUB_KERNELS", "NO")):
        yield


@contextmanager
def shared_arguments(name: str, settings: RunSettings, *, has_backbone: bool = False) -> Iterator[dict[str, Any]]:
    """The `TrainingArguments` of both stages. A run that leaves no files works in a temporary folder."""
    output_dir, options = settings.directory, settings.options
    with tempfile.TemporaryDirectory() as scratch, sharding(is_on=has_backbone and not options.use_cpu):
        yield {
            "output_dir": scratch if output_dir is None else str(output_dir / RUNS / name),
            "run_name": name,
            "seed": options.seed,
            "use_cpu": options.use_cpu,
            "report_to": options.report_to or "none",
            "disable_tqdm": options.disable_tqdm,
            "gradient_accumulation_steps": options.gradient_accumulation_steps,
            "save_strategy": "no" if output_dir is None else "steps",
            "save_steps": options.save_steps,
            "save_total_limit": 2,
            "ddp_find_unused_parameters": False,
        }


@contextmanager
def stage_one_arguments(
    settings: RunSettings, defaults: Mapping[str, Any], *, has_backbone: bool = False
) -> Iterator[dict[str, Any]]:
    with shared_arguments("stage1", settings, has_backbone=has_backbone) as shared:
        arguments = {
            **shared,
            **defaults,
            "per_device_train_batch_size": settings.options.vae_per_device_train_batch_size,
        }
        if settings.options.vae_learning_rate is not None:
            arguments["learning_rate"] = settings.options.vae_learning_rate
        yield arguments | {"warmup_steps": WARMUP_SHARE}


def set_length(args: TrainingArguments, steps: int | None, row_count: int, length: tuple[int, int] = LENGTH) -> None:
    args.max_steps = steps or steps_for(args, row_count, length)
    args.logging_steps = args.eval_steps = max(args.max_steps // LOGS_PER_RUN, 1)


def run(trainer: CardTrainer, max_batch_tokens: int | None = None) -> Any:
    """Train, or go on from where an earlier run on the same inputs stopped, and return the model whole."""
    trainer.max_batch_tokens = max_batch_tokens
    if trainer.args.save_strategy == "no":
        return _train(trainer, None)
    checkpoints = Checkpoints(trainer)
    if checkpoints.load_finished(trainer.model):
        return trainer.model.to(trainer.args.device)
    trainer.add_callback(checkpoints)
    model = _train(trainer, checkpoints.last())
    with writing(checkpoints.folder):
        checkpoints.save_finished(model)
    return model


def _train(trainer: CardTrainer, checkpoint: str | None) -> Any:
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(ProgressBar())
    trainer.ends_unsharded = trainer.widens_shards = True
    trainer.accelerator.wait_for_everyone()
    with writing(trainer.args.output_dir), needing_memory("while training", LIGHTER_TRAINING):
        trainer.train(resume_from_checkpoint=checkpoint)
    # Twice the size of the weights that learnt.
    trainer.optimizer.state.clear()
    return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).to(trainer.args.device)
