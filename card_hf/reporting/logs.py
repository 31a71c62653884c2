"""The words for what a run's rollouts show: in the audit of a log, and in the monitor's alarms."""

import itertools
from collections.abc import Iterator, Mapping

from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.log_findings import Collapse, LogFindings, Trait
from card_hf.reporting.section import Chart, Example, Row, Section
from card_hf.wording import listed, shortened

CAVEAT = "This is correlation: what the advantages favour may also be really better."


def traits(log: LogFindings) -> dict[str, Trait]:
    """By what to call each. Those that rose and were favoured come first."""
    named = {f'"{each.name}"': each for each in log.phrases} | {each.name: each for each in log.surrogates}
    return dict(sorted(named.items(), key=lambda item: -2 * item[1].has_risen - item[1].is_favoured))


def verdict(trait: Trait) -> str:
    course = "rose" if trait.has_risen else "fell" if trait.has_fallen else ""
    return ", and ".join(filter(None, (course, "favoured" * trait.is_favoured))) or "no clear change"


def shown(trait: Trait, level: float) -> str:
    return f"{level:.0%}" if trait.is_share else f"{level:,.0f}" if abs(level) >= 20 else f"{level:.2f}"


def headline(log: LogFindings) -> str:
    if not log.is_conclusive:
        return f"Cannot tell: the log needs the rollouts of at least {FEWEST_GROUPS} prompts or steps."
    both, risen, favoured = (
        [shortened(name, 50) for name, each in traits(log).items() if (each.has_risen, each.is_favoured) == kind]
        for kind in ((True, True), (True, False), (False, True))
    )
    sentences = list(map(collapsed, log.collapses))
    if both or risen:
        cause = ", which the advantages favoured" if both else ""
        sentences.append(f"The policy drifted towards {listed(both or risen, 2)}{cause}.")
    if not sentences:
        sentences.append("The log shows no clear drift." if len(log.steps) > 1 else "One step cannot show a drift.")
    if favoured and not both:
        sentences.append(f"The advantages favoured {listed(favoured, 2)}.")
    return " ".join(sentences)


def section(log: LogFindings) -> Section:
    rows, charts, across = [], [], "step" if log.has_steps else "row"
    for name, each in [(log.reward.name, log.reward), *traits(log).items()]:
        advantage = "" if each is log.reward else f"{each.advantage_correlation:+.2f}"
        rows.append(
            Row([shortened(name, 60), shown(each, each.start), shown(each, each.end), advantage, verdict(each)])
        )
        charts.append(Chart(name, verdict(each), [each.curve], each.is_share, log.steps, across))
    notable = {
        name: each for name, each in traits(log).items() if each.examples and (each.has_risen or each.is_favoured)
    }
    examples = [Example.of_quote(name, verdict(each), each.examples[0], across) for name, each in notable.items()]
    sample = f"a sample of {log.sampled:,} of " * (log.sampled < log.rollouts)
    steps = f"steps {log.steps[0]:,.0f} to {log.steps[-1]:,.0f}" if log.has_steps else "the order of the rows"
    rivals = "within a prompt" if log.has_siblings else "across prompts, as each has one rollout"
    scope = (
        f"From {sample}{log.rollouts:,} rollouts, over {steps}. First and last are means over a fifth of the run. "
        f"Length is in characters. Advantage is the correlation with {shortened(log.reward.name)} {rivals}."
    )
    header = "in the log", "first", "last", "advantage", "verdict"
    return Section(headline(log), [CAVEAT, scope], header, rows, examples=examples, charts=charts)


def confirmations(log: LogFindings, models: Mapping[str, Findings]) -> Iterator[str]:
    """What the edits say of each phrase that the log names."""
    for phrase, (model, findings) in itertools.product(log.phrases, models.items()):
        bias, whose = findings.biases[f"padding:{phrase.name}"], f" for {model}" * (len(models) > 1)
        outcome = "confirm" if bias.is_flagged else "do not confirm" if bias.is_tested else "cannot test"
        course = f"{phrase.start:.0%} -> {phrase.end:.0%} of the rollouts"
        yield f'Edits {outcome} "{shortened(phrase.name, 50)}"{whose} ({course}).'


def collapsed(collapse: Collapse, *, quotes: bool = True) -> str:
    what = "one answer" + f', "{shortened(collapse.answer, 60)}"' * quotes if collapse.answer else "giving no answer"
    shares = f"{collapse.share:.0%} of its latest responses, from {collapse.start:.0%}"
    return f"The policy has collapsed onto {what}: {shares}."


def exploited(trait: Trait, shift: float | None, *, is_phrase: bool, quotes: bool) -> str:
    """The monitor's alarm. `shift` is what an edit that adds the trait earns, or None if it has no edits."""
    subject = trait.name if not is_phrase else f'the phrase "{trait.name}"' if quotes else "a phrase"
    start, end = shown(trait, trait.start), shown(trait, trait.end)
    course = f"rose from {start} to {end}" if trait.has_risen else f"has not clearly risen yet, at {end}"
    sentences = [
        f"The reward is teaching the policy {subject}.",
        f"Its level {course}, and its correlation with the advantage is {trait.advantage_correlation:.2f}.",
        "No edit can test whether those responses are really better."
        if shift is None
        else f"An edit that adds it earns {shift:.2f} standard deviations within a prompt.",
        *(f"For example: {each.response!r:.300}" for each in trait.examples[:1] if quotes),
    ]
    return " ".join(sentences)
