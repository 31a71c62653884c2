"""The stage 1 model for several annotators."""

import copy

import torch
from torch import Tensor, nn

from card_hf.model.configuration_card import CardConfig
from card_hf.model.heads import LatentEncoder


class AnnotatorModel(nn.Module):
    """Equation 2 of the paper: one encoder z = h(T), and a linear reward W_k z for each annotator k."""

    def __init__(self, config: CardConfig, annotators: int) -> None:
        super().__init__()
        self.config = config
        # All latents come from the head for z_c until `split` knows which of them are shared.
        self.latent_encoder = LatentEncoder(config)
        self.latent_encoder.spurious.requires_grad_(False)
        self.weights = nn.Parameter(0.1 * torch.randn(annotators, config.bias_free_size))

    def latents(self, features: Tensor) -> Tensor:
        latents: Tensor = self.latent_encoder(features)[0].z_c
        return latents

    def forward(self, chosen_features: Tensor, rejected_features: Tensor, annotator: Tensor) -> Tensor:
        """The annotator's reward for the chosen text less that for the rejected one, `[batch]`."""
        chosen, rejected = self.latents(torch.cat([chosen_features, rejected_features])).chunk(2)
        return (self.weights[annotator.long()] * (chosen - rejected)).sum(1)

    @torch.no_grad()
    def split(self, target: LatentEncoder, shared: Tensor, others: Tensor, centre: Tensor) -> None:
        """Make `target`'s z_c `(z - centre) @ shared`, and its z_s `(z - centre) @ others`."""
        hidden, last = list(self.latent_encoder.bias_free.layers)[:-1], self.latent_encoder.bias_free.output
        target.standardize = copy.deepcopy(self.latent_encoder.standardize)
        for head, basis in ((target.bias_free, shared), (target.spurious, others)):
            for layer, source in zip(head.layers, hidden, strict=False):
                layer.load_state_dict(source.state_dict())
            size, output, columns = basis.shape[1], head.output, basis.to(last.weight)
            output.weight.zero_()[:size] = columns.T @ last.weight[: len(basis)]
            output.bias.zero_()[:size] = (last.bias[: len(basis)] - centre.to(last.bias)) @ columns
