"""The least change to a linear head that removes the surrogates.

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

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.closed_form.bounds import Bounds, bounded, covariance_bounds
from card_hf.closed_form.moments import leading_components, solved, symmetric, with_float64
from card_hf.closed_form.standardised import Change, Standardised, Step
from card_hf.corpus.corpus import VALIDATION, Corpus

# Many models tell a bias from quality only in directions in which texts hardly vary. A small ridge reaches those, but
# carries less well to new prompts, so it has to leave at most this share of the loss on the validation texts.
RIDGES, CLEARLY_BETTER = (1e-1, 1e-3, 1e-5), 0.9
# Features that only edits move are huge once standardised, and the ridge alone would be lost in their rounding.
ROUNDING = 1e-9
MOST_ROUNDS, SETTLED = 10, 0.02


@dataclass(frozen=True)
class Correction:
    # Each is fitted without that fold. The first change only holds the costly edits, and the second removes them too.
    by_fold: dict[int, tuple[Change, ...]]
    ridge: float
    scale: Tensor  # [width], by which the features were standardised
    constant: Tensor  # [width]: the weights whose output is nearest to 1 for every text
    components: Tensor  # [width, outputs]: the standardised features' leading ones
    removed: Tensor  # the same: what the same edits and constraints would take out of each
    names: list[str]  # of the correlations that trusted pairs may weigh
    moves: Tensor  # [names, width]: the weights that take the source's whole correlation out
    starts: Tensor  # [names]: 1 for one that is out already, and else 0

    @property
    def change(self) -> Change:
        return self.by_fold[VALIDATION][1]

    def weights(self, strength: float, costly: float, fold: int = VALIDATION) -> Tensor:
        """δ at a strength, of which the costly edits get a share."""
        cautious, whole = self.by_fold[fold]
        spread = cautious.spread + costly * (whole.spread - cautious.spread)
        return whole._replace(spread=spread).share(strength) * cautious.weights.lerp(whole.weights, costly)

    def held_out_gains(self, features: Tensor, folds: Tensor) -> Callable[[float, float], Tensor]:
        """From those two numbers to what each text's reward gains by the change that was fitted without its fold."""
        gains = {fold: [each.of(features) * (folds == fold) for each in own] for fold, own in self.by_fold.items()}
        as_gains = {
            fold: tuple(each._replace(weights=own) for each, own in zip(changes, gains[fold], strict=True))
            for fold, changes in self.by_fold.items()
        }
        weights = replace(self, by_fold=as_gains).weights
        return lambda strength, costly: torch.stack([weights(strength, costly, fold) for fold in gains]).sum(0)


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
        # After the features come the reward, the source's, length, the bounded surrogates and the weighed ones.
        self.covariance = covariance[: width + 1, : width + 1]
        self.length, columns = covariance[width + 2], sum(each.values.shape[1] for each in bounded(data.corpus))
        self.with_surrogates, self.weighed = covariance[width + 3 :].tensor_split([columns])
        bounds = covariance_bounds(data.corpus.within(mask), self.with_surrogates[:, width + 1].cpu())
        self.covariance_bounds = Bounds(*(each.to(data.device) for each in bounds))
        removed = {each.name for each in data.corpus.removed_correlations}
        self.removes_length = "length" in removed
        # Swaps and rewrites are of what the texts themselves say, so the reward has to change along with them.
        self.may_anchor = removed <= {"length"} and not any(each.is_tied for each in data.corpus.biases)

    def solve(self, ridge: float, start: Solution | None = None, *, is_cautious: bool = False) -> Solution:
        """Newton's method: the edits that are out of bounds are tied to them, until those stay the same."""
        data, closeness, edits = self.data, self.covariance[:-1, :-1], self.data.corpus.edits
        centre = data.mean * 0
        if self.removes_length:
            slope = self.length[data.width].relu() / self.length[data.width + 2]
            centre = -slope * self.readout(ridge)
        shift_bounds = data.cautious_bounds if is_cautious else data.shift_bounds
        anchors = torch.stack([self.covariance[-1, :-1] + closeness @ centre, self.length[: data.width]])
        anchors = anchors if self.may_anchor and (is_cautious or not data.has_costly_edits) else anchors[:0]
        delta, rewards = centre if start is None else start.step.delta, data.rewards + data.gains(centre)
        for _ in range(MOST_ROUNDS):
            spread, shifts = self._spread(delta), edits.shifts(data.rewards + data.gains(delta))
            bounds = shift_bounds.times(spread)
            targets = bounds.nearest(shifts)
            is_tied = ((shifts != targets) | (bounds.low == bounds.high)) & (self.weights > 0)
            factor = self._factor(ridge, is_tied)
            pull = data.weighted_moves(self.weights * is_tied * (edits.shifts(rewards) - targets))
            free = centre - solved(factor, pull[:, None])[:, 0]
            limits = self.covariance_bounds.times(spread), anchors, anchors @ centre
            before, (delta, constraints) = delta, self._constrained(free, factor, *limits)
            if closeness @ (delta - before) @ (delta - before) < (SETTLED * spread) ** 2:
                break
        return Solution(Step(delta, self._spread(delta)), ridge, factor, constraints, is_tied)

    def readout(self, ridge: float) -> Tensor:
        """The weights, `[width]`, that best tell a text's length."""
        return solved(self._factor(ridge), self.length[: self.data.width, None])[:, 0]

    def misread(self, ridge: float, other: "Objective") -> float:
        """The share of length's variance in `other`'s texts that the readout misses."""
        readout, width = self.readout(ridge), self.data.width
        explained = readout @ (2 * other.length[:width] - other.covariance[:-1, :-1] @ readout)
        return 1 - float(explained / other.length[width + 2].clamp(min=1e-12))

    def moves(self, ridge: float, widths: Sequence[int]) -> Tensor:
        """For each weighed surrogate, the least change that takes the source's covariance with it away, and leaves the
        neutral edits' shifts as they are: `[surrogates, width]`."""
        width, is_neutral = self.data.width, self.data.corpus.edits.are(lambda each: each.kind is EditKind.NEUTRAL)
        factor = self._factor(ridge, is_neutral & (self.weights > 0))
        parts = self.weighed.split(list(widths))
        return torch.stack([-_least_change(factor, own[:, :width].T, own[:, width + 1]) for own in parts])

    def _factor(self, ridge: float, is_tied: Tensor | None = None) -> Tensor:
        hessian = self.covariance[:-1, :-1].clone(memory_format=torch.contiguous_format)
        if is_tied is not None:
            hessian.add_(self.data.edit_sum.over(is_tied).outer, alpha=self.edit_factor)
        hessian.diagonal().mul_(1 + ROUNDING).add_(ridge * self.data.norm)
        # It reads the lower triangle.
        factor: Tensor = torch.linalg.cholesky(hessian.T, out=hessian.T)
        return factor

    def removed_from(self, outputs: Tensor, found: Solution) -> Tensor:
        """What the same edits and constraints would take out of other linear outputs, `[width, outputs]` each."""
        moved = self.edit_factor * symmetric(self.data.edit_sum.over(found.is_tied).outer) @ outputs
        free = solved(found.factor, moved)
        slopes = torch.cat([found.constraints, self.length[: len(free), None] * self.removes_length], dim=1)
        return free + _least_change(found.factor, slopes, slopes.T @ (outputs - free))

    def _spread(self, delta: Tensor) -> float:
        weights = torch.cat([delta, delta.new_ones(1)])
        return max(float(self.covariance @ weights @ weights / self.covariance[-1, -1].clamp(min=1e-12)), 1e-12) ** 0.5

    def _constrained(
        self, free: Tensor, factor: Tensor, bounds: Bounds, anchors: Tensor, anchored: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The δ nearest to `free` whose covariances are within bounds, and the constraints that hold it there.

        Its products with `anchors`, `[anchors, width]`, are `anchored`.
        """
        slopes, own = self.with_surrogates[:, : len(free)], self.with_surrogates[:, len(free)]
        delta, is_held, targets = free, bounds.low == bounds.high, bounds.high.clone()
        for _ in range(len(own) + 1):
            excess = torch.cat([(own + slopes @ free - targets)[is_held], anchors @ free - anchored])
            delta = free - _least_change(factor, torch.cat([slopes[is_held], anchors]).T, excess)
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
    weighed: Mapping[str, Tensor] = {},
    gone: Collection[str] = (),
    device: torch.device | None = None,
) -> Correction:
    """On all but the validation texts, which choose the ridge. Then again without each of the other `folds`.

    `weighed` has the values of the surrogates that trusted pairs may weigh, and `gone` those that `rewards` lack.
    """
    data = Standardised(
        features, rewards, source, corpus, with_float64(device or features.device), *weighed.values(), gone=gone
    )
    is_validation = corpus.folds == VALIDATION
    training = Objective(data, ~is_validation)
    is_read = (weighed or training.removes_length) and len(corpus.own(is_validation)) > 1
    held_out = Objective(data, is_validation) if is_read else None
    misread = {ridge: training.misread(ridge, held_out) if held_out else 0.0 for ridge in RIDGES}

    def loss(found: Solution) -> float:
        of_edits = data.loss(found.step, is_validation) if data.edits_in(is_validation).any() else 0.0
        return of_edits + training.removes_length * misread[found.ridge]

    best = found = training.solve(RIDGES[0])
    for ridge in RIDGES[1:] if (least := loss(best)) else ():
        found = training.solve(ridge, found)
        best, least = (found, own) if (own := loss(found)) < CLEARLY_BETTER * least else (best, least)

    def changes(objective: Objective, whole: Solution) -> tuple[Change, Change]:
        cautious = objective.solve(best.ridge, is_cautious=True) if data.has_costly_edits else whole
        return data.change(cautious.step), data.change(whole.step)

    leading = removed = data.mean.new_zeros(data.width, 0)
    if components:
        leading = leading_components(training.covariance[:-1, :-1], min(components, data.width))
        removed = training.removed_from(leading, best)
    towards_mean = solved(best.factor, (data.mean / data.scale)[:, None])[:, 0] / data.scale
    constant = towards_mean / (towards_mean @ data.mean).clamp(min=1e-12)
    # They have a ridge of their own, so that trusted pairs without evidence change nothing.
    widths = [each.shape[1] for each in weighed.values()]
    moves = training.moves(min(RIDGES, key=misread.__getitem__), widths) if weighed else leading.T[:0]
    by_fold: dict[int, tuple[Change, ...]] = {VALIDATION: changes(training, best)}
    for fold in (fold for fold in folds if fold != VALIDATION):
        objective = Objective(data, corpus.folds != fold)
        by_fold[fold] = changes(objective, objective.solve(best.ridge, best))
    starts = torch.tensor([name in gone for name in weighed]).double()
    tensors = data.scale.cpu(), constant.cpu(), leading.cpu(), removed.cpu()
    return Correction(by_fold, best.ridge, *tensors, list(weighed), (data.unit * moves / data.scale).cpu(), starts)


def _least_change(factor: Tensor, slopes: Tensor, excess: Tensor) -> Tensor:
    """The cheapest change whose products with `slopes`, `[width, constraints]`, are `excess`."""
    directions = solved(factor, slopes)
    # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
    return directions @ (torch.linalg.pinv(slopes.T @ directions, rtol=1e-6, hermitian=True) @ excess)
