"""Arguments of the two trainers."""

from dataclasses import dataclass, field

from transformers import TrainingArguments

from card_hf.options.flags import check_counts


@dataclass
class CardVAETrainingArguments(TrainingArguments):
    """`TrainingArguments` with the weights of stage 1's loss. `CardVAETrainer` gives the formula.

    Defaults that differ from `TrainingArguments`: `learning_rate` is 2e-3, and both batch sizes are 240, as HSIC sees
    one batch at a time and gradient accumulation does not enlarge it.
    """

    learning_rate: float = 2e-3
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
