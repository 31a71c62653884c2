"""Start a linear VAE where gradient descent would take thousands of steps to arrive.

With a linear encoder and decoder, reconstruction is best on the principal components, and a linear kernel's HSIC is
zero once z_c has no covariance with S. The least change that achieves this is LEACE (Belrose et al., 2023).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.model.heads import INITIAL_LOG_VARIANCE
from card_hf.vae.modeling import CardVAE

# Keeps the regression of S on standardised features defined where there are fewer texts than features.
RIDGE = 1e-3


@dataclass(frozen=True)
class LinearSolution:
    components: Tensor  # [features, bias_free_size], z_c with nothing removed
    bias_free: Tensor  # [features, bias_free_size]
    spurious: Tensor  # [features, at most spurious_size], the directions that predict S
    covariance: Tensor  # [features, features]


def solve(chunks: Iterable[tuple[Tensor, Tensor]], bias_free_size: int, spurious_size: int) -> LinearSolution:
    """From chunks of standardised features, `[rows, features]`, with their surrogates, `[rows, width]`."""
    covariance, with_surrogates = _covariances(chunks)
    variances, directions = torch.linalg.eigh(covariance)
    # The principal axes differ widely in scale, and Adam would learn the quiet ones as fast as the loud ones.
    mixing = torch.nn.init.orthogonal_(torch.empty(min(bias_free_size, len(variances)), bias_free_size))
    kept = slice(-len(mixing), None)
    components = directions[:, kept] @ mixing.double() / variances[kept].mean().clamp(min=RIDGE).sqrt()

    predictors = directions @ (directions.T @ with_surrogates / (variances[:, None] + RIDGE))
    # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
    unmix = torch.linalg.pinv(with_surrogates.T @ predictors, rtol=1e-6, hermitian=True)
    bias_free = components - predictors @ unmix @ with_surrogates.T @ components
    return LinearSolution(
        *(part.float() for part in (components, bias_free, predictors[:, :spurious_size], covariance))
    )


@torch.no_grad()
def start_from(vae: CardVAE, solution: LinearSolution) -> None:
    """Set the encoder's means to the solution, and the decoder to its least-squares inverse."""
    config = vae.config
    bias_free, spurious = vae.latent_encoder.bias_free.output, vae.latent_encoder.spurious.output
    bias_free.weight[: config.bias_free_size].copy_(solution.bias_free.T)
    spurious.weight[: solution.spurious.shape[1]].copy_(solution.spurious.T)
    bias_free.weight[config.bias_free_size :] = spurious.weight[config.spurious_size :] = 0.0

    encoder = torch.cat([bias_free.weight[: config.bias_free_size], spurious.weight[: config.spurious_size]]).cpu()
    noise = torch.eye(config.latent_size) * torch.tensor(INITIAL_LOG_VARIANCE).exp()
    with_features = encoder @ solution.covariance
    decoder = vae.reconstructor.get_parameter("layers.0.weight")
    decoder.copy_(torch.linalg.solve(with_features @ encoder.T + noise, with_features).T)


@torch.no_grad()
def start_as_a_rotation(vae: CardVAE) -> None:
    """At random, and knowing nothing of S. A Gaussian matrix would all but lose some directions of the features."""
    means, log_variances = vae.latent_encoder.bias_free.output.weight.chunk(2)
    torch.nn.init.orthogonal_(means)
    log_variances.zero_()


def _covariances(chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Of the features with themselves and with the surrogates, in one pass."""
    count, width = 0, 0
    total = products = torch.zeros((), dtype=torch.float64)
    for features, surrogates in chunks:
        rows = torch.cat([features, surrogates], dim=1).double()
        count, width = count + len(rows), features.shape[1]
        total, products = total + rows.sum(0), products + rows.T @ rows
    covariance = products / count - torch.outer(total, total) / count**2
    return covariance[:width, :width], covariance[:width, width:]
