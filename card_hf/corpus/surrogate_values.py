"""Turn a surrogate's values into the numbers that the prior and HSIC read."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from card_hf.data.rows import AMBIGUOUS_NUMBER, as_number, has_decimal_comma
from card_hf.errors import InputError

MOST_CATEGORIES = 256
FEW_LEVELS = 6
GAP = re.compile(r"[-?.]*|[#<]?n[/.]?a[.>]?|nan|-?inf|null|none|nil|missing", re.IGNORECASE)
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
    if any(map(math.isnan, numbers.values())):
        names, codes = np.unique([str(value) for value in measured], return_inverse=True)
        categories, levels = names.tolist(), torch.from_numpy(codes).double()
        if len(categories) > MOST_CATEGORIES:
            raise InputError(
                f"The surrogate {name} has {len(categories)} categories, such as {categories[-1]!r:.40}; the limit is "
                f"{MOST_CATEGORIES}. Merge the rare ones, or give numbers only."
            )
    else:
        levels = torch.tensor([numbers[value] for value in measured], dtype=torch.float64)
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
    numbers = _as_numbers(measured)
    strays = [position for position, value in enumerate(measured) if not math.isfinite(numbers[value])]
    if ambiguous := [position for position in strays if AMBIGUOUS_NUMBER.fullmatch(str(measured[position]).strip())]:
        return ambiguous[0]
    if not strays or not (levels := sum(map(math.isfinite, numbers.values()))):
        return None
    are_gaps = all(GAP.fullmatch(str(measured[position]).strip()) for position in strays)
    # Categories such as 1, 2 and "other" are no fault.
    return strays[0] if are_gaps or (levels > FEW_LEVELS and len(strays) < len(measured) / 2) else None


def _as_numbers(measured: Sequence[Any]) -> dict[Any, float]:
    """By value, also where a table gave it as text. NaN for one that is no number."""
    among_commas = any(map(has_decimal_comma, distinct := set(measured)))
    return {each: TRUTH_VALUES.get(str(each).lower(), as_number(each, among_commas)) for each in distinct}
