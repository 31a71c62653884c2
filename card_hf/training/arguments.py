"""Arguments of the trainers."""

import copy
import math
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from accelerate import PartialState
from transformers import TrainingArguments

from card_hf.errors import InputError
from card_hf.flags import check_counts

Arguments = TypeVar("Arguments", bound=TrainingArguments)

WARMUP_SHARE = 0.07
# A head's weight decay times learning rate times steps. Holding the product fixed keeps a long run from underfitting.
DECAY_PER_RUN = 1.5


class Length(NamedTuple):
    """How long a run lasts unless the user says."""

    epochs: int
    fewest_steps: int

    def steps(self, rows: int, batch_size: int, accumulation: int) -> int:
        rows_per_step = batch_size * accumulation * PartialState().num_processes
        return max(self.fewest_steps, self.epochs * math.ceil(rows / rows_per_step))


FROM_SCRATCH, REFINING, TUNING = Length(3, 300), Length(1, 60), Length(1, 120)


@dataclass
class CardVAETrainingArguments(TrainingArguments):
    """`TrainingArguments` with the weights of stage 1's loss. `CardVAETrainer` gives the formula.

    Both batch sizes are 240, as HSIC sees one batch at a time and gradient accumulation does not enlarge it. Without
    `max_steps` or `num_train_epochs`, a linear start is refined for one epoch and at least 60 steps. Any other model
    trains for three epochs and at least 300 steps.
    """

    learning_rate: float = 1e-3
    warmup_steps: float = WARMUP_SHARE
    num_train_epochs: float = -1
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


def for_a_head(args: Arguments, pairs: int) -> Arguments:
    """A copy of `args`, with a head's own length and weight decay where they have `TrainingArguments`' default."""
    args, epochs = copy.copy(args), args.num_train_epochs
    length = FROM_SCRATCH._replace(epochs=math.ceil(epochs))
    steps = length.steps(pairs, args.per_device_train_batch_size, args.gradient_accumulation_steps)
    if args.max_steps > 0:
        steps = max(args.max_steps, length.fewest_steps)
    elif epochs == TrainingArguments.num_train_epochs:
        args.max_steps = steps
    args.weight_decay = args.weight_decay or (args.learning_rate and DECAY_PER_RUN / (args.learning_rate * steps))
    return args


def for_whole_batches(args: Arguments) -> Arguments:
    """A copy of `args` for `Rows`, which make their batches themselves."""
    args = copy.copy(args)
    args.remove_unused_columns, args.train_sampling_strategy = False, "random"
    # Workers would share the position in the file that holds the tokens.
    args.dataloader_num_workers, args.dataloader_prefetch_factor, args.dataloader_persistent_workers = 0, None, False
    # Left at its default, this would warn on every epoch without an accelerator.
    args.dataloader_pin_memory &= args.device.type not in ("cpu", "mps")
    # One process uses one GPU: `nn.DataParallel` would split the batch that the loss needs whole.
    args._n_gpu = min(args.n_gpu, 1)
    return args


def checked_strength(strength: float) -> float:
    if strength is None or not 0 <= strength <= 1:
        raise InputError(f"strength must be between 0 and 1, not {strength}.")
    return strength
