"""How hard to debias, and the warnings that go with the data."""

import math
from collections.abc import Mapping

from card_hf.data.corpus import Corpus
from card_hf.evaluation.metrics import HIGHER, LOWER, SAME, SMALLEST_GROUP, Metrics, belongs_to_row, pair_groups

CANDIDATE_STRENGTHS = (0.0, 0.5, 0.75, 1.0)
SEPARATING_SHARE = 0.98


def hsic_share(strength: float) -> float:
    """The share of the full HSIC weight. A small share already goes a long way, hence the cube."""
    return strength**3


def why_strength_cannot_be_chosen(corpus: Corpus, *, has_own_validation: bool) -> str | None:
    """None if the validation pairs can show what a bias costs, for every surrogate."""
    for surrogate in corpus.surrogates:
        groups = pair_groups(surrogate, corpus.validation)
        large = [name for name, mask in groups.items() if name != SAME and mask.sum() >= SMALLEST_GROUP]
        if len(large) < 2:
            return f"the validation data lacks two groups of {SMALLEST_GROUP} pairs or more for {surrogate.name}"
        if belongs_to_row(surrogate, corpus.validation) and not has_own_validation:
            return f"{surrogate.name} belongs to the row, so a split of the training data rewards the same shortcut"
    return None


def choose_strength(tried: Mapping[float, Metrics]) -> float:
    """The highest strength whose worst-group accuracy is within one standard error of the best.

    The worst group is often a few dozen pairs. Where they cannot tell two strengths apart, the less biased one wins.
    """
    best = max(tried.values(), key=lambda metrics: metrics.worst_group_accuracy)
    accuracy = best.worst_group_accuracy
    error = math.sqrt(accuracy * (1 - accuracy) / best.worst_group_pairs)
    return max(strength for strength, metrics in tried.items() if metrics.worst_group_accuracy >= accuracy - error)


def separation_warnings(corpus: Corpus) -> list[str]:
    """One line for each surrogate that decides nearly every training pair, even with the edited twins."""
    pairs = corpus.train if corpus.twins is None else corpus.train.with_twins(corpus.twins)
    warnings = []
    for surrogate in corpus.surrogates:
        groups = pair_groups(surrogate, pairs)
        for name in (HIGHER, LOWER):
            if name in groups and groups[name].float().mean() >= SEPARATING_SHARE:
                warnings.append(
                    f"Warning: {surrogate.name} decides nearly every training pair ({name}), so these pairs cannot "
                    "tell it from quality. Add pairs that go the other way, or unlabeled text in which the two "
                    "are unrelated."
                )
    return warnings
