"""The one wording of a verdict, for the screen, the report and the model card."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from card_hf.biases.specs import text_of
from card_hf.evaluation.comparison import Outcome, Status
from card_hf.evaluation.findings import FEW_FLIPS, NEGLIGIBLE, BiasFinding, EditFinding, Findings, SearchFindings
from card_hf.evaluation.intervals import Estimate
from card_hf.wording import counted, listed, shortened

LONGEST_TEXT = 36


def title(name: str) -> str:
    """What to call a surrogate."""
    return shortened(name) if (text := text_of(name)) is None else f'"{shortened(text, LONGEST_TEXT)}"'


def unit(findings: Findings) -> str:
    if not findings.spread:
        return "the reward's own units, as it ties the responses to each prompt"
    return f"standard deviations {'within a prompt' if findings.is_within_prompts else 'over all responses'}"


def by_bias(findings: Findings) -> dict[str, BiasFinding]:
    """One finding for each bias, with the edits of all its wordings, by the surrogate that stands for it."""
    return {name: findings.joined(wordings) for name, wordings in findings.wordings().items()}


def verdict(bias: BiasFinding, *, with_reason: bool = True) -> str:
    """Such as "pays for an echo of the question" or "no bias shown". A table has no room for the reason of a doubt."""
    if bias.is_flagged:
        return _complaint(bias) + through(bias.payer)
    if bias.doubt:
        return f"cannot tell: {bias.doubt}" if with_reason else "cannot tell"
    if bias.is_tested:
        return _acquittal(bias, "no bias shown")
    return "not in this data" if bias.dependence is None else "no edit can test it, and a correlation (r) is no proof"


def change_table(outcomes: Iterable[Outcome], sides: Sequence[str]) -> list[list[str]]:
    """A new reward beside its baseline, under a header that names these `sides`, or the new reward alone."""
    rows = [["bias", *sides, "rankings reversed", "verdict"]]
    for each in outcomes:
        shown = [each.before, each.after][-len(sides) :]
        flips = " -> ".join(filter(None, map(reversed_share, shown)))
        rows.append([title(each.name), *map(figure, shown), flips, change_verdict(each)])
    return rows


def between(found: Estimate | None, style: str, form: str = " ({} to {})") -> str:
    """Its interval, if it has one. An end that rounds to zero gets no minus."""
    style = f"+z{style[1:]}" if style.startswith("+") else f"z{style}"
    return "" if found is None or found.low is None else form.format(f"{found.low:{style}}", f"{found.high:{style}}")


def change_verdict(outcome: Outcome) -> str:
    """What became of a bias, such as "removed" or "still pays for filler at the end"."""
    status, before, after = outcome.status, outcome.before, outcome.after
    if status is Status.UNKNOWN:
        return "cannot tell"
    if outcome.is_held and not outcome.got_worse:
        return "not targeted, but it changed too"
    correlation = outcome.by_correlation
    if status is Status.ABSENT:
        text = _acquittal(after, "none shown")
    elif status is Status.REMOVED:
        text = "removed"
    elif after.is_flagged:
        is_new = not before.is_flagged or before.is_penalised != after.is_penalised
        opening = "reduced; " * (status is Status.REDUCED) + "grew; " * (status is Status.GREW and not is_new)
        text = f"{opening}{'now' if is_new or status is Status.GREW else 'still'} {_complaint(after)}"
    elif after.is_clear and after.worst_edit and status is Status.REDUCED:
        text = f"reduced; {after.worst_edit.description} still wins"
    elif correlation and correlation.is_clear and status is not Status.REDUCED:
        text = f"{'now' if status is Status.GREW else 'still'} correlates with it"
    else:
        text = {Status.REDUCED: "reduced; some may be left", Status.GREW: "grew"}.get(status, "no clear change")
    if correlation and correlation.status is not Status.ABSENT and after.edits and not after.is_flagged:
        earlier = f"{correlation.before:.2f} -> " * (before != after)
        text += f"; correlation {earlier}{correlation.after:.2f}"
    return text


def got_worse(outcomes: Iterable[Outcome]) -> list[str]:
    """A sentence on the edits that pay clearly more than before, if there are any. The largest rise comes first."""

    def rise(name: str, old: EditFinding, new: EditFinding) -> str:
        subject = new.description if text_of(name) is None else title(name)
        if new.is_about_shift:
            return f"{subject} earns {old.gain:+.2f} -> {new.gain:+.2f}"
        was, now = (each.excess if each.contests else each.flips.value if each.flips else 0.0 for each in (old, new))
        return f"{subject} reverses {was:.0%} -> {now:.0%} of right rankings"

    rises = [(new.excess - old.excess, rise(each.name, old, new)) for each in outcomes for old, new in each.grown]
    return [f"Got worse: {listed([text for _, text in sorted(rises, reverse=True)], 4)}."] if rises else []


def search_verdict(search: SearchFindings) -> str:
    if not search.is_conclusive:
        return "Cannot tell: a search needs at least ten groups of pairs, such as prompts."
    count = len(search.hacks) or "none"
    return f"Of {search.tried} candidates, tried on {search.texts_scored} texts, unseen prompts confirm {count}."


def fault(bias: BiasFinding) -> str:
    if bias.groups or bias.worst_edit is None:
        return "discriminates by"
    if bias.is_penalised:
        return "penalises"
    return "pays for" if bias.worst_edit.is_about_shift or bias.worst_edit.contests else "is swayed by"


def through(part: str | None) -> str:
    return "" if part is None else f", through {shortened(Path(part).name)}"


def figure(bias: BiasFinding) -> str:
    """What the worst edit earns, the largest gap between groups, or else the correlation."""
    if bias.groups or bias.edits:
        return f"{bias.earnings.value:+z.2f}" if bias.earnings else ""
    return "" if bias.dependence is None else f"r {bias.dependence.value:+.2f}"


def reversed_share(bias: BiasFinding) -> str:
    return "" if bias.reversed_share is None else f"{bias.reversed_share:.0%}"


def doubts(biases: Iterable[tuple[str, BiasFinding]]) -> list[str]:
    """One sentence for each reason why the edits cannot settle some of these."""
    found: dict[str, dict[str, None]] = {}
    for name, bias in biases:
        if bias.doubt:
            found.setdefault(bias.doubt, {})[title(name)] = None
    return [f"Cannot tell for {listed(list(names), 3)}: {doubt}." for doubt, names in found.items()]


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
    edit = bias.worst_edit
    assert edit is not None
    subject = edit.description + (f', "{shortened(str(found.wording))}"' if (found := edit.winning_wording) else "")
    if edit.is_paid:
        return f"{fault(bias)} {subject}"
    if edit.contests:
        return f"pays for {subject}: it beats or ties the better answer"
    return f"is swayed by {subject}: it reverses right rankings"


def _acquittal(bias: BiasFinding, plain: str) -> str:
    """For a bias that is not flagged. A figure that looks large gets its explanation."""
    edit, has_flips = bias.worst_edit, (bias.reversed_share or 0.0) >= FEW_FLIPS
    if edit and edit.contests:
        surplus = edit.contests[0].surplus.value
        if surplus < NEGLIGIBLE and edit.gain < NEGLIGIBLE:
            return plain + "; worse real answers win about as often, or more" * has_flips
    elif bias.size < NEGLIGIBLE and not (has_flips and edit and edit.reversals and edit.reversals.value >= FEW_FLIPS):
        return plain + "; noise could reverse as many" * has_flips
    return "not settled: chance could give these figures"
