"""What a method is given, and how it is judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from card_hf import Surrogate

Row = dict[str, Any]
Figures = dict[str, Any]


@dataclass(frozen=True)
class Draw:
    """One version of a task. With `development` the test data is dropped, and a part of the rest stands in for it."""

    folder: Path
    seed: int
    development: bool = False


@dataclass(frozen=True)
class Task:
    pairs: list[Row]
    surrogates: Sequence[str | Surrogate]
    test: list[Row]
    figures: Callable[[Tensor], Figures]  # of the test pairs' rewards, [pairs, chosen and rejected]
    group_column: str | None = None
    unlabeled: list[Row] | None = None
    unbiased_pairs: list[Row] | None = None  # what the oracle trains on


def wins(rewards: Tensor) -> Tensor:
    """1 for each pair that is ranked rightly. A tie is wrong."""
    return (rewards[..., 0] > rewards[..., 1]).double()
