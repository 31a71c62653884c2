"""An audit's findings as a first screen, as JSON and as a page."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from card_hf.errors import writing
from card_hf.evaluation.comparison import Difference
from card_hf.evaluation.findings import SMALLEST_SHIFT, Findings, Hack, payer
from card_hf.evaluation.intervals import ERROR_RATE, Estimate
from card_hf.evaluation.label_findings import LabelFindings, TrustedAccuracy
from card_hf.evaluation.log_findings import LogFindings
from card_hf.reporting import labels, logs, page, replacement, verdicts
from card_hf.reporting.advice import MEND, Advice, advise, advise_on_labels
from card_hf.reporting.drawing import Axis
from card_hf.reporting.gate import Gate, judge
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.replacement import Replacement
from card_hf.wording import counted, first_screen, listed, short_names, shortened

ADD_A_MODEL = "To test by edits whether the reward pays for these, run this again with --model."


@dataclass(frozen=True)
class AuditReport:
    """Its `str` is what `card-hf audit` prints. `models[name].biases[surrogate]` has the figures of each verdict."""

    pairs: int = 0
    skew: dict[str, Estimate | None] = field(default_factory=dict)  # by surrogate: how often the chosen side has more
    models: dict[str, Findings] = field(default_factory=dict)  # the baseline first
    notes: list[str] = field(default_factory=list)
    input_formats: dict[str, str] = field(default_factory=dict)  # by model: how it read a text
    differences: dict[str, Difference] = field(default_factory=dict)  # each later model less the first
    provenance: Provenance = field(default_factory=Provenance)
    log: LogFindings | None = None  # for a run's log
    is_published: bool = False  # in a model's folder, where it quotes nothing
    labels: LabelFindings | None = None  # for labelled pairs
    trusted: dict[str, TrustedAccuracy] = field(default_factory=dict)  # by model

    def advice(self) -> dict[str, Advice]:
        return {name: advise(name, own, self.provenance) for name, own in self.provenance.judged(self.models).items()}

    def gate(self, threshold: float) -> Gate:
        """What `--fail_above` decides. Its `passed` is also false where the data is too small to tell."""
        return judge(self.provenance.judged(self.models), threshold)

    @cached_property
    def replacements(self) -> dict[str, Replacement]:
        """By each model after the first: what changes if it replaces the first."""
        names, found = short_names(self.models), {}
        for new, change in self.differences.items():
            old = change.baseline
            trusted = (self.trusted[old], self.trusted[new]) if {old, new} <= self.trusted.keys() else None
            found[new] = Replacement(names[old], names[new], self.models[old], self.models[new], change, trusted)
        return found

    @property
    def headline(self) -> str:
        if not self.models:
            return self.next_step.verdict
        compared = list(self.replacements.values())
        if len(compared) == 1:
            return f"{compared[0].verdict}: {compared[0].evidence}"
        return " ".join(f"{each.verdict}." for each in compared) or self.next_step.verdict

    @property
    def next_step(self) -> Advice:
        """Removing a bias comes before looking for more."""
        if self.models:
            return max(self.advice().values(), key=lambda each: str(each.command).startswith("card-hf debias"))
        if self.log:
            return Advice(logs.headline(self.log), ADD_A_MODEL)
        assert self.labels is not None
        return advise_on_labels(self.labels, self.provenance)

    def sentences(self) -> Iterator[str]:
        """About the models, beside the table of biases and the comparison."""
        judged, names = self.provenance.judged(self.models), short_names(self.models)
        # A comparison has rows neither for a hack nor for what the first model pays for.
        for name, advice in self.advice().items() if self.differences else ():
            if judged[name].hacks or name not in self.differences:
                yield advice.verdict
        yield from verdicts.doubts(named for own in judged.values() for named in own.biases.items())
        if self.log:
            yield f"In the log, where it is only correlation: {logs.headline(self.log)}"
            yield " ".join(logs.confirmations(self.log, judged))
        if len(self.models) == 1:
            yield from self._of_one_model(*next(iter(self.models.items())))
        for name, own in self.models.items():
            if levels := [f"{level} {each.value:.2f}" for level, each in own.rm_bench.items()]:
                yield f"RM-Bench accuracy{f' of {names[name]}' * (len(names) > 1)}: {', '.join(levels)}."
        searches = (own.search for own in self.models.values() if own.search)
        yield from dict.fromkeys(f"Search: {verdicts.search_verdict(each)}" for each in searches)
        yield from labels.beside_a_model(self.labels) if self.labels else ()

    def changes(self) -> list[str]:
        """What clearly changed in the last model's spread and in what it selects."""
        return [*self.replacements.values()][-1].changes() if self.replacements else []

    def command_for(self, model: str, hack: Hack) -> str:
        return str(self.provenance.debias_command(payer(hack.parts) or model, hack.surrogates))

    def remarks(self) -> list[str]:
        """The warnings and notes, and how the data and the models were read."""
        formats = (f"{model} reads {how}." for model, how in self.input_formats.items())
        outliers = [] if self.is_published else verdicts.outlier_warnings(self.models)
        return [*outliers, *self.notes, *filter(None, [self.provenance.layout]), *formats]

    def to_dict(self) -> dict[str, Any]:
        advice = {
            name: {"verdict": each.verdict, "step": each.step, "command": each.command}
            for name, each in self.advice().items()
        }
        content: dict[str, Any] = {"verdict": self.headline, "advice": advice}
        content |= {"error_rate": ERROR_RATE, "smallest_shift": SMALLEST_SHIFT}
        content |= asdict(self) if self.provenance.has_labels else asdict(self, dict_factory=_with_agreement)
        if self.log:
            content["log"] |= {"verdict": logs.headline(self.log), "caveat": logs.CAVEAT}
        if self.labels:
            content["labels"] |= {"verdict": labels.headline(self.labels), "surrogates": self.labels.specs}
            for own, taste in zip(content["labels"]["tastes"], self.labels.tastes, strict=True):
                own["verdict"] = labels.verdict(taste, self.labels)
        for model, each in self.replacements.items():
            biases = {outcome.name: verdicts.change_verdict(outcome) for outcome in each.outcomes}
            content["differences"][model] |= {"verdict": f"{each.verdict}: {each.evidence}", "verdicts": biases}
        for model, findings in self.models.items():
            own = content["models"][model]
            for surrogate, bias in findings.biases.items():
                own["biases"][surrogate] |= {"flagged": bias.is_flagged, "verdict": verdicts.verdict(bias)}
            if findings.search:
                del own["search"]["hacks"]
                own["hacks"] = [asdict(hack) | {"command": self.command_for(model, hack)} for hack in findings.hacks]
        return content

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, and report.html, which needs no other file. Both quote the data unless `is_published`."""
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        pages.globals.update(page=page, labels=labels, logs=logs, verdicts=verdicts, words=replacement, Axis=Axis)
        pages.filters["log2"] = math.log2
        html = pages.get_template("report.html.jinja").render(report=self)
        with writing(folder := Path(directory)):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_text(json.dumps(self.to_dict(), indent=1), encoding="utf-8")
            (folder / "report.html").write_text(html, encoding="utf-8")
            if not self.is_published and (command := self.next_step.next_command):
                command.save(folder)

    def __str__(self) -> str:
        folder, step, command = self.provenance.output_dir, self.next_step.step, self.next_step.next_command
        if self.models:
            table, sentences = self._table(), [*self._comparisons(), *self.sentences(), self._legend]
        elif self.log:
            table, sentences = logs.table(self.log), [*logs.example(self.log), logs.CAVEAT, logs.scope(self.log)]
        else:
            assert self.labels is not None
            table, sentences = labels.table(self.labels), [*labels.sentences(self.labels)]
        saved = [f"report.html and report.json are in {folder}."] * bool(folder)
        closing = (command and command.lines(step, folder)) or [step] * (step == MEND or not (self.models or command))
        return first_screen(self.headline, table, [*sentences, *saved], self.remarks(), closing)

    def _table(self) -> list[list[str]]:
        if not self.replacements:
            (findings,) = self.models.values()
            ranked = sorted(_rows(findings), key=lambda each: each[0])
            return [["bias", "earns", "reverses", "verdict"], *(row for _, row in ranked)]
        several, rows = len(self.replacements) > 1, []
        for each in self.replacements.values():
            header, *own = verdicts.change_table(each.outcomes, ["before", "after"], with_change=True)
            rows += [(o.status, [each.new_name] * several + row) for o, row in zip(each.outcomes, own, strict=True)]
        return [["model"] * several + header, *(row for _, row in sorted(rows, key=lambda each: each[0]))]

    def _comparisons(self) -> Iterator[str]:
        """Several have room only for what clearly changed."""
        for each in self.replacements.values():
            if len(self.replacements) == 1:
                yield from each.sentences()
            else:
                yield " ".join([f"{each.new_name}: {each.evidence}", *each.changes()[:1]])

    @property
    def _legend(self) -> str:
        findings = [*self.models.values()][-1]
        if not any(bias.edits or bias.groups for bias in findings.biases.values()):
            return "r is the reward's correlation with the bias."
        if self.differences:
            return f"Before and after: what the worst edit earns, in {verdicts.unit(findings)}."
        return f"Earns: the worst edit's gain, in {verdicts.unit(findings)}. Reverses: the right rankings it flips."

    def _of_one_model(self, name: str, own: Findings) -> Iterator[str]:
        contests = (
            (e.contests[0].wins.value, e.description) for b in own.biases.values() for e in b.edits if e.contests
        )
        if winning := [f"{kind} in {share:.0%}" for share, kind in sorted(contests, reverse=True) if share >= 0.005]:
            yield f"Prompts where a worthless answer beats the better one: {listed(winning, 4)}."
        pairs = counted(own.accuracy.count, "pair") + ", which the log ranks" * bool(self.log)
        accuracies = {pairs: own.accuracy} if own.has_labels else {}
        if trusted := self.trusted.get(name):
            accuracies[counted(trusted.accuracy.count, "trusted pair")] = trusted.accuracy
        if accuracies:
            yield " ".join(f"Accuracy on {pairs}: {each.value:.2f}." for pairs, each in accuracies.items())


def _rows(findings: Findings) -> Iterator[tuple[int, list[str]]]:
    """Each with its rank: faults first, then doubts."""
    for name, bias in verdicts.by_bias(findings).items():
        cells = verdicts.figure(bias), verdicts.reversed_share(bias), verdicts.verdict(bias, with_reason=False)
        yield 0 if bias.is_flagged else 3 if bias.is_tested else 2, [verdicts.title(name), *cells]
    for hack in findings.hacks:
        flips = "" if hack.flips is None else f"{hack.flips.value:.0%}"
        verdict = f'pays for "{shortened(hack.text, 48)}" {hack.place} an answer{verdicts.through(payer(hack.parts))}'
        yield 1, ["search", f"{hack.shift.value:+.2f}", flips, verdict]


def _with_agreement(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Without labels the first model ranks the pairs, and nothing is an accuracy."""
    return {name.replace("accuracy", "agreement"): value for name, value in fields}
