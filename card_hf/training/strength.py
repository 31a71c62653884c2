"""How hard to debias."""

import math
from collections.abc import Mapping

from card_hf.data.corpus import Corpus
from card_hf.evaluation.metrics import SAME, SMALLEST_GROUP, Metrics, belongs_to_row, pair_groups

CANDIDATE_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
# Without edits, full strength also removes the real quality that goes with S.
USUAL_STRENGTH = 0.75


def offset_share(strength: float) -> float:
    """What multiplies stage 2's offset. It is whole from half strength on, as it costs less than erasing S does."""
    return min(2 * strength, 1.0)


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


def choose_strength(tried: Mapping[float, Metrics], *, has_edits: bool) -> float:
    """Of the strengths whose worst-group accuracy is within a standard error of the best, the nearest to the usual one.

    A group is often a few dozen pairs, and the plain best would then follow their luck.
    """
    best = max(tried.values(), key=lambda metrics: metrics.worst_group_accuracy)
    lowest = best.worst_group_accuracy - 0.5 / math.sqrt(best.smallest_group)
    usual = 1.0 if has_edits else USUAL_STRENGTH
    close = [strength for strength, metrics in tried.items() if metrics.worst_group_accuracy >= lowest]
    return min(close, key=lambda strength: (abs(strength - usual), -strength))
