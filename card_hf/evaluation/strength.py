"""How far to go from a baseline reward to the fully debiased one."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from accelerate.utils import broadcast_object_list
from torch import Tensor

from card_hf.corpus.corpus import Corpus
from card_hf.evaluation import intervals
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement

Z = 1.645  # for a one-sided 95% bound
# Of what the baseline knows beyond the surrogates, the share that may go. On the pairs that it was trained on, some of
# that is only its memory of them, which any change disturbs.
TOLERATED_SHARE, ALWAYS_TOLERATED = 0.4, 0.02
# A plain loss must be within the limit that the user gives, and its bound at most this far beyond it.
SLACK = 0.015
# A costly change may always reorder this share of the pairs, and so cost about as much true accuracy at most.
# Beyond it the labels must show that at most NO_LOSS goes. Cheap labels understate a loss, so doubt is not enough.
FEW_REORDERED, NO_LOSS = 0.015, 0.005
# Each standard deviation of bias that goes is worth this much more, up to a limit.
REORDERED_PER_SHIFT, MOST_REORDERED = 0.008, 0.05
# Less bias than this, or a smaller share removed, is not worth changing a model for.
SMALLEST_BIAS, SMALLEST_GAIN = 0.05, 0.05


@dataclass(frozen=True)
class Tradeoff:
    """On held-out pairs without what neutral edits can strip. Without labels, accuracy is agreement."""

    pairs: int
    accuracy: float
    controlled_accuracy: float
    loss: float  # the baseline's accuracy less this one
    loss_error: float
    is_damaged: bool  # whether clearly more controlled accuracy is lost than is tolerated
    is_no_loss: bool  # whether the labels show that next to none of either accuracy is lost
    reordered: float  # the share of the pairs
    shifts: dict[str, float]  # by surrogate: how far its worst edit moves the reward, in standard deviations
    correlations: dict[str, float]  # for surrogates without neutral edits

    @property
    def total_bias(self) -> float:
        return sum(self.shifts.values()) + sum(map(abs, self.correlations.values()))


class Limit(Enum):
    """What kept the strength from being higher."""

    DAMAGE = auto()
    RISK = auto()  # of damage that the labels could not show
    ALLOWANCE = auto()  # the user's max_accuracy_drop or min_agreement
    NO_BIAS = auto()
    NO_GAIN = auto()


@dataclass(frozen=True)
class Choice:
    strength: float
    tradeoffs: dict[float, Tradeoff]  # by each strength that was tried, from 0 up
    limit: Limit | None  # None for the highest strength, or one that the user gave

    @property
    def is_idle(self) -> bool:
        """Whether there was nothing to gain, as against something to lose."""
        return not self.strength and self.limit in (Limit.NO_BIAS, Limit.NO_GAIN)


def choose_strength(
    rewards_at: Callable[[float], Tensor],
    grid: Iterable[float],
    corpus: Corpus,
    held_out: Tensor,
    *,
    given: float | None = None,
    max_accuracy_drop: float | None = None,
    min_agreement: float | None = None,
    spent: float = 0.0,
    must_help: bool = False,
    is_cautious: bool = False,
    from_top: bool = False,
) -> Choice:
    """The highest strength below the first that does harm on the `held_out` texts. A higher one could pass by luck.

    Args:
        rewards_at: A reward for each of the corpus's examples, at a strength. 0 gives the baseline.
        given: The user's strength, which is measured and then taken.
        spent: What an earlier change has used of the user's two limits.
        must_help: Take only a strength that leaves clearly less bias than the baseline has.
        is_cautious: Take only a strength that is shown to be harmless.
        from_top: Where a strength is costly to try: go down the grid, and take the first that passes.
    """
    allowance = max_accuracy_drop if corpus.has_labels else None if min_agreement is None else 1 - min_agreement
    allowance = None if allowance is None else allowance - max(spent, 0.0)
    baseline = Measurement(source := rewards_at(0.0), corpus, held_out, source)
    tried = {0.0: _weigh(baseline, baseline)}
    if must_help and given is None and broadcast_object_list([tried[0.0].total_bias < SMALLEST_BIAS])[0]:
        return Choice(0.0, tried, Limit.NO_BIAS)
    limits: dict[float, Limit | None] = {}
    strengths = {given} if from_top and given is not None else {*grid, given}
    for strength in sorted(filter(None, strengths), reverse=from_top):
        tried[strength] = _weigh(Measurement(rewards_at(strength), corpus, held_out, source), baseline)
        # Processes may round differently, and must still agree.
        limit = _limit(tried[strength], tried[0.0], allowance, must_help=must_help, is_cautious=is_cautious)
        (limits[strength],) = broadcast_object_list([limit])
        if limits[strength] is None if from_top else limits[strength] is Limit.RISK:
            break
    tried, rising = dict(sorted(tried.items())), sorted(limits)
    if given is not None:
        return Choice(given, tried, None)
    harmless = itertools.takewhile(lambda each: limits[each] in (None, Limit.NO_GAIN), rising)
    chosen = max((each for each in harmless if limits[each] is None), default=0.0)
    above = [limits[each] for each in rising if each > chosen]
    return Choice(chosen, tried, min(above, key=lambda limit: limit in (None, Limit.NO_GAIN), default=None))


def _limit(
    found: Tradeoff, baseline: Tradeoff, allowance: float | None, *, must_help: bool, is_cautious: bool
) -> Limit | None:
    worth = FEW_REORDERED + REORDERED_PER_SHIFT * (baseline.total_bias - found.total_bias)
    if is_cautious and not found.is_no_loss and found.reordered > min(worth, MOST_REORDERED):
        return Limit.RISK
    if found.is_damaged:
        return Limit.DAMAGE
    if allowance is not None and found.loss + max(Z * found.loss_error - SLACK, 0.0) > allowance + 1e-9:
        return Limit.ALLOWANCE
    helps = baseline.total_bias >= SMALLEST_BIAS and found.total_bias <= (1 - SMALLEST_GAIN) * baseline.total_bias
    return Limit.NO_GAIN if must_help and not helps else None


def _weigh(model: Measurement, baseline: Measurement) -> Tradeoff:
    corpus, groups = baseline.corpus, baseline.pair_groups[baseline.is_decided]
    now, before = ((each.margins(baseline.stripped_pairs)[baseline.is_decided] > 0) * 1.0 for each in (model, baseline))
    harm, harm_error = _mean_and_error(baseline.controlled_wins - model.controlled_wins, groups)
    count = max(len(now), 1)
    knowledge = baseline.controlled_wins.sum() / count - baseline.findings.surrogates_accuracy
    biases = {name: bias for name, bias in model.findings.biases.items() if name not in corpus.held}
    loss, loss_error = _mean_and_error(before - now, groups)
    is_no_loss = corpus.has_labels and max(loss + Z * loss_error, harm + Z * harm_error) <= NO_LOSS
    return Tradeoff(
        len(now),
        float(now.sum()) / count,
        float(model.controlled_wins.sum()) / count,
        loss,
        loss_error,
        is_damaged=bool(harm - Z * harm_error > max(TOLERATED_SHARE * knowledge, ALWAYS_TOLERATED)),
        is_no_loss=bool(is_no_loss),
        reordered=float((now != before).sum()) / count,
        shifts={name: bias.size for name, bias in biases.items() if bias.edits},
        correlations={each.name: biases[each.name].following for each in corpus.without_twins if each.name in biases},
    )


def _mean_and_error(changes: Array, groups: Codes) -> tuple[float, float]:
    """Groups can only add to the error of independent pairs, and with a few of them it cannot be measured."""
    found = intervals.mean(changes, groups)
    return found.value, max(found.standard_error, math.sqrt(np.square(changes).sum()) / max(len(changes), 1))
