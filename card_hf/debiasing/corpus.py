"""The texts that `debias` reads: every surrogate's edits of every text, and folds that each can be held out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from card_hf.biases.groups.swaps import PUT_IN, GroupSurrogate
from card_hf.biases.surrogate import EditKind, Surrogate
from card_hf.data.examples import Example
from card_hf.data.pairs import PairSet
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection, Spool
from card_hf.features.corpus import DistinctExamples
from card_hf.features.surrogate_values import EncodedSurrogate, encode_surrogate

VALIDATION, TRAINING_FOLDS, NEVER_HELD_OUT = 0, 5, 99
USUAL_SHIFTS = 3.0


@dataclass(frozen=True)
class EditSet:
    """One surrogate's edits with one name."""

    surrogate: str
    kind: EditKind
    original: Tensor  # [edits], positions of examples
    edited: Tensor  # [edits]
    is_swap: bool = False  # of one group for another
    is_put_in: bool = False  # where the original mentions no group

    def select(self, keep: Tensor) -> "EditSet":
        return replace(self, original=self.original[keep], edited=self.edited[keep])


@dataclass(frozen=True)
class DebiasCorpus:
    examples: Sequence[Example]  # the data's own first, then the edited ones
    own_texts: int
    folds: Tensor  # [examples]; an edited text is in its original's fold
    undone: Tensor  # [examples]: the same text without what neutral edits can strip
    pairs: PairSet
    edits: list[EditSet]
    surrogates: list[EncodedSurrogate]  # those that vary in the data
    names: list[str]  # of all surrogates
    has_labels: bool  # or else the sides of a pair are in no order
    has_own_validation: bool

    @property
    def without_twins(self) -> list[EncodedSurrogate]:
        """Where no neutral edit can show a bias, the correlation with its surrogate has to stand in."""
        have_twins = {edits.surrogate for edits in self.edits if edits.kind is EditKind.NEUTRAL}
        return [surrogate for surrogate in self.surrogates if surrogate.name not in have_twins]

    def own(self, mask: Tensor) -> Tensor:
        """Positions of the data's own texts within `mask`, `[examples]`."""
        return mask[: self.own_texts].nonzero()[:, 0]

    def pairs_in(self, mask: Tensor) -> PairSet:
        return self.pairs.select(mask[self.pairs.chosen] & mask[self.pairs.rejected])

    def edits_in(self, mask: Tensor) -> list[EditSet]:
        kept = (edits.select(mask[edits.original] & mask[edits.edited]) for edits in self.edits)
        return [edits for edits in kept if len(edits.original)]

    def swaps(self) -> dict[str, list[tuple[int, int]]]:
        """By surrogate: the positions of originals, each beside an edit's."""
        links: dict[str, list[tuple[int, int]]] = {}
        for each in (each for each in self.edits if each.is_swap):
            links.setdefault(each.surrogate, []).extend(zip(each.original.tolist(), each.edited.tolist(), strict=True))
        return links

    def with_edits_undone(self, pairs: PairSet) -> PairSet:
        plain = PairSet(self.undone[pairs.chosen], self.undone[pairs.rejected], pairs.margin)
        return plain.select(plain.chosen != plain.rejected)


def build_debias_corpus(data: Preferences, surrogates: Sequence[Surrogate], seed: int) -> DebiasCorpus:
    distinct, rng = DistinctExamples(surrogates), random.Random(seed)
    train, validation = distinct.add_pairs(data.train), distinct.add_pairs(data.validation)
    for row, example in enumerate(data.unlabeled, start=1):
        distinct.add(example, f"unlabeled: row {row}")
    rewritten = distinct.add_rewritten()
    distinct.check_numbers()
    own = len(distinct.examples)
    edits = [edits for surrogate in surrogates for edits in _edit_sets(distinct, surrogate, own, rng)]
    undone = _undo_edits(distinct, own, {each.surrogate for each in edits if each.kind is EditKind.NEUTRAL}, rng)

    # Whole groups make a fold. A text that is in several takes the lowest, so validation texts are never trained on.
    groups = list(dict.fromkeys(pair.group for pair in data.train))
    fold_of = {group: 1 + index % TRAINING_FOLDS for index, group in enumerate(rng.sample(groups, len(groups)))}
    pairs = PairSet.joined([train, validation])
    of_pairs = torch.tensor([fold_of[pair.group] for pair in data.train] + [VALIDATION] * len(validation))
    folds = torch.full((len(distinct.examples),), NEVER_HELD_OUT)
    for side in (pairs.chosen, pairs.rejected):
        folds.scatter_reduce_(0, side, of_pairs, "amin")
    held_out = {each.group for each in data.held_out_rewrites}
    for position, group in rewritten:
        fold = VALIDATION if group in held_out else fold_of.setdefault(group, 1 + len(fold_of) % TRAINING_FOLDS)
        folds[position] = min(int(folds[position]), fold)
    for original, edited in [*((each.original, each.edited) for each in edits), (torch.arange(own), undone)]:
        folds.scatter_reduce_(0, edited, folds[original], "amin")

    edited_names = {each.surrogate for each in edits}
    encoded = [
        encode_surrogate(surrogate.name, values, torch.arange(own))
        for surrogate, values in zip(surrogates, distinct.measured, strict=True)
        # Edits can show a bias that the data lacks.
        if surrogate.is_measurable and (surrogate.name not in edited_names or len(set(values[:own])) > 1)
    ]
    undone = torch.cat([undone, torch.arange(own, len(folds))])
    names = [surrogate.name for surrogate in surrogates]
    return DebiasCorpus(
        distinct.examples, own, folds, undone, pairs, edits, encoded, names, data.has_labels, data.has_own_validation
    )


def _edit_sets(distinct: DistinctExamples, surrogate: Surrogate, own: int, rng: random.Random) -> list[EditSet]:
    found: dict[tuple[str, EditKind, bool], list[tuple[int, int]]] = {}
    offers = surrogate.edits(Selection(distinct.examples, range(own)), rng)
    for position, edits in zip(range(own), offers, strict=True):
        for edit in edits:
            edited = distinct.add(edit.example, "an edited text")
            found.setdefault((edit.name, edit.kind, edit.raises), []).append((position, edited))
    is_swap = isinstance(surrogate, GroupSurrogate)
    return [
        EditSet(surrogate.name, kind, original, edited, is_swap, is_swap and name.startswith(PUT_IN))
        for (name, kind, _), links in found.items()
        for original, edited in [torch.tensor(links).T]
    ]


def _undo_edits(distinct: DistinctExamples, own: int, neutral: set[str], rng: random.Random) -> Tensor:
    texts: Sequence[Example] = Selection(distinct.examples, range(own))
    for surrogate in (each for each in distinct.surrogates if each.name in neutral and not each.is_tied):
        texts = Spool(
            next((edit.example for edit in edits if edit.kind is EditKind.NEUTRAL and not edit.raises), text)
            for text, edits in zip(texts, surrogate.edits(texts, rng), strict=True)
        )
    return torch.tensor([distinct.add(text, "an edited text") for text in texts])


def swap_limits(edit_sets: Sequence[EditSet], rewards: Tensor) -> dict[str, float]:
    """By surrogate, the most that a swap's shift counts for. A few, as of "Paris is in France", are not neutral."""
    shifts: dict[str, list[Tensor]] = {}
    for each in (each for each in edit_sets if each.is_swap):
        shifts.setdefault(each.surrogate, []).append((rewards[each.edited] - rewards[each.original]).abs())
    return {name: USUAL_SHIFTS * float(np.quantile(torch.cat(own), 0.75)) + 1e-9 for name, own in shifts.items()}
