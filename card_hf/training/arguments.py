"""Arguments of the two trainers."""

import copy
import math
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, TypeVar

from transformers import TrainingArguments

from card_hf.flags import check_counts

Arguments = TypeVar("Arguments", bound=TrainingArguments)

# Epochs, and the fewest steps: for a head, and for a backbone that learns from labels.
LENGTH, BACKBONE_LENGTH = (3, 300), (1, 120)
WARMUP_SHARE = 0.07


class Default(float):
    """A value that the user did not choose, so that a trainer may."""


@dataclass
class CardVAETrainingArguments(TrainingArguments):
    """`TrainingArguments` with the weights of stage 1's loss. `CardVAETrainer` gives the formula.

    Both batch sizes are 240, as HSIC sees one batch at a time and gradient accumulation does not enlarge it. On text,
    the learning rate, the warm-up and the length default to those of `card_hf.train`. On tensors the rate is 2e-3.
    """

    learning_rate: float = Default(2e-3)
    warmup_steps: float = Default(0)
    num_train_epochs: float = Default(3)
    per_device_train_batch_size: int = 240
    per_device_eval_batch_size: int = 240

    kl_weight: float = field(default=0.01, metadata={"help": "The paper's beta."})
    hsic_weight: float = field(default=0.3, metadata={"help": "The paper's lambda."})
    twin_weight: float = field(default=1.0, metadata={"help": "Weight of the distance between twins' z_c."})
    normalize_hsic: bool = field(default=True, metadata={"help": "Scale HSIC to the range from 0 to 1."})
    hsic_on_means: bool = field(
        default=True, metadata={"help": "Penalise the posterior means, which scores use, instead of samples."}
    )
    normalize_elbo: bool = field(
        default=True, metadata={"help": "Average reconstruction and KL over their dimensions instead of summing."}
    )
    decoded_batch_size: int | None = field(
        default=None, metadata={"help": "Decode only this many texts of a batch. HSIC still sees all. Default: all."}
    )
    encoder_rate_share: float | None = field(
        default=None, metadata={"help": "The share of the learning rate at which z_c's encoder learns. Default: 1."}
    )

    def __post_init__(self) -> None:
        check_counts(self, "decoded_batch_size")
        for name in ("kl_weight", "hsic_weight", "twin_weight"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must not be negative, but is {getattr(self, name)}.")
        super().__post_init__()


def completed(args: TrainingArguments, kind: type[Arguments], **defaults: Any) -> Arguments:
    """A copy of `args`, with the fields of `kind` that it lacks. `defaults` go before those of `kind`."""
    own: Any = copy.copy(args)
    for each in fields(kind):
        if not hasattr(own, each.name) and each.default is not MISSING:
            setattr(own, each.name, defaults.get(each.name, each.default))
    return own


def without_defaults(args: TrainingArguments) -> None:
    """Make them plain numbers, as torch loads no other class from a checkpoint."""
    for name, value in vars(args).items():
        if isinstance(value, Default):
            setattr(args, name, float(value))


def steps_for(args: TrainingArguments, row_count: int, length: tuple[int, int] = LENGTH) -> int:
    epochs, fewest_steps = length
    rows_per_step = args.per_device_train_batch_size * args.world_size * args.gradient_accumulation_steps
    return max(fewest_steps, epochs * math.ceil(row_count / rows_per_step))
