"""The paper's synthetic data (section 5.1): a random causal model of the latents, mixed by a random network."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale
from torch import Tensor, nn

BIAS_FREE_SIZE = 4
SAMPLES_PER_VALUE = 20_000
EDGE_PROBABILITY = 0.5
MECHANISM_WIDTH = 16
LEAK = 0.2
POINTS_FOR_REGRESSION = 2000


@dataclass(frozen=True)
class Sample:
    features: Tensor
    surrogates: Tensor
    z_c: Tensor


def causal_sample(seed: int, spurious_size: int) -> tuple[Sample, Sample]:
    """Training and held-out points. Each value of the binary S has its own mechanisms for the spurious latents."""
    torch.manual_seed(seed)
    held_out, size = 2 * POINTS_FOR_REGRESSION, BIAS_FREE_SIZE + spurious_size
    surrogates = (torch.arange(2 * SAMPLES_PER_VALUE + held_out) % 2).float()[:, None]
    latents = torch.zeros(len(surrogates), 0)
    for index in range(size):
        parents = latents[:, torch.rand(index) < EDGE_PROBABILITY]
        latent = _mechanism(parents)
        if index >= BIAS_FREE_SIZE:
            latent = torch.where(surrogates.bool(), _mechanism(parents), latent)
        latents = torch.cat([latents, latent], dim=1)
    columns = (random_mixing(size)(latents), surrogates, latents[:, :BIAS_FREE_SIZE])
    return Sample(*(part[held_out:] for part in columns)), Sample(*(part[:held_out] for part in columns))


def random_mixing(size: int) -> Callable[[Tensor], Tensor]:
    """An invertible two-layer network: orthogonal weights around a LeakyReLU."""
    first, second = (nn.init.orthogonal_(torch.empty(size, size)) for _ in range(2))
    return lambda latents: nn.functional.leaky_relu(latents @ first, LEAK) @ second


def subspace_r2(found: Tensor, true: Tensor) -> float:
    """The mean R² of kernel ridge regression in both directions, fitted on half of the points, scored on the rest."""
    half = len(true) // 2
    scores = []
    for inputs, targets in ((found, true), (true, found)):
        inputs, targets = scale(inputs.double().numpy()), scale(targets.double().numpy())
        search = GridSearchCV(KernelRidge(kernel="rbf"), {"alpha": [0.01, 0.3], "gamma": [0.03, 0.15]}, cv=2)
        scores.append(search.fit(inputs[:half], targets[:half]).score(inputs[half:], targets[half:]))
    return float(sum(scores) / 2)


def _mechanism(parents: Tensor) -> Tensor:
    """A random two-layer MLP of the parents and a constant, plus noise with a deviation from 1 to 2: `[points, 1]`."""
    inputs = nn.functional.pad(parents, (0, 1), value=1.0)
    hidden = nn.functional.leaky_relu(inputs @ torch.randn(inputs.shape[1], MECHANISM_WIDTH), LEAK)
    mean = hidden @ torch.randn(MECHANISM_WIDTH, 1) * (2 / (MECHANISM_WIDTH * inputs.shape[1])) ** 0.5
    return mean + (1 + torch.rand(())) * torch.randn_like(mean)
