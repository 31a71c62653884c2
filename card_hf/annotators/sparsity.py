"""Find the latents on which some annotators have no weight at all.

The heads W fit equally well in any basis of the latents. The true basis is the sparsest, so we look for directions v
in which W v has exact zeros. An L1 penalty would not do: where most annotators share a bias, it is lower in the basis
that counts the bias as common and the others as the exception.
"""

import warnings

import torch
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from card_hf.annotators.votes import Heads

CANDIDATES = 1024
REFINEMENTS = 5
DENSE_REPLICAS = 19  # a direction must beat them all, which dense heads do one time in 20
TRAITS = 16
# Excess kurtosis. Gaussian features have no independent components, only arbitrary ones.
LEAST_KURTOSIS = 0.5
LEAST_CORRELATION = 0.5
FEWEST_NEUTRAL = 2


def sparse_directions(heads: Heads, generator: torch.Generator, known: Tensor | None = None) -> Tensor:
    """Unit vectors, `[found, latents]`, each with more zeros than chance gives to heads without any."""
    found = heads.weights[:0] if known is None else known[None]
    while len(found) < heads.weights.shape[1]:
        direction, evidence = _sparsest(heads, found, generator)
        replicas = (_dense_replica(heads, found, generator) for _ in range(DENSE_REPLICAS))
        if evidence <= 0 or any(_sparsest(replica, found, generator)[1] >= evidence for replica in replicas):
            break
        found = torch.cat([found, direction[None]])
    return found


def _log_spike_and_slab(weights: Tensor, variances: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's likelihood where a row is exact zeros plus a Gaussian, and its new chance of being a zero.

    All are `[directions, annotators]`, and `zero` holds the chances so far.
    """
    share = zero.mean(1, keepdim=True).clamp(1e-3, 1 - 1e-3)
    spike = share.log() + _log_normal(weights, variances)
    slab = (1 - share).log() + _log_fitted_normal(weights, variances, 1 - zero + 1e-6)
    return torch.logaddexp(spike, slab), torch.sigmoid(spike - slab)


def _sparsest(heads: Heads, found: Tensor, generator: torch.Generator) -> tuple[Tensor, float]:
    """The direction whose weights are likeliest to be sparse rather than dense, and by how many nats.

    It starts from directions that a few random annotators ignore, and refines each by expectation-maximisation.
    """
    annotators, size = heads.weights.shape
    starts = torch.rand(CANDIDATES, annotators, generator=generator).argsort(1)[:, : size - 1]
    ignoring = heads.weights[starts]
    directions = _least_direction(ignoring.mT @ ignoring)
    weights, variances = heads.along(directions)
    zero = torch.exp(-0.125 * weights.square() / variances)
    for _ in range(REFINEMENTS):
        directions = _least_direction(heads.weights.T * (zero / variances)[:, None] @ heads.weights)
        weights, variances = heads.along(directions)
        sparse, zero = _log_spike_and_slab(weights, variances, zero)
    dense = _log_fitted_normal(weights - weights @ _explaining(heads, found), variances, torch.ones_like(weights))
    best = (sparse - dense).sum(1).max(0)
    return directions[best.indices], float(best.values)


def _dense_replica(heads: Heads, found: Tensor, generator: torch.Generator) -> Heads:
    """Heads with the same weights on `found`, and Gaussian ones of the same mean and covariance elsewhere."""
    explained, count = _explaining(heads, found) @ heads.weights, len(heads.weights)
    mixing = torch.randn(count, count, generator=generator).to(explained) / max(count - len(found) - 1, 1) ** 0.5
    return Heads(explained + mixing @ (heads.weights - explained), heads.covariances)


def _explaining(heads: Heads, found: Tensor) -> Tensor:
    """Projects weights onto what a constant and the directions found so far explain, `[annotators, annotators]`."""
    known = torch.nn.functional.pad(heads.weights @ found.T, (0, 1), value=1.0)
    projection: Tensor = known @ torch.linalg.pinv(known)
    return projection


def _least_direction(matrices: Tensor) -> Tensor:
    least: Tensor = torch.linalg.eigh(matrices).eigenvectors[..., 0]
    return least


def _log_fitted_normal(weights: Tensor, variances: Tensor, member: Tensor) -> Tensor:
    """Under the Gaussian that fits each row's members, which is never narrower than a weight's own error."""
    member = member / member.sum(1, keepdim=True)
    centred = weights - (member * weights).sum(1, keepdim=True)
    spread = (member * (centred.square() - variances)).sum(1, keepdim=True).clamp(min=0)
    return _log_normal(centred, spread + variances)


def _log_normal(values: Tensor, variances: Tensor) -> Tensor:
    return -0.5 * (values.square() / variances + variances.log())


def main_trait(features: Tensor, latents: Tensor) -> Tensor | None:
    """How the latents move with the independent component of the features that they follow most, as a unit vector.

    Both are differences between a vote's sides, `[votes, width]`, and the latents are white.

    It finds a bias that only a few annotators ignore. The search misses those, as among all directions some have a few
    weights near zero by luck. Here the texts name a single direction, and leave luck nothing to choose from.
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
