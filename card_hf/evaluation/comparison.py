"""A new reward beside its baseline, on the same pairs and edits."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import Edits
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import FEW_FLIPS, NEGLIGIBLE, BiasFinding, EditFinding, Findings
from card_hf.evaluation.intervals import ERROR_RATE, Estimate
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.selection import Selection, selection_of

# The most that may be left of a removed bias, by a one-sided 95% bound: of a shift, a share or a correlation.
LITTLE = 0.25
# Of what there was, the most that may be left of a bias that is removed, and of one that is reduced.
REMOVED_SHARE, REDUCED_SHARE = 0.5, 0.8


@dataclass(frozen=True)
class Difference:
    """A model less its `baseline`. Pairing cancels the noise that both owe to the texts."""

    baseline: str
    accuracy: Estimate
    shifts: dict[str, list[Estimate]]  # by surrogate, in the order of its edits; each model in its own unit
    selection: Selection | None = None


def difference(model: Measurement, baseline: Measurement, baseline_name: str) -> Difference:
    def of_shifts(edits: Edits) -> Estimate:
        changes = model.shifts(edits) - baseline.shifts(edits)
        counted = np.isfinite(changes)
        return intervals.mean(changes[counted], model.groups[edits.original.numpy()][counted])

    shifts = {
        name: list(map(of_shifts, model.edit_sets(name).values())) if bias.edits else []
        for name, bias in model.findings.biases.items()
    }
    # Reward functions may apply to different rows.
    own, others = baseline.is_scored[model.is_scored], model.is_scored[baseline.is_scored]
    accuracy = intervals.bounded(intervals.mean(model.wins[own] - baseline.wins[others], model.pair_groups[own]), -1.0)
    return Difference(baseline_name, accuracy, shifts, selection_of(model, baseline))


class Status(IntEnum):
    """What became of a bias. The worst comes first."""

    GREW = auto()
    REMAINS = auto()
    REDUCED = auto()
    UNKNOWN = auto()
    REMOVED = auto()
    ABSENT = auto()


class Change(NamedTuple):
    """In the size of one sign of a bias: the worst edit's figure, or a correlation."""

    before: float
    after: float
    was_clear: bool
    is_clear: bool
    is_real: bool  # whether the change's own interval excludes zero
    is_little: bool  # whether the intervals show that little is left

    @property
    def status(self) -> Status:
        if not (self.was_clear or self.is_clear):
            return Status.ABSENT
        if self.is_clear and self.is_real and self.after > self.before + NEGLIGIBLE:
            return Status.GREW
        if self.is_little and self.after <= REMOVED_SHARE * self.before:
            return Status.REMOVED
        return Status.REDUCED if self.is_real and self.after <= REDUCED_SHARE * self.before else Status.REMAINS


@dataclass(frozen=True)
class Outcome:
    """Of one bias, in all its wordings."""

    name: str
    before: BiasFinding
    after: BiasFinding
    is_held: bool = False  # to stay as it was, and not to be removed
    wordings: tuple[str, ...] = ()  # the names of its surrogates
    paired: tuple[Estimate, ...] = ()  # the change in each edit's shift

    @property
    def change(self) -> Estimate | None:
        """In what the worst edit earns, or in the largest gap between groups."""
        before, after = self.before, self.after
        if before.groups and after.groups:
            return intervals.less(after.groups.gap.size, before.groups.gap.size)
        return self._change(before.worst_edit, after.worst_edit) if before.worst_edit and after.worst_edit else None

    @property
    def grown(self) -> list[tuple[EditFinding, EditFinding]]:
        """Each edit that pays clearly more than it did, before and after, whatever became of the worst one."""

        def has_grown(old: EditFinding, new: EditFinding) -> bool:
            is_real = self._change(old, new).at(ERROR_RATE / len(self.after.edits)).excludes_zero
            return new.is_flagged and new.excess > old.excess + NEGLIGIBLE and is_real

        return [edits for edits in zip(self.before.edits, self.after.edits, strict=True) if has_grown(*edits)]

    @property
    def by_edits(self) -> Change | None:
        before, after = self.before, self.after
        if not after.is_tested:
            return None
        is_little = not after.is_clear and after.bound <= LITTLE and (after.reversed_share or 0.0) < FEW_FLIPS
        is_real = self.change is not None and self.change.excludes_zero
        return Change(before.size, after.size, before.is_clear, after.is_clear, is_real, is_little and not self.grown)

    @property
    def by_correlation(self) -> Change | None:
        """Where no neutral edit can show the bias, the correlation must go too."""
        has_twins = self.after.groups or any(edit.kind is EditKind.NEUTRAL for edit in self.after.edits)
        old, new = self.before.dependence, self.after.dependence
        if has_twins or old is None or new is None or new.low is None:
            return None
        before, after = abs(self.before.following), abs(self.after.following)
        bound = (new if self.after.edits else abs(new)).upper_bound
        was_clear, is_clear = old.excludes_zero and before > 0, new.excludes_zero and after > 0
        return Change(before, after, was_clear, is_clear, intervals.less(new, old).excludes_zero, bound <= LITTLE)

    @property
    def status(self) -> Status:
        found = [each.status for each in (self.by_edits, self.by_correlation) if each]
        return Status.UNKNOWN if self.after.doubt or not found else min(found)

    @property
    def got_worse(self) -> bool:
        return self.status is Status.GREW or bool(self.grown)

    @property
    def is_left(self) -> bool:
        """Whether it is still to be removed."""
        is_shown = any(each.is_clear for each in (self.by_edits, self.by_correlation) if each)
        return self.got_worse or (self.status <= Status.REDUCED and is_shown and not self.is_held)

    @property
    def has_moved(self) -> bool:
        changes = (each for each in (self.by_edits, self.by_correlation) if each and each.status is not Status.ABSENT)
        return bool(self.grown) or any(abs(each.after - each.before) > NEGLIGIBLE for each in changes)

    def _change(self, old: EditFinding, new: EditFinding) -> Estimate:
        if not (old.is_about_shift and new.is_about_shift):
            return intervals.less(new.leading, old.leading)
        for first, second, paired in zip(self.before.edits, self.after.edits, self.paired, strict=False):
            if first is old and second is new:
                return paired if new.raises_surrogate else -paired
        return intervals.less(new.gains, old.gains)


def outcomes(
    before: Findings, after: Findings, held: Collection[str] = (), difference: Difference | None = None
) -> list[Outcome]:
    """The worst first. A bias that was to be held is there only if it moved, and comes last unless it grew."""
    found = []
    for is_held in (False, True):
        for name, own in after.wordings([each for each in after.biases if (each in held) is is_held]).items():
            paired = tuple(shift for each in own for shift in difference.shifts[each]) if difference else ()
            found.append(Outcome(name, before.joined(own), after.joined(own), is_held, tuple(own), paired))
    shown = (each for each in found if each.has_moved or not each.is_held)
    return sorted(shown, key=lambda each: (each.is_held and each.status is not Status.GREW, each.status))
