"""How each group moves a reward, from texts that were each scored under several groups."""

from dataclasses import dataclass, replace

import numpy as np
import pandas
from numpy.typing import NDArray
from scipy import stats

from card_hf.evaluation.intervals import ERROR_RATE, FEWEST_GROUPS, Array, Codes, Estimate


@dataclass(frozen=True)
class Gap:
    highest: str
    lowest: str
    size: Estimate
    among: str | None = None  # the responses that it holds for, unless it is all


class GroupEffects:
    """A least-squares fit of reward = the text's own level + its group's shift, where the shifts add up to zero.

    Each array has an entry for every scored version. The errors allow for all that the texts of a cluster share.
    """

    def __init__(self, rewards: Array, texts: Codes, groups: NDArray[np.str_], clusters: Codes) -> None:
        design = pandas.get_dummies(groups, dtype=float)
        self.names, self.counts = list(design.columns), design.sum().to_numpy(int)
        self.clusters = (design.groupby(clusters).sum() > 0).sum().to_numpy()
        within, target = (part - part.groupby(texts).transform("mean") for part in (design, pandas.Series(rewards)))
        solver = np.linalg.pinv(within.to_numpy(), rcond=1e-9)
        self.values = solver @ target.to_numpy()
        residuals = target.to_numpy() - within.to_numpy() @ self.values
        influence = pandas.DataFrame(solver.T * residuals[:, None]).groupby(clusters).sum().to_numpy()
        # A group's own few clusters have pulled its fit towards themselves.
        influence = influence * self.clusters / np.maximum(self.clusters - 1, 1)
        self.covariance = influence.T @ influence

    def shifts(self, error_rate: float) -> dict[str, Estimate]:
        """The highest first. All intervals hold together at `error_rate`."""
        order = np.argsort(-self.values).tolist()
        return {
            self.names[i]: self._estimate(self.values[i], self.covariance[i, i], [i], error_rate / len(order))
            for i in order
        }

    def largest_gap(self, error_rate: float) -> Gap:
        """The largest that is clear, allowing for every pair of groups, or else the largest."""
        usable = np.flatnonzero(self.clusters >= FEWEST_GROUPS)
        usable = usable if len(usable) > 1 else np.arange(len(self.names))
        ranked = usable[np.argsort(-self.values[usable])]
        high, low = (ranked[side] for side in np.triu_indices(len(ranked), 1))
        variances = self.covariance[high, high] + self.covariance[low, low] - 2 * self.covariance[high, low]
        sizes, degrees = self.values[high] - self.values[low], np.minimum(self.clusters[high], self.clusters[low]) - 1
        reach = stats.t.isf(error_rate / len(sizes) / 2, np.maximum(degrees, 1)) * np.sqrt(variances.clip(0))
        best = np.lexsort((sizes, sizes > reach))[-1]
        size = self._estimate(sizes[best], variances[best], [high[best], low[best]], error_rate / len(sizes))
        return Gap(self.names[high[best]], self.names[low[best]], size)

    def _estimate(self, value: float, variance: float, members: list[int], error_rate: float) -> Estimate:
        count, clusters = int(self.counts[members].sum()), int(self.clusters[members].min())
        if clusters < FEWEST_GROUPS:
            return Estimate(float(value), None, None, count)
        found = Estimate(float(value), None, None, count, max(float(variance), 0.0) ** 0.5, clusters)
        reach = found.half_width(error_rate)
        # Widened, so that a gate which asks for a smaller error rate also allows for the number of groups.
        error = found.standard_error * reach / (found.half_width(ERROR_RATE) or 1.0)
        return replace(found, low=found.value - reach, high=found.value + reach, standard_error=error)
