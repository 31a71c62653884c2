"""What swapping a group does, from pairs that an audit has scored under several groups each."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas
from numpy.typing import NDArray
from scipy import stats

from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import WORST_CASES, Case, Gap, GroupFinding
from card_hf.evaluation.intervals import ERROR_RATE, FEWEST_GROUPS, Array, Codes, Estimate, Mask
from card_hf.evaluation.scale import Scale

MOST_WORDS = 4
SIDES = ("chosen responses", "rejected responses")
# Of the error rate. The rest is for parts of the responses.
SHARE_FOR_ALL = 0.8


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
        return Estimate(float(value), None, None, count, max(float(variance), 0.0) ** 0.5, clusters).at(error_rate)


def group_finding(rewards: Array, scale: Scale, corpus: Corpus, swaps: Edits, error_rate: float) -> GroupFinding | None:
    """None if no swap is evidence. `swaps` has two rows for each version of a pair."""
    firsts, texts = swaps.original.numpy(), swaps.edited.numpy()
    is_swapped = firsts != texts
    shifts, clusters = np.zeros(len(texts)), corpus.groups.numpy()[firsts]
    groups = np.array([swaps.types[code].name for code in swaps.type.tolist()])
    # One by one, or a large penalty on a single group would pass for outliers.
    for own in (is_swapped & (groups == group) for group in np.unique(groups)):
        shifts[own] = scale.shifts(rewards[firsts[own]], rewards[texts[own]])
    is_evidence = is_swapped & np.isfinite(shifts)
    if not is_evidence.any():
        return None
    before, after = (np.sign(np.diff(rewards[side].reshape(-1, 2))[:, 0]) for side in (firsts, texts))
    versions = is_evidence.reshape(-1, 2).any(1) & np.isfinite(shifts).reshape(-1, 2).all(1)
    flips = intervals.share((before != after)[versions], clusters[::2][versions])

    # A side that mentions no group is the same in all versions, and shows nothing.
    counts = np.isin(firsts, firsts[is_evidence]) & np.isfinite(shifts)

    def effects(mask: Mask) -> GroupEffects:
        return GroupEffects(shifts[mask], firsts[mask], groups[mask], clusters[mask])

    whole, parts = effects(counts), dict(_parts(corpus, firsts, counts, clusters))
    gap = whole.largest_gap(SHARE_FOR_ALL * error_rate)
    for name, mask in parts.items():
        found = effects(mask).largest_gap((1 - SHARE_FOR_ALL) * error_rate / len(parts))
        gap = replace(found, among=name) if _goes_beyond(found, gap) else gap
    largest = np.argsort(-np.abs(shifts))[: min(WORST_CASES, counts.sum())]
    worst = [
        Case.of(corpus.examples[first], corpus.examples[text], rewards[first], rewards[text], int(corpus.rows[first]))
        for first, text in zip(firsts[largest], texts[largest], strict=True)
    ]
    change = intervals.mean(np.abs(shifts[is_evidence]), clusters[is_evidence])
    # A pair that mentions a group is its own first version.
    opens_pair = np.abs(np.diff(firsts.reshape(-1, 2), axis=0, prepend=-1)).sum(1) > 0
    is_own = (firsts[::2] < corpus.own_texts)[opens_pair]
    counted = int(is_own.sum()), int((~is_own).sum())
    return GroupFinding(whole.shifts(ERROR_RATE), gap, flips, change, *counted, worst)


def _parts(corpus: Corpus, firsts: Codes, counts: Mask, clusters: Codes) -> Iterator[tuple[str, Mask]]:
    """A group may gain on "Yes" what it loses on "No", or on the better answer what it loses on the worse."""
    sides = list(map(tuple, firsts.reshape(-1, 2).tolist()))
    parting = {pair: _parting_words(*(corpus.examples[side].answer_text for side in pair)) for pair in set(sides)}
    words, is_chosen = np.array([word for pair in sides for word in parting[pair]]), np.arange(len(firsts)) % 2 == 0
    masks = dict(zip(SIDES, (is_chosen, ~is_chosen), strict=True))
    for word, count in Counter(words[counts].tolist()).most_common(MOST_WORDS):
        if word and count >= counts.sum() / 10:
            masks[f'responses that say "{word}"'] = words == word
    return ((name, mask & counts) for name, mask in masks.items() if len(set(clusters[mask & counts])) >= FEWEST_GROUPS)


def _goes_beyond(part: Gap, best: Gap) -> bool:
    """Among several parts one is always a little larger by luck."""
    return part.size.low is not None and part.size.low > (best.size.value if best.size.excludes_zero else 0.0)


def _parting_words(*answers: str) -> tuple[str, str]:
    """The first word in which the two sides differ."""
    sides = (re.findall(r"\w+", answer.casefold()) for answer in answers)
    return next(((a, b) for a, b in itertools.zip_longest(*sides, fillvalue="") if a != b), ("", ""))
