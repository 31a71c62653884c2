"""Give a corrected reward the source's mean and spread, on which an RL run's settings depend."""

import torch
from torch import Tensor

from card_hf.debiasing.last_layer import LastLayer, Weights

# Each round is exact for a linear reward with a bias. Other heads converge within a few.
ROUNDS = 20


def with_added(layer: LastLayer, weights: Weights, change: Tensor) -> Weights:
    """The weights under which each reward rises by its features times `change`, `[width]`."""
    return Weights(weights.weight + torch.outer(layer.direction, change), weights.bias)


def match_scale(layer: LastLayer, weights: Weights, features: Tensor, source: Tensor, constant: Tensor) -> Weights:
    """`features` and the `source` rewards are those of unedited texts. `constant` stands in for a missing bias.

    Only the reward's own output changes, so a head's other outputs stay as they are.
    """
    centre = features.mean(0).double()
    for _ in range(ROUNDS):
        factor = source.std(correction=0) / layer.rewards(features, weights).std(correction=0).clamp(min=1e-12)
        weights = with_added(layer, weights, (factor - 1) * _slope(layer, weights, centre))
        gap = source.mean() - layer.rewards(features, weights).mean()
        if weights.bias is None:
            weights = with_added(layer, weights, gap * constant)
        else:
            weights = Weights(weights.weight, weights.bias + gap * layer.direction)
        if abs(factor - 1) < 1e-6:
            break
    return weights


def _slope(layer: LastLayer, weights: Weights, centre: Tensor) -> Tensor:
    """The reward's gradient by the features at `centre`, `[width]`."""
    slope: Tensor = torch.func.grad(lambda features: layer.rewards(features[None], weights)[0])(centre)
    return slope
