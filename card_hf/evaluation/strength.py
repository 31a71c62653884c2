"""What a strength costs and removes on held-out texts, and the one that is taken by default."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from card_hf.commands.debias.settings import DebiasOptions
from card_hf.corpus.corpus import Corpus
from card_hf.evaluation import intervals
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.metrics import Metrics

Z = 1.645  # for a one-sided 95% bound
# Of what the source knows beyond the surrogates, the share that may go. On the pairs that it was trained on, some of
# that is only its memory of them, which any change disturbs.
TOLERATED_SHARE, ALWAYS_TOLERATED = 0.4, 0.02
# A plain loss must be within an allowance that the user gives, and its bound at most this far beyond it.
SLACK = 0.015
# Less bias than this, or a smaller share removed, is not worth changing a model for.
SMALLEST_BIAS, SMALLEST_GAIN = 0.05, 0.05


@dataclass(frozen=True)
class Tradeoff:
    """On held-out pairs without what neutral edits can strip. Without labels, accuracy is agreement with the source."""

    pairs: int
    accuracy: float
    loss: float  # the source's accuracy less this one
    loss_error: float
    shifts: dict[str, float]  # by surrogate: how far its worst edit moves the reward, in standard deviations
    correlations: dict[str, float]  # for surrogates without neutral edits
    controlled_accuracy: float = 0.5
    damage: float = 0.0  # how far the loss of controlled accuracy is clearly beyond what is tolerated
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
    corpus, groups = source.corpus, source.pair_groups[source.is_decided]
    now, before = ((each.margins(source.stripped_pairs)[source.is_decided] > 0) * 1.0 for each in (model, source))
    loss, loss_error = _mean_and_error(before - now, groups)
    harm, harm_error = _mean_and_error(source.controlled_wins - model.controlled_wins, groups)
    count = max(len(now), 1)
    knowledge = source.controlled_wins.sum() / count - source.findings.surrogates_accuracy
    biases = {name: bias for name, bias in model.findings.biases.items() if name not in corpus.held}
    return Tradeoff(
        pairs=len(now),
        accuracy=float(now.sum()) / count,
        loss=loss,
        loss_error=loss_error,
        shifts={name: bias.size or 0.0 for name, bias in biases.items() if bias.edits},
        correlations={each.name: biases[each.name].following for each in corpus.without_twins if each.name in biases},
        controlled_accuracy=float(model.controlled_wins.sum()) / count,
        damage=max(harm - Z * harm_error - max(TOLERATED_SHARE * knowledge, ALWAYS_TOLERATED), 0.0),
        metrics=Metrics.of(model.findings, dependence or {}),
    )


def allowance_for(corpus: Corpus, options: DebiasOptions) -> float:
    """The plain loss that the user allows, if they have set a limit."""
    if corpus.has_labels:
        return math.inf if options.max_accuracy_drop is None else options.max_accuracy_drop
    return math.inf if options.min_agreement is None else 1 - options.min_agreement


def choose_strength(tried: Mapping[float, Tradeoff], allowance: float = math.inf, *, must_help: bool = False) -> float:
    """The highest below the first that does damage or exceeds the allowance. A still higher one could pass by luck.

    With `must_help`, it must also leave clearly less bias than strength 0.
    """

    def is_safe(strength: float) -> bool:
        return not tried[strength].damage and tried[strength].allowance_needed <= allowance + 1e-9

    safe = itertools.takewhile(is_safe, sorted(filter(None, tried)))
    return max((each for each in safe if not must_help or tried[each].improves_on(tried[0.0])), default=0.0)


def _mean_and_error(changes: Array, groups: Codes) -> tuple[float, float]:
    """Groups can only add to the error of independent pairs, and with a few of them it cannot be measured."""
    found = intervals.mean(changes, groups)
    return found.value, max(found.standard_error, math.sqrt(np.square(changes).sum()) / max(len(changes), 1))
