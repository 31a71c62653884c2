"""What a strength costs and removes on held-out texts, and the one that is taken by default."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from card_hf.corpus.corpus import Corpus
from card_hf.evaluation import intervals
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.metrics import Metrics
from card_hf.options.debias import DebiasOptions

# The measured loss must be within the allowance, and its one-sided 95% bound at most this far beyond it.
SLACK, Z = 0.015, 1.645
# Less bias than this, or a smaller share removed, is not worth changing a model for.
SMALLEST_BIAS, SMALLEST_GAIN = 0.05, 0.05
# Removing a correlation overturns pairs that were mostly right. Removing an edit's effect overturns close ones, as
# often for better as for worse.
AGREEMENT_WITH_CORRELATIONS, AGREEMENT_WITH_EDITS = 0.9, 0.75


@dataclass(frozen=True)
class Tradeoff:
    """On held-out pairs without what neutral edits can strip. Without labels, accuracy is agreement with the source."""

    pairs: int
    accuracy: float
    loss: float  # the source's accuracy less this one
    loss_error: float
    shifts: dict[str, float]  # by surrogate: how far its worst edit moves the reward, in standard deviations
    correlations: dict[str, float]  # for surrogates without neutral edits
    metrics: Metrics | None = field(default=None, compare=False)  # on the pairs as they are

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


def weigh(model: Measurement, source: Measurement, dependence: Mapping[str, float] | None = None) -> Tradeoff:
    """Both are measured on the same texts. `dependence` is the model's `latent_dependence`."""
    pairs, corpus, biases = source.stripped_pairs, source.corpus, model.findings.biases
    counted = (pairs.chosen != pairs.rejected).numpy() if corpus.has_labels else source.margins(pairs) != 0
    now, before = ((each.margins(pairs)[counted] > 0).astype(float) for each in (model, source))
    loss = intervals.mean(before - now, source.pair_groups[counted])
    correlations = {each.name: biases[each.name].dependence for each in corpus.without_twins}
    return Tradeoff(
        pairs=len(now),
        accuracy=float(now.sum()) / max(len(now), 1),
        loss=loss.value,
        # Groups can only add to the error of independent pairs, and with a few of them it cannot be measured.
        loss_error=max(loss.standard_error, math.sqrt(np.abs(before - now).sum()) / max(len(now), 1)),
        shifts={name: bias.size or 0.0 for name, bias in biases.items() if bias.edits},
        correlations={name: 0.0 if found is None else found.value for name, found in correlations.items()},
        metrics=Metrics.of(model.findings, dependence or {}),
    )


def allowance_for(corpus: Corpus, options: DebiasOptions) -> float:
    """The loss that the default strength may cost."""
    if corpus.has_labels:
        return options.max_accuracy_drop
    default = AGREEMENT_WITH_CORRELATIONS if corpus.without_twins else AGREEMENT_WITH_EDITS
    return 1 - (default if options.min_agreement is None else options.min_agreement)


def choose_strength(tried: Mapping[float, Tradeoff], allowance: float) -> float:
    """The least biased of the strengths up to the first that costs too much. A higher one can pass only by luck."""
    allowed = itertools.takewhile(lambda strength: tried[strength].allowance_needed <= allowance + 1e-9, sorted(tried))
    # Of equals the highest: once padding gains nothing on average, it still gains on some texts.
    best = min(allowed, key=lambda strength: (tried[strength].total_bias, -strength))
    return best if tried[best].pairs and tried[best].improves_on(tried[0.0]) else 0.0
