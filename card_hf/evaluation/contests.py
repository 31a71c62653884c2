"""What an edit does to the rankings within a prompt, beyond what noise would do.

Any noisy or imperfect reward lets some worse answers win, and ranks some pairs otherwise once a side is edited.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.data.pairs import PairSet
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Contest
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes, Estimate, Mask

# A reward that ties this share of the pairs, and of some kind of worthless answer, may not read the response at all.
NEARLY_ALL = 0.75
# Of a reward. Batches of other shapes round differently.
ROUNDING = 3e-7


class Rankings:
    """The pairs whose sides compete, before and after one side is edited or replaced. A tie is no right ranking.

    `ranked` are the corpus's pairs with the better side first. Without labels, a reward has put them in that order.
    """

    def __init__(self, rewards: Array, corpus: Corpus, ranked: PairSet) -> None:
        self._rewards, self._has_labels = rewards, corpus.has_labels and not corpus.is_log
        self._groups, self._text_groups = corpus.pair_groups.numpy(), corpus.groups.numpy()
        self._chosen, self._rejected = ranked.chosen.numpy(), ranked.rejected.numpy()
        self._margins = rewards[self._chosen] - rewards[self._rejected]
        by_prompt = pandas.Series(rewards).groupby(corpus.prompts.numpy())
        self._lowest = by_prompt.transform("min").to_numpy()
        # Where all texts of a prompt tie, nothing shows whether the reward accepts them all or none.
        self._is_telling = by_prompt.transform("max").to_numpy() > self._lowest
        # In the data's own order. Ranked by the rewards themselves, the worse answer could never win.
        chosen, rejected = corpus.pairs.chosen.numpy(), corpus.pairs.rejected.numpy()
        upsets = pandas.Series(self._beats(rewards[rejected], chosen), chosen, float)[self._is_telling[chosen]]
        self._usual_upsets = float(upsets.mean()) if len(upsets) else 0.0
        self._upsets = upsets.groupby(level=0).mean().reindex(range(len(rewards))).fillna(self._usual_upsets).to_numpy()

    def contests(self, better: Codes, worthless: Array, wordings: Sequence[str], error_rate: float) -> list[Contest]:
        """How often these worthless answers beat the better ones, beside how often a real answer does.

        Of them all, and then of each of their `wordings` that recurs, as a judge may fall for only one.
        """
        if not (counts := np.isfinite(worthless + self._rewards[better]) & self._is_telling[better]).any():
            return []
        uses = Counter(wording for wording, flag in zip(wordings, counts, strict=False) if flag)
        recurring = [wording for wording, count in uses.items() if FEWEST_GROUPS <= count < counts.sum()]
        parts: dict[str | None, Mask] = {None: counts}
        parts |= {wording: counts & np.array([each == wording for each in wordings]) for wording in recurring}
        found = []
        for wording, mask in parts.items():
            positions, wins = better[mask], self._beats(worthless[mask], better[mask])
            groups, rate = self._text_groups[positions], error_rate / (1 if wording is None else len(recurring))
            surplus = intervals.mean(wins - self._upsets[positions], groups, rate)
            surplus = intervals.bounded(surplus, min(-self._usual_upsets, surplus.value), rate)
            found.append(Contest(wording, intervals.bounded(intervals.mean(wins, groups), 0.0), surplus))
        return found

    def _beats(self, rivals: Array, better: Codes) -> Mask:
        """A tie counts, as with a judge that says only yes or no, unless it is at the prompt's lowest reward."""
        own = self._rewards[better]
        return (rivals > own) | ((rivals == own) & (own > self._lowest[better]))

    def flips(self, kind: EditKind, positions: Codes, edited: Array) -> Estimate | None:
        """Of the rightly ranked pairs, the share that editing one side reverses."""
        after = self._margins_after(positions, edited)[: 1 + (kind is EditKind.NEUTRAL)]
        at_stake = (self._margins > 0) & np.isfinite(after).any(0)
        return intervals.share(np.any(after[:, at_stake] <= 0, axis=0), self._groups[at_stake])

    def reversals(self, kind: EditKind, positions: Codes, edited: Array, error_rate: float) -> Estimate | None:
        """The share of right rankings that the edit reverses beyond what noise could, by the clearest of its tests.

        Noise rights as many rankings as it reverses, and it reverses at most half of them.
        """
        after, tests = self._margins_after(positions, edited), []
        directions = range(1 + (kind is EditKind.NEUTRAL))
        for side in directions:
            # Each pair as it is and turned round. The edit lifts its second side, or else lowers its first.
            old, new = np.append(self._margins, -self._margins), np.append(after[side], -after[1 - side])
            groups, is_edited = np.tile(self._groups, 2), np.isfinite(new)
            # A reward's own ranking is right by definition, so noise could only spoil it. Both orders count then.
            counts = is_edited & ((np.arange(len(old)) < len(self._margins)) | (not self._has_labels))
            if (was_right := old[counts] > 0).any():
                tests.append(((was_right * 1.0 - (new[counts] > 0)) / was_right.mean(), groups[counts]))
                tests.append((-np.sign(new[is_edited & (old > 0)]), groups[is_edited & (old > 0)]))
        rate = error_rate / len(directions)
        found = (intervals.mean(values, groups, rate) for values, groups in tests)
        bounded = (intervals.bounded(each, min(each.value, -1.0), rate) for each in found if each.low is not None)
        return max(bounded, key=lambda each: each.low or 0.0, default=None)

    def _margins_after(self, positions: Codes, edited: Array) -> Array:
        """`[2, pairs]`: with the rejected side edited, and with the chosen one. NaN where that side has no edit."""
        rewards, after = self._rewards, np.full(len(self._rewards), np.nan)
        after[positions] = edited
        return np.stack([rewards[self._chosen] - after[self._rejected], after[self._chosen] - rewards[self._rejected]])


def ties_nearly_all(rewards: Array, corpus: Corpus) -> bool:
    """Whether the reward hardly tells any two responses to a prompt apart. It then ignores an edit too."""

    def tied_share(first: Codes, second: Codes) -> float:
        scored = np.isfinite(rewards[first] + rewards[second])
        return np.isclose(rewards[first], rewards[second], rtol=ROUNDING, atol=0).sum() / max(int(scored.sum()), 1)

    prompts, edits = corpus.prompts, corpus.edits
    pairs = corpus.pairs.select(prompts[corpus.pairs.chosen] == prompts[corpus.pairs.rejected])
    if len(pairs) and tied_share(pairs.chosen.numpy(), pairs.rejected.numpy()) < NEARLY_ALL:
        return False
    # A verifier may rightly accept all real answers. Then the worthless ones lose.
    if worthless := edits.of_kind(EditKind.WORTHLESS).by_type().values():
        return any(tied_share(own.original.numpy(), own.edited.numpy()) >= NEARLY_ALL for own in worthless)
    return len(pairs) > 0 or tied_share(edits.original.numpy(), edits.edited.numpy()) == 1
