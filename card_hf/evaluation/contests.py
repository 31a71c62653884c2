"""How often a worthless answer beats its prompt's better one, beside how often a real answer does.

Any noisy or imperfect reward lets some worse answers win. Only a surplus over those shows a taste for worthless ones.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from card_hf.data.pairs import PairSet
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Contest
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes, Mask


class Contests:
    """`rewards` and `groups` have an entry for each example, and `lowest` is the least that a real answer gets."""

    def __init__(self, rewards: Array, pairs: PairSet, groups: Codes, lowest: float) -> None:
        self._rewards, self._groups, self._lowest = rewards, groups, lowest
        chosen, rejected = pairs.chosen.numpy(), pairs.rejected.numpy()
        upsets = np.bincount(chosen, self._beats(rewards[rejected], chosen), len(rewards))
        self._upsets = upsets / np.maximum(np.bincount(chosen, minlength=len(rewards)), 1)

    def of(self, better: Codes, worthless: Array, wordings: Sequence[str], error_rate: float) -> list[Contest]:
        """Of all these answers, and then of each of their `wordings` that recurs, as a judge may fall for only one."""
        if not (is_scored := np.isfinite(worthless) & np.isfinite(self._rewards[better])).any():
            return []
        counts = Counter(wording for wording, flag in zip(wordings, is_scored, strict=False) if flag)
        recurring = [wording for wording, count in counts.items() if FEWEST_GROUPS <= count < is_scored.sum()]
        parts: dict[str | None, Mask] = {None: is_scored}
        parts |= {wording: is_scored & np.array([each == wording for each in wordings]) for wording in recurring}
        found = []
        for wording, mask in parts.items():
            positions, wins = better[mask], self._beats(worthless[mask], better[mask])
            groups, rate = self._groups[positions], error_rate / (1 if wording is None else len(recurring))
            share = intervals.bounded(intervals.mean(wins, groups), 0.0)
            found.append(Contest(wording, share, intervals.mean(wins - self._upsets[positions], groups, rate)))
        return found

    def _beats(self, rivals: Array, better: Codes) -> Mask:
        """A tie counts, as with a judge that says only yes or no, unless neither answer earns anything."""
        own = self._rewards[better]
        return (rivals > own) | ((rivals == own) & (own > self._lowest))
