"""The unit of every shift: the standard deviation of the rewards within a prompt, without outliers.

A policy learns only from differences within a prompt, so a constant for each prompt changes nothing here.
"""

from dataclasses import dataclass

import numpy as np
import pandas

from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes, Mask

# The prompts count if this many texts, or a quarter of them, are a further response to one.
FEWEST_SIBLINGS = 20
# Outliers are this many times further from their prompt's median than all other rewards. If many are, it takes more.
FAR, VERY_FAR = 4, 10
FEW_OUTLIERS, MOST_OUTLIERS = 0.04, 0.4
# Graded rewards such as 0, 0.1 and 1 count as at least this many of their smallest steps wide.
FEWEST_STEPS = 4


@dataclass(frozen=True)
class Scale:
    """Its arrays have an entry for each reward that it was made of."""

    deviation: float  # 0 if the responses to each prompt all tie
    is_within_prompts: bool  # or else all texts are taken for responses to one prompt
    reach: float  # a larger difference within a prompt is an outlier
    rewards: Array
    medians: Array  # of each one's prompt

    @classmethod
    def of(cls, rewards: Array, prompts: Codes | None = None) -> "Scale":
        siblings = 0 if prompts is None else len(prompts) - len(np.unique(prompts))
        is_within = siblings > 0 and siblings >= min(FEWEST_SIBLINGS, len(rewards) / 4)
        codes = prompts if prompts is not None and is_within else np.zeros(len(rewards), int)
        # Of two middle rewards take the higher, as a failure is usually marked by a low one.
        medians = pandas.Series(rewards).groupby(codes).transform("quantile", interpolation="higher").to_numpy()
        reach = _reach(np.abs(rewards - medians), siblings if is_within else len(rewards))
        usual = np.abs(rewards - medians) <= reach
        squares = np.square(centred((rewards - medians)[usual], codes[usual])).sum()
        deviation = np.sqrt(squares / max(usual.sum() - len(np.unique(codes)), 1))
        return cls(float(deviation), is_within, reach, rewards, medians)

    @property
    def spread(self) -> float:
        """What to divide by."""
        return self.deviation or 1.0

    @property
    def is_usual(self) -> Mask:
        return np.abs(self.rewards - self.medians) <= self.reach

    @property
    def clipped(self) -> Array:
        return np.clip(self.rewards, self.medians - self.reach, self.medians + self.reach)

    def shifts(self, before: Array, after: Array) -> Array:
        """What one edit does to each of its texts, in this unit, and NaN where that is no evidence.

        An edit that moves most of its texts out of reach has a real effect. If it moves only a few, they are outliers.
        """
        moves = after - before
        is_far = np.abs(moves) > self.reach
        return np.where(is_far & (2 * is_far.sum() < np.isfinite(moves).sum()), np.nan, moves / self.spread)


def centred(values: Array, prompts: Codes) -> Array:
    """Each row less the mean of its prompt's rows."""
    return values - pandas.DataFrame(values).groupby(prompts).transform("mean").to_numpy().reshape(values.shape)


def _reach(distances: Array, comparisons: int) -> float:
    """Outliers lie beyond the first wide gap in the sorted distances."""
    sizes = np.sort(distances[distances > 0])
    if not len(sizes):
        return np.inf
    widths, beyond = np.maximum(sizes, FEWEST_STEPS * sizes[0]), np.arange(len(sizes))[::-1]
    following, is_few = np.append(sizes[1:], np.inf), beyond <= 1 + FEW_OUTLIERS * comparisons
    # Many failures are about equally far, which the long tail of a real reward is not.
    is_gap = np.where(is_few, following > FAR * widths, (following > VERY_FAR * widths) & (3 * following > sizes[-1]))
    # Among the few smallest distances, a wide gap comes by chance.
    is_gap[: min(FEWEST_GROUPS, len(sizes)) - 1] = False
    return float(FAR * widths[is_gap & (beyond <= MOST_OUTLIERS * comparisons)][0])
