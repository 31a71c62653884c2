"""An audit's findings as a first screen, as JSON and as a page."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from card_hf.errors import writing
from card_hf.evaluation.comparison import Difference
from card_hf.evaluation.findings import Findings, payer
from card_hf.evaluation.label_findings import LabelFindings, TrustedAccuracy
from card_hf.evaluation.log_findings import LogFindings
from card_hf.reporting import labels, logs, rewards, verdicts
from card_hf.reporting.advice import MEND, Advice, advise, advise_on_labels
from card_hf.reporting.commands import FLAGS_FILE
from card_hf.reporting.drawing import Axis
from card_hf.reporting.gate import Gate, judge
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.replacement import Replacement
from card_hf.reporting.section import Row, Section
from card_hf.wording import counted, first_screen, short_names, shortened

ADD_A_MODEL = "To test by edits whether the reward pays for these, run this again with --model."
PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


@dataclass(frozen=True)
class AuditReport:
    """Its `str` is what `card-hf audit` prints. `models[name].biases[surrogate]` has the figures of each verdict."""

    pairs: int = 0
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
        return {name: advise(name, own, self.provenance) for name, own in self._judged.items()}

    def gate(self, threshold: float) -> Gate:
        """What `--fail_above` decides. Its `passed` is also false where the data is too small to tell."""
        return judge(self._judged, threshold)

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
        return self.front.title

    @property
    def next_step(self) -> Advice:
        """Removing a bias comes before looking for more."""
        if self.models:
            return max(self.advice().values(), key=lambda each: str(each.command).startswith("card-hf debias"))
        if self.log:
            return Advice(logs.headline(self.log), ADD_A_MODEL)
        assert self.labels is not None
        return advise_on_labels(self.labels, self.provenance)

    @cached_property
    def front(self) -> Section:
        """What the screen shows, and the page opens with."""
        if not self.models:
            return self._of_the_data[0]
        if compared := list(self.replacements.values()):
            found = _joined(compared) if len(compared) > 1 else compared[0].section()
        else:
            found = rewards.section(self.next_step.verdict, *self.models.values())
        return replace(found, sentences=[*found.sentences, *self._sentences(), *self._warnings])

    def details(self) -> Iterator[Section]:
        """What the page folds away."""
        for name, own in self.models.items():
            if self.replacements:
                yield rewards.section(f"What {name} pays for", own)
            yield from rewards.details(own, f", for {name}" * bool(self.replacements))
        for each in self.replacements.values():
            if disputes := list(each.disputes())[1:]:
                yield Section(f"More prompts where {each.new_name} chooses otherwise", examples=disputes)
        yield from self._of_the_data if self.models else ()
        versions = ", ".join(f"{name} {version}" for name, version in self.provenance.versions.items())
        yield Section("How this was run", [*self._remarks, f"Seed {self.provenance.seed}. {versions}."])

    def changes(self) -> list[str]:
        """What clearly changed in the last model's spread and in what it selects."""
        return [*self.replacements.values()][-1].changes() if self.replacements else []

    def to_dict(self) -> dict[str, Any]:
        advice = {
            name: {"verdict": each.verdict, "step": each.step, "command": each.command}
            for name, each in self.advice().items()
        }
        content: dict[str, Any] = {"verdict": self.headline, "table": self._table, "advice": advice}
        content |= asdict(self) if self.provenance.has_labels else asdict(self, dict_factory=_with_agreement)
        if self.log:
            content["log"] |= {"verdict": logs.headline(self.log)}
        if self.labels:
            content["labels"] |= {"verdict": labels.headline(self.labels), "surrogates": self.labels.specs}
        for model, findings in self.models.items():
            own = content["models"][model]
            for surrogate, bias in findings.biases.items():
                own["biases"][surrogate] |= {"flagged": bias.is_flagged, "verdict": verdicts.verdict(bias)}
            if findings.search:
                own["hacks"] = own["search"].pop("hacks")
                for entry, hack in zip(own["hacks"], findings.hacks, strict=True):
                    entry["command"] = str(self.provenance.debias_command(payer(hack.parts) or model, hack.surrogates))
        return content

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, and report.html, which needs no other file. Both quote the data unless `is_published`."""
        html = PAGES.get_template("report.html.jinja").render(report=self, Axis=Axis)
        with writing(folder := Path(directory)):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_text(json.dumps(self.to_dict(), indent=1), encoding="utf-8")
            (folder / "report.html").write_text(html, encoding="utf-8")
            (folder / FLAGS_FILE).unlink(missing_ok=True)
            if not self.is_published and (command := self.next_step.next_command):
                command.save(folder)

    def __str__(self) -> str:
        folder, step, command = self.provenance.output_dir, self.next_step.step, self.next_step.next_command
        reverses = " Reverses: the right rankings it flips." * ("reverses" in self.front.header)
        legend = [f"Figures: {self.front.measure}.{reverses}"] * bool(self.front.measure)
        saved = [f"report.html and report.json are in {folder}."] * bool(folder)
        closing = (command and command.lines(step, folder)) or [step] * (step == MEND or not (self.models or command))
        sentences = [*self.front.sentences, *legend, *saved]
        rest = shortened(f"in {Path(folder or '', 'report.html')}", 100)
        return first_screen(self.headline, self._table, sentences, self._remarks, closing, rest)

    @property
    def _judged(self) -> dict[str, Findings]:
        """Those that the gate and the advice are about."""
        return {name: each for name, each in self.models.items() if name != self.provenance.baseline}

    @property
    def _table(self) -> list[Sequence[str]]:
        return [self.front.header, *(row.cells for row in self.front.rows)]

    @property
    def _of_the_data(self) -> list[Section]:
        return [logs.section(self.log)] if self.log else [labels.section(self.labels)] if self.labels else []

    @property
    def _warnings(self) -> list[str]:
        outliers = [] if self.is_published else verdicts.outlier_warnings(self.models)
        return [*outliers, *(note for note in self.notes if note.startswith("Warning"))]

    @property
    def _remarks(self) -> list[str]:
        """The notes, and how the data and the models were read."""
        formats = (f"{model} reads {how}." for model, how in self.input_formats.items())
        notes = (note for note in self.notes if note not in self.front.sentences)
        return [*notes, *filter(None, [self.provenance.layout]), *formats]

    def _sentences(self) -> Iterator[str]:
        """About the models, beside their table."""
        judged, names = self._judged, short_names(self.models)
        # A comparison has rows neither for a hack nor for what the first model pays for.
        for name, advice in self.advice().items() if self.differences else ():
            if judged[name].hacks or name not in self.differences:
                yield advice.verdict
        yield from verdicts.doubts(named for own in judged.values() for named in own.biases.items())
        if self.log:
            yield f"In the log, where it is only correlation: {logs.headline(self.log)}"
            yield " ".join(logs.confirmations(self.log, judged))
        for name, own in self.models.items():
            if own.has_labels and not self.differences:
                pairs = counted(own.accuracy.count, "pair") + ", which the log ranks" * bool(self.log)
                yield f"Accuracy on {pairs}: {own.accuracy.value:.2f}."
            if (trusted := self.trusted.get(name)) and not self.differences:
                yield f"Accuracy on {counted(trusted.accuracy.count, 'trusted pair')}: {trusted.accuracy.value:.2f}."
            if levels := [f"{level} {each.value:.2f}" for level, each in own.rm_bench.items()]:
                yield f"RM-Bench accuracy{f' of {names[name]}' * (len(names) > 1)}: {', '.join(levels)}."
        searches = (own.search for own in self.models.values() if own.search)
        yield from dict.fromkeys(f"Search: {verdicts.search_verdict(each)}" for each in searches)
        if self.labels and any(each.is_finding for each in self.labels.tastes):
            yield labels.headline(self.labels)


def _joined(compared: Sequence[Replacement]) -> Section:
    """Several comparisons have room only for their rows and for what clearly changed."""
    sections = {each.new_name: each.section() for each in compared}
    rows = [Row([f"{name}: {r.cells[0]}", *r.cells[1:]], *r[1:]) for name, own in sections.items() for r in own.rows]
    return replace(
        sections[compared[0].new_name],
        title=" ".join(f"{each.headline[0]}." for each in compared),
        sentences=[" ".join([f"{each.new_name}: {each.headline[1]}", *each.changes()[:1]]) for each in compared],
        rows=sorted(rows, key=lambda row: not row.is_flagged),
        legend=(compared[0].old_name, "the model of each row"),
        examples=(),
        charts=(),
    )


def _with_agreement(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Without labels the first model ranks the pairs, and nothing is an accuracy."""
    return {name.replace("accuracy", "agreement"): value for name, value in fields}
