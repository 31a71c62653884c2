"""Stage 2's targets where there are no labels: the old model's scores, corrected for the surrogates."""

import torch
from sklearn.linear_model import LinearRegression
from torch import Tensor

from card_hf.features.corpus import Corpus
from card_hf.training.strength import Strength


def corrected_scores(scores: Tensor, corpus: Corpus, strength: Strength) -> Tensor:
    """Each example's score, averaged with its edited twin's, less what is then still linear in S.

    The result is in standard deviations of the training texts' scores, and the correction follows the strength.
    """
    texts, surrogates = corpus.stage_one, corpus.values()
    corrected = scores if corpus.twins is None else corpus.twins.mean(scores)
    slopes = LinearRegression().fit(surrogates[texts].double(), corrected[texts].double()).coef_
    corrected = corrected - surrogates @ torch.from_numpy(slopes).float()
    return scores.lerp(corrected, strength.offset_share) / scores[texts].std().clamp(min=1e-12)
