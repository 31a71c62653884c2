"""A last layer's input in the units of the correction's loss, with the sums that every fold needs."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from card_hf.closed_form.bounds import bounded, costly_edits, shift_bounds, shift_weights
from card_hf.closed_form.moments import OuterSum
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample

# A feature that varies less than bfloat16 can resolve must not be leant on.
RESOLUTION = 2**-8
# So few that their copy in float64 stays in the processor's cache.
ROWS_IN_CACHE = 64


def _in_float64(table: Tensor, device: torch.device) -> Iterator[Tensor]:
    return (part.to(device).double() for part in table.split(ROWS_IN_CACHE if device.type == "cpu" else ROWS_PER_CHUNK))


class Change(NamedTuple):
    weights: Tensor  # [width]: δ, for the features as they are
    mean: Tensor  # [width], of the features
    spread: float  # of the corrected reward, as a share of the old one's

    def share(self, strength: float) -> float:
        """The multiple of δ that goes this share of the way to the corrected reward, with both at one spread."""
        return strength / (strength + (1 - strength) * self.spread)

    def of(self, features: Tensor) -> Tensor:
        """What δ adds to each text's reward, less its mean."""
        parts = (part @ self.weights for part in _in_float64(features, self.weights.device))
        return (torch.cat(list(parts)) - self.mean @ self.weights).cpu()


class Step(NamedTuple):
    """A change in standardised units."""

    delta: Tensor  # [width]
    spread: float


class Standardised:
    """What all folds share: the units, which come from the training texts, and the sums over rows.

    `features`, `rewards` and `source` have a row for each example. `source` are the rewards whose held biases must not
    grow, which differ from `rewards` once the model has learnt. `more` are values, `[examples, width]` each, whose
    covariances are wanted too.
    """

    def __init__(
        self,
        features: Tensor,
        rewards: Tensor,
        source: Tensor,
        corpus: Corpus,
        device: torch.device,
        *more: Tensor,
        gone: Collection[str] = (),
    ) -> None:
        self.features, self.corpus, self.device, self.width = features, corpus, device, features.shape[1]
        is_training = corpus.folds != VALIDATION
        texts = corpus.stripped[corpus.own(is_training)]
        spread, self.mean = torch.std_mean(self._rows(features, spaced_sample(texts)), dim=0, correction=0)
        self.scale = (spread.square() + (RESOLUTION * self.mean).square()).sqrt().clamp(min=1e-12)
        typical = torch.where(spread > 0, self.scale, torch.nan).nanmedian().nan_to_num(1.0)
        # |δ| is that of the head's own weights, in units of a typical feature's spread.
        self.norm = (typical / self.scale).square().clamp(max=1e6)
        self.unit, source_unit = (float(each[texts].std(correction=0)) or 1.0 for each in (rewards, source))
        self.rewards, source = rewards / self.unit, source / source_unit
        values = corpus.lengths[:, None], *(each.values for each in bounded(corpus)), *more
        self.others = torch.cat([self.rewards[:, None], source[:, None], *values], dim=1)
        self.weights = shift_weights(corpus, source, self.edits_in(is_training))
        # What training has removed must not come back, even if the source had more of it.
        is_gone = corpus.edits.are(lambda each: each.surrogate in gone)
        shifts = corpus.edits.shifts(self.rewards).where(is_gone, corpus.edits.shifts(source))
        self.shift_bounds, self.pairs = shift_bounds(corpus, shifts, holds_costly=False), corpus.stripped_pairs()
        self.cautious_bounds = shift_bounds(corpus, shifts, holds_costly=True)
        self.has_costly_edits = bool(costly_edits(corpus).any())

        wider = self.width + self.others.shape[1]
        self.text_sum = OuterSum(lambda own: self._texts(corpus.stripped[own]), corpus.own_texts, wider, device)
        self.pair_sum = OuterSum(self._differences, len(self.pairs), wider, device)
        self.edit_sum = OuterSum(self._moves, len(corpus.edits), self.width, device)

    def edits_in(self, mask: Tensor) -> Tensor:
        return mask[self.corpus.edits.original] & mask[self.corpus.edits.edited]

    def pairs_in(self, mask: Tensor) -> Tensor:
        pairs = self.corpus.pairs
        return mask[pairs.chosen] & mask[pairs.rejected] & (self.pairs.chosen != self.pairs.rejected)

    def gains(self, delta: Tensor) -> Tensor:
        return Change(delta / self.scale, self.mean, 1.0).of(self.features)

    def change(self, step: Step) -> Change:
        return Change((self.unit * step.delta / self.scale).cpu(), self.mean.cpu(), step.spread)

    def weighted_moves(self, weights: Tensor) -> Tensor:
        """The sum of what the edits do to the standardised features, each times its weight: `[width]`."""
        edits, by_text = self.corpus.edits, torch.zeros_like(self.rewards)
        by_text.index_add_(0, edits.edited, weights).index_add_(0, edits.original, -weights)
        parts = zip(_in_float64(by_text, self.device), _in_float64(self.features, self.device), strict=True)
        total: Tensor = sum(rows.T @ own for own, rows in parts) / self.scale
        return total

    def loss(self, step: Step, mask: Tensor) -> float:
        """Without the ridge, on texts that it was not fitted on.

        Excesses count in the corrected reward's own spread, or a change that merely flattens it would look good.
        """
        gains, pairs = self.gains(step.delta), self.pairs.select(self.pairs_in(mask))
        variance = gains[self.corpus.stripped[self.corpus.own(mask)]].var(correction=0)
        if pairs:
            variance = (variance + (gains[pairs.chosen] - gains[pairs.rejected]).square().mean() / 2) / 2
        shifts = self.corpus.edits.shifts(self.rewards + gains)
        excess = shifts - self.shift_bounds.times(step.spread).nearest(shifts)
        return float(variance + self.weights_in(mask) @ (excess / step.spread).square())

    def weights_in(self, mask: Tensor) -> Tensor:
        """Of the edits: 0 outside `mask`, and in all as much as those of the training texts."""
        return self.weights * self.edits_in(mask) * self.edit_factor(mask)

    def edit_factor(self, mask: Tensor) -> float:
        usual, own = (
            float(self.weights[self.edits_in(each)].sum()) for each in (self.corpus.folds != VALIDATION, mask)
        )
        return usual / own if own else 0.0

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
