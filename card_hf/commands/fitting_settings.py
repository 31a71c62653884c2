"""The settings that `train` and `debias` share."""

from dataclasses import dataclass
from typing import Any

from card_hf.biases.specs import AUTO, KNOWN_SPECS, as_specs, parse_request
from card_hf.data.options import SplitOptions
from card_hf.errors import InputError
from card_hf.flags import DATA, DATA_SOURCES, DEFAULT_DTYPE, DTYPES, HARDWARE, STRENGTH, USUAL, option
from card_hf.training.options import TrainingOptions


@dataclass(kw_only=True)
class FittingOptions(SplitOptions, TrainingOptions):
    dataset: Any = option(None, f"Preference rows: {DATA_SOURCES}.", USUAL, required=True)
    output_dir: Any = option(None, "Where to save the model and its report.", USUAL, required=True)
    surrogate: list[Any] = option(
        [], f"A bias to remove; repeatable. Default: auto, for those that are found. Or {KNOWN_SPECS}.", USUAL
    )
    trusted: Any = option(
        None, "A few carefully labelled pairs. They decide how far length counts, and can refuse the result.", USUAL
    )
    to_label: Any = option(
        None, "Write the pairs that are most worth labelling to this JSONL file, for --trusted.", USUAL
    )
    rewrites: Any = option(None, "A bias shown by example: rows with a prompt, a response and a rewrite of it.", USUAL)
    keep_architecture: bool = option(False, "Save a model of a stock class, which loads without card_hf.", USUAL)
    unlabeled: Any = option(None, "Rows with a response and an optional prompt, as more text to fit on.", DATA)
    eval_dataset: Any = option(None, "Validation pairs. Default: whole groups held out of the dataset.", STRENGTH)
    dtype: str | None = option(
        None, f"The type that the backbone computes in. {DEFAULT_DTYPE}", HARDWARE, choices=DTYPES
    )
    bias_free_size: int | None = option(None, "Width of a CARD model's z_c. Default: at most 512.")
    spurious_size: int = option(8, "Width of a CARD model's z_s.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_training()
        self.surrogate = list(as_specs(self.surrogate))
        parse_request(self.surrogate)
        self.dtype = None if self.dtype is None else str(self.dtype).removeprefix("torch.")
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"Unknown dtype {self.dtype!r}; choose from {', '.join(DTYPES)}.")

    @property
    def specs(self) -> list[Any]:
        return self.surrogate or [AUTO] * (self.rewrites is None)
