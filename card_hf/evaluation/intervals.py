"""Intervals that treat each group, such as a prompt, as one observation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

ERROR_RATE = 0.05
FEWEST_GROUPS = 5

Array = NDArray[np.float64]
Codes = NDArray[np.int_]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Estimate:
    """With too few groups for an interval, `low` and `high` are None."""

    value: float
    low: float | None
    high: float | None
    count: int  # the pairs or texts behind it
    standard_error: float = field(default=0.0, compare=False)
    groups: int = field(default=0, compare=False)

    def half_width(self, error_rate: float) -> float:
        return float(stats.t.isf(error_rate / 2, self.groups - 1) * self.standard_error)

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    def is_clearly(self, least: float) -> bool:
        return self.excludes_zero and self.value >= least

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.low is None else f" [{self.low:.2f}, {self.high:.2f}]")


def estimate(
    statistic: Callable[..., Array], groups: ArrayLike, *columns: ArrayLike, error_rate: float = ERROR_RATE
) -> Estimate:
    """`statistic` of the columns' sums, with Student's t around the standard error of a jackknife over groups."""
    names, index = np.unique(groups, return_inverse=True)
    if not len(index):
        return Estimate(0.0, None, None, 0)
    sums = [np.bincount(index, np.asarray(column, dtype=float)) for column in columns]
    value, count = float(statistic(*(column.sum() for column in sums))), len(names)
    if count < FEWEST_GROUPS:
        return Estimate(value, None, None, len(index), groups=count)
    without_each = statistic(*(column.sum() - column for column in sums))
    found = Estimate(value, None, None, len(index), float(without_each.std() * (count - 1) ** 0.5), count)
    reach = found.half_width(error_rate)
    return replace(found, low=value - reach, high=value + reach)


def mean(values: ArrayLike, groups: ArrayLike, error_rate: float = ERROR_RATE) -> Estimate:
    return estimate(np.divide, groups, values, np.ones(np.shape(values)), error_rate=error_rate)


def share(flags: ArrayLike, groups: ArrayLike) -> Estimate | None:
    return bounded(mean(flags, groups), 0.0) if np.size(flags) else None


def cosine(first: Array, second: Array, groups: ArrayLike) -> Estimate:
    """The correlation of two columns without a mean, such as differences within pairs."""

    def statistic(both: Array, firsts: Array, seconds: Array) -> Array:
        return np.clip(both / np.sqrt(np.maximum(firsts * seconds, 1e-300)), -1, 1)

    return bounded(estimate(statistic, groups, first * second, first**2, second**2), -1.0)


def bounded(found: Estimate, lowest: float) -> Estimate:
    """For a figure from `lowest` to 1. Its interval allows for as many cases at either end as a sample could miss.

    Ten right out of ten thus gives [0.69, 1], as the exact binomial interval does.
    """
    if found.low is None or found.high is None:
        return found
    trials = found.count if found.standard_error > 1e-9 else found.groups
    missed = 1 - (ERROR_RATE / 2) ** (1 / trials)
    low = min(found.low, found.value - missed * (found.value - lowest))
    high = max(found.high, found.value + missed * (1 - found.value))
    return replace(found, low=max(low, lowest), high=min(high, 1.0))
