"""Accuracy with the biases held equal.

A model that wins pairs by a bias loses them when it is cured, so plain accuracy on biased labels falls as a reward gets
truer. Giving the bias back before counting leaves only real damage to be seen.
"""

import numpy as np
from sklearn.linear_model import LogisticRegression

from card_hf.evaluation.intervals import Array


def bradley_terry_weights(differences: Array) -> Array:
    """The weights of the columns of `differences`, chosen less rejected, that best predict which side was chosen."""
    if not differences.any():
        return np.zeros(differences.shape[1])
    both_orders, wins = np.concatenate([differences, -differences]), np.repeat([1, 0], len(differences))
    # The ridge penalty keeps the weights finite where a column separates the labels.
    return LogisticRegression(fit_intercept=False).fit(both_orders, wins).coef_[0]


def controlled_wins(margins: Array, gaps: Array) -> Array:
    """1 for each pair that the reward's margin and the surrogates' `gaps`, `[pairs, width]`, rank rightly together.

    A tie counts as a half. A reward that is wrong more often than right gets no credit for being turned round.
    """
    differences = np.column_stack([margins, gaps])
    weights = bradley_terry_weights(differences)
    logits = differences @ weights if weights[0] >= 0 else gaps @ bradley_terry_weights(gaps)
    return np.heaviside(logits, 0.5)
