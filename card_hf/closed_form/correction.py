"""The least change to a linear head that removes the surrogates, fitted once for each fold that is held out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.closed_form.bounds import costly_edits
from card_hf.closed_form.moments import centred_product, with_float64
from card_hf.closed_form.objective import Objective, Solution, Standardised, solved
from card_hf.corpus.corpus import VALIDATION, Corpus

# Many models tell a bias from quality only in directions in which texts hardly vary. A small ridge reaches those, but
# carries less well to new prompts, so it has to leave at most this share of the loss on the validation texts.
RIDGES, CLEARLY_BETTER = (1e-1, 1e-3, 1e-5), 0.9


class Change(NamedTuple):
    """Two solutions. The first only holds the costly edits, and the second removes them too."""

    weights: Tensor  # [width, 2]: δ, for the features as they are
    spreads: Tensor  # [2], of the corrected reward, as a share of the old one's

    def shares(self, strength: float, costly: float) -> Tensor:
        """Of the two, to go that part of the way to their blend, with the old and the new reward at one spread."""
        blend = self.spreads.new_tensor([1 - costly, costly])
        return blend * strength / (strength + (1 - strength) * (blend @ self.spreads))


@dataclass(frozen=True)
class Correction:
    by_fold: dict[int, Change]  # each is fitted without that fold
    ridge: float
    mean: Tensor  # [width], of the features
    scale: Tensor  # [width], by which they were standardised
    constant: Tensor  # [width]: the weights whose output is nearest to 1 for every text
    components: Tensor  # [width, outputs]: the standardised features' leading ones
    removed: Tensor  # the same: what the same edits and constraints would take out of each
    moves: Tensor  # [names, width]: the weights that take the source's whole correlation out
    names: list[str]  # of the correlations that trusted pairs may weigh
    starts: Tensor  # [names]: 1 for one that is out already, and else 0

    def weights(self, strength: float, costly: float) -> Tensor:
        """δ at a strength, of which the costly edits get a share."""
        return self.by_fold[VALIDATION].weights @ self.by_fold[VALIDATION].shares(strength, costly)

    def held_out_gains(self, features: Tensor, folds: Tensor) -> Callable[[float, float], Tensor]:
        """From those two numbers to what each text's reward gains by the change that was fitted without its fold."""
        gains = [
            (centred_product(features, self.mean, change.weights) * (folds == fold)[:, None], change)
            for fold, change in self.by_fold.items()
        ]
        return lambda strength, costly: torch.stack([own @ each.shares(strength, costly) for own, each in gains]).sum(0)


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
    device, is_validation = with_float64(device or features.device), corpus.folds == VALIDATION
    data = Standardised(features, rewards, source, corpus, device, list(weighed.values()), gone)
    held_out = Objective(data, is_validation) if len(corpus.own(is_validation)) > 1 else None
    training = Objective(data, ~is_validation)
    reads_length = weighed or training.removes_length
    misread = {ridge: training.misread(ridge, held_out) if held_out and reads_length else 0.0 for ridge in RIDGES}

    def loss(found: Solution) -> float:
        of_edits = held_out.loss(found.delta, found.spread) if held_out and held_out.weights.any() else 0.0
        return of_edits + training.removes_length * misread[found.ridge]

    best = found = training.solve(RIDGES[0])
    for ridge in RIDGES[1:] if (least := loss(best)) else ():
        found = training.solve(ridge, found)
        best, least = (found, own) if (own := loss(found)) < CLEARLY_BETTER * least else (best, least)

    def change(objective: Objective, whole: Solution) -> Change:
        cautious = objective.solve(best.ridge, holds_costly=True) if costly_edits(corpus).any() else whole
        weights = (data.unit * torch.stack([cautious.delta, whole.delta]) / data.scale).T.cpu()
        return Change(weights, weights.new_tensor([cautious.spread, whole.spread]))

    leading = removed = data.mean.new_zeros(data.width, 0)
    if components:
        leading = _leading_components(training.features, min(components, data.width))
        removed = training.removed_from(leading, best)
    towards_mean = solved((data.mean / data.scale)[:, None], best.factor)[:, 0] / data.scale
    constant = towards_mean / (towards_mean @ data.mean).clamp(min=1e-12)
    # They have a ridge of their own, so that trusted pairs without evidence change nothing.
    moves = training.moves(min(RIDGES, key=misread.__getitem__)) if weighed else leading.T[:0]
    by_fold = {VALIDATION: change(training, best)}
    for fold in (fold for fold in folds if fold != VALIDATION):
        objective = Objective(data, corpus.folds != fold)
        by_fold[fold] = change(objective, objective.solve(best.ridge, best))
    tensors = data.mean.cpu(), data.scale.cpu(), constant.cpu(), leading.cpu(), removed.cpu()
    starts = torch.tensor([name in gone for name in weighed]).double()
    return Correction(by_fold, best.ridge, *tensors, (data.unit * moves / data.scale).cpu(), list(weighed), starts)


def _leading_components(covariance: Tensor, count: int) -> Tensor:
    """`[width, count]`: uncorrelated, and close to the first principal ones, which would cost far more."""
    start = torch.randn(len(covariance), count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    basis = start.to(covariance.device)
    for _ in range(2):
        basis = torch.linalg.qr(covariance @ basis).Q
    return basis @ torch.linalg.eigh(basis.T @ covariance @ basis).eigenvectors.flip(1)
