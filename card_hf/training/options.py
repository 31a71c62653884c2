"""The settings of training that `train` and `debias` share. `--help` reads them, so they need no torch."""

from dataclasses import dataclass, fields

from card_hf.errors import InputError
from card_hf.flags import HARDWARE, MAX_BATCH_TOKENS, SAVING, TRAINING, USUAL, option

TUNABLE = ("head", "lora", "full")
# By what learns from the labels: the learning rate, and the pairs in a batch.
DEFAULT_STEPS = {"head": (1e-3, 128), "lora": (3e-4, 8), "full": (2e-5, 8)}
# A rerun may change these and still resume. Any other setting is part of a run's identity.
INCIDENTAL = (
    *("output_dir", "overwrite_output_dir", "push_to_hub", "hub_model_id", "hub_private_repo", "cache_dir"),
    *("disable_tqdm", "report_to", "save_steps", "ddp_timeout", "max_batch_tokens", "to_label"),
    # What these name counts by its content.
    *("model", "dataset", "eval_dataset", "unlabeled", "rewrites", "surrogate", "trusted"),
)


@dataclass(kw_only=True)
class TrainingOptions:
    tune: str = option(
        "head", "What learns: the head alone, the backbone too by LoRA (saved merged), or all.", USUAL, choices=TUNABLE
    )
    strength: float | None = option(
        None, "From 0 (no debiasing) to 1 (full). Default: the highest that does no real damage.", USUAL
    )
    learning_rate: float | None = option(
        None,
        "Default: 1e-3 for a head. For a backbone that learns from labels, 3e-4 with lora and else 2e-5.",
        TRAINING,
    )
    weight_decay: float | None = option(
        None, "Default: 1.5 / (learning rate * steps) for a head, and none for a backbone.", TRAINING
    )
    max_steps: int | None = option(
        None, "Default: three epochs and at least 300 for a head, and one and at least 120 for a backbone.", TRAINING
    )
    per_device_train_batch_size: int | None = option(
        None, "Pairs in a batch. Default: 128 for a head, and 8 for a backbone.", TRAINING
    )
    gradient_accumulation_steps: int = option(1, "It does not enlarge HSIC's sample.", TRAINING)
    gradient_checkpointing: bool | None = option(
        None, "Recompute the activations of a backbone that learns. Default: from a billion parameters on.", TRAINING
    )
    tune_layers: int | None = option(None, "With tune lora or full: how many top layers learn. Default: all.", TRAINING)
    use_peft: bool = option(False, "The same as tune lora.", TRAINING)
    lora_r: int = option(8, "LoRA's rank.", TRAINING)
    lora_alpha: int = option(16, "LoRA's scale.", TRAINING)
    lora_target_modules: list[str] = option([], "Modules that get LoRA. Default: all linear layers.", TRAINING)
    seed: int = option(42, "Seeds training.", TRAINING)
    save_steps: int = option(500, "Checkpoint this often. The same command resumes an interrupted run.", TRAINING)
    report_to: list[str] = option([], "Trackers, such as tensorboard.", TRAINING)
    disable_tqdm: bool = option(False, "Show no progress bars for training.", TRAINING)

    max_batch_tokens: int | None = option(None, MAX_BATCH_TOKENS, HARDWARE)
    use_cpu: bool = option(False, "Train on the CPU even where there is an accelerator.", HARDWARE)
    ddp_timeout: int = option(1800, "Seconds that a process waits for the others before it gives up.", HARDWARE)
    cache_dir: str | None = option(None, "Folder of the feature cache. Default: card_hf under HF_HOME.", HARDWARE)

    overwrite_output_dir: bool = option(False, "Replace a model that is already in output_dir.", SAVING)
    push_to_hub: bool = option(False, "Upload the finished model.", SAVING)
    hub_model_id: str | None = option(None, "The repository to push to. Default: output_dir's name.", SAVING)
    hub_private_repo: bool | None = option(None, "That repository must be private, or is created so.", SAVING)

    def check_training(self) -> None:
        if self.tune not in TUNABLE:
            raise InputError(f"Unknown tune {self.tune!r}; choose from {', '.join(TUNABLE)}.")
        if self.use_peft and self.tune == "full":
            raise InputError("use_peft means tune lora, so it cannot go with tune full.")
        self.tune, self.use_peft = "lora" if self.use_peft else self.tune, False
        if self.tune_layers is not None and not self.tunes_backbone:
            raise InputError("tune_layers needs tune lora or full.")
        if self.strength is not None and not 0 <= self.strength <= 1:
            raise InputError(f"strength must be between 0 and 1, not {self.strength}.")
        if self.weight_decay is not None and not self.weight_decay >= 0:
            raise InputError(f"weight_decay must not be negative, but is {self.weight_decay}.")
        for each in fields(self):
            is_count = each.type in (int, int | None) and not each.name.endswith(("seed", "budget"))
            value = getattr(self, each.name)
            if (is_count or each.name.endswith("learning_rate")) and value is not None and not value > 0:
                raise InputError(f"{each.name} must be positive, not {value}.")
        self.lora_target_modules = _as_list(self.lora_target_modules)
        self.report_to = [name for name in _as_list(self.report_to) if name != "none"]

    @property
    def tunes_backbone(self) -> bool:
        return self.tune != "head"

    def pace(self, learner: str) -> tuple[float, int]:
        """The learning rate and the batch size for one of `TUNABLE`."""
        rate, batch_size = DEFAULT_STEPS[learner]
        return self.learning_rate or rate, self.per_device_train_batch_size or batch_size


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []
