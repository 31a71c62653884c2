"""How a command runs a trainer: its arguments, its folder, its progress bar, and where it resumes."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from trl import RewardConfig

from card_hf.errors import needing_memory, writing
from card_hf.flags import note
from card_hf.model.backbones import loading_whole
from card_hf.model.modeling_card import CardPreTrainedModel
from card_hf.training.arguments import TUNING, WARMUP_SHARE
from card_hf.training.base_trainer import CardTrainer
from card_hf.training.options import TrainingOptions
from card_hf.training.parts import recomputes_layers
from card_hf.training.precision import scales_loss
from card_hf.training.publishing import UNPUBLISHED
from card_hf.training.resuming import Seals, identity_of, step_of
from card_hf.training.sharding import sharding_of

RUNS = f"{UNPUBLISHED}/runs"
LOGGED_SHARE = 1 / 30
# A run that is quick to save ends with the weights that had the lowest validation loss.
KEEPING_THE_BEST = {
    "eval_strategy": "steps",
    "save_strategy": "steps",
    "eval_steps": LOGGED_SHARE,
    "save_steps": LOGGED_SHARE,
    "per_device_eval_batch_size": 4096,
    "load_best_model_at_end": True,
}
SHOWN_TERMS = ("reconstruction", "hsic", "twin", "votes", "bradley_terry", "no_better", "squared_error")
LIGHTER_TRAINING = (
    "Lower --max_batch_tokens, or pass --gradient_checkpointing, --dtype bfloat16, --tune lora or --tune_layers. "
    "A config for FSDP or DeepSpeed, such as recipes/accelerate_configs/fsdp.yaml, spreads the weights over devices."
)


@dataclass
class Runs:
    """The runs of one command. `notes` says which earlier work they resumed or discarded."""

    options: TrainingOptions
    directory: Path | None = None  # the command's output_dir
    notes: list[str] = field(default_factory=list)
    suffix: str = ""  # of the stages' names, so that a second pass has checkpoints of its own

    @contextmanager
    def stage(self, name: str, backbone: PreTrainedModel | None = None) -> Iterator[dict[str, Any]]:
        """The `TrainingArguments` that all stages share, and those for a `backbone` that learns."""
        options, name = self.options, name + self.suffix
        with tempfile.TemporaryDirectory() as scratch, loading_whole():
            folder = self.directory / RUNS if self.directory else Path(broadcast_object_list([scratch])[0])
            yield {
                "output_dir": str(folder / name.replace(" ", "-")),
                "run_name": name,
                "seed": options.seed,
                "use_cpu": options.use_cpu,
                "report_to": options.report_to or "none",
                "disable_tqdm": options.disable_tqdm,
                "gradient_accumulation_steps": options.gradient_accumulation_steps,
                "logging_steps": LOGGED_SHARE,
                "save_strategy": "steps" if self.directory else "no",
                "save_steps": options.save_steps,
                "save_total_limit": 2,
                # The pooling may skip a backbone's last layers or its other towers.
                "ddp_find_unused_parameters": backbone is not None,
                "fp16": backbone is not None and scales_loss(backbone.dtype, PartialState().device),
                "activation_checkpointing": bool(
                    backbone and recomputes_layers(backbone, options.gradient_checkpointing)
                ),
            }
            PartialState().wait_for_everyone()

    def reward_config(self, shared: dict[str, Any], pairs: int, **more: Any) -> RewardConfig:
        """For a backbone that learns from `pairs` pairs."""
        options, (rate, batch_size) = self.options, self.options.pace(self.options.tune)
        return RewardConfig(
            **shared | more,
            learning_rate=rate,
            per_device_train_batch_size=batch_size,
            max_steps=options.max_steps or TUNING.steps(pairs, batch_size, options.gradient_accumulation_steps),
            weight_decay=options.weight_decay or 0.0,
            warmup_steps=WARMUP_SHARE,
            bf16=False,
        )

    def run(self, trainer: CardTrainer) -> Any:
        """Train, or go on from where a run on the same inputs stopped, and return the model whole."""
        trainer.max_batch_tokens = self.options.max_batch_tokens
        trainer.ends_whole = True
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(ProgressBar())
        is_frozen = isinstance(trainer.model, CardPreTrainedModel) and trainer.learning_backbone() is None
        with (
            _without_backbone(trainer.model) if is_frozen else nullcontext(),
            writing(trainer.args.output_dir),
            needing_memory("while training", LIGHTER_TRAINING),
        ):
            trainer.train(resume_from_checkpoint=self._checkpoint_for(trainer) if self.directory else None)
        if trainer.optimizer is not None:
            # Twice the size of the weights that learnt.
            trainer.optimizer.state.clear()
        model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        if trainer.args.activation_checkpointing:
            model.activation_checkpointing_disable()
        return model.to(trainer.args.device).eval()

    def remove_checkpoints(self) -> None:
        """Once the model is saved. Trackers' logs stay."""
        if self.directory is None or not PartialState().is_main_process:
            return
        for stage in list(self.directory.glob(f"{RUNS}/*")):
            for checkpoint in stage.glob("checkpoint-*"):
                shutil.rmtree(checkpoint)
            (stage / "README.md").unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs(stage)

    def _checkpoint_for(self, trainer: CardTrainer) -> str | None:
        args, last = trainer.args, None
        seals = Seals(Path(args.output_dir), "")
        trainer.add_callback(seals)
        if trainer.is_world_process_zero():
            layout = args.world_size, bool(trainer.learning_backbone() and trainer.may_shard) and sharding_of(args)
            rows = getattr(trainer, "rows", trainer.train_dataset), trainer.eval_dataset
            seals.identity = identity_of(self.options, args.to_dict(), layout, trainer.model, rows)
            last, has_discarded = seals.last()
            if last is not None:
                self._say(f"Resumed {args.run_name} from step {step_of(last)} of an interrupted run.")
            elif has_discarded:
                self._say(f"Discarded an interrupted run's {args.run_name}: its inputs differ, or it was cut short.")
        found: str | None = broadcast_object_list([last and str(last)])[0]
        return found

    def _say(self, sentence: str) -> None:
        self.notes.append(sentence)
        note(sentence)


class ProgressBar(TrainerCallback):
    """One bar on stderr. The stock callbacks print their logs to stdout, which is for results."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        hidden = args.disable_tqdm or not state.is_world_process_zero
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc=args.run_name, disable=hidden)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.update(state.global_step <= state.max_steps)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if terms := {name: value for name, value in kwargs["logs"].items() if name in SHOWN_TERMS}:
            self.bar.set_postfix(terms, refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.close()


@contextmanager
def _without_backbone(model: CardPreTrainedModel) -> Iterator[None]:
    """A frozen backbone's features are cached, so it stays out of the checkpoints and out of DDP."""
    backbone, config = model.backbone, model.config.text_config
    model.backbone = model.config.text_config = None
    try:
        yield
    finally:
        model.backbone, model.config.text_config = backbone, config
