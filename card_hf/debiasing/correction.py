"""Stage 1 for a linear head, solved exactly: the least change to a reward that removes the surrogates.

With x the last layer's input and r the source's reward, the corrected reward is r + x·δ, where δ minimises

    Var(x·(δ - δ₀)) + RIDGE |δ - δ₀|² + TIE E[shift²] + MEAN_TIE E[shift]²

A shift is what a neutral edit does to the corrected reward, and the last term is for each name of edit. |δ| is in units
of a typical feature's spread. δ₀ projects those edits' mean directions out of the head, as a bias also leaves its trace
on texts that nobody edited. `hinge.py` then takes away what "no better" edits gain.

For a surrogate without neutral edits δ must also leave no covariance with S, as in LEACE (Belrose et al., 2023).
Variances are half over all texts and half within pairs, as a policy learns from differences within a prompt.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits, swap_limits
from card_hf.debiasing.hinge import without_gains
from card_hf.debiasing.moments import Table, moments
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample
from card_hf.training.strength import CorrectionStrength

RIDGE = 0.5
TIE = 2.0
MEAN_TIE = 1000.0
# A swap can raise one answer as far as it lowers another, which the mean does not show.
SWAP_TIE = 20.0
# A mean direction that is shorter than this ridge's root is mostly noise, and is not projected out.
PROJECTION_RIDGE = 0.01
# Where an edit moves a text mainly along the score's own axis, projecting that out would leave no reward.
LEAST_PROJECTED_CORRELATION = 0.9
# A feature that varies less than bfloat16 can resolve must not be leant on.
RESOLUTION = 2**-8


@dataclass(frozen=True)
class Correction:
    mean: Tensor  # [width]
    scale: Tensor  # [width]
    covariance: Tensor  # [width, width], of the standardised features
    # [4, width, width + 1], in the order of `CorrectionStrength.shares`. Each has a δ for every standardised feature,
    # and last the reward's own.
    parts: Tensor
    constant: Tensor  # [width]: the weights whose output is nearest to 1 for every text

    def matrix(self, strength: CorrectionStrength) -> Tensor:
        return torch.tensordot(self.parts.new_tensor(strength.shares), self.parts, dims=1)

    @property
    def reward_parts(self) -> Tensor:
        """Each part's δ for the features as they are, `[width, 4]`."""
        return self.parts[:, :, -1].T / self.scale[:, None]

    def weights(self, strength: CorrectionStrength) -> Tensor:
        return self.reward_parts @ self.parts.new_tensor(strength.shares)


def fit_correction(features: Tensor, rewards: Tensor, corpus: Corpus, mask: Tensor) -> Correction:
    """On the examples in `mask`. `features`, `rewards` and `mask` have a row for each example."""
    texts, width = corpus.stripped[corpus.own(mask)], features.shape[1]
    spread, mean = torch.std_mean(features[spaced_sample(texts)].double(), dim=0, correction=0)
    scale = (spread.square() + (RESOLUTION * mean).square()).sqrt().clamp(min=1e-12)
    others = torch.cat([rewards[:, None], *(each.values.double() for each in corpus.without_twins)], dim=1)

    def table(positions: Tensor) -> Tensor:
        return torch.cat([(features[positions] - mean) / scale, others[positions]], dim=1)

    centre, products = moments(table, texts)
    covariance = products - torch.outer(centre, centre)
    pairs = corpus.within(mask).stripped_pairs()
    if pairs := pairs.select(pairs.chosen != pairs.rejected):
        covariance = (covariance + moments(table, pairs.chosen, pairs.rejected)[1] / 2) / 2
    x, xr, s = slice(width), slice(width + 1), slice(width + 1, None)
    typical = torch.where(spread > 0, scale, torch.nan).nanmedian().nan_to_num(1.0)
    norm = torch.diag((typical / scale).square().clamp(0.02, 1e6))
    closeness, edits = covariance[x, x] + RIDGE * norm, corpus.within(mask).edits
    shifts, mean_shifts = _shift_forms(table, edits.of_kind(EditKind.NEUTRAL), rewards, covariance)
    start = -torch.linalg.solve(PROJECTION_RIDGE * norm + mean_shifts[x, x], mean_shifts[x, xr])
    start *= _correlation_with_source(start[:, -1], covariance[xr, xr]) >= LEAST_PROJECTED_CORRELATION

    tie = TIE * shifts + MEAN_TIE * mean_shifts
    neutral = start - torch.linalg.solve(closeness + tie[x, x], tie[x, xr] + tie[x, x] @ start)

    def solve(hinged: Edits) -> tuple[Tensor, Tensor, Tensor]:
        for_edits, gains = without_gains(table, hinged, neutral, covariance[x, x] + tie[x, x], norm)
        factor = torch.linalg.cholesky(closeness + tie[x, x] + gains)
        predictors = torch.cholesky_solve(covariance[x, s], factor)
        # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
        unmix = torch.linalg.pinv(covariance[s, x] @ predictors, rtol=1e-6, hermitian=True)
        return for_edits, -predictors @ unmix @ (covariance[s, xr] + covariance[s, x] @ for_edits), factor

    hinged = edits.of_kind(EditKind.NO_BETTER)
    measured = {each.name for each in corpus.without_twins}
    asked_for = hinged.where(lambda each: each.surrogate not in measured)
    *whole, factor = solve(hinged)
    *first, _ = (*whole, factor) if len(asked_for) == len(hinged) else solve(asked_for)

    towards_mean = torch.cholesky_solve((mean / scale)[:, None], factor)[:, 0] / scale
    constant = towards_mean / (towards_mean @ mean).clamp(min=1e-12)
    return Correction(mean, scale, covariance[x, x], torch.stack([*first, *whole]), constant)


def linear_scores(features: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([part.double() @ weights for part in features.split(ROWS_PER_CHUNK)])


def _shift_forms(table: Table, edit_sets: Edits, rewards: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The quadratic forms of E[shift²] and of E[shift]². Every surrogate weighs the same."""
    shifts, mean_shifts = torch.zeros_like(like), torch.zeros_like(like)
    limits = swap_limits(edit_sets, rewards)
    for kind, each in edit_sets.by_type().items():
        scales = (limits[kind.surrogate] / each.shifts(rewards).abs()).clamp(max=1) if kind.is_swap else None
        mean, products = moments(table, each.edited, each.original, scales)
        share = len(each) / len(edit_sets.of(kind.surrogate))
        shifts += share * products * (SWAP_TIE / TIE if kind.is_swap else 1)
        mean_shifts += share * torch.outer(mean, mean)
    return shifts, mean_shifts


def _correlation_with_source(change: Tensor, covariance: Tensor) -> Tensor:
    """Of r + x·change with r, given the covariance of [x, r]."""
    weights = torch.cat([change, change.new_ones(1)])
    return covariance[-1] @ weights / (weights @ covariance @ weights * covariance[-1, -1]).sqrt()
