"""Stage 1 for a linear head, solved exactly: the least change to a reward that removes the surrogates.

With x the last layer's input and r the source's reward, the corrected reward is r + x·δ, where δ minimises

    Var(x·(δ - δ₀)) + RIDGE |δ - δ₀|² + TIE E[shift²] + MEAN_TIE E[shift]²

A shift is what an edit does to the corrected reward; that of a "no better" edit counts only above zero. The last term
is for each name of edit. |δ| is in units of a typical feature's spread. δ₀ projects the neutral edits' mean directions
out of the head, as a bias also leaves its trace on texts that nobody edited.

For a surrogate without neutral edits δ must also leave no covariance with S, as in LEACE (Belrose et al., 2023).
Variances are half over all texts and half within pairs, as a policy learns from differences within a prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.debiasing.corpus import DebiasCorpus, EditSet
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample
from card_hf.training.strength import CorrectionStrength

RIDGE = 0.5
TIE = 2.0
MEAN_TIE = 1000.0
# A mean direction that is shorter than this ridge's root is mostly noise, and is not projected out.
PROJECTION_RIDGE = 0.01
# Where an edit moves a text mainly along the score's own axis, projecting that out would leave no reward.
LEAST_PROJECTED_CORRELATION = 0.9
HINGE_ROUNDS = 6
# A feature that varies less than bfloat16 can resolve must not be leant on.
RESOLUTION = 2**-8

Table = Callable[[Tensor], Tensor]  # from positions to their rows of [x, r, S]


@dataclass(frozen=True)
class Correction:
    """Both matrices are `[width, width + 1]`: a δ for each standardised feature, and last the reward's own."""

    mean: Tensor  # [width]
    scale: Tensor  # [width]
    covariance: Tensor  # [width, width], of the standardised features
    for_edits: Tensor
    for_correlations: Tensor
    constant: Tensor  # [width]: the weights whose output is nearest to 1 for every text

    def matrix(self, strength: CorrectionStrength) -> Tensor:
        return strength.edit_share * self.for_edits + strength.value * self.for_correlations

    def weights(self, strength: CorrectionStrength) -> Tensor:
        """δ for the features as they are, `[width]`."""
        return (
            strength.edit_share * self.for_edits[:, -1] + strength.value * self.for_correlations[:, -1]
        ) / self.scale


def fit_correction(features: Tensor, rewards: Tensor, corpus: DebiasCorpus, mask: Tensor) -> Correction:
    """On the examples in `mask`. `features`, `rewards` and `mask` have a row for each example."""
    texts, width = corpus.undone[corpus.own(mask)], features.shape[1]
    spread, mean = torch.std_mean(features[spaced_sample(texts)].double(), dim=0, correction=0)
    scale = (spread.square() + (RESOLUTION * mean).square()).sqrt().clamp(min=1e-12)
    others = torch.cat([rewards[:, None], *(each.values.double() for each in corpus.without_twins)], dim=1)

    def table(positions: Tensor) -> Tensor:
        return torch.cat([(features[positions] - mean) / scale, others[positions]], dim=1)

    centre, products = _moments(table, texts)
    covariance = products - torch.outer(centre, centre)
    if pairs := corpus.with_edits_undone(corpus.pairs_in(mask)):
        covariance = (covariance + _moments(table, pairs.chosen, pairs.rejected)[1] / 2) / 2
    x, xr, s = slice(width), slice(width + 1), slice(width + 1, None)
    typical = torch.where(spread > 0, scale, torch.nan).nanmedian().nan_to_num(1.0)
    norm = torch.diag((typical / scale).square().clamp(0.02, 1e6))
    closeness, edits = covariance[x, x] + RIDGE * norm, corpus.edits_in(mask)
    shifts, mean_shifts = _shift_forms(table, [each for each in edits if each.kind is EditKind.NEUTRAL], covariance)
    start = -torch.linalg.solve(PROJECTION_RIDGE * norm + mean_shifts[x, x], mean_shifts[x, xr])
    start *= _correlation_with_source(start[:, -1], covariance[xr, xr]) >= LEAST_PROJECTED_CORRELATION

    def solve(penalty: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor = torch.linalg.cholesky(closeness + penalty[x, x])
        for_edits = start - torch.cholesky_solve(penalty[x, xr] + penalty[x, x] @ start, factor)
        predictors = torch.cholesky_solve(covariance[x, s], factor)
        remaining = covariance[s, xr] + covariance[s, x] @ for_edits
        # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
        unmix = torch.linalg.pinv(covariance[s, x] @ predictors, rtol=1e-6, hermitian=True)
        return for_edits, -predictors @ unmix @ remaining, factor

    tie = TIE * shifts + MEAN_TIE * mean_shifts
    for_edits, for_correlations, factor = solve(tie)
    hinged = [each for each in edits if each.kind is EditKind.NO_BETTER]
    # An edit that has once raised the reward stays in the penalty, so the rounds cannot go in circles.
    gainful = [torch.zeros(len(each.original), dtype=torch.bool) for each in hinged]
    for _ in range(HINGE_ROUNDS if hinged else 0):
        corrected = rewards + linear_scores(features, for_edits[:, -1] / scale)
        for each, flags in zip(hinged, gainful, strict=True):
            flags |= corrected[each.edited] > corrected[each.original]
        active = [each.select(flags) for each, flags in zip(hinged, gainful, strict=True) if flags.any()]
        shifts, mean_shifts = _shift_forms(table, active, covariance)
        for_edits, for_correlations, factor = solve(tie + TIE * shifts + MEAN_TIE * mean_shifts)

    towards_mean = torch.cholesky_solve((mean / scale)[:, None], factor)[:, 0] / scale
    constant = towards_mean / (towards_mean @ mean).clamp(min=1e-12)
    return Correction(mean, scale, covariance[x, x], for_edits, for_correlations, constant)


def linear_scores(features: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([part.double() @ weights for part in features.split(ROWS_PER_CHUNK)])


def _shift_forms(table: Table, edit_sets: list[EditSet], like: Tensor) -> tuple[Tensor, Tensor]:
    """The quadratic forms of E[shift²] and of E[shift]². Every surrogate weighs the same."""
    shifts, mean_shifts = torch.zeros_like(like), torch.zeros_like(like)
    for each in edit_sets:
        mean, products = _moments(table, each.edited, each.original)
        share = len(each.original) / sum(
            len(other.original) for other in edit_sets if other.surrogate == each.surrogate
        )
        shifts += share * products
        mean_shifts += share * torch.outer(mean, mean)
    return shifts, mean_shifts


def _correlation_with_source(change: Tensor, covariance: Tensor) -> Tensor:
    """Of r + x·change with r, given the covariance of [x, r]."""
    weights = torch.cat([change, change.new_ones(1)])
    return covariance[-1] @ weights / (weights @ covariance @ weights * covariance[-1, -1]).sqrt()


def _moments(table: Table, first: Tensor, second: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the mean outer product of the rows at `first`, or of their differences from those at `second`."""
    total = products = torch.zeros((), dtype=torch.float64)
    for part in torch.arange(len(first)).split(ROWS_PER_CHUNK):
        rows = table(first[part]) if second is None else table(first[part]) - table(second[part])
        total, products = total + rows.sum(0), products + rows.T @ rows
    return total / len(first), products / len(first)
