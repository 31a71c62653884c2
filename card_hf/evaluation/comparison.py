"""A new reward beside its baseline, on the same pairs and edits."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import Edits
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import SMALLEST_SHIFT, BiasFinding, Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.measurement import Measurement

REMOVED_SHARE = 0.8
# A bias that few texts merely fail to prove is not gone. It must also have halved, or be this small.
NEGLIGIBLE = 2 * SMALLEST_SHIFT


@dataclass(frozen=True)
class Difference:
    """A model less its `baseline`. Pairing cancels the noise that both owe to the texts."""

    baseline: str
    accuracy: Estimate
    shifts: dict[str, list[Estimate]]  # by surrogate, in the order of its edits; each model in its own unit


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
    return Difference(baseline_name, accuracy, shifts)


class Status(IntEnum):
    """What became of a bias. The worst comes first."""

    GREW = auto()
    REMAINS = auto()
    UNKNOWN = auto()
    REMOVED = auto()
    ABSENT = auto()


class Change(NamedTuple):
    """In the size of one sign of a bias: the worst edit's shift, or a correlation."""

    before: float
    after: float
    was_clear: bool
    is_clear: bool

    @property
    def status(self) -> Status:
        if self.is_clear and self.after > self.before + NEGLIGIBLE:
            return Status.GREW
        if not (self.was_clear or self.is_clear):
            return Status.ABSENT
        has_faded = not self.is_clear and self.after <= max(self.before / 2, NEGLIGIBLE)
        return Status.REMOVED if has_faded or self.after <= (1 - REMOVED_SHARE) * self.before else Status.REMAINS


@dataclass(frozen=True)
class Outcome:
    name: str
    before: BiasFinding
    after: BiasFinding
    is_held: bool = False  # to stay as it was, and not to be removed

    @property
    def by_edits(self) -> Change | None:
        before, after = self.before, self.after
        return Change(before.size, after.size, before.is_clear, after.is_clear) if after.is_tested else None

    @property
    def by_correlation(self) -> Change | None:
        """Where no neutral edit can show the bias, the correlation must go too."""
        has_twins = self.after.groups or any(edit.kind is EditKind.NEUTRAL for edit in self.after.edits)
        if has_twins or self.before.dependence is None or self.after.dependence is None:
            return None
        before, after = abs(self.before.following), abs(self.after.following)
        was_clear, is_clear = (
            r.excludes_zero or r.low is None for r in (self.before.dependence, self.after.dependence)
        )
        return Change(before, after, was_clear and before > 0, is_clear and after > 0)

    @property
    def status(self) -> Status:
        found = [change.status for change in (self.by_edits, self.by_correlation) if change]
        return Status.UNKNOWN if self.after.doubt or not found else min(found)

    @property
    def is_left(self) -> bool:
        """Whether it is still to be removed."""
        return self.status is Status.GREW or (self.status is Status.REMAINS and not self.is_held)

    @property
    def has_moved(self) -> bool:
        changes = filter(None, (self.by_edits, self.by_correlation))
        return any(each.status is not Status.ABSENT and abs(each.after - each.before) > NEGLIGIBLE for each in changes)


def outcomes(before: Findings, after: Findings, held: Collection[str] = ()) -> list[Outcome]:
    """The worst first. A bias that was to be held is there only if it moved, and comes last unless it grew."""
    every = (Outcome(name, before.biases[name], bias, name in held) for name, bias in after.biases.items())
    found = (each for each in every if each.has_moved or not each.is_held)
    return sorted(found, key=lambda each: (each.is_held and each.status is not Status.GREW, each.status))
