"""`--tune head`: every strength's rewards for texts that its correction has not seen."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from card_hf.debiasing.corpus import NEVER_HELD_OUT, VALIDATION, DebiasCorpus
from card_hf.debiasing.correction import Correction, fit_correction, linear_scores
from card_hf.training.strength import CorrectionStrength

STRENGTHS = tuple(step / 20 for step in range(21))
# From this many validation pairs on, further folds would add little.
ENOUGH_PAIRS = 3000


def held_out_folds(corpus: DebiasCorpus) -> list[int]:
    """A correction takes moments to solve, so each fold of the training pairs is held out in its turn too."""
    if corpus.has_own_validation or len(corpus.pairs_in(corpus.folds == VALIDATION)) >= ENOUGH_PAIRS:
        return [VALIDATION]
    return [fold for fold in corpus.folds.unique().tolist() if fold != NEVER_HELD_OUT]


def cross_validate(
    features: Tensor, source: Tensor, corpus: DebiasCorpus, folds: Sequence[int], final: Correction
) -> Callable[[CorrectionStrength], Tensor]:
    """Each example's reward from the correction that left its fold out. `final` left out the validation fold."""
    changes = torch.zeros(len(source), len(final.parts), dtype=torch.float64)
    for fold in folds:
        inside = corpus.folds == fold
        fitted = final if fold == VALIDATION else fit_correction(features, source, corpus, ~inside)
        parts = fitted.reward_parts
        changes[inside] = (linear_scores(features, parts) - fitted.mean @ parts)[inside]
    return lambda strength: source + changes @ changes.new_tensor(strength.shares)
