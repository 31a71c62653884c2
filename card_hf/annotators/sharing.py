"""From a trained encoder's latents to the basis in which some are shared by all annotators and the rest are not."""

from dataclasses import dataclass, replace

import torch
from scipy.stats import chi2
from torch import Tensor

from card_hf.annotators.sparsity import is_ignored_by_some, main_trait, sparse_directions
from card_hf.annotators.votes import Heads, Votes, fit_heads, vote_loss
from card_hf.errors import InputError
from card_hf.features.tables import spaced_sample

# In standard errors: a weight that is nearer to zero is outside the annotator's support.
CUTOFFS = (2.0, 3.0, 4.0, 6.0)
SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Sharing:
    shared: Tensor  # [latents, shared], maps the encoder's latents to z_c
    others: Tensor  # [latents, others], maps them to z_s
    reliance: Tensor  # [annotators, others], each head's weights on z_s, zero outside its support
    is_erratic: Tensor  # [annotators], whose votes no latent explains


def find_sharing(
    latents: Tensor, train: Votes, validation: Votes, annotators: int, seed: int, feature_gaps: Tensor | None = None
) -> Sharing:
    """`latents` holds every example's. The number of latents and the supports' size are chosen on `validation`.

    `feature_gaps` are the chosen side's features less the rejected one's, for a `spaced_sample` of the training votes.
    """
    differences, held_out = (latents[v.pairs.chosen].double() - latents[v.pairs.rejected] for v in (train, validation))
    basis, wider = _used_bases(differences, held_out, train, validation, annotators)
    heads = fit_heads(differences @ basis, train, annotators)

    # An annotator who votes at random uses no latent, and would leave none that all share.
    distance = (heads.weights * torch.linalg.solve(heads.covariances, heads.weights)).sum(1)
    is_erratic = distance < chi2.isf(SIGNIFICANCE, basis.shape[1])
    if (~is_erratic).sum() < 2:
        raise InputError("The votes of fewer than two annotators differ from chance. Each needs more labels.")
    known = None
    if feature_gaps is not None and wider.shape[1] > 1:
        trait = main_trait(feature_gaps, spaced_sample(differences) @ wider)
        wider_heads = fit_heads(differences @ wider, train, annotators)
        if trait is not None and is_ignored_by_some(_without(wider_heads, is_erratic), trait):
            basis, heads, known = wider, wider_heads, trait
    reliable = _without(heads, is_erratic)
    sparse = sparse_directions(reliable, torch.Generator().manual_seed(seed), known)
    if known is not None and len(sparse) == basis.shape[1]:
        # Those who have the bias in like measure also line up. That is no find if all clearly use what is left.
        weights, variances = reliable.along(torch.linalg.svd(sparse[:-1]).Vh[-1:])
        sparse = sparse[:-1] if (weights * weights.median().sign() > 2 * variances.sqrt()).all() else sparse
    if len(sparse) == basis.shape[1]:
        raise InputError(
            f"The annotators share no latent: each of the {len(sparse)} that they use is ignored by some of them. "
            "Train on a group that judges by a common standard, or name the bias with a surrogate."
        )

    dense = torch.linalg.svd(sparse).Vh[len(sparse) :].T
    to_others = torch.linalg.pinv(sparse)
    reliance = _supports(heads, sparse, held_out @ basis, to_others, validation) * ~is_erratic[:, None]
    return Sharing(basis @ dense, basis @ to_others, reliance, is_erratic)


def _without(heads: Heads, mask: Tensor) -> Heads:
    return replace(heads, weights=heads.weights[~mask], covariances=heads.covariances[~mask])


def _used_bases(
    differences: Tensor, held_out: Tensor, train: Votes, validation: Votes, annotators: int
) -> tuple[Tensor, Tensor]:
    """White latents, which fixes their scale: those that clearly help on held-out votes, and at least two."""
    variances, axes = torch.linalg.eigh(differences.T @ differences / len(differences))
    alive = variances > 1e-8 * variances[-1]
    whitening = axes[:, alive] / variances[alive].sqrt()
    weights = fit_heads(differences @ whitening, train, annotators).weights
    votes_cast = train.annotator.bincount(minlength=annotators)
    by_use = whitening @ torch.linalg.svd(weights * votes_cast[:, None].sqrt(), full_matrices=False).Vh.T

    losses = [vote_loss(torch.zeros_like(held_out[:, 0]), validation.gaps)]
    for size in range(1, by_use.shape[1] + 1):
        weights = fit_heads(differences @ by_use[:, :size], train, annotators).weights
        losses.append(vote_loss((held_out @ by_use[:, :size] * weights[validation.annotator]).sum(1), validation.gaps))
    size = _simplest(losses)
    if size == 0:
        raise InputError("No latent predicts the annotators' held-out votes. Add labels, or try another backbone.")
    return by_use[:, :size], by_use[:, : max(size, 2)]


def _supports(heads: Heads, sparse: Tensor, held_out: Tensor, to_others: Tensor, validation: Votes) -> Tensor:
    weights, variances = (part.T for part in heads.along(sparse))
    margins = (held_out * heads.weights[validation.annotator]).sum(1)
    candidates = [weights * (weights.abs() > cutoff * variances.sqrt()) for cutoff in reversed(CUTOFFS)]
    dropped = ((held_out @ to_others * (weights - kept)[validation.annotator]).sum(1) for kept in candidates)
    return candidates[_simplest([vote_loss(margins - part, validation.gaps) for part in dropped])]


def _simplest(losses: list[Tensor]) -> int:
    """The first model whose loss over the votes is within two standard errors of the best one's."""
    excess = torch.stack(losses) - min(losses, key=torch.mean)
    return int((excess.mean(1) <= 2 * excess.std(1, correction=0) / excess.shape[1] ** 0.5).int().argmax())
