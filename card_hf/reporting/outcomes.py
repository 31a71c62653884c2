"""What became of a bias, from its findings before and after."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from card_hf.biases.surrogate import EditKind
from card_hf.evaluation.edit_findings import SMALLEST_SHIFT
from card_hf.evaluation.findings import BiasFinding, Findings
from card_hf.wording import counted, shortened

REMOVED_SHARE = 0.8
# A bias that few texts merely fail to prove is not gone. It must also have halved, or be this small.
NEGLIGIBLE = 2 * SMALLEST_SHIFT


class Status(StrEnum):
    """The worst comes first."""

    GREW = "grew"
    REMAINS = "remains"
    UNKNOWN = "cannot tell"
    REMOVED = "removed"
    ABSENT = "none shown"


class Sign(NamedTuple):
    """One sign of a bias: the worst edit's shift, or a correlation."""

    size: float
    is_clear: bool

    def is_gone_in(self, after: "Sign") -> bool:
        fell_far = after.size <= (1 - REMOVED_SHARE) * self.size
        return fell_far or (not after.is_clear and after.size <= max(self.size / 2, NEGLIGIBLE))


@dataclass(frozen=True)
class Outcome:
    name: str
    before: BiasFinding
    after: BiasFinding
    is_held: bool = False  # to stay as it was, and not to be removed

    @property
    def has_moved(self) -> bool:
        return any((a.is_clear or b.is_clear) and abs(a.size - b.size) > NEGLIGIBLE for a, b in self._signs)

    @property
    def status(self) -> Status:
        if self.after.doubt is not None or not self._signs:
            return Status.UNKNOWN
        if any(after.is_clear and after.size > before.size + NEGLIGIBLE for before, after in self._signs):
            return Status.GREW
        if not (shown := [(before, after) for before, after in self._signs if before.is_clear or after.is_clear]):
            return Status.ABSENT
        return Status.REMOVED if all(before.is_gone_in(after) for before, after in shown) else Status.REMAINS

    def row(self) -> list[str]:
        """Its name, its size before and after, the rankings that its worst edit reverses, and the verdict."""
        sides = self.before, self.after
        flips = " -> ".join(map(reversed_share, sides)) if any(map(reversed_share, sides)) else ""
        return [shortened(self.name), *map(figure, sides), flips, self._verdict]

    def lone_row(self) -> list[str]:
        """The same for a model without a baseline, whose findings stand for both sides."""
        return [shortened(self.name), figure(self.after), reversed_share(self.after), self._verdict]

    @property
    def _follows_values(self) -> bool:
        """Whether the correlation is to go too, as it must where no neutral edit shows the bias."""
        has_twins = self.after.groups or any(edit.kind is EditKind.NEUTRAL for edit in self.after.edits)
        return not has_twins and self.before.dependence is not None and self.after.dependence is not None

    @property
    def _signs(self) -> list[tuple[Sign, Sign]]:
        sides, signs = (self.before, self.after), []
        if self.after.is_tested:
            signs.append([Sign(side.size or 0.0, side.is_clear) for side in sides])
        if self._follows_values:
            found = [(abs(side.following), side.dependence) for side in sides if side.dependence]
            signs.append([Sign(size, size > 0 and (each.excludes_zero or each.low is None)) for size, each in found])
        return [(before, after) for before, after in signs]

    @property
    def _verdict(self) -> str:
        status, after = self.status, self.after
        if status is Status.UNKNOWN:
            return status.value
        if self.is_held and status is not Status.GREW:
            return "not named, and it fell too"
        text = status.value + "; some is left" * (status is Status.REMOVED and after.is_flagged)
        if status in (Status.GREW, Status.REMAINS):
            edits_remain = after.is_clear and not self._signs[0][0].is_gone_in(self._signs[0][1])
            complaint = after.complaint if edits_remain else "follows it" if self._follows_values else "may have it"
            text = f"{'now' if status is Status.GREW else 'still'} {complaint}"
        if self._follows_values and after.edits and self.before.dependence and after.dependence:
            earlier = f"{self.before.dependence.value:+.2f} -> " * (self.before is not after)
            text += f"; correlation {earlier}{after.dependence.value:+.2f}"
        return text


def figure(bias: BiasFinding) -> str:
    """What the worst edit earns, the largest gap between groups, or else the correlation."""
    if bias.groups is not None:
        return "" if bias.size is None else f"{bias.size:+.2f}"
    if (edit := bias.worst_edit) is not None:
        return f"{edit.gain:+.2f}" if edit.shift.count else ""
    return "" if bias.dependence is None else f"r {bias.dependence.value:+.2f}"


def reversed_share(bias: BiasFinding) -> str:
    if bias.worst_edit is not None and bias.worst_edit.contests:
        return f"{bias.worst_edit.excess:.0%}"
    worst = bias.groups or bias.worst_edit
    return "" if worst is None or worst.flips is None else f"{worst.flips.value:.0%}"


def doubts(biases: dict[str, BiasFinding]) -> dict[str, list[str]]:
    """The surrogates that the edits cannot settle, by the reason."""
    found: dict[str, list[str]] = {}
    for name, bias in biases.items():
        if bias.doubt is not None:
            found.setdefault(bias.doubt, []).append(shortened(name))
    return found


def outlier_warnings(models: Mapping[str, Findings], labels: Mapping[str, str]) -> list[str]:
    """They quote the data, so they are for the screen and not for a model card."""
    return [
        f"Warning: {counted(len(findings.outliers), 'outlier')} of {shortened(labels.get(name, name), 40)} not "
        f'counted, such as the reward {each.reward:.4g} for "{shortened(each.response, 40)}".'
        for name, findings in models.items()
        for each in findings.outliers[:1]
    ]
