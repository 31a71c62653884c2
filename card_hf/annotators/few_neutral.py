"""Find a bias that most annotators have and only a few ignore.

Among all directions some have a few weights near zero by luck, so the search for sparse ones misses such a bias. Here
the texts name a single direction, and leave luck nothing to choose from.
"""

import warnings

import torch
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from card_hf.annotators.heads import Heads

TRAITS = 16
# Excess kurtosis. Gaussian features have no independent components, only arbitrary ones.
LEAST_KURTOSIS = 0.5
LEAST_CORRELATION = 0.5
FEWEST_NEUTRAL = 2


def main_trait(features: Tensor, latents: Tensor) -> Tensor | None:
    """How the latents move with the independent component of the features that they follow most, as a unit vector.

    Both are differences between a vote's sides, `[votes, width]`, and the latents are white.
    """
    both_ways = torch.cat([features, -features]).double()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        analysis = FastICA(min(TRAITS, int(torch.linalg.matrix_rank(features.float()))), random_state=0)
        traits = torch.from_numpy(analysis.fit_transform(both_ways.numpy()))[: len(features)]
    direction: Tensor = max(traits.T @ latents / len(traits), key=torch.norm)
    is_clear = (traits.pow(4).mean(0) - 3).abs().median() > LEAST_KURTOSIS and direction.norm() > LEAST_CORRELATION
    return direction / direction.norm() if is_clear else None


def is_ignored_by_some(heads: Heads, direction: Tensor) -> bool:
    """Some weights are near zero and clearly under half of the usual one, and nobody has the opposite taste."""
    (weights,), (variances,) = heads.along(direction[None])
    usual, errors = weights.median(), variances.sqrt()
    weights = weights * usual.sign()
    is_neutral = (weights.abs() < 3 * errors) & (weights + 2 * errors < usual.abs() / 2)
    return bool(is_neutral.sum() >= max(FEWEST_NEUTRAL, len(weights) / 10) and (weights > -3 * errors).all())
