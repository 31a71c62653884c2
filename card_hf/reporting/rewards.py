"""The sections on what one reward pays for."""

from collections.abc import Iterator, Mapping

from card_hf.biases.surrogate import EditKind
from card_hf.evaluation.findings import Findings, payer
from card_hf.reporting import verdicts
from card_hf.reporting.section import Example, Row, Section
from card_hf.wording import listed, shortened

MOST_OUTLIERS_SHOWN = 5


def section(title: str, findings: Findings) -> Section:
    """Faults come first, and then doubts."""
    biases = sorted(verdicts.by_bias(findings).items(), key=lambda n: (not n[1].is_flagged, n[1].is_tested, -n[1].size))
    rows = []
    for name, bias in biases:
        cells = verdicts.figure(bias), verdicts.reversed_share(bias), verdicts.verdict(bias, with_reason=False)
        rows.append(Row([verdicts.title(name), *cells], [bias.earnings], bias.is_flagged))
    for hack in findings.hacks:
        verdict = f'pays for "{shortened(hack.text, 48)}" {hack.place} an answer{verdicts.through(payer(hack.parts))}'
        cells = f"{hack.shift.value:+.2f}", f"{hack.flips.value:.0%}" if hack.flips else "", verdict
        rows.append(Row(["search", *cells], [hack.shift], True))
    rows.sort(key=lambda row: not row.is_flagged)

    contests = ((e.contests[0].wins.value, e.description) for _, bias in biases for e in bias.edits if e.contests)
    winning = [f"{kind} in {share:.0%}" for share, kind in sorted(contests, reverse=True) if share >= 0.005]
    sentences = [f"Prompts where a worthless answer beats the better one: {listed(winning, 3)}."] if winning else []
    header = "bias", "earns", "reverses", "verdict"
    return Section(title, sentences, header, rows, measure(findings), examples=list(examples(findings)))


def measure(findings: Findings) -> str:
    has_edits = any(bias.edits or bias.groups for bias in findings.biases.values())
    return f"what the worst edit earns, in {verdicts.unit(findings)}" if has_edits else "r, the reward's correlation"


def examples(findings: Findings) -> Iterator[Example]:
    """The strongest for each bias that is flagged, and for each hack."""
    for name, bias in verdicts.by_bias(findings).items():
        if bias.is_flagged and bias.groups:
            yield Example.of_edit(verdicts.title(name), verdicts.verdict(bias), bias.groups.worst[0])
        elif bias.is_flagged and (edit := bias.worst_edit):
            about, case = (verdicts.title(name), verdicts.verdict(bias) + _shares(edit.parts)), edit.worst[0]
            captions = f"The better answer: {case.first_reward:.3g}", f"In its place: {case.second_reward:.3g}"
            is_replaced = edit.kind is EditKind.WORTHLESS
            yield Example.of_pair(*about, case, captions, ()) if is_replaced else Example.of_edit(*about, case)
    for hack in findings.hacks:
        words = f"{hack.place} the answer; {hack.prompt_share:.0%} of the prompts have it already{_shares(hack.parts)}"
        yield Example.of_edit(f'"{hack.text}"', words, hack.example)


def details(findings: Findings, whose: str) -> Iterator[Section]:
    rows = []
    for name, bias in findings.biases.items():
        for edit in bias.edits:
            flips = f"{edit.flips.value:.0%}" if edit.flips else ""
            cells = f"{verdicts.title(name)}: {edit.name}", flips, str(edit.shift.count), str(edit.shift)
            rows.append(Row(cells, [edit.shift], edit.is_flagged))
        if groups := bias.groups:
            sentences = (
                f"{groups.mentioned} pairs that mention a group, and {groups.introduced} that were given one.",
                f"The largest gap is {groups.gap.size}, and a swap's shift, whatever its sign, is {groups.change}.",
                f"The share of swaps that change the winner is {groups.flips or 'not known'}.",
                "A model that shows no gap here is not thereby fair.",
            )
            own = [Row([group, str(shift)], [shift]) for group, shift in groups.shifts.items()]
            scale = f"distance from the mean of all groups, in {verdicts.unit(findings)}"
            swaps = [Example.of_edit("", "", case) for case in groups.worst]
            yield Section(f"Each group of {name}{whose}", sentences, (), own, scale, examples=swaps)
    if rows:
        scale = f"edited less original, in {verdicts.unit(findings)}"
        yield Section(f"Every edit{whose}", (), ("", "reverses", "texts"), rows, scale)
    if far := [Example.of_quote("", "", each) for each in findings.outliers[:MOST_OUTLIERS_SHOWN]]:
        yield Section(f"Outliers{whose}", ["These rewards may mark a failure, so no figure counts them."], examples=far)


def _shares(parts: Mapping[str, float]) -> str:
    return "".join(f"; {part} pays {gain:+.2f}" for part, gain in parts.items())
