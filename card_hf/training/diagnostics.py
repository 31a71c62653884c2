"""Warnings that the data or the result cannot be trusted, each with its remedy."""

from collections.abc import Mapping

import torch
from torch import Tensor

from card_hf.corpus.corpus import Corpus
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.pairs import PairSet
from card_hf.evaluation.metrics import HIGHER, LOWER, SMALLEST_GROUP, is_equal_within_pairs, pair_groups

SEPARATING_SHARE = 0.98
HIGH_DEPENDENCE = 0.05
MOST_PAIRS_FOR_PROBE = 4096


def separation_warnings(corpus: Corpus, features: Tensor) -> list[str]:
    """One line for each surrogate that decides nearly every training pair, even with the edited twins."""
    pairs = corpus.augmented_pairs()
    warnings = []
    for surrogate in corpus.surrogates:
        groups = pair_groups(surrogate, pairs)
        ways = [name for name in (HIGHER, LOWER) if name in groups and groups[name].float().mean() >= SEPARATING_SHARE]
        if (
            is_equal_within_pairs(surrogate, pairs)
            and not corpus.has_unlabeled
            and _picks_winner(surrogate, corpus, features)
        ):
            ways.append("its value tells which kind of response wins")
        warnings += [
            f"Warning: {surrogate.name} decides nearly every training pair ({way}), so these pairs cannot tell it "
            "from quality. Add pairs that go the other way, or unlabeled text in which the two are unrelated."
            for way in ways
        ]
    return warnings


def dependence_warnings(dependence: Mapping[str, float], strength: float, validation_pairs: int) -> list[str]:
    """One line for each surrogate that z_c still depends on, beyond what so few held-out texts show by chance."""
    remedy = "Add unlabeled text like the validation texts, or adapt the backbone with --tune lora"
    if strength < 1:
        remedy = "Raise the strength, or add unlabeled text like the validation texts"
    return [
        f"Warning: at strength {strength:g}, z_c still depends on {name} in held-out texts "
        f"(HSIC {value:.2f}), so the reward can too. {remedy}."
        for name, value in dependence.items()
        if strength > 0 and value > HIGH_DEPENDENCE + 2 / validation_pairs
    ]


def _picks_winner(surrogate: EncodedSurrogate, corpus: Corpus, features: Tensor) -> bool:
    """Whether one direction for each value of a row's S ranks the held-out pairs, where one for all rows does not."""
    step = 1 + (len(corpus.train) + len(corpus.validation)) // MOST_PAIRS_FOR_PROBE
    train, validation = corpus.train, corpus.validation
    chosen = torch.cat([train.chosen, validation.chosen])[::step]
    rejected = torch.cat([train.rejected, validation.rejected])[::step]
    held_out = torch.arange(len(chosen)) * step >= len(train)
    differences = features[chosen] - features[rejected]

    def ranked_rightly(group: Tensor) -> int:
        return int((differences[group & held_out] @ differences[group & ~held_out].sum(0) > 0).sum())

    groups = pair_groups(surrogate, PairSet(chosen, rejected, torch.zeros(len(chosen))))
    by_value, pooled = sum(map(ranked_rightly, groups.values())), ranked_rightly(torch.ones_like(held_out))
    return by_value >= SEPARATING_SHARE * int(held_out.sum()) and by_value - pooled >= SMALLEST_GROUP
