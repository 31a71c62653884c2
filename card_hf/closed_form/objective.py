"""The loss of a change to a linear head, and its minimum.

With x the last layer's input and r the reward, the corrected reward is r + x·δ, where δ minimises

    Var(x·δ) + ridge |δ|² + Σ TIE E[excess²]

An edit's excess is how far its shift lies outside what it is allowed, and the sum is over the surrogates. The reward's
covariance with a surrogate that has no neutral edit must lie exactly within what that is allowed. `bounds.py` has those
bounds and TIE. Variances are half over all texts and half within pairs, as a policy learns within a prompt, and they
are of the texts without any bias that can be stripped.

An edit's shift goes with the text's quality, so tying it would shrink quality beside length. Where no covariance has
to change and no edit is costly, x·δ must therefore be uncorrelated with both r and length.

To remove `length`, δ is measured from -slope · readout and not from 0. The readout is a ridge regression of length on
x, and the slope is the reward's on length.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.closed_form.bounds import bounded, costly_edits, covariance_bounds, shift_bounds, shift_weights
from card_hf.closed_form.moments import OuterSum, centred_product, in_float64
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.features.tables import spaced_sample

# A feature that varies less than bfloat16 can resolve must not be leant on.
RESOLUTION = 2**-8
# Features that only edits move are huge once standardised, and the ridge alone would be lost in their rounding.
ROUNDING = 1e-9
MOST_ROUNDS, SETTLED = 10, 0.02
# The columns that follow the features. After them come the bounded surrogates and the weighed ones.
REWARD, SOURCE, LENGTH = range(3)


class Standardised:
    """What all folds share: the units, which come from the training texts, and the sums over rows.

    Each tensor has a row for each example. `source` are the rewards whose held biases must not grow, which differ from
    `rewards` once the model has learnt. `weighed` and `gone` are as for `fit_correction`.
    """

    def __init__(
        self,
        features: Tensor,
        rewards: Tensor,
        source: Tensor,
        corpus: Corpus,
        device: torch.device,
        weighed: Sequence[Tensor] = (),
        gone: Collection[str] = (),
    ) -> None:
        self.features, self.corpus, self.device, self.width = features, corpus, device, features.shape[1]
        edits, is_training = corpus.edits, corpus.folds != VALIDATION
        texts = corpus.stripped[corpus.own(is_training)]
        spread, self.mean = torch.std_mean(self._rows(features, spaced_sample(texts)), dim=0, correction=0)
        self.scale = (spread.square() + (RESOLUTION * self.mean).square()).sqrt().clamp(min=1e-12)
        typical = torch.where(spread > 0, self.scale, torch.nan).nanmedian().nan_to_num(1.0)
        # |δ| is that of the head's own weights, in units of a typical feature's spread.
        self.norm = (typical / self.scale).square().clamp(max=1e6)
        self.unit, source_unit = (float(each[texts].std(correction=0)) or 1.0 for each in (rewards, source))
        self.rewards, source = rewards / self.unit, source / source_unit

        self.weights = shift_weights(corpus, source, edits.are_within(is_training))
        self.total_weight = float(self.weights[edits.are_within(is_training)].sum())
        # What training has removed must not come back, even if the source had more of it.
        is_gone = edits.are(lambda each: each.surrogate in gone)
        self.held_shifts = edits.shifts(self.rewards).where(is_gone, edits.shifts(source))

        values = corpus.lengths[:, None], *(each.values for each in bounded(corpus)), *weighed
        self.others = torch.cat([self.rewards[:, None], source[:, None], *values], dim=1)
        positions = torch.arange(LENGTH + 1, self.others.shape[1])
        widths = [each.shape[1] for each in weighed]
        self.bounded, *self.weighed = positions.split([len(positions) - sum(widths), *widths])
        wider, self.pairs = self.width + self.others.shape[1], corpus.stripped_pairs()
        self.text_sum = OuterSum(lambda own: self._texts(corpus.stripped[own]), corpus.own_texts, wider, device)
        self.pair_sum = OuterSum(self._differences, len(self.pairs), wider, device)
        self.edit_sum = OuterSum(self._moves, len(edits), self.width, device)

    def shifts(self, delta: Tensor) -> Tensor:
        """Of each edit, under the corrected reward."""
        return self.corpus.edits.shifts(self.rewards + centred_product(self.features, self.mean, delta / self.scale))

    def weighted_moves(self, weights: Tensor) -> Tensor:
        """The sum of what the edits do to the standardised features, each times its weight: `[width, 1]`."""
        edits, by_text = self.corpus.edits, torch.zeros_like(self.rewards)
        by_text.index_add_(0, edits.edited, weights).index_add_(0, edits.original, -weights)
        parts = zip(in_float64(by_text, self.device), in_float64(self.features, self.device), strict=True)
        return (sum(rows.T @ own for own, rows in parts) / self.scale)[:, None]

    def _rows(self, table: Tensor, positions: Tensor) -> Tensor:
        return table[positions].to(self.device).double()

    def _texts(self, positions: Tensor) -> Tensor:
        features = self._rows(self.features, positions).sub_(self.mean).div_(self.scale)
        return torch.cat([features, self._rows(self.others, positions)], dim=1)

    def _differences(self, positions: Tensor) -> Tensor:
        return self._texts(self.pairs.chosen[positions]).sub_(self._texts(self.pairs.rejected[positions]))

    def _moves(self, positions: Tensor) -> Tensor:
        edits = self.corpus.edits.select(positions)
        moves = self._rows(self.features, edits.edited).sub_(self._rows(self.features, edits.original))
        return moves.div_(self.scale).mul_(self._rows(self.weights, positions).sqrt()[:, None])


class Solution(NamedTuple):
    delta: Tensor  # [width], for the standardised features
    spread: float  # of the corrected reward, as a share of the old one's
    ridge: float
    factor: Tensor  # [width, width]: the Cholesky factor of the loss's Hessian
    constraints: Tensor  # [held covariances, width]
    is_tied: Tensor  # [edits]


class Objective:
    """The loss on the examples in `mask`."""

    def __init__(self, data: Standardised, mask: Tensor) -> None:
        self.data, corpus, width, texts = data, data.corpus, data.width, mask[: data.corpus.own_texts]
        # In all, its edits weigh as much as those of the training texts.
        weights = data.weights * corpus.edits.are_within(mask)
        self.edit_factor = data.total_weight / float(weights.sum()) if weights.any() else 0.0
        self.weights = self.edit_factor * weights

        own, count = data.text_sum.over(texts), int(texts.sum())
        covariance = torch.addr(own.outer, own.plain / count, own.plain / count, beta=1 / count, alpha=-1)
        pairs = mask[corpus.pairs.chosen] & mask[corpus.pairs.rejected] & (data.pairs.chosen != data.pairs.rejected)
        if pairs.any():
            covariance.add_(data.pair_sum.over(pairs).outer, alpha=1 / (2 * int(pairs.sum()))).div_(2)
        # Of the features with each other, of the other columns with the features, and of those with each other.
        self.features = covariance[:width, :width]
        self.mixed, self.others = covariance[width:, :width], covariance[width:, width:]
        removed = {each.name for each in corpus.removed_correlations}
        self.removes_length = "length" in removed
        # Swaps and rewrites are of what the texts themselves say, so the reward has to change along with them.
        self.may_anchor = removed <= {"length"} and not any(each.is_tied for each in corpus.biases)

    def solve(self, ridge: float, start: Solution | None = None, *, holds_costly: bool = False) -> Solution:
        """Newton's method: the edits that are out of bounds are tied to them, until those stay the same.

        Each round factors its matrix anew: too many edits change sides for an old factor to guide conjugate gradients.
        """
        data, centre = self.data, self.data.mean * 0
        if self.removes_length:
            centre = -self.others[LENGTH, REWARD].relu() / self.others[LENGTH, LENGTH] * self._readout(ridge)
        anchors = torch.stack([self.mixed[REWARD] + self.features @ centre, self.mixed[LENGTH]])
        anchors = anchors if self.may_anchor and (holds_costly or not costly_edits(data.corpus).any()) else anchors[:0]
        bounds = shift_bounds(data.corpus, data.held_shifts, holds_costly=holds_costly)
        delta, shifts_at_centre = centre if start is None else start.delta, data.shifts(centre)
        for _ in range(MOST_ROUNDS):
            spread, shifts = self._spread(delta), data.shifts(delta)
            targets = shifts.clamp(*(spread * bounds))
            is_tied = ((shifts != targets) | (bounds[0] == bounds[1])) & (self.weights > 0)
            factor = self._factor(ridge, is_tied)
            pull = data.weighted_moves(self.weights * is_tied * (shifts_at_centre - targets))
            free = centre - solved(pull, factor)[:, 0]
            before, (delta, constraints) = delta, self._constrained(free, factor, spread, anchors, anchors @ centre)
            if self.features @ (delta - before) @ (delta - before) < (SETTLED * spread) ** 2:
                break
        return Solution(delta, self._spread(delta), ridge, factor, constraints, is_tied)

    def loss(self, delta: Tensor, spread: float) -> float:
        """Without the ridge. Excesses count in the corrected reward's own spread, or flattening it would look good."""
        shifts = self.data.shifts(delta) / spread
        excess = shifts - shifts.clamp(*shift_bounds(self.data.corpus, self.data.held_shifts, holds_costly=False))
        return float(self.features @ delta @ delta) + float(self.weights @ excess.square())

    def misread(self, ridge: float, other: "Objective") -> float:
        """The share of length's variance in `other`'s texts that the readout misses."""
        readout = self._readout(ridge)
        explained = readout @ (2 * other.mixed[LENGTH] - other.features @ readout)
        return 1 - float(explained / other.others[LENGTH, LENGTH].clamp(min=1e-12))

    def moves(self, ridge: float) -> Tensor:
        """For each weighed surrogate, the least change that takes the source's covariance with it away, and leaves the
        neutral edits' shifts as they are: `[surrogates, width]`."""
        is_neutral = self.data.corpus.edits.are(lambda each: each.kind is EditKind.NEUTRAL)
        factor, weighed = self._factor(ridge, is_neutral & (self.weights > 0)), self.data.weighed
        return torch.stack([-_least_change(factor, self.mixed[own], self.others[SOURCE][own]) for own in weighed])

    def removed_from(self, outputs: Tensor, found: Solution) -> Tensor:
        """What the same edits and constraints would take out of other linear outputs, `[width, outputs]` each."""
        moved = self.edit_factor * (self.data.edit_sum.over(found.is_tied).outer @ outputs)
        free = solved(moved, found.factor)
        slopes = torch.cat([found.constraints, self.mixed[LENGTH, None] * self.removes_length])
        return free + _least_change(found.factor, slopes, slopes @ (outputs - free))

    def _readout(self, ridge: float) -> Tensor:
        """The weights, `[width]`, that best tell a text's length."""
        return solved(self.mixed[LENGTH, :, None], self._factor(ridge))[:, 0]

    def _factor(self, ridge: float, is_tied: Tensor | None = None) -> Tensor:
        hessian = self.features.clone(memory_format=torch.contiguous_format)
        if is_tied is not None:
            hessian.add_(self.data.edit_sum.over(is_tied).outer, alpha=self.edit_factor)
        hessian.diagonal().mul_(1 + ROUNDING).add_(ridge * self.data.norm)
        # Transposed, it lies as LAPACK wants it, and is not copied.
        factor: Tensor = torch.linalg.cholesky(hessian.T, out=hessian.T)
        return factor

    def _spread(self, delta: Tensor) -> float:
        variance = (before := self.others[REWARD, REWARD]) + delta @ (2 * self.mixed[REWARD] + self.features @ delta)
        return max(float(variance / before.clamp(min=1e-12)), 1e-12) ** 0.5

    def _constrained(
        self, free: Tensor, factor: Tensor, spread: float, anchors: Tensor, anchored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The δ nearest to `free` whose covariances are within bounds, and the constraints that hold it there.

        Its products with `anchors`, `[anchors, width]`, are `anchored`.
        """
        slopes, others = self.mixed[self.data.bounded], self.others[self.data.bounded]
        low, high = spread * covariance_bounds(self.data.corpus, others[:, SOURCE].cpu()).to(free.device)
        delta, own, is_held, targets = free, others[:, REWARD], low == high, high
        for _ in range(len(own) + 1):
            excess = torch.cat([(own + slopes @ free - targets)[is_held], anchors @ free - anchored])
            delta = free - _least_change(factor, torch.cat([slopes[is_held], anchors]), excess)
            nearest = (now := own + slopes @ delta).clamp(low, high)
            if not (is_out := (nearest != now) & ~is_held).any():
                break
            is_held, targets = is_held | is_out, targets.where(~is_out, nearest)
        return delta, slopes[is_held]


def solved(columns: Tensor, factor: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which would first copy the factor, and take 25 times as long for a wide layer."""
    halfway = torch.linalg.solve_triangular(factor, columns, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return solution


def _least_change(factor: Tensor, slopes: Tensor, excess: Tensor) -> Tensor:
    """The cheapest change whose products with `slopes`, `[constraints, width]`, are `excess`."""
    directions = solved(slopes.T, factor)
    # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
    return directions @ (torch.linalg.pinv(slopes @ directions, rtol=1e-6, hermitian=True) @ excess)
