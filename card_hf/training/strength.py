"""How hard to debias: what a strength from 0 to 1 scales, and how `train` chooses one.

method                     stage 1                                          stage 2
card, frozen backbone      runs once; the encoder is then interpolated      twins above 0; offset times min(2s, 1)
card, tuned backbone       HSIC's and the twins' weights times s            the same
paper                      HSIC's weight times s                            nothing

debias, the head           the correction times s; see `CorrectionStrength` for edits beside correlations
debias, a tuned backbone   the change to its weights times s
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from card_hf.corpus.corpus import Corpus
from card_hf.evaluation.metrics import SAME, SMALLEST_GROUP, Metrics, is_equal_within_pairs, pair_groups
from card_hf.options.stages import RunSettings

CANDIDATE_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
# Without edits, full strength also removes the real quality that goes with S.
USUAL_STRENGTH = 0.75
EDITS_WHOLE_FROM = 0.25
# "No better" edits already push the reward against their surrogate, and the whole offset would overshoot.
OFFSET_BESIDE_PADDING = 0.25


@dataclass(frozen=True)
class Strength:
    value: float
    is_adjustable: bool  # whether one run of stage 1 serves every strength

    @property
    def penalty_share(self) -> float:
        """What multiplies the weights of HSIC and of the twins' distance in stage 1."""
        return 1.0 if self.is_adjustable else self.value

    @property
    def starts_erased(self) -> bool:
        """Whether a linear start already has the surrogates removed."""
        return self.penalty_share > 0

    @property
    def encoder_share(self) -> float:
        """How far the encoder goes from the plain principal components to the trained one."""
        return self.value if self.is_adjustable else 1.0

    @property
    def uses_twins(self) -> bool:
        return self.value > 0

    @property
    def offset_share(self) -> float:
        """What multiplies stage 2's offset. It is whole from half strength on, as it costs less than erasing S does."""
        return min(2 * self.value, 1.0)


@dataclass(frozen=True)
class CorrectionStrength:
    """For the last layer of an existing model. `value` multiplies the part that removes correlations."""

    value: float
    has_correlations: bool
    # Whether the padding edits that come with `length` go first. Half removed they still flip most rankings, so where
    # all of that costs too much, the correlation goes first and they follow from half strength on.
    pads_first: bool = True

    @property
    def shares(self) -> list[float]:
        """Of the parts for edits and for correlations: first without those padding edits, and then with them."""
        padded = 1.0 if self.pads_first else max(2 * self.value - 1, 0.0)
        return [weight * share for weight in (1 - padded, padded) for share in (self.edit_share, self.value)]

    @property
    def edit_share(self) -> float:
        """Edits cost little accuracy, so beside a correlation they go first, and are whole from a quarter on."""
        return min(self.value / EDITS_WHOLE_FROM, 1.0) if self.has_correlations else self.value


def strengths_to_try(given: float | None, corpus: Corpus, settings: RunSettings) -> tuple[list[Strength], list[str]]:
    """With a note if none was given and none can be chosen."""
    is_adjustable = settings.method.starts_linearly and not settings.options.tunes_backbone
    if given is not None:
        return [Strength(given, is_adjustable)], []
    reason: str | None = "each strength would cost another run of stage 1"
    if is_adjustable:
        reason = _why_strength_cannot_be_chosen(corpus)
    if reason is not None:
        return [Strength(1.0, is_adjustable)], [f"Trained at full strength, as {reason}."]
    return [Strength(value, is_adjustable) for value in CANDIDATE_STRENGTHS], []


def _why_strength_cannot_be_chosen(corpus: Corpus) -> str | None:
    """None if the validation pairs can show what a bias costs, for every surrogate."""
    for surrogate in corpus.surrogates:
        groups = pair_groups(surrogate, corpus.validation)
        large = [name for name, mask in groups.items() if name != SAME and mask.sum() >= SMALLEST_GROUP]
        if len(large) < 2:
            return f"the validation data lacks two groups of {SMALLEST_GROUP} pairs or more for {surrogate.name}"
        if is_equal_within_pairs(surrogate, corpus.validation) and not corpus.has_own_validation:
            return f"{surrogate.name} is equal within each pair, so a split of the data rewards the same shortcut"
    return None


def choose_strength(tried: Mapping[float, Metrics], *, has_edits: bool) -> float:
    """Of the strengths whose worst-group accuracy is within a standard error of the best, the nearest to the usual one.

    A group is often a few dozen pairs, and the plain best would then follow their luck.
    """
    best = max(tried.values(), key=lambda metrics: metrics.worst_group_accuracy)
    lowest = best.worst_group_accuracy - 0.5 / math.sqrt(best.smallest_group)
    usual = 1.0 if has_edits else USUAL_STRENGTH
    close = [strength for strength, metrics in tried.items() if metrics.worst_group_accuracy >= lowest]
    return min(close, key=lambda strength: (abs(strength - usual), -strength))
