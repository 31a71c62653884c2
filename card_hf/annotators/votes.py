"""Pairs that remember who judged them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from card_hf.biases.specs import BUILT_IN, SurrogateSpec, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.formats import Pair
from card_hf.data.pairs import PairSet
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection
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


def describing_surrogates(specs: Sequence[SurrogateSpec], pairs: Sequence[Pair]) -> list[Surrogate]:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    return parse_surrogates([*specs, *(surrogate for surrogate in unnamed if _varies(surrogate, pairs))])


def build_panel(data: Preferences, corpus: Corpus) -> tuple[Preferences, Corpus, Panel]:
    """The panel holds every vote. Tied ratings state no preference, so the pairs that come back lack them."""
    names, left_out = annotators_with_enough_votes(data.train)
    votes = collect_votes(data.train, corpus.train, names), collect_votes(data.validation, corpus.validation, names)
    panel = Panel(names, *votes)
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    in_train, in_validation = (torch.tensor([pair.gap != 0 for pair in part]) for part in (data.train, data.validation))
    corpus = corpus.with_pairs(torch.cat([in_train, in_validation]))
    decided = Selection(data.validation, in_validation.nonzero()[:, 0].tolist())
    return replace(data, validation=decided, notes=[*data.notes, *left_out]), corpus, panel


def _varies(surrogate: Surrogate, pairs: Sequence[Pair]) -> bool:
    first = surrogate.measure(pairs[0].chosen)
    return any(surrogate.measure(side) != first for pair in pairs for side in (pair.chosen, pair.rejected))
