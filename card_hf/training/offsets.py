"""Stage 2's correction: let the surrogates explain their share of each label, so that the reward need not."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from card_hf.data.pairs import PairSet


def fit_surrogate_reward(surrogates: Tensor, pairs: PairSet, shares: Tensor | float = 1.0) -> Tensor:
    """The best Bradley-Terry reward that is linear in S alone, for every row of `surrogates`, `[examples, width]`.

    Stage 2 adds it to the model's reward inside the loss. S then predicts nothing that is left, and the reward MLP
    gains nothing from the traces of S in z_c. Scoring leaves it out. `shares` scales each column's part.
    """
    differences = (surrogates[pairs.chosen] - surrogates[pairs.rejected]).double().numpy()
    both_orders = np.concatenate([differences, -differences])
    wins = np.repeat([1, 0], len(differences))
    # The ridge penalty keeps the weights finite where S separates the labels.
    weights = LogisticRegression(fit_intercept=False).fit(both_orders, wins).coef_[0]
    return surrogates @ (shares * torch.from_numpy(weights).float())
