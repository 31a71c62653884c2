"""What labels favour, as numbers. `auditing/labels.py` computes them, and `reporting/labels.py` words them."""

from dataclasses import dataclass

from card_hf.evaluation.findings import Case
from card_hf.evaluation.intervals import Estimate

# With enough pairs any share is clearly above a half, so this is the least that counts.
SMALLEST_SHARE = 0.55


@dataclass(frozen=True)
class Taste:
    """How the labels treat a surrogate or a phrase. The shares are of the pairs whose sides differ in it."""

    name: str  # the surrogate's, or the phrase itself
    is_phrase: bool  # found in the data, and named by nobody
    wordings: list[str]  # the phrases that were found for it, the most favoured first
    specs: list[str]  # the surrogates that remove it; none for a phrase that is about the data's subject
    wins: Estimate | None  # the share in which the side with more of it is chosen
    trusted_wins: Estimate | None
    excess: Estimate | None  # `wins` less `trusted_wins`, where both have an interval
    example: Case | None  # a chosen side that has more of it, and the rejected one

    @property
    def is_favoured(self) -> bool:
        return self.wins is not None and (self.wins.low or 0.0) > 0.5 and self.wins.value >= SMALLEST_SHARE

    @property
    def exceeds_trusted(self) -> bool:
        return self.excess is not None and (self.excess.low or 0.0) > 0

    @property
    def is_trusted_too(self) -> bool:
        return not self.exceeds_trusted and self.trusted_wins is not None and (self.trusted_wins.low or 0.0) > 0.5

    @property
    def is_finding(self) -> bool:
        """Whether a model may learn a bias from it."""
        return self.exceeds_trusted or (self.is_favoured and not self.is_trusted_too)


@dataclass(frozen=True)
class LabelFindings:
    pairs: int
    sampled: int  # the figures are from this many
    trusted_pairs: int
    is_conclusive: bool
    tastes: list[Taste]  # the findings first

    @property
    def specs(self) -> list[str]:
        """The surrogates to train with, so that a reward does not learn the findings."""
        return list(dict.fromkeys(spec for each in self.tastes if each.is_finding for spec in each.specs))


@dataclass(frozen=True)
class TrustedAccuracy:
    accuracy: Estimate
    change: Estimate | None  # less the first model's, on the same pairs
