"""Each annotator's linear reward on given latents, with its uncertainty."""

from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import softplus

from card_hf.annotators.votes import Votes

# A weak Gaussian prior keeps the weights finite for an annotator whom the latents explain perfectly.
PRIOR_PRECISION = 0.1
# Each rating is in two neighbouring pairs, whose errors are therefore correlated.
CHAIN_VARIANCE_FACTOR = 1.5


@dataclass(frozen=True)
class Heads:
    weights: Tensor  # [annotators, latents]
    covariances: Tensor  # [annotators, latents, latents], of the weights' errors

    def along(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The weights on `directions`, `[count, latents]`, and their errors' variances: `[count, annotators]` each."""
        return directions @ self.weights.T, torch.einsum("ci,kij,cj->ck", directions, self.covariances, directions)


def vote_loss(margins: Tensor, gaps: Tensor | None) -> Tensor:
    """The negative log-likelihood of each vote: Bradley-Terry for a preference, Gaussian for a gap between ratings."""
    return softplus(-margins) if gaps is None else 0.5 * (margins - gaps).square()


def fit_heads(differences: Tensor, votes: Votes, annotators: int) -> Heads:
    """From z(chosen) - z(rejected) for each vote, `[votes, latents]`."""
    own = (votes.annotator == annotator for annotator in range(annotators))
    fits = [_fit(differences[mask], None if votes.gaps is None else votes.gaps[mask].double()) for mask in own]
    return Heads(*map(torch.stack, zip(*fits, strict=True)))


def _fit(differences: Tensor, gaps: Tensor | None) -> tuple[Tensor, Tensor]:
    prior = PRIOR_PRECISION * torch.eye(differences.shape[1], dtype=differences.dtype)
    if gaps is not None:
        inverse = torch.linalg.inv(differences.T @ differences + prior)
        weights = inverse @ differences.T @ gaps
        return weights, CHAIN_VARIANCE_FACTOR * (differences @ weights - gaps).square().mean().clamp(min=1e-6) * inverse
    # Each vote in both orders, so that there are two classes. That doubles the likelihood, hence the half.
    regression = LogisticRegression(C=0.5 / PRIOR_PRECISION, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    wins = [1] * len(differences) + [0] * len(differences)
    weights = torch.from_numpy(regression.fit(torch.cat([differences, -differences]).numpy(), wins).coef_[0])
    wrong = torch.sigmoid(-differences @ weights)
    return weights, torch.linalg.inv(differences.T * (wrong * (1 - wrong)) @ differences + prior)
