"""What a strength costs and removes on held-out texts, and the one that `debias` takes by default."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind
from card_hf.debiasing.corpus import DebiasCorpus
from card_hf.features.surrogate_values import EncodedSurrogate
from card_hf.options.stages import StrengthSettings
from card_hf.training.metrics import belongs_to_row, reward_correlation

# The measured loss must be within the allowance, and its one-sided 95% bound at most this far beyond it.
SLACK, Z = 0.015, 1.645
# Less bias than this, or a smaller share removed, is not worth changing a model for.
SMALLEST_BIAS, SMALLEST_GAIN = 0.05, 0.05
# Removing a correlation overturns pairs that were mostly right. Removing an edit's effect overturns close ones, as
# often for better as for worse.
AGREEMENT_WITH_CORRELATIONS, AGREEMENT_WITH_EDITS = 0.9, 0.75


@dataclass(frozen=True)
class Tradeoff:
    """On held-out pairs with their neutral edits undone. Without labels, accuracy is agreement with the source."""

    pairs: int
    accuracy: float
    loss: float  # the source's accuracy less this one
    loss_error: float
    shifts: dict[str, float]  # by surrogate: the mean shift that its edits' kinds forbid, in standard deviations
    correlations: dict[str, float]  # for surrogates without neutral edits

    def bias(self, name: str) -> float:
        return self.shifts.get(name, 0.0) + abs(self.correlations.get(name, 0.0))

    @property
    def total_bias(self) -> float:
        return sum(map(self.bias, self.shifts | self.correlations))

    @property
    def allowance_needed(self) -> float:
        return max(self.loss, self.loss + Z * self.loss_error - SLACK)

    def improves_on(self, source: "Tradeoff") -> bool:
        return source.total_bias >= SMALLEST_BIAS and self.total_bias <= (1 - SMALLEST_GAIN) * source.total_bias


def weigh(rewards: Tensor, source: Tensor, corpus: DebiasCorpus, held_out: Tensor) -> Tradeoff:
    """`rewards`, `source` and the mask `held_out` have an entry for each example."""
    pairs = corpus.with_edits_undone(corpus.pairs_in(held_out))
    if not corpus.has_labels:
        pairs = pairs.ranked_by(source).select(source[pairs.chosen] != source[pairs.rejected])
    now, before = ((scores[pairs.chosen] > scores[pairs.rejected]).double() for scores in (rewards, source))
    count = max(len(pairs), 1)

    spread = rewards[corpus.own(held_out)].std(correction=0).clamp(min=1e-12)
    totals: dict[str, Tensor] = {}
    for edits in corpus.edits_in(held_out):
        shifts = (rewards[edits.edited] - rewards[edits.original]) / spread
        shift = shifts.abs().sum() if edits.is_swap else shifts.sum()
        excess = shift.abs() if edits.kind is EditKind.NEUTRAL else shift.relu()
        totals[edits.surrogate] = totals.get(edits.surrogate, 0) + torch.tensor([excess, len(edits.original)])
    return Tradeoff(
        pairs=len(pairs),
        accuracy=float(now.sum()) / count,
        loss=float((before - now).sum()) / count,
        loss_error=math.sqrt((now != before).sum()) / count,
        shifts={name: float(excess / edits) for name, (excess, edits) in totals.items()},
        correlations={each.name: _correlation(rewards, each, corpus, held_out) for each in corpus.without_twins},
    )


def allowance_for(corpus: DebiasCorpus, settings: StrengthSettings) -> float:
    """The loss that the default strength may cost."""
    if corpus.has_labels:
        return settings.max_accuracy_drop
    default = AGREEMENT_WITH_CORRELATIONS if corpus.without_twins else AGREEMENT_WITH_EDITS
    return 1 - (default if settings.min_agreement is None else settings.min_agreement)


def choose_strength(tried: Mapping[float, Tradeoff], allowance: float) -> float:
    """The least biased of the strengths up to the first that costs too much. A higher one can pass only by luck."""
    allowed = itertools.takewhile(lambda strength: tried[strength].allowance_needed <= allowance + 1e-9, sorted(tried))
    # Of equals the highest: once padding gains nothing on average, it still gains on some texts.
    best = min(allowed, key=lambda strength: (tried[strength].total_bias, -strength))
    return best if tried[best].pairs and tried[best].improves_on(tried[0.0]) else 0.0


def _correlation(rewards: Tensor, surrogate: EncodedSurrogate, corpus: DebiasCorpus, held_out: Tensor) -> float:
    """Within pairs where their sides can differ in S, and else over the texts."""
    pairs, values = corpus.pairs_in(held_out), surrogate.values.double()
    if values.shape[1] > 1 or belongs_to_row(surrogate, pairs):
        texts = corpus.own(held_out)
        return reward_correlation(rewards[texts], values[texts])
    margins, gaps = (column[pairs.chosen] - column[pairs.rejected] for column in (rewards, values[:, 0]))
    return float(torch.cosine_similarity(margins, gaps, dim=0))
