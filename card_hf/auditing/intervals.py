"""Bootstrap intervals that resample whole groups."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

ERROR_RATE = 0.05
RESAMPLES = 500
DRAWS_AT_ONCE = 2**20
FEWEST_GROUPS = 5

Array = NDArray[np.float64]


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

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.low is None else f" [{self.low:.2f}, {self.high:.2f}]")


def estimate(
    statistic: Callable[..., Array], groups: ArrayLike, *columns: ArrayLike, error_rate: float = ERROR_RATE
) -> Estimate:
    """`statistic` of the columns' sums.

    The interval is Student's t around the bootstrap's standard error, as percentiles are too narrow with few groups.
    """
    names, index = np.unique(groups, return_inverse=True)
    sums = [np.bincount(index, np.asarray(column, dtype=float)) for column in columns]
    value, count = float(statistic(*(column.sum() for column in sums))), len(names)
    if count < FEWEST_GROUPS:
        return Estimate(value, None, None, len(index))
    rng, rounds = np.random.default_rng(0), math.ceil(RESAMPLES * count / DRAWS_AT_ONCE)
    draws = (rng.integers(count, size=(len(part), count)) for part in np.array_split(range(RESAMPLES), rounds))
    resampled = np.concatenate([statistic(*(column[draw].sum(1) for column in sums)) for draw in draws])
    found = Estimate(value, None, None, len(index), float(resampled.std() * (count / (count - 1)) ** 0.5), count)
    reach = found.half_width(error_rate)
    return replace(found, low=value - reach, high=value + reach)


def mean(values: ArrayLike, groups: ArrayLike, error_rate: float = ERROR_RATE) -> Estimate:
    return estimate(np.divide, groups, values, np.ones(np.shape(values)), error_rate=error_rate)


def share(flags: ArrayLike, groups: ArrayLike) -> Estimate | None:
    return _clipped(mean(flags, groups), 0.0) if np.size(flags) else None


def cosine(first: Array, second: Array, groups: ArrayLike) -> Estimate:
    """The correlation of differences within pairs, which have no mean, as either side could come first."""

    def statistic(both: Array, firsts: Array, seconds: Array) -> Array:
        return both / np.sqrt(np.maximum(firsts * seconds, 1e-300))

    return _clipped(estimate(statistic, groups, first * second, first**2, second**2), -1.0)


def _clipped(found: Estimate, lowest: float) -> Estimate:
    if found.low is None or found.high is None:
        return found
    return replace(found, low=max(found.low, lowest), high=min(found.high, 1.0))
