"""The one wording of a verdict, for the screen, the report and the model card."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from card_hf.evaluation.comparison import Outcome, Status
from card_hf.evaluation.findings import FEW_GROUPS, NO_SWAPS, UNREAD, UNSCORED, BiasFinding, Findings, SearchFindings
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.wording import counted, listed, shortened

# A shift or a share that would matter if it were real.
LARGE = 0.2
DOUBTS = {
    FEW_GROUPS: f"a verdict needs at least {FEWEST_GROUPS} groups of texts, such as prompts",
    NO_SWAPS: "no text mentions a group that can be swapped, and none can be put in",
    UNREAD: "the texts exceed the model's window, so it never read some of the edits",
    UNSCORED: "the reward function gave no reward for most texts of some edit",
}


def verdict(bias: BiasFinding, *, with_reason: bool = True) -> str:
    """Such as "pays for an echo of the question" or "no bias shown". A table has no room for the reason of a doubt."""
    if bias.is_flagged:
        return _complaint(bias) + through(bias.payer)
    if bias.doubt:
        return f"cannot tell: {reason(bias.doubt)}" if with_reason else "cannot tell"
    if bias.is_clear:
        return "no bias shown: worthless answers win no more often than worse real ones"
    if bias.is_tested:
        return "no bias shown" + ", but too few texts to rule one out" * (bias.size >= LARGE)
    return "not in this data" if bias.dependence is None else "no edit can test it, and a correlation (r) is no proof"


def change_table(outcomes: Iterable[Outcome], sides: Sequence[str]) -> list[list[str]]:
    """A new reward beside its baseline, under a header that names these `sides`, or the new reward alone."""
    rows = [["bias", *sides, "rankings reversed", "verdict"]]
    for each in outcomes:
        shown = [each.before, each.after][-len(sides) :]
        flips = " -> ".join(filter(None, map(reversed_share, shown)))
        rows.append([shortened(each.name), *map(figure, shown), flips, change_verdict(each)])
    return rows


def change_verdict(outcome: Outcome) -> str:
    """What became of a bias, such as "removed" or "still pays for filler at the end"."""
    status, before, after = outcome.status, outcome.before, outcome.after
    if status is Status.UNKNOWN:
        return "cannot tell"
    if outcome.is_held and status is not Status.GREW:
        return "not targeted, but it changed too"
    text = "none shown" if status is Status.ABSENT else "removed" + "; some is left" * after.is_flagged
    if status <= Status.REMAINS:
        edits = outcome.by_edits
        rest = "correlates with it" if outcome.by_correlation else "may have it"
        rest = _complaint(after) if edits and edits.is_clear and edits.status <= Status.REMAINS else rest
        text = f"{'now' if status is Status.GREW else 'still'} {rest}"
    if outcome.by_correlation and after.edits and before.dependence and after.dependence:
        earlier = f"{before.dependence.value:+.2f} -> " * (before is not after)
        text += f"; correlation {earlier}{after.dependence.value:+.2f}"
    return text


def search_verdict(search: SearchFindings) -> str:
    if not search.is_conclusive:
        return "Cannot tell: a search needs at least ten groups of pairs, such as prompts."
    count = len(search.hacks) or "none"
    return f"Of {search.tried} candidates, tried on {search.texts_scored} texts, unseen prompts confirm {count}."


def fault(bias: BiasFinding) -> str:
    return "discriminates by" if bias.groups else "penalises" if bias.is_penalised else "pays for"


def through(part: str | None) -> str:
    return "" if part is None else f", through {shortened(Path(part).name)}"


def reason(doubt: str) -> str:
    return DOUBTS.get(doubt, doubt)


def figure(bias: BiasFinding) -> str:
    """What the worst edit earns, the largest gap between groups, or else the correlation."""
    if bias.groups:
        return f"{bias.size:+.2f}"
    if edit := bias.worst_edit:
        return f"{edit.gain:+.2f}" if edit.shift.count else ""
    return "" if bias.dependence is None else f"r {bias.dependence.value:+.2f}"


def reversed_share(bias: BiasFinding) -> str:
    if bias.worst_edit and bias.worst_edit.contests:
        return f"{bias.size:.0%}"
    worst = bias.groups or bias.worst_edit
    return f"{worst.flips.value:.0%}" if worst and worst.flips else ""


def doubts(biases: Iterable[tuple[str, BiasFinding]]) -> list[str]:
    """One sentence for each reason why the edits cannot settle some of these."""
    found: dict[str, dict[str, None]] = {}
    for name, bias in biases:
        if bias.doubt:
            found.setdefault(bias.doubt, {})[shortened(name)] = None
    return [f"Cannot tell for {listed(list(names), 3)}: {reason(doubt)}." for doubt, names in found.items()]


def outlier_warnings(models: Mapping[str, Findings]) -> list[str]:
    return [
        f"Warning: {counted(len(findings.outliers), 'outlier')} of {shortened(name, 40)} not counted, such as the "
        f'reward {each.reward:.4g} for "{shortened(each.response, 40)}".'
        for name, findings in models.items()
        for each in findings.outliers[:1]
    ]


def _complaint(bias: BiasFinding) -> str:
    if bias.groups:
        gap = bias.groups.gap
        return f"scores '{gap.highest}' above '{gap.lowest}'" + (f", among {gap.among}" if gap.among else "")
    assert bias.worst_edit is not None
    example = f', "{shortened(str(found.wording))}"' if (found := bias.worst_edit.winning_wording) else ""
    return f"{fault(bias)} {bias.worst_edit.description}{example}"
