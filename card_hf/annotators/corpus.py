"""The corpus of a run that compares annotators."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from card_hf.annotators.votes import Panel, annotators_with_enough_votes, collect_votes
from card_hf.biases.specs import BUILT_IN, SurrogateSpec, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.corpus import Corpus
from card_hf.data.formats import Pair
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection
from card_hf.errors import InputError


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
