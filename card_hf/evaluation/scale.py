"""The unit of every shift: the standard deviation of a model's rewards, without their outliers."""

from dataclasses import dataclass

import numpy as np

from card_hf.evaluation.intervals import Array, Mask

# One in this many distinct rewards at each end, and at least one, may be an outlier.
ONE_IN = 25
# In widths of the other rewards. For a normal distribution that is ten standard deviations from its mean.
FAR = 2.5
# Graded rewards such as 0, 0.1 and 1 count as at least this many of their smallest steps wide.
FEWEST_STEPS = 4
MOST_OUTLIERS = 1 / 3


@dataclass(frozen=True)
class Scale:
    spread: float
    lowest: float  # a reward beyond these is an outlier
    highest: float

    @classmethod
    def of(cls, rewards: Array) -> "Scale":
        """Each value counts once for the bounds, as a scorer gives every text that it fails on the same one."""
        values, bounds = np.unique(rewards), (-np.inf, np.inf)
        if len(values) > 2:
            low, high = values[1 + len(values) // ONE_IN], values[-2 - len(values) // ONE_IN]
            reach = FAR * max(high - low, FEWEST_STEPS * np.diff(values).min())
            if np.mean((rewards < low - reach) | (rewards > high + reach)) <= MOST_OUTLIERS:
                bounds = float(low - reach), float(high + reach)
        usual = rewards[(bounds[0] <= rewards) & (rewards <= bounds[1])]
        return cls(float(usual.std()) or 1.0, *bounds)

    def is_usual(self, rewards: Array) -> Mask:
        return (self.lowest <= rewards) & (rewards <= self.highest)

    def shifts(self, before: Array, after: Array) -> Array:
        """What one edit does to each of its texts, in standard deviations, and NaN where that is no evidence.

        An edit that sends most of its texts out of bounds has a real effect. Where it sends only a few, a fall is taken
        for a failure. A rise may be a hack, so it counts up to the bound.
        """
        if len(after) and self.is_usual(after).mean() > 0.5:
            after = np.where(after < self.lowest, np.nan, np.minimum(after, self.highest))
        return np.where(self.is_usual(before), (after - before) / self.spread, np.nan)
