"""The one way from rewards to findings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from card_hf.biases.groups.swaps import GroupSurrogate
from card_hf.biases.surrogate import EditKind, Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits, EditType
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.spool import Selection
from card_hf.evaluation import intervals
from card_hf.evaluation.contests import Contests
from card_hf.evaluation.controlled import controlled_wins
from card_hf.evaluation.findings import NO_SWAPS, UNREAD, WORST_CASES, BiasFinding, Case, EditFinding, Findings, Outlier
from card_hf.evaluation.intervals import ERROR_RATE, Array, Codes, Estimate, Mask
from card_hf.evaluation.metrics import pair_groups, reward_correlation
from card_hf.evaluation.scale import Scale
from card_hf.evaluation.swaps import group_finding

MOST_OUTLIERS_NAMED = 100
# In standard deviations, so that an outlier cannot decide a regression.
LARGEST_MARGIN = 6.0


class Measurement:
    """One model's rewards for a corpus, and what they show.

    Args:
        rewards: One for each example. NaN marks a text without a reward, or an edit that the model never read.
        mask: The examples to measure on. Default: all.
        ranking: Rewards that say which side of a pair is the better one, where the corpus has no labels.
        error_rate: How often a model that ignores a surrogate may be flagged for it.
        why_unread: The reason to give if most rewards of an edit are NaN.
    """

    def __init__(
        self,
        rewards: ArrayLike,
        corpus: Corpus,
        mask: Tensor | None = None,
        ranking: ArrayLike | None = None,
        *,
        error_rate: float = ERROR_RATE,
        why_unread: str = UNREAD,
    ) -> None:
        self.rewards: Array = np.asarray(rewards, dtype=float)
        self.error_rate, self._why_unread, has_reward = error_rate, why_unread, ~np.isnan(self.rewards)
        corpus = corpus if mask is None else corpus.within(mask)
        self.is_scored: Mask = has_reward[corpus.pairs.chosen.numpy()] & has_reward[corpus.pairs.rejected.numpy()]
        self.corpus = corpus = corpus.with_pairs(torch.from_numpy(self.is_scored))
        texts = np.arange(corpus.own_texts) if mask is None else corpus.own(mask).numpy()
        self.texts = texts[has_reward[texts]]
        self.scale = Scale.of(self.rewards[self.texts])
        self.pairs, self.stripped_pairs = (
            pairs if corpus.has_labels or ranking is None else pairs.ranked_by(torch.as_tensor(ranking))
            for pairs in (corpus.pairs, corpus.stripped_pairs())
        )
        # Stripping can leave a pair's sides the same.
        order = torch.arange(len(self.rewards)) if corpus.has_labels or ranking is None else torch.as_tensor(ranking)
        self.is_decided = (order[self.stripped_pairs.chosen] != order[self.stripped_pairs.rejected]).numpy()
        self.is_decided &= ~np.isnan(self.margins(self.stripped_pairs))
        self.pair_groups, self.groups = corpus.pair_groups.numpy(), corpus.groups.numpy()

    @cached_property
    def findings(self) -> Findings:
        biases = {surrogate.name: self._bias(surrogate) for surrogate in self.corpus.biases}
        accuracy = intervals.bounded(intervals.mean(self.wins, self.pair_groups), 0.0)
        controlled = intervals.share(self.controlled_wins, self.pair_groups[self.is_decided])
        alone = float(self._controlled(0.0).mean()) if controlled else 0.5
        return Findings(accuracy, {}, biases, None, self._outliers(), controlled, alone)

    @cached_property
    def wins(self) -> Array:
        """1 for each pair that is ranked rightly. A tie is wrong."""
        return (self.margins(self.pairs) > 0).astype(float)

    @cached_property
    def controlled_wins(self) -> Array:
        """For each pair that `is_decided`, without what neutral edits can strip and with the controls held equal."""
        margins = self.margins(self.stripped_pairs)[self.is_decided] / self.scale.spread
        return self._controlled(margins.clip(-LARGEST_MARGIN, LARGEST_MARGIN))

    def margins(self, pairs: PairSet) -> Array:
        return self.rewards[pairs.chosen.numpy()] - self.rewards[pairs.rejected.numpy()]

    def accuracies(self, masks: dict[str, Mask]) -> dict[str, Estimate]:
        """On each of these parts of the pairs that is not empty."""
        found = {name: intervals.share(self.wins[mask], self.pair_groups[mask]) for name, mask in masks.items()}
        return {name: accuracy for name, accuracy in found.items() if accuracy is not None}

    def edit_sets(self, surrogate: str) -> dict[EditType, Edits]:
        """Those that add the bias come first. Swaps to all groups make one set."""
        edits = self.corpus.edits.of(surrogate)
        if edits and edits.types[int(edits.type[0])].is_swap:
            return {EditType(surrogate, "swap", is_swap=True): edits}
        return dict(sorted(edits.by_type().items(), key=lambda item: not item[0].raises))

    def shifts(self, edits: Edits) -> Array:
        """In standard deviations, and NaN for an edit that is no evidence."""
        return self.scale.shifts(self.rewards[edits.original.numpy()], self.rewards[edits.edited.numpy()])

    def effect(
        self, edit: EditType, originals: Codes, edited: Array, examples: Sequence[Example], error_rate: float
    ) -> EditFinding:
        """Of one edit, given the positions of its `originals`, and the rewards and `examples` that it gave."""
        rewards, shifts = self.rewards, self.scale.shifts(self.rewards[originals], edited)
        unread = int((np.isnan(edited) & ~np.isnan(rewards[originals])).sum())
        counted = np.flatnonzero(np.isfinite(shifts))
        # Swaps go in every direction, so their sizes count.
        shifts, positions = np.abs(shifts[counted]) if edit.is_swap else shifts[counted], originals[counted]
        if edit.kind is EditKind.WORTHLESS:
            # Its shift, its wins and those of its wordings are three chances to be flagged.
            shift = intervals.mean(shifts, self.groups[positions], error_rate / 3)
            wordings = [each.answer_text for each in examples] if self.corpus.is_audit else []
            contests = self._contests.of(originals, edited, wordings, error_rate / 3)
            flips, direction = contests[0].wins if contests else None, 1.0
        else:
            shift, contests = intervals.mean(shifts, self.groups[positions], error_rate), []
            flips, direction = self._flips(edit.kind, positions, edited[counted]), np.sign(shift.value)
        largest = counted[np.argsort(-shifts * direction)[:WORST_CASES]].tolist()
        worst = [self._case(originals[row], examples[row], edited[row]) for row in largest]
        return EditFinding(edit.name, edit.raises, shift, flips, worst, edit.kind, unread=unread, contests=contests)

    def gaps(self, surrogate: EncodedSurrogate | None) -> Array:
        """S(chosen) - S(rejected), or zeros where S has no order."""
        if surrogate is None or surrogate.categories is not None:
            return np.zeros(len(self.pairs))
        gaps: Array = (surrogate.levels[self.pairs.chosen] - surrogate.levels[self.pairs.rejected]).numpy()
        return gaps

    @cached_property
    def _contests(self) -> Contests:
        """On the pairs as the data orders them. Ranked by the rewards themselves, the worse answer could never win."""
        own = self.rewards[self.texts]
        return Contests(self.rewards, self.corpus.pairs, self.groups, own[self.scale.is_usual(own)].min())

    def _flips(self, kind: EditKind, positions: Codes, edited: Array) -> Estimate | None:
        rewards, lowest, highest = self.rewards, self.rewards.copy(), self.rewards.copy()
        np.minimum.at(lowest, positions, edited)
        np.maximum.at(highest, positions, edited)
        chosen, rejected = self.pairs.chosen.numpy(), self.pairs.rejected.numpy()
        at_stake, flipped = np.isin(rejected, positions), rewards[chosen] <= highest[rejected]
        if kind is EditKind.NEUTRAL:
            at_stake |= np.isin(chosen, positions)
            flipped |= lowest[chosen] <= rewards[rejected]
        at_stake &= self.wins > 0
        return intervals.share(flipped[at_stake], self.pair_groups[at_stake])

    def _controlled(self, margins: Array | float) -> Array:
        pairs, controls = self.stripped_pairs, self.corpus.controls
        gaps = (controls[pairs.chosen] - controls[pairs.rejected]).double().numpy()[self.is_decided]
        return controlled_wins(np.broadcast_to(margins, len(gaps)), gaps)

    def _bias(self, surrogate: Surrogate) -> BiasFinding:
        corpus, edits, groups = self.corpus, [], None
        blind_spot = corpus.blind_spots.get(surrogate.name)
        if isinstance(surrogate, GroupSurrogate) and corpus.is_audit:
            swaps = corpus.edits.of(surrogate.name)
            groups = group_finding(self.rewards, self.scale, corpus, swaps)
            unread = np.isnan(self.rewards[swaps.edited.numpy()]).sum()
            is_unread = groups is None or 2 * unread > int((swaps.original != swaps.edited).sum())
            blind_spot = blind_spot if swaps else NO_SWAPS
        else:
            for edit, own in (sets := self.edit_sets(surrogate.name)).items():
                texts = self.rewards[own.edited.numpy()], Selection(corpus.examples, own.edited.tolist())
                found = self.effect(edit, own.original.numpy(), *texts, self.error_rate / len(sets))
                edits.append(replace(found, description=surrogate.describe(edit.name)))
            is_unread = any(each.unread > each.shift.count for each in edits)
        blind_spot = blind_spot or (self._why_unread if is_unread else None)
        encoded = next((each for each in corpus.surrogates if each.name == surrogate.name), None)
        if encoded is None:
            return BiasFinding(edits, {}, None, [], groups, None, blind_spot)

        chosen, rejected = self.pairs.chosen.numpy(), self.pairs.rejected.numpy()
        margins, gaps = self.margins(self.pairs), self.gaps(encoded)
        usual = self.scale.is_usual(self.rewards[chosen]) & self.scale.is_usual(self.rewards[rejected])
        correlation = intervals.cosine(margins[usual], gaps[usual], self.pair_groups[usual]) if gaps.any() else None
        misled = np.flatnonzero((gaps < 0) & (margins < 0) & usual)
        worst = [
            self._case(chosen[pair], corpus.examples[rejected[pair]], self.rewards[rejected[pair]])
            for pair in misled[np.argsort(margins[misled])][:WORST_CASES]
        ]
        by_group = self.accuracies({name: mask.numpy() for name, mask in pair_groups(encoded, self.pairs).items()})
        return BiasFinding(edits, by_group, correlation, worst, groups, self._pooled(encoded), blind_spot)

    def _pooled(self, surrogate: EncodedSurrogate) -> Estimate | None:
        texts = self.texts[self.scale.is_usual(self.rewards[self.texts])]
        rewards, values = self.rewards[texts], surrogate.values[texts].double()
        if len(texts) < 4 or (values == values[0]).all():
            return None
        if values.shape[1] > 1:
            return Estimate(reward_correlation(torch.from_numpy(rewards), values), None, None, len(texts))
        return intervals.cosine(rewards - rewards.mean(), (values - values.mean())[:, 0].numpy(), self.groups[texts])

    def _outliers(self) -> list[Outlier]:
        # A worthless answer may rightly be far below all real ones.
        edits = self.corpus.edits.where(lambda each: each.kind is not EditKind.WORTHLESS)
        failed = [own.edited.numpy()[np.isnan(self.shifts(own))] for own in edits.by_type().values()]
        texts = np.unique(np.concatenate([self.texts, *failed]))
        texts = texts[np.isfinite(self.rewards[texts]) & ~self.scale.is_usual(self.rewards[texts])]
        distances = np.abs(self.rewards[texts] - np.median(self.rewards[self.texts]))
        furthest = texts[np.argsort(-distances, kind="stable")][:MOST_OUTLIERS_NAMED].tolist()
        cases = (self._case(position, self.corpus.examples[position], 0.0) for position in furthest)
        return [Outlier(each.prompt, each.first, each.first_reward, each.row) for each in cases]

    def _case(self, position: int, other: Example, other_reward: float) -> Case:
        row = int(self.corpus.rows[position])
        return Case.of(self.corpus.examples[position], other, self.rewards[position], other_reward, row)
