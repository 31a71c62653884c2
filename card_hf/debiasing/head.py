"""`--tune head`: every strength's rewards for texts that its correction has not seen."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from card_hf.corpus.corpus import NEVER_HELD_OUT, VALIDATION, Corpus
from card_hf.debiasing.correction import Correction, linear_scores
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.training.strength import CorrectionStrength

STRENGTHS = tuple(step / 20 for step in range(21))
# From this many validation pairs on, further folds would add little.
ENOUGH_PAIRS = 3000


def held_out_folds(corpus: Corpus) -> list[int]:
    """A correction takes moments to solve, so each fold of the training pairs is held out in its turn too."""
    has_groups = corpus.validation_groups >= FEWEST_GROUPS
    if corpus.has_own_validation or (has_groups and len(corpus.validation) >= ENOUGH_PAIRS):
        return [VALIDATION]
    return [fold for fold in corpus.folds.unique().tolist() if fold != NEVER_HELD_OUT]


def held_out_change(
    corrections: Mapping[int, Correction], features: Tensor, folds: Tensor
) -> Callable[[CorrectionStrength], Tensor]:
    """What each text's reward gains from the correction that left its fold out."""
    changes = torch.zeros(len(features), 4, dtype=torch.float64)
    for fold, fitted in corrections.items():
        parts = fitted.reward_parts
        changes[folds == fold] = (linear_scores(features, parts) - fitted.mean @ parts)[folds == fold]
    return lambda strength: changes @ changes.new_tensor(strength.shares)
