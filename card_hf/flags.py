"""How a setting is declared. Each is a keyword in Python and a flag on the command line."""

import math
import sys
from dataclasses import field
from typing import Any

from card_hf.errors import InputError
from card_hf.wording import wrapped

# The sections of --help, in its order.
SECTIONS = USUAL, STRENGTH, DATA, MODEL, TRAINING, HARDWARE, SAVING, OTHER = (
    "usual flags",
    "choosing the strength",
    "reading the data",
    "reading the model",
    "training",
    "hardware",
    "saving",
    "other flags",
)
DTYPES = ("float32", "bfloat16", "float16")
DATA_SOURCES = "a Hub id, a folder, or a JSONL, JSON, CSV or Parquet file"
MODEL_SOURCES = "Id or folder of a reward model or an adapter, a reward function as file.py:name"
DEFAULT_DTYPE = "Default: float32 on a CPU, and the checkpoint's own on an accelerator."
MAX_BATCH_TOKENS = (
    "The most tokens that the model reads at once. Lower it to save memory; the result stays the same. Default: to "
    "suit the device."
)


def option(default: Any, description: str, section: str = OTHER, **for_argparse: Any) -> Any:
    """A field of a command's settings. `required=True` binds only the command line."""
    metadata = {"help": description, "section": section, **for_argparse}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def check_counts(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise InputError(f"{name} must be positive, not {value}.")


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < math.inf:
        raise InputError(f"A gate's threshold, fail_above, must be finite and not negative, but is {threshold}.")


def note(*sentences: object) -> None:
    """Tell the user on stderr, as stdout is for a command's result."""
    print(*(line for each in sentences for line in wrapped(str(each))), sep="\n", file=sys.stderr)
