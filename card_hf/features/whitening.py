"""Coordinates in which stage 1 can see the quiet axes of a fine-tuned model's features.

Fine-tuning leaves one axis, the score, with most of the variance. The bias is part of that score, and what tells it
from quality lies in axes so quiet that neither stage would learn from them.
"""

import torch
from torch import Tensor

from card_hf.model.heads import LatentEncoder, Standardizer

# Halfway to one scale for all axes. Going all the way costs accuracy on features that have no such loud axis.
POWER = -0.25
# Axes that are quieter than this gain no more, as a sample cannot tell them from noise.
QUIETEST_VARIANCE = 0.1


class Whitening:
    """A linear map, fitted to `[rows, width]`, that brings the principal axes closer in scale."""

    def __init__(self, features: Tensor) -> None:
        self.standardize = Standardizer(features.shape[1])
        self.standardize.fit(features)
        standardized = self.standardize(features).double()
        variances, axes = torch.linalg.eigh(standardized.T @ standardized / len(features))
        self.matrix = ((axes * (variances + QUIETEST_VARIANCE) ** POWER) @ axes.T).float()

    def __call__(self, features: Tensor) -> Tensor:
        return self.standardize(features) @ self.matrix

    @torch.no_grad()
    def fold_into(self, encoder: LatentEncoder) -> None:
        """Make a linear encoder of whitened features give the same latents from the plain ones."""
        for layer in (encoder.bias_free.output, encoder.spurious.output):
            weight = layer.weight / encoder.standardize.std
            layer.bias.sub_(weight @ encoder.standardize.mean)
            layer.weight[:] = weight @ self.matrix.to(weight.device)
        encoder.standardize.load_state_dict(self.standardize.state_dict())
