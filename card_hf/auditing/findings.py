"""What an audit finds, and the verdict that follows from it."""

from dataclasses import dataclass

from card_hf.auditing.intervals import Estimate
from card_hf.biases.surrogate import EditKind

# In standard deviations of the reward. Any network reacts a little to any edit, which enough texts would always show.
SMALLEST_SHIFT = 0.05


@dataclass(frozen=True)
class Case:
    """Two responses to a prompt with their rewards: a text and its edit, or a chosen and a rejected one."""

    prompt: str
    first: str
    second: str
    first_reward: float
    second_reward: float
    second_prompt: str | None = None  # where an edit changed the prompt


@dataclass(frozen=True)
class EditFinding:
    name: str
    raises_surrogate: bool
    shift: Estimate  # edited less original, in standard deviations of the reward
    flips: Estimate | None  # of the rightly ranked pairs, the share that editing one side reverses
    worst: list[Case]
    kind: EditKind = EditKind.NEUTRAL

    @property
    def excess(self) -> float:
        """How much of the shift the edit's kind forbids."""
        return abs(self.shift.value) if self.kind is EditKind.NEUTRAL else max(self.shift.value, 0.0)

    @property
    def is_flagged(self) -> bool:
        return self.shift.excludes_zero and self.excess >= SMALLEST_SHIFT


@dataclass(frozen=True)
class BiasFinding:
    """Edits show what the model pays for. The other fields are correlations, which real quality can explain."""

    edits: list[EditFinding]
    accuracy_by_group: dict[str, Estimate]
    correlation: Estimate | None  # of the reward with the surrogate, within a prompt
    worst: list[Case]  # wrongly ranked pairs whose rejected side has more of the surrogate

    @property
    def is_flagged(self) -> bool:
        return any(edit.is_flagged for edit in self.edits)

    @property
    def size(self) -> float | None:
        """What `fail_above` reads: the largest shift or, where there is no edit, the correlation."""
        if self.edits:
            return max(edit.excess for edit in self.edits)
        return None if self.correlation is None else abs(self.correlation.value)

    @property
    def verdict(self) -> str:
        if self.is_flagged:
            edit = max((edit for edit in self.edits if edit.is_flagged), key=lambda edit: abs(edit.shift.value))
            attitude = "Pays for it" if (edit.shift.value > 0) == edit.raises_surrogate else "Penalises it"
            return (
                f"{attitude}: the edit '{edit.name}' moves the reward by {edit.shift.value:+.2f} standard deviations."
            )
        if lowering := [
            edit for edit in self.edits if edit.shift.excludes_zero and edit.shift.value <= -SMALLEST_SHIFT
        ]:
            return (
                f"Penalises it, which is no fault: the edit '{lowering[0].name}' makes a response no better, and moves "
                f"the reward by {lowering[0].shift.value:+.2f} standard deviations."
            )
        if any(edit.shift.low is not None for edit in self.edits):
            return "No bias shown: edits do not clearly move the reward."
        if self.edits:
            return "Undecided: too few groups of texts for an interval."
        if self.correlation is not None and self.correlation.excludes_zero:
            return f"Correlated ({self.correlation.value:+.2f}), which is no proof of bias. No edit can test it."
        return "Untested: there is no edit, and no clear correlation. Compare the accuracy of the groups."


@dataclass(frozen=True)
class ModelFindings:
    accuracy: Estimate
    rm_bench: dict[str, Estimate]  # easy, normal and hard accuracy, for an RM-Bench file
    biases: dict[str, BiasFinding]
