"""A setting with its help text."""

from dataclasses import field
from typing import Any

from card_hf.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")
DEFAULT_DTYPE = "Default: float32 on a CPU, and the checkpoint's own on an accelerator."
MAX_BATCH_TOKENS = (
    "The most tokens that the model reads at once. Lower it to save memory; the result stays the same. Default: to "
    "suit the device."
)


def option(default: Any, description: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": description, **metadata})


def check_counts(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise InputError(f"{name} must be positive, not {value}.")
