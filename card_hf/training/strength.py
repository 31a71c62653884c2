"""How hard to debias: what a strength from 0 to 1 scales, and which ones `train` tries.

method                     stage 1                                          stage 2
card, frozen backbone      runs once; the encoder is then interpolated      twins above 0; offset times min(2s, 1)
card, tuned backbone       HSIC's and the twins' weights times s            the same
paper                      HSIC's weight times s                            nothing
"""

from dataclasses import dataclass

from card_hf.corpus.corpus import Corpus
from card_hf.errors import InputError
from card_hf.evaluation.metrics import is_equal_within_pairs
from card_hf.training.stages import RunSettings

CANDIDATE_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Strength:
    value: float
    is_adjustable: bool  # whether one run of stage 1 serves every strength

    @property
    def penalty_share(self) -> float:
        """What multiplies the weights of HSIC and of the twins' distance in stage 1."""
        return 1.0 if self.is_adjustable else self.value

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


def check_strength(value: float) -> float:
    if value is None or not 0 <= value <= 1:
        raise InputError(f"strength must be between 0 and 1, not {value}.")
    return value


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
    """None if the validation pairs can show what removing each surrogate costs."""
    for surrogate in corpus.surrogates:
        if is_equal_within_pairs(surrogate, corpus.validation) and not corpus.has_own_validation:
            return f"{surrogate.name} is equal within each pair, so a split of the data rewards the same shortcut"
    return None
