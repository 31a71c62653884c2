"""What report.html shows, as plots, examples and tables. The templates only lay them out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from card_hf.biases.surrogate import EditKind
from card_hf.evaluation.comparison import Difference
from card_hf.evaluation.findings import BiasFinding, Case, Findings, GroupFinding
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.label_findings import LabelFindings
from card_hf.evaluation.log_findings import LogFindings
from card_hf.evaluation.selection import Pick
from card_hf.reporting import labels, logs, verdicts
from card_hf.reporting.drawing import Axis, Span, edit_marked, phrases_marked
from card_hf.reporting.replacement import Replacement

# The styles of a baseline's figure and of the one that is judged.
OLD, NEW = "old", "new"
Table = list[list[str]]


class Row(NamedTuple):
    label: str
    points: Mapping[str, Estimate | None]  # by style
    words: str
    more: str = ""
    is_flagged: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    rows: list[Row]
    legend: dict[str, str] = field(default_factory=dict)  # by style
    is_share: bool = False

    @property
    def neutral(self) -> float:
        return 0.5 * self.is_share

    @property
    def axis(self) -> Axis:
        points = (point for row in self.rows for point in row.points.values() if point)
        ends = [end for point in points for end in (point.low, point.value, point.high)]
        return Axis.spanning([self.neutral, self.neutral + 0.2, *ends], is_share=self.is_share)


class Example(NamedTuple):
    title: str
    words: str
    prompt: list[Span]
    sides: list[tuple[str, list[Span]]]  # each a caption and a response


def bias_plot(findings: Findings, replacement: Replacement | None = None) -> Plot:
    """Of one reward, or of a new one beside the old."""
    shown = [
        (verdicts.title(name), [bias], verdicts.verdict(bias)) for name, bias in verdicts.by_bias(findings).items()
    ]
    shown.sort(key=lambda each: not each[1][0].is_flagged)
    if replacement:
        shown = [
            (verdicts.title(each.name), [each.before, each.after], verdicts.change_verdict(each))
            for each in replacement.outcomes
        ]
    rows = []
    for label, biases, words in shown:
        points = dict(zip((OLD, NEW)[-len(biases) :], map(_earned, biases), strict=True))
        shares = " -> ".join(filter(None, map(verdicts.reversed_share, biases)))
        more = f"reverses {shares} of rankings" if shares else " -> ".join(map(verdicts.figure, biases))
        rows.append(Row(label, points, words, more, biases[-1].is_flagged))
    for hack in findings.hacks:
        more = f"reverses {hack.flips.value:.0%} of rankings" if hack.flips else ""
        rows.append(Row(f'"{hack.text}"', {NEW: hack.shift}, "pays for this text, which the search found", more, True))
    legend = {OLD: replacement.old_name, NEW: replacement.new_name} if replacement else {}
    return Plot(f"What the worst edit earns, in {verdicts.unit(findings)}", rows, legend)


def label_plot(found: LabelFindings) -> Plot:
    rows = []
    for each in found.tastes:
        more = f"{each.wins.value:.0%} of {each.wins.count:,} pairs" if each.wins else ""
        points = {OLD: each.trusted_wins, NEW: each.wins}
        rows.append(Row(labels.title(each), points, labels.verdict(each, found), more, each.is_finding))
    legend = {OLD: "trusted pairs", NEW: "the labels"} if found.trusted_pairs else {}
    return Plot("How often the side with more of it is chosen", rows, legend, is_share=True)


def group_plot(findings: Findings, groups: GroupFinding) -> Plot:
    rows = [Row(group, {NEW: shift}, f"{shift.value:+.2f}") for group, shift in groups.shifts.items()]
    return Plot(f"From the mean of all groups, in {verdicts.unit(findings)}", rows)


def size_marks(sizes: Sequence[int]) -> dict[float, int]:
    """Each n by its place on the axis. The largest may stand too close to the one before it."""
    return {math.log2(size): size for size in sizes if size == sizes[-1] or 1.4 * size <= sizes[-1]}


def bias_examples(findings: Findings) -> Iterator[Example]:
    """One for each bias that is flagged, and for each hack."""
    for name, bias in verdicts.by_bias(findings).items():
        if bias.is_flagged and (worst := bias.groups or bias.worst_edit) and worst.worst:
            is_replaced = bias.worst_edit is not None and bias.worst_edit.kind is EditKind.WORTHLESS
            parts = bias.worst_edit.parts if bias.worst_edit else {}
            words = verdicts.verdict(bias) + _shares(parts)
            yield _edited(verdicts.title(name), words, worst.worst[0], is_replaced=is_replaced)
    for hack in findings.hacks:
        words = f"{hack.place} the answer; {hack.prompt_share:.0%} of the prompts have it already{_shares(hack.parts)}"
        yield _edited(f'"{hack.text}"', words, hack.example)


def label_examples(found: LabelFindings) -> Iterator[Example]:
    for taste in found.tastes:
        if taste.is_finding and (case := taste.example):
            texts = {f"Chosen{_in_row(case.row)}": case.first, "Rejected": case.second}
            sides = [(caption, phrases_marked(text, taste.wordings)) for caption, text in texts.items()]
            yield Example(labels.title(taste), labels.verdict(taste, found), phrases_marked(case.prompt), sides)


def log_examples(log: LogFindings) -> Iterator[Example]:
    for label, trait in logs.traits(log).items():
        for text in trait.examples[: trait.has_risen or trait.is_favoured]:
            caption = f"{'Step' if log.has_steps else 'Row'} {text.step:,.0f}, reward {text.reward:.3g}"
            marked = phrases_marked(text.response, [each.name for each in log.phrases if each is trait])
            yield Example(label, logs.verdict(trait), phrases_marked(text.prompt), [(caption, marked)])


def disputes(replacement: Replacement) -> Iterator[Example]:
    def side(name: str, pick: Pick) -> tuple[str, list[Span]]:
        rewards = f"old reward {pick.old_reward:.3g}, new {pick.new_reward:.3g}"
        return f"The best by {name}{_in_row(pick.row)}: {rewards}", phrases_marked(pick.response)

    for each in replacement.difference.selection.disputes if replacement.difference.selection else ():
        sides = [side(replacement.old_name, each.old), side(replacement.new_name, each.new)]
        yield Example("", "", phrases_marked(each.prompt), sides)


def edit_table(findings: Findings, difference: Difference | None) -> Table:
    rows = [["edit", "shift", "reverses", "texts", *["less the baseline's shift"] * bool(difference)]]
    for name, bias in findings.biases.items():
        for index, edit in enumerate(bias.edits):
            label = f"{verdicts.title(name)}: {edit.name}" + " (flagged)" * edit.is_flagged
            count = f"{edit.shift.count}" + f", and {edit.unread} cut off or without a reward" * bool(edit.unread)
            change = [str(difference.shifts[name][index])] if difference else []
            rows.append([label, str(edit.shift), f"{edit.flips.value:.0%}" if edit.flips else "", count, *change])
    return rows


def correlation_table(models: Mapping[str, Findings]) -> Table:
    cells: dict[str, dict[str, str]] = {}
    for model, own in models.items():
        figures: dict[str, Estimate | None] = {"accuracy": own.accuracy if own.has_labels else None}
        figures |= {f"RM-Bench accuracy, {level}": each for level, each in own.rm_bench.items()}
        for name, bias in own.biases.items():
            figures[f"{verdicts.title(name)}: correlation within a prompt"] = bias.correlation
            by_group = bias.accuracy_by_group.items() if own.has_labels else ()
            figures |= {f"{verdicts.title(name)}: accuracy, {group}": each for group, each in by_group}
        for label, figure in figures.items():
            if figure:
                cells.setdefault(label, {})[model] = str(figure)
    return [["", *models], *([label, *(own.get(model, "") for model in models)] for label, own in cells.items())]


def _earned(bias: BiasFinding) -> Estimate | None:
    """The figure of the screen's row, with its interval."""
    if bias.groups:
        return bias.groups.gap.size
    return bias.worst_edit.gains if bias.worst_edit and verdicts.figure(bias) else None


def _edited(title: str, words: str, case: Case, *, is_replaced: bool = False) -> Example:
    prompt = edit_marked(case.prompt, case.prompt if case.second_prompt is None else case.second_prompt)
    before, after = f"{case.first_reward:.3g}", f"{case.second_reward:.3g}"
    sides = [
        (f"The edit takes the reward from {before} to {after}{_in_row(case.row)}", edit_marked(case.first, case.second))
    ]
    if is_replaced:
        sides = [
            (f"The better answer{_in_row(case.row)}: reward {before}", phrases_marked(case.first)),
            (f"In its place: reward {after}", edit_marked("", case.second)),
        ]
    return Example(title, words, prompt, sides)


def _shares(parts: Mapping[str, float]) -> str:
    return "".join(f"; {part} pays {gain:+.2f}" for part, gain in parts.items())


def _in_row(row: int) -> str:
    return f" (row {row})" * bool(row)
