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
from card_hf.data.spool import Spool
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


def build_panel(data: Preferences, corpus: Corpus) -> tuple[Preferences, Corpus, Panel]:
    """The panel holds every vote. Tied ratings state no preference, so the pairs that come back lack them."""
    if len(counts := Counter(pair.annotator for pair in data.train)) < 2:
        raise InputError(
            f"All labels are from one annotator, {min(counts)!r:.40}, and a bias is found by comparing several. "
            "Name the bias with a surrogate instead."
        )
    if len(names := sorted(name for name, count in counts.items() if count >= FEWEST_VOTES)) < 2:
        raise InputError(
            f"Too few labels per annotator: {len(names)} of {len(counts)} have the {FEWEST_VOTES} training labels that "
            "one needs, and there must be two. Merge annotators into groups, or add labels."
        )
    panel = Panel(names, _votes(data.train, corpus.train, names), _votes(data.validation, corpus.validation, names))
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    left_out = len(counts) - len(names)
    notes = [f"Annotators with under {FEWEST_VOTES} training labels, which only stage 2 reads: {left_out}."]
    corpus = corpus.with_pairs(torch.tensor([pair.gap != 0 for part in (data.train, data.validation) for pair in part]))
    decided = Spool(pair for pair in data.validation if pair.gap != 0)
    return replace(data, validation=decided, notes=[*data.notes, *notes * bool(left_out)]), corpus, panel


def describing_surrogates(specs: Sequence[SurrogateSpec], pairs: Sequence[Pair]) -> list[Surrogate]:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    varying = (each for each in unnamed if len({each.measure(side) for pair in pairs for side in pair.examples}) > 1)
    return parse_surrogates([*specs, *varying])


def _votes(pairs: Sequence[Pair], positions: PairSet, names: Sequence[str]) -> Votes:
    """The votes of the named annotators. `positions` are those of `pairs` in the corpus."""
    indices = {name: index for index, name in enumerate(names)}
    annotator = torch.tensor([indices.get(pair.annotator, -1) for pair in pairs])
    keep = annotator >= 0
    gaps = None if pairs[0].gap is None else torch.tensor([pair.gap for pair in pairs])[keep]
    return Votes(positions.select(keep), annotator[keep], gaps)
