"""The Hilbert-Schmidt independence criterion (Gretton et al., 2007)."""

from collections.abc import Sequence

import torch
from torch import Tensor

TINY = 1e-12


def gaussian_kernel(points: Tensor) -> Tensor:
    """exp(-d² / mean d²) between the rows of `points`, `[n, width]`, as `[n, n]`.

    The bandwidth follows the data, inside the gradient, so rescaling the latents cannot evade the penalty. On binary
    and one-hot rows this kernel, once centred, is a multiple of the one that tests for equality.
    """
    centred = points.float() - points.float().mean(0)
    squared_norms = centred.square().sum(1)
    with torch.autocast(points.device.type, enabled=False):
        distances = (squared_norms[:, None] + squared_norms - 2 * centred @ centred.T).clamp(min=0)
    return torch.exp(-distances / distances.mean().clamp(min=TINY))


def hsic(latents: Tensor, surrogates: Sequence[Tensor], *, normalized: bool = False) -> Tensor:
    """HSIC between `latents`, `[n, width]`, and each surrogate, `[n, its width]`, as `[len(surrogates)]`.

    Raw: tr(KHLH) / (n - 1)². Normalised: the cosine between HKH and HLH, from 0 to 1.
    """
    latent_kernel = _centre(gaussian_kernel(latents))
    surrogate_kernels = torch.stack([_centre(gaussian_kernel(surrogate)) for surrogate in surrogates])
    if normalized:
        return _cosine(latent_kernel, surrogate_kernels)
    return (latent_kernel * surrogate_kernels).sum((1, 2)) / max(len(latents) - 1, 1) ** 2


def unbiased_dependence(latents: Tensor, surrogate: Tensor) -> Tensor:
    """Normalised HSIC from the unbiased estimator: about 0 for independent samples of any size from 4 up."""
    return _cosine(_u_centre(gaussian_kernel(latents)), _u_centre(gaussian_kernel(surrogate)))


def _centre(kernel: Tensor) -> Tensor:
    return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()


def _u_centre(kernel: Tensor) -> Tensor:
    n = len(kernel)
    off_diagonal = 1 - torch.eye(n, device=kernel.device)
    sums = (kernel * off_diagonal).sum(0)
    return (kernel - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))) * off_diagonal


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    def inner(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum((-2, -1))

    return inner(first, second) / (inner(first, first) * inner(second, second) + TINY).sqrt()
