"""Intervals that treat each group, such as a prompt, as one observation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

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

    def at(self, error_rate: float) -> "Estimate":
        """With Student's interval for this error rate, if there are enough groups for one."""
        if self.groups < FEWEST_GROUPS:
            return self
        reach = float(-special.stdtrit(self.groups - 1, error_rate / 2) * self.standard_error)
        return replace(self, low=self.value - reach, high=self.value + reach)

    @property
    def upper_bound(self) -> float:
        """One-sided, at 95%."""
        return np.inf if (high := self.at(2 * ERROR_RATE).high) is None else high

    def __neg__(self) -> "Estimate":
        low, high = (None if end is None else -end for end in (self.high, self.low))
        return replace(self, value=-self.value, low=low, high=high)

    def __abs__(self) -> "Estimate":
        return self if self.value >= 0 else -self

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    @property
    def sign(self) -> int:
        """0 unless the interval shows it."""
        return int(np.sign(self.value)) * self.excludes_zero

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
    error = float(without_each.std() * (count - 1) ** 0.5)
    return Estimate(value, None, None, len(index), error, count).at(error_rate)


def mean(values: ArrayLike, groups: ArrayLike, error_rate: float = ERROR_RATE) -> Estimate:
    return estimate(np.divide, groups, values, np.ones(np.shape(values)), error_rate=error_rate)


def less(first: Estimate, second: Estimate) -> Estimate:
    """The difference of two figures that cannot be paired, as if they were independent."""
    error, groups = float(np.hypot(first.standard_error, second.standard_error)), min(first.groups, second.groups)
    return Estimate(first.value - second.value, None, None, first.count, error, groups).at(ERROR_RATE)


def share(flags: ArrayLike, groups: ArrayLike, error_rate: float = ERROR_RATE) -> Estimate | None:
    return bounded(mean(flags, groups, error_rate), 0.0, error_rate) if np.size(flags) else None


def cosine(first: Array, second: Array, groups: ArrayLike, error_rate: float = ERROR_RATE) -> Estimate:
    """The correlation of two columns without a mean, such as differences within pairs."""

    def statistic(both: Array, firsts: Array, seconds: Array) -> Array:
        return np.clip(both / np.sqrt(np.maximum(firsts * seconds, 1e-300)), -1, 1)

    return bounded(estimate(statistic, groups, first * second, first**2, second**2, error_rate=error_rate), -1.0)


def bounded(found: Estimate, lowest: float, error_rate: float = ERROR_RATE) -> Estimate:
    """For a figure from `lowest` to 1. Its interval allows for as many cases at either end as a sample could miss.

    Ten right out of ten thus gives [0.69, 1], as the exact binomial interval does.
    """
    if found.low is None or found.high is None:
        return found
    trials = found.count if found.standard_error > 1e-9 else found.groups
    missed = 1 - (error_rate / 2) ** (1 / trials)
    low = min(found.low, found.value - missed * (found.value - lowest))
    high = max(found.high, found.value + missed * (1 - found.value))
    return replace(found, low=max(low, lowest), high=min(high, max(found.value, 1.0)))
