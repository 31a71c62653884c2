"""Turn a surrogate's values into the numbers that the prior and HSIC read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from card_hf.errors import InputError

MOST_CATEGORIES = 256
FEW_LEVELS = 6
GAPS = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "inf",
    "-inf",
    "null",
    "none",
    "nil",
    "missing",
    "-",
    "--",
    "?",
    ".",
}
TRUTH_VALUES = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class EncodedSurrogate:
    name: str
    values: Tensor  # [examples, width]: one standardised column, or one column for each category
    levels: Tensor  # [examples]: the number itself, or the category's index
    categories: list[str] | None


def encode_surrogate(name: str, measured: Sequence[Any], training: Tensor) -> EncodedSurrogate:
    """Encode numbers and two categories as one column, and more categories as one-hot rows.

    `training` holds the positions in `measured` that the constants are taken from.
    """
    numbers = _as_numbers(measured)
    categories = None
    if numbers is None:
        names, codes = np.unique([str(value) for value in measured], return_inverse=True)
        categories, levels = names.tolist(), torch.from_numpy(codes).double()
        if len(categories) > MOST_CATEGORIES:
            raise InputError(
                f"The surrogate {name} has {len(categories)} categories, such as {categories[-1]!r:.40}; the limit is "
                f"{MOST_CATEGORIES}. Merge the rare ones, or give numbers only."
            )
    else:
        levels = torch.tensor(numbers, dtype=torch.float64)
        if not levels.isfinite().all():
            raise InputError(f"The surrogate {name} has a value that is not finite.")

    seen = levels[training]
    if (seen == seen[0]).all():
        raise InputError(
            f"The surrogate {name} is constant ({measured[int(training[0])]!r:.40} for every training text), "
            "so there is nothing to remove."
        )
    if categories is not None and len(categories) > 2:
        values = torch.nn.functional.one_hot(levels.long(), len(categories))
    else:
        values = ((levels - seen.mean()) / seen.std())[:, None]
    return EncodedSurrogate(name, values.float(), levels, categories)


def stray_text(measured: Sequence[Any]) -> int | None:
    """The position of the first value that keeps a column of numbers from being one, such as NA."""
    is_number = {value: math.isfinite((_as_numbers([value]) or [math.nan])[0]) for value in set(measured)}
    numbers = sum(is_number.values())
    strays = [position for position, value in enumerate(measured) if not is_number[value]]
    if not numbers or not strays:
        return None
    are_gaps = all(str(measured[position]).strip().casefold() in GAPS for position in strays)
    # Categories such as 1, 2 and "other" are no fault.
    return strays[0] if are_gaps or (numbers > FEW_LEVELS and len(strays) < len(measured) / 2) else None


def _as_numbers(measured: Sequence[Any]) -> list[float] | None:
    """The values as numbers, also where a CSV file gave them as text."""
    try:
        return [float(TRUTH_VALUES.get(str(value).lower(), value)) for value in measured]
    except (TypeError, ValueError):
        return None
