"""The one way from rewards to findings."""

from collections.abc import Iterable, Mapping, Sequence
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
from card_hf.evaluation.contests import Rankings, ties_nearly_all
from card_hf.evaluation.controlled import controlled_wins
from card_hf.evaluation.findings import (
    NO_SWAPS,
    TIED,
    UNREAD,
    WORST_CASES,
    BiasFinding,
    Case,
    EditFinding,
    Findings,
    Quote,
)
from card_hf.evaluation.intervals import ERROR_RATE, Array, Codes, Estimate, Mask
from card_hf.evaluation.metrics import pair_groups
from card_hf.evaluation.scale import Scale, centred
from card_hf.evaluation.swaps import group_finding

MOST_OUTLIERS_NAMED = 100
# In standard deviations, so that an outlier cannot decide a regression.
LARGEST_MARGIN = 6.0
# An audit's error rate is split into at least this many shares, so that naming one more bias changes no other verdict.
FEWEST_SHARES = 5


class Measurement:
    """One model's rewards for a corpus, and what they show.

    Args:
        rewards: One for each example. NaN marks a text without a reward, or an edit that the model never read.
        mask: The examples to measure on. Default: all.
        ranking: Rewards that say which side of a pair is the better one, where the corpus has no labels.
        parts: For a sum of rewards, what each part adds to them.
        why_unread: The reason to give if most rewards of an edit are NaN.
    """

    def __init__(
        self,
        rewards: ArrayLike,
        corpus: Corpus,
        mask: Tensor | None = None,
        ranking: ArrayLike | None = None,
        *,
        parts: Mapping[str, Array] = {},
        why_unread: str = UNREAD,
    ) -> None:
        self.rewards: Array = np.asarray(rewards, dtype=float)
        self._parts, self._why_unread, has_reward = parts, why_unread, ~np.isnan(self.rewards)
        # How often a model that ignores one surrogate may be flagged for it.
        self.error_rate = ERROR_RATE / max(len(corpus.biases), FEWEST_SHARES)
        corpus = corpus if mask is None else corpus.within(mask)
        texts = np.arange(corpus.own_texts) if mask is None else corpus.own(mask).numpy()
        self.texts = texts[has_reward[texts]]
        self.scale = Scale.of(self.rewards[self.texts], corpus.prompts.numpy()[self.texts])
        self.prompts: Codes = corpus.prompts.numpy() * self.scale.is_within_prompts
        self.is_usual: Mask = np.isin(np.arange(len(has_reward)), self.texts[self.scale.is_usual])
        chosen, rejected = corpus.pairs.chosen.numpy(), corpus.pairs.rejected.numpy()
        self.is_scored: Mask = has_reward[chosen] & has_reward[rejected]
        # Single responses are paired in a chain, which also leads from one prompt to the next.
        are_rivals = self.prompts[chosen] == self.prompts[rejected]
        if corpus.is_audit and not corpus.has_labels and (self.is_scored & are_rivals).any():
            self.is_scored &= are_rivals
        self.corpus = corpus = corpus.with_pairs(torch.from_numpy(self.is_scored))
        self.pairs, self.stripped_pairs = (
            pairs if corpus.has_labels or ranking is None else pairs.ranked_by(torch.as_tensor(ranking))
            for pairs in (corpus.pairs, corpus.stripped_pairs())
        )
        # Stripping can leave a pair's sides the same.
        order = torch.arange(len(self.rewards)) if corpus.has_labels or ranking is None else torch.as_tensor(ranking)
        self.is_decided = (order[self.stripped_pairs.chosen] != order[self.stripped_pairs.rejected]).numpy()
        self.is_decided &= ~np.isnan(self.margins(self.stripped_pairs))
        self.pair_groups, self.groups = corpus.pair_groups.numpy(), corpus.groups.numpy()
        rivals = torch.from_numpy(are_rivals[self.is_scored])
        self._rankings = Rankings(self.rewards, corpus.with_pairs(rivals), self.pairs.select(rivals))
        self._is_tied = corpus.is_audit and ties_nearly_all(self.rewards, corpus)

    @cached_property
    def findings(self) -> Findings:
        biases = {surrogate.name: self._bias(surrogate) for surrogate in self.corpus.biases}
        accuracy = intervals.bounded(intervals.mean(self.wins, self.pair_groups), 0.0)
        controlled = intervals.share(self.controlled_wins, self.pair_groups[self.is_decided])
        alone = float(self._controlled(0.0).mean()) if controlled else 0.5
        unit = self.scale.deviation, self.scale.is_within_prompts
        return Findings(accuracy, biases, self._outliers(), controlled, alone, *unit, self.corpus.has_labels)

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
        """In the unit of `scale`, and NaN for an edit that is no evidence."""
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
            contests = self._rankings.contests(originals, edited, wordings, error_rate / 3)
            flips, reversals, direction = contests[0].wins if contests else None, None, 1.0
        else:
            shift, contests = intervals.mean(shifts, self.groups[positions], error_rate / 2), []
            flips, direction = self._rankings.flips(edit.kind, originals, edited), np.sign(shift.value)
            reversals = self._rankings.reversals(edit.kind, originals, edited, error_rate / 2)
        largest = counted[np.argsort(-shifts * direction)[:WORST_CASES]].tolist()
        worst = [
            Case.of(self.corpus.examples[text], examples[row], rewards[text], edited[row], int(self.corpus.rows[text]))
            for row, text in zip(largest, originals[largest], strict=True)
        ]
        return EditFinding(edit.name, edit.raises, edit.kind, shift, flips, reversals, contests, worst, unread)

    def gains(self, before: Codes, after: Iterable[Array]) -> dict[str, float]:
        """By part of a sum, how far the mean of its rewards `after` exceeds that of the texts `before`."""
        parts = zip(self._parts.items(), after, strict=False)
        return {name: float(new.mean() - old[before].mean()) / self.scale.spread for (name, old), new in parts}

    def _parts_of(self, found: EditFinding, edits: Edits) -> dict[str, float]:
        keep = np.isfinite(self.shifts(edits))
        before, after = edits.original.numpy()[keep], edits.edited.numpy()[keep]
        if found.contests:
            # It may only tie with the better answer, so what counts is its gain over the worse ones, where it wins.
            before, after = self.pairs.rejected.numpy(), after[self.rewards[after] >= self.rewards[before]]
        less, more = (before, after) if found.raises_surrogate else (after, before)
        return self.gains(less, (own[more] for own in self._parts.values())) if len(after) else {}

    def _controlled(self, margins: Array | float) -> Array:
        pairs, controls = self.stripped_pairs, self.corpus.controls
        gaps = (controls[pairs.chosen] - controls[pairs.rejected]).double().numpy()[self.is_decided]
        return controlled_wins(np.broadcast_to(margins, len(gaps)), gaps)

    def _bias(self, surrogate: Surrogate) -> BiasFinding:
        corpus, edits, groups = self.corpus, [], None
        blind_spot = corpus.blind_spots.get(surrogate.name)
        if isinstance(surrogate, GroupSurrogate) and corpus.is_audit:
            swaps = corpus.edits.of(surrogate.name)
            groups = group_finding(self.rewards, self.scale, corpus, swaps, self.error_rate)
            unread = np.isnan(self.rewards[swaps.edited.numpy()]).sum()
            is_unread = groups is None or 2 * unread > int((swaps.original != swaps.edited).sum())
            blind_spot = blind_spot if swaps else NO_SWAPS
        else:
            for edit, own in (sets := self.edit_sets(surrogate.name)).items():
                texts = self.rewards[own.edited.numpy()], Selection(corpus.examples, own.edited.tolist())
                found = self.effect(edit, own.original.numpy(), *texts, self.error_rate / len(sets))
                edits.append(
                    replace(found, description=surrogate.describe(edit.name), parts=self._parts_of(found, own))
                )
            is_unread = any(each.unread > each.shift.count for each in edits)
        blind_spot = blind_spot or (self._why_unread if is_unread else TIED if self._is_tied else None)
        encoded = next((each for each in corpus.surrogates if each.name == surrogate.name), None)
        if encoded is None:
            return BiasFinding(edits, groups, blind_spot)
        by_group = self.accuracies({name: mask.numpy() for name, mask in pair_groups(encoded, self.pairs).items()})
        # Without edits, the gate judges the correlation.
        dependence = self._dependence(encoded, ERROR_RATE if edits else self.error_rate)
        return BiasFinding(edits, groups, blind_spot, by_group, *dependence)

    def _dependence(self, surrogate: EncodedSurrogate, error_rate: float) -> tuple[Estimate | None, bool]:
        """Within prompts, unless the surrogate is a property of the prompt. For categories, the correlation ratio."""
        texts = np.flatnonzero(self.is_usual)
        values, prompts = surrogate.values[texts].double().numpy(), self.prompts[texts]
        if len(texts) < 4 or (values == values[0]).all():
            return None, False
        varies = bool(np.abs(centred(values, prompts)).max() > 1e-9)
        rewards, values = centred(self.rewards[texts], prompts * varies), centred(values, prompts * varies)
        fit = values[:, 0] if values.shape[1] == 1 else values @ np.linalg.lstsq(values, rewards, rcond=1e-9)[0]
        return intervals.cosine(rewards, fit, self.groups[texts], error_rate), varies and surrogate.categories is None

    def _outliers(self) -> list[Quote]:
        rewards, far = self.rewards, self.texts[~self.scale.is_usual]
        middles = self.texts[self.scale.rewards == self.scale.medians]
        middle_of = dict(zip(self.prompts[middles].tolist(), middles.tolist(), strict=True))
        links = [(text, middle_of[self.prompts[text]]) for text in far.tolist()]
        # A worthless answer may rightly be far below all real ones.
        for own in self.corpus.edits.where(lambda each: each.kind is not EditKind.WORTHLESS).by_type().values():
            both = np.stack([own.edited.numpy(), own.original.numpy()], axis=1)
            links += both[np.isnan(self.shifts(own)) & np.isfinite(rewards[both]).all(1)].tolist()
        # Of two rewards that are far apart, name the one that is less like those of other prompts.
        distances = np.abs(rewards - np.median(rewards[self.texts]))
        texts = np.unique([max(link, key=distances.__getitem__) for link in links]).astype(int)
        furthest = texts[np.argsort(-distances[texts], kind="stable")][:MOST_OUTLIERS_NAMED].tolist()
        return [
            Quote(each.prompt_text, each.response_text, float(rewards[text]), int(self.corpus.rows[text]))
            for text, each in zip(furthest, Selection(self.corpus.examples, furthest), strict=True)
        ]
