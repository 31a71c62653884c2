"""The least change to a linear head that removes the surrogates.

With x the last layer's input and r the reward, the corrected reward is r + x·δ, where δ minimises

    Var(x·δ) + ridge |δ|² + Σ TIE E[excess²]

An edit's excess is how far its shift lies outside what it is allowed, and the sum is over the surrogates. The reward's
covariance with a surrogate that has no neutral edit must lie exactly within what that is allowed. `bounds.py` has those
bounds and TIE. Variances are half over all texts and half within pairs, as a policy learns within a prompt.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.debiasing.bounds import Bounds, covariance_bounds, shift_bounds, shift_weights
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample

# Some models tell padding from quality only in directions in which texts hardly vary. A small ridge reaches those, but
# carries less well to new prompts, so it is taken only if it halves the loss on the validation texts.
RIDGES = (1e-1, 1e-3, 1e-5)
# A feature that varies less than bfloat16 can resolve must not be leant on.
RESOLUTION = 2**-8
MOST_ROUNDS, SETTLED = 10, 0.02


class Change(NamedTuple):
    weights: Tensor  # [width]: δ, for the features as they are
    mean: Tensor  # [width], of the features
    spread: float  # of the corrected reward, as a share of the old one's

    def share(self, strength: float) -> float:
        """The multiple of δ that goes this share of the way to the corrected reward, with both at one spread."""
        return strength / (strength + (1 - strength) * self.spread)

    def of(self, features: Tensor) -> Tensor:
        """What δ adds to each text's reward, less its mean."""
        return torch.cat([(part.double() - self.mean) @ self.weights for part in features.split(ROWS_PER_CHUNK)])


@dataclass(frozen=True)
class Correction:
    change: Change
    ridge: float
    scale: Tensor  # [width], by which the features were standardised
    covariance: Tensor  # [width, width], of the standardised features
    factor: Tensor  # [width, width]: the Cholesky factor of the loss's Hessian
    edit_form: Tensor  # [width, width]: the part of that Hessian that the edits give
    constraints: Tensor  # [width, held covariances]

    def of_components(self, components: Tensor) -> Tensor:
        """The δ that the same edits and constraints would give other linear outputs, `[width, outputs]` each."""
        free = -torch.cholesky_solve(self.edit_form @ components, self.factor)
        return free - _least_change(self.factor, self.constraints, self.constraints.T @ (components + free))

    @property
    def constant(self) -> Tensor:
        """The weights whose output is nearest to 1 for every text, `[width]`."""
        mean = self.change.mean
        towards_mean = torch.cholesky_solve((mean / self.scale)[:, None], self.factor)[:, 0] / self.scale
        return towards_mean / (towards_mean @ mean).clamp(min=1e-12)


class Objective:
    """The loss on the examples in `mask`, in standardised features and rewards.

    `features`, `rewards`, `source` and `mask` have a row for each example. `source` are the rewards whose held biases
    must not grow, which differ from `rewards` once the backbone has been tuned.
    """

    def __init__(self, features: Tensor, rewards: Tensor, source: Tensor, corpus: Corpus, mask: Tensor) -> None:
        texts, corpus = corpus.stripped[corpus.own(mask)], corpus.within(mask)
        self.features, self.edits, self.width = features, corpus.edits, features.shape[1]
        spread, self.mean = torch.std_mean(features[spaced_sample(texts)].double(), dim=0, correction=0)
        self.scale = (spread.square() + (RESOLUTION * self.mean).square()).sqrt().clamp(min=1e-12)
        typical = torch.where(spread > 0, self.scale, torch.nan).nanmedian().nan_to_num(1.0)
        # |δ| is that of the head's own weights, in units of a typical feature's spread.
        self.norm = (typical / self.scale).square().clamp(max=1e6)
        self.unit, source_unit = (float(each[texts].std(correction=0)) or 1.0 for each in (rewards, source))
        self.rewards, source = rewards / self.unit, source / source_unit
        self.weights, self.shift_bounds = shift_weights(corpus, source), shift_bounds(corpus, source)

        others = torch.cat([self.rewards[:, None], source[:, None], *(s.values for s in corpus.without_twins)], dim=1)

        def rows(positions: Tensor) -> Tensor:
            return torch.cat([(features[positions] - self.mean) / self.scale, others[positions]], dim=1)

        centre = sum(rows(part).sum(0) for part in texts.split(ROWS_PER_CHUNK)) / len(texts)
        covariance = _mean_product(rows(part) - centre for part in texts.split(ROWS_PER_CHUNK))
        pairs = corpus.stripped_pairs()
        if pairs := pairs.select(pairs.chosen != pairs.rejected):
            sides = zip(pairs.chosen.split(ROWS_PER_CHUNK), pairs.rejected.split(ROWS_PER_CHUNK), strict=True)
            covariance = (covariance + _mean_product(rows(a) - rows(b) for a, b in sides) / 2) / 2
        self.covariance, self.with_surrogates = (
            covariance[: self.width + 1, : self.width + 1],
            covariance[self.width + 2 :],
        )
        self.covariance_bounds = covariance_bounds(corpus, self.with_surrogates[:, self.width + 1])

    def solve(self, ridge: float, start: Change | None = None) -> Correction:
        """Newton's method: the edits that are out of bounds are tied to them, until those stay the same."""
        width, closeness = self.width, self.covariance[:-1, :-1] + torch.diag(ridge * self.norm)
        delta = self.mean * 0 if start is None else self._standardised(start)
        for _ in range(MOST_ROUNDS):
            spread = self._spread(delta)
            form, pull = self._tied_edits(delta, self.shift_bounds.times(spread))
            factor = torch.linalg.cholesky(closeness + form)
            free = -torch.cholesky_solve(pull[:, None], factor)[:, 0]
            before, (delta, constraints) = delta, self._constrained(free, factor, self.covariance_bounds.times(spread))
            if (delta - before) @ self.covariance[:width, :width] @ (delta - before) < (SETTLED * spread) ** 2:
                break
        change = Change(self.unit * delta / self.scale, self.mean, self._spread(delta))
        return Correction(change, ridge, self.scale, self.covariance[:-1, :-1], factor, form, constraints)

    def loss(self, change: Change) -> float:
        """Without the ridge, for a change that was fitted on other texts.

        Excesses count in the corrected reward's own spread, or a change that merely flattens it would look good.
        """
        delta = self._standardised(change)
        shifts = self._shifts(delta)
        excess = shifts - self.shift_bounds.times(change.spread).nearest(shifts)
        return float(delta @ self.covariance[:-1, :-1] @ delta + self.weights @ (excess / change.spread).square())

    def _standardised(self, change: Change) -> Tensor:
        return change.weights * self.scale / self.unit

    def _spread(self, delta: Tensor) -> float:
        weights = torch.cat([delta, delta.new_ones(1)])
        return max(float(weights @ self.covariance @ weights / self.covariance[-1, -1].clamp(min=1e-12)), 1e-12) ** 0.5

    def _shifts(self, delta: Tensor) -> Tensor:
        return self.edits.shifts(self.rewards + Change(delta / self.scale, self.mean, 1.0).of(self.features))

    def _tied_edits(self, delta: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """The Hessian and the gradient at δ = 0 of the loss that holds those edits at their nearest bound."""
        targets = bounds.nearest(shifts := self._shifts(delta))
        offsets, roots = self.edits.shifts(self.rewards) - targets, self.weights.sqrt()
        form, pull = delta.new_zeros(self.width, self.width), torch.zeros_like(delta)
        for part in ((shifts != targets) | (bounds.low == bounds.high)).nonzero()[:, 0].split(ROWS_PER_CHUNK):
            moves = self.edits.select(part).shifts(self.features).double() / self.scale * roots[part, None]
            form, pull = form + moves.T @ moves, pull + moves.T @ (offsets[part] * roots[part])
        return form, pull

    def _constrained(self, free: Tensor, factor: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
        """The δ nearest to `free` whose covariances are within bounds, and the constraints that hold it there."""
        slopes, own = self.with_surrogates[:, : self.width], self.with_surrogates[:, self.width]
        delta, is_held, targets = free, bounds.low == bounds.high, bounds.high.clone()
        for _ in range(len(own) + 1):
            excess = (own + slopes @ free - targets)[is_held]
            delta = free - _least_change(factor, slopes[is_held].T, excess)
            nearest = bounds.nearest(now := own + slopes @ delta)
            if not (is_out := (nearest != now) & ~is_held).any():
                break
            is_held, targets = is_held | is_out, targets.where(~is_out, nearest)
        return delta, slopes[is_held].T


def fit_correction(features: Tensor, rewards: Tensor, source: Tensor, corpus: Corpus) -> Correction:
    """On all but the validation texts, which choose the ridge."""
    training, validation = (
        Objective(features, rewards, source, corpus, mask)
        for mask in (corpus.folds != VALIDATION, corpus.folds == VALIDATION)
    )
    best = training.solve(RIDGES[0])
    start = best.change
    for ridge in RIDGES[1:] if validation.edits else ():
        start = (found := training.solve(ridge, start)).change
        best = found if 2 * validation.loss(found.change) < validation.loss(best.change) else best
    return best


def _mean_product(chunks: Iterator[Tensor]) -> Tensor:
    total, count = torch.zeros((), dtype=torch.float64), 0
    for rows in chunks:
        total, count = total + rows.T @ rows, count + len(rows)
    return total / count


def _least_change(factor: Tensor, slopes: Tensor, excess: Tensor) -> Tensor:
    """The cheapest change whose products with `slopes`, `[width, constraints]`, are `excess`."""
    directions = torch.cholesky_solve(slopes, factor)
    # One-hot columns, and surrogates that repeat each other, leave this matrix short of full rank.
    return directions @ (torch.linalg.pinv(slopes.T @ directions, rtol=1e-6, hermitian=True) @ excess)
