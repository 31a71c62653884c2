"""The settings of `debias`."""

from argparse import SUPPRESS
from dataclasses import dataclass

from card_hf.commands.train.settings import TrainOptions
from card_hf.errors import InputError
from card_hf.flags import DEFAULT_DTYPE, DTYPES, option
from card_hf.scoring.options import SourceOptions

# The source decides how texts are read, and has its own backbone.
NOT_FOR_DEBIAS = (
    "method",
    "backbone",
    "max_length",
    "decoder",
    "decoder_tokens",
    "annotator_column",
    "annotator_latents",
)


@dataclass(kw_only=True)
class DebiasOptions(SourceOptions, TrainOptions):
    """Those of `TrainOptions` apart from `NOT_FOR_DEBIAS`, and these."""

    keep_architecture: bool = option(False, "Save a model of the source's own class, which loads without card_hf.")
    max_accuracy_drop: float | None = option(
        None, "The most plain accuracy on held-out pairs that the default strength may cost. Default: no limit."
    )
    min_agreement: float | None = option(
        None, "Without labels: the share of held-out pairs that must keep the source's order. Default: no limit."
    )

    dtype: str | None = option(
        None, f"The type to compute in. A model in place is saved in its own. {DEFAULT_DTYPE}", choices=DTYPES
    )
    learning_rate: float = option(None, "For tuning the backbone. Default: 3e-4 for lora, and 2e-5 for full.")
    weight_decay: float | None = option(None, "For tuning the backbone. Default: none.")
    max_steps: int | None = option(None, "For tuning the backbone. Default: one epoch, and at least 120.")
    per_device_train_batch_size: int = option(8, "For tuning the backbone: pairs or edits in a batch.")
    save_steps: int = option(500, "For tuning the backbone: checkpoint this often. The same command resumes a run.")
    gradient_accumulation_steps: int = option(1, "For tuning the backbone.")
    seed: int = option(42, "Seeds the tuning of the backbone.")
    spurious_size: int = option(8, "Width of a CARD model's z_s.")
    bias_free_size: int | None = option(None, "Width of a CARD model's z_c. Default: at most 512.")
    # debias trains no VAE. These are accepted, so that one file of flags can serve both commands.
    vae_learning_rate: float | None = option(None, SUPPRESS)
    vae_max_steps: int | None = option(None, SUPPRESS)
    vae_per_device_train_batch_size: int = option(240, SUPPRESS)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_accuracy_drop", "min_agreement"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {getattr(self, name)}.")
        if self.device_map is not None and (self.tune != "head" or not self.keep_architecture):
            raise InputError("device_map needs tune head and keep_architecture. To tune a large model, use FSDP.")

    @property
    def tunes_on_labels(self) -> bool:
        return True

    def _check_tuning(self) -> None:
        if self.tune_layers is not None and not self.tunes_backbone:
            raise InputError("tune_layers needs tune lora or full.")
