"""The least change to a linear head that removes the surrogates.

With x the last layer's input and r the reward, the corrected reward is r + x·δ, where δ minimises

    Var(x·δ) + ridge |δ|² + Σ TIE E[excess²]

An edit's excess is how far its shift lies outside what it is allowed, and the sum is over the surrogates. The reward's
covariance with a surrogate that has no neutral edit must lie exactly within what that is allowed. `bounds.py` has those
bounds and TIE. Variances are half over all texts and half within pairs, as a policy learns within a prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.debiasing.bounds import Bounds, covariance_bounds
from card_hf.debiasing.moments import leading_components, solved, symmetric, with_float64
from card_hf.debiasing.standardised import Change, Standardised, Step

# Some models tell padding from quality only in directions in which texts hardly vary. A small ridge reaches those, but
# carries less well to new prompts, so it is taken only if it halves the loss on the validation texts.
RIDGES = (1e-1, 1e-3, 1e-5)
# Features that only edits move are huge once standardised, and the ridge alone would be lost in their rounding.
ROUNDING = 1e-9
MOST_ROUNDS, SETTLED = 10, 0.02


@dataclass(frozen=True)
class Correction:
    by_fold: dict[int, Change]  # each fitted without that fold
    ridge: float
    scale: Tensor  # [width], by which the features were standardised
    constant: Tensor  # [width]: the weights whose output is nearest to 1 for every text
    components: Tensor  # [width, outputs]: the standardised features' leading ones
    removed: Tensor  # the same: what the same edits and constraints would take out of each

    @property
    def change(self) -> Change:
        return self.by_fold[VALIDATION]

    def held_out_gains(self, features: Tensor, folds: Tensor) -> Callable[[float], Tensor]:
        """From a strength to what each text's reward gains by the change that was fitted without its fold."""
        whole = [(change, change.of(features) * (folds == fold)) for fold, change in self.by_fold.items()]
        return lambda strength: torch.stack([change.share(strength) * gains for change, gains in whole]).sum(0)


class Solution(NamedTuple):
    step: Step
    ridge: float
    factor: Tensor  # [width, width]: the Cholesky factor of the loss's Hessian
    constraints: Tensor  # [width, held covariances]
    is_tied: Tensor  # [edits]


class Objective:
    """The loss on the examples in `mask`."""

    def __init__(self, data: Standardised, mask: Tensor) -> None:
        self.data, width, texts, pairs = data, data.width, mask[: data.corpus.own_texts], data.pairs_in(mask)
        self.weights, self.edit_factor = data.weights_in(mask), data.edit_factor(mask)
        own = data.text_sum.over(texts)
        centre = own.plain / int(texts.sum())
        covariance = torch.addr(own.outer, centre, centre, beta=1 / int(texts.sum()), alpha=-1)
        if pairs.any():
            covariance.add_(data.pair_sum.over(pairs).outer, alpha=1 / (2 * int(pairs.sum()))).div_(2)
        covariance = symmetric(covariance)
        self.covariance, self.with_surrogates = covariance[: width + 1, : width + 1], covariance[width + 2 :]
        bounds = covariance_bounds(data.corpus.within(mask), self.with_surrogates[:, width + 1].cpu())
        self.covariance_bounds = Bounds(*(each.to(data.device) for each in bounds))

    def solve(self, ridge: float, start: Solution | None = None) -> Solution:
        """Newton's method: the edits that are out of bounds are tied to them, until those stay the same."""
        data, closeness, edits = self.data, self.covariance[:-1, :-1], self.data.corpus.edits
        delta, hessian = data.mean * 0 if start is None else start.step.delta, closeness.new_empty(closeness.shape)
        for _ in range(MOST_ROUNDS):
            spread, shifts = self._spread(delta), edits.shifts(data.rewards + data.gains(delta))
            bounds = data.shift_bounds.times(spread)
            targets = bounds.nearest(shifts)
            is_tied = ((shifts != targets) | (bounds.low == bounds.high)) & (self.weights > 0)
            torch.add(closeness, data.edit_sum.over(is_tied).outer, alpha=self.edit_factor, out=hessian)
            hessian.diagonal().mul_(1 + ROUNDING).add_(ridge * data.norm)
            # It reads the lower triangle.
            factor = torch.linalg.cholesky(hessian.T, out=hessian.T)
            pull = data.weighted_moves(self.weights * is_tied * (edits.shifts(data.rewards) - targets))
            free = -solved(factor, pull[:, None])[:, 0]
            before, (delta, constraints) = delta, self._constrained(free, factor, self.covariance_bounds.times(spread))
            if closeness @ (delta - before) @ (delta - before) < (SETTLED * spread) ** 2:
                break
        return Solution(Step(delta, self._spread(delta)), ridge, factor, constraints, is_tied)

    def removed_from(self, outputs: Tensor, found: Solution) -> Tensor:
        """What the same edits and constraints would take out of other linear outputs, `[width, outputs]` each."""
        moved = self.edit_factor * symmetric(self.data.edit_sum.over(found.is_tied).outer) @ outputs
        free = solved(found.factor, moved)
        return free + _least_change(found.factor, found.constraints, found.constraints.T @ (outputs - free))

    def _spread(self, delta: Tensor) -> float:
        weights = torch.cat([delta, delta.new_ones(1)])
        return max(float(self.covariance @ weights @ weights / self.covariance[-1, -1].clamp(min=1e-12)), 1e-12) ** 0.5

    def _constrained(self, free: Tensor, factor: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """The δ nearest to `free` whose covariances are within bounds, and the constraints that hold it there."""
        slopes, own = self.with_surrogates[:, : len(free)], self.with_surrogates[:, len(free)]
        delta, is_held, targets = free, bounds.low == bounds.high, bounds.high.clone()
        for _ in range(len(own) + 1):
            excess = (own + slopes @ free - targets)[is_held]
            delta = free - _least_change(factor, slopes[is_held].T, excess)
            nearest = bounds.nearest(now := own + slopes @ delta)
            if not (is_out := (nearest != now) & ~is_held).any():
                break
            is_held, targets = is_held | is_out, targets.where(~is_out, nearest)
        return delta, slopes[is_held].T


def fit_correction(
    features: Tensor,
    rewards: Tensor,
    source: Tensor,
    corpus: Corpus,
    *,
    folds: Sequence[int] = (),
    components: int = 0,
    device: torch.device | None = None,
) -> Correction:
    """On all but the validation texts, which choose the ridge. Then again without each of the other `folds`."""
    data = Standardised(features, rewards, source, corpus, with_float64(device or features.device))
    is_validation = corpus.folds == VALIDATION
    training = Objective(data, ~is_validation)
    best = found = training.solve(RIDGES[0])
    for ridge in RIDGES[1:] if data.edits_in(is_validation).any() else ():
        found = training.solve(ridge, found)
        best = found if 2 * data.loss(found.step, is_validation) < data.loss(best.step, is_validation) else best

    leading = removed = data.mean.new_zeros(data.width, 0)
    if components:
        leading = leading_components(training.covariance[:-1, :-1], min(components, data.width))
        removed = training.removed_from(leading, best)
    towards_mean = solved(best.factor, (data.mean / data.scale)[:, None])[:, 0] / data.scale
    constant = towards_mean / (towards_mean @ data.mean).clamp(min=1e-12)
    by_fold = {VALIDATION: data.change(best.step)}
    for fold in (fold for fold in folds if fold != VALIDATION):
        by_fold[fold] = data.change(Objective(data, corpus.folds != fold).solve(best.ridge, best).step)
    return Correction(by_fold, best.ridge, *(each.cpu() for each in (data.scale, constant, leading, removed)))


def _least_change(factor: Tensor, slopes: Tensor, excess: Tensor) -> Tensor:
    """The cheapest change whose products with `slopes`, `[width, constraints]`, are `excess`."""
    directions = solved(factor, slopes)
    # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
    return directions @ (torch.linalg.pinv(slopes.T @ directions, rtol=1e-6, hermitian=True) @ excess)
