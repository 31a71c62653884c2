"""How two models differ on the same pairs and edits. Pairing cancels the noise that both owe to the texts."""

from collections.abc import Mapping
from dataclasses import dataclass

from card_hf.auditing import intervals
from card_hf.auditing.examination import Examination, Scores
from card_hf.auditing.intervals import Estimate


@dataclass(frozen=True)
class Difference:
    """A model less its `baseline`. Each model's shifts are in its own standard deviations."""

    baseline: str
    accuracy: Estimate
    shifts: dict[str, list[Estimate]]  # by surrogate, in the order of its edits


def differences(examination: Examination, scores: Mapping[str, Scores]) -> dict[str, Difference]:
    """Each later model beside the first."""
    (baseline, first), *others = scores.items()

    def difference(other: Scores) -> Difference:
        wins = [
            (each.own[examination.chosen] > each.own[examination.rejected]).astype(float) for each in (other, first)
        ]
        shifts = {
            name: [
                intervals.mean(
                    edit.shifts(other.own, after) - edit.shifts(first.own, before),
                    examination.example_groups[edit.positions],
                )
                for edit, before, after in zip(edits, first.edited[name], other.edited[name], strict=True)
            ]
            for name, edits in examination.edits.items()
        }
        return Difference(baseline, intervals.mean(wins[0] - wins[1], examination.groups), shifts)

    return {name: difference(other) for name, other in others}
