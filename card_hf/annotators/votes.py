"""Pairs that remember who judged them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.data.formats import Pair
from card_hf.data.pairs import PairSet
from card_hf.errors import InputError

FEWEST_VOTES = 20


@dataclass(frozen=True)
class Votes:
    pairs: PairSet
    annotator: Tensor  # [pairs], an index
    gaps: Tensor | None  # [pairs], by how much the chosen side was rated higher; None for preferences


@dataclass(frozen=True)
class Panel:
    """The annotators, and their votes on the examples of a corpus."""

    names: list[str]
    train: Votes
    validation: Votes


def annotators_with_enough_votes(train: Sequence[Pair]) -> tuple[list[str], list[str]]:
    """Their names, and a note on the others."""
    counts = Counter(pair.annotator for pair in train)
    if len(counts) < 2:
        raise InputError(
            f"All labels are from one annotator, {train[0].annotator!r:.40}, and a bias is found by comparing several. "
            "Name the bias with a surrogate instead."
        )
    names = sorted(name for name, count in counts.items() if count >= FEWEST_VOTES)
    if len(names) < 2:
        raise InputError(
            f"Too few labels per annotator: {len(names)} of {len(counts)} have the {FEWEST_VOTES} training labels that "
            "one needs, and there must be two. Merge annotators into groups, or add labels."
        )
    left_out = len(counts) - len(names)
    note = f"Annotators with under {FEWEST_VOTES} training labels, which only stage 2 reads: {left_out}."
    return names, [note] if left_out else []


def collect_votes(pairs: Sequence[Pair], positions: PairSet, names: Sequence[str]) -> Votes:
    """The votes of the named annotators. `positions` are those of `pairs` in the corpus."""
    indices = {name: index for index, name in enumerate(names)}
    annotator = torch.tensor([indices.get(pair.annotator, -1) for pair in pairs])
    keep = annotator >= 0
    gaps = None if pairs[0].gap is None else torch.tensor([pair.gap for pair in pairs])[keep]
    return Votes(positions.select(keep), annotator[keep], gaps)
