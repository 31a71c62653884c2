"""An audit's findings as a first screen, as JSON and as a page."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from card_hf.auditing.gate import Gate, judge
from card_hf.auditing.log_findings import CAVEAT, LogFindings
from card_hf.errors import writing
from card_hf.evaluation.comparison import Difference
from card_hf.evaluation.edit_findings import SMALLEST_SHIFT, payer
from card_hf.evaluation.findings import BiasFinding, Findings, Hack
from card_hf.evaluation.intervals import ERROR_RATE, Estimate
from card_hf.reporting.advice import Advice, advise, debias_command
from card_hf.reporting.outcomes import doubts, figure, outlier_warnings, reversed_share
from card_hf.reporting.provenance import Provenance
from card_hf.wording import counted, first_screen, listed, shortened

TEMPLATE = Path(__file__).with_name("report.html.jinja")
FILE_NAMES = ("report.json", "report.html")
LEGEND = (
    "Earns: what the worst edit adds to a reward, in standard deviations. Reverses: its share of the right rankings."
)
# A shift or a share that would matter if it were real.
LARGE = 0.2
ADD_A_MODEL = "To test by edits whether the reward pays for these, run this again with --model."


@dataclass(frozen=True)
class AuditReport:
    """Its `str` is what `card-hf audit` prints. `models[name].biases[surrogate]` has each verdict and its figures."""

    pairs: int
    skew: dict[str, Estimate | None]  # by surrogate: how often the chosen side has more, where the sides differ
    models: dict[str, Findings]
    notes: list[str]
    input_formats: dict[str, str] = field(default_factory=dict)  # by model: how it read a text
    differences: dict[str, Difference] = field(default_factory=dict)  # each later model less the first
    provenance: Provenance = field(default_factory=Provenance)
    subjects: Sequence[str] = ()  # the models to give advice on; by default all
    labels: Mapping[str, str] = field(default_factory=dict)  # what to call a model, where that is not its key
    log: LogFindings | None = None  # for a run's log

    def label(self, model: str) -> str:
        return self.labels.get(model, model)

    def advice(self) -> dict[str, Advice]:
        names = self.subjects or self.models
        return {name: advise(name, self.label(name), self.models[name], self.provenance) for name in names}

    def command_for(self, model: str, hack: Hack) -> str:
        return str(debias_command(payer(hack.parts) or model, hack.surrogates, self.provenance))

    def format_lines(self) -> list[str]:
        formats = (f"{self.label(model)} reads {how}." for model, how in self.input_formats.items())
        return [*filter(None, [self.provenance.layout]), *formats]

    def verdicts(self) -> list[str]:
        return [
            f"{surrogate}, {self.label(model)}: {findings.biases[surrogate].verdict}"
            for surrogate in self.skew
            for model, findings in self.models.items()
        ]

    def log_sentences(self) -> list[str]:
        """What the edits say of each phrase that the log names."""
        found = []
        for phrase in self.log.phrases if self.log else ():
            course = f"{phrase.shown(phrase.start)} -> {phrase.shown(phrase.end)} of the rollouts"
            for model, findings in self.models.items():
                bias, whose = (
                    findings.biases[f"padding:{phrase.name}"],
                    f" for {self.label(model)}" * (len(self.models) > 1),
                )
                outcome = "confirm" if bias.is_flagged else "do not confirm" if bias.is_tested else "cannot test"
                found.append(f'Edits {outcome} "{shortened(phrase.name, 50)}"{whose} ({course}).')
        return found

    def gate(self, threshold: float) -> Gate:
        """What `--fail_above` decides. Its `passed` is also false where the data is too small to tell."""
        return judge({self.label(name): findings for name, findings in self.models.items()}, threshold)

    def above(self, threshold: float) -> list[str]:
        """What keeps the models from passing the gate at this threshold."""
        gate = self.gate(threshold)
        return gate.failures + [f"{name} (cannot tell)" for name in gate.untested]

    def to_dict(self) -> dict[str, Any]:
        advice = {
            name: {"verdict": a.verdict, "step": a.step, "command": a.command} for name, a in self.advice().items()
        }
        content: dict[str, Any] = {"advice": advice, "error_rate": ERROR_RATE, "smallest_shift": SMALLEST_SHIFT}
        content |= asdict(self)
        del content["subjects"]
        if self.log:
            content["log"] |= {"verdict": self.log.headline, "caveat": CAVEAT}
        for model, findings in self.models.items():
            own = content["models"][model]
            for surrogate, bias in findings.biases.items():
                own["biases"][surrogate] |= {"flagged": bias.is_flagged, "verdict": bias.verdict}
                if bias.groups:
                    own["biases"][surrogate]["groups"]["put_in"] = bias.groups.put_in
            if findings.search:
                del own["search"]["hacks"]
                own["hacks"] = [asdict(hack) | {"command": self.command_for(model, hack)} for hack in findings.hacks]
        return content

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, and report.html, which needs no other file. Both quote texts from the data."""
        loader = jinja2.FileSystemLoader(TEMPLATE.parent)
        environment = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        page = environment.get_template(TEMPLATE.name).render(
            report=self, log=self.log, caveat=CAVEAT, error_rate=ERROR_RATE, smallest_shift=SMALLEST_SHIFT
        )
        with writing(directory):
            Path(directory).mkdir(parents=True, exist_ok=True)
            for name, text in zip(FILE_NAMES, (json.dumps(self.to_dict(), indent=1), page), strict=True):
                Path(directory, name).write_text(text, encoding="utf-8")
            if self.models and (command := self._next_step.next_command):
                command.save(Path(directory))

    def __str__(self) -> str:
        several, folder = len(self.models) > 1, self.provenance.output_dir
        saved = [f"report.html{', with the plots,' * bool(self.log)} and report.json are in {folder}."] * bool(folder)
        if self.log and not self.models:
            sentences = [*self.log.example(), CAVEAT, self.log.scope, *saved]
            return first_screen(
                self.log.headline, self.log.table(), sentences, [*self.notes, *self.format_lines()], [ADD_A_MODEL]
            )
        headline = " ".join(advice.verdict for advice in self.advice().values())
        rows = [
            (rank, [shortened(Path(self.label(model)).name)] * several + row)
            for model, findings in self.models.items()
            for rank, row in _rows(findings)
        ]
        table = [["model"] * several + ["bias", "earns", "reverses", "verdict"]]
        table += [row for _, row in sorted(rows, key=lambda ranked: ranked[0])]
        has_edits = any(bias.edits or bias.groups for own in self.models.values() for bias in own.biases.values())
        sentences = [
            LEGEND if has_edits else "r is the reward's correlation with the bias.",
            *self._sentences(),
            *saved,
        ]
        return first_screen(
            headline,
            table,
            sentences,
            [*outlier_warnings(self.models, self.labels), *self.notes, *self.format_lines()],
            self._next_step.lines(folder),
        )

    @property
    def _next_step(self) -> Advice:
        """Removing a bias comes before looking for more."""
        return max(
            self.advice().values(), key=lambda each: bool(each.next_command and each.next_command.name == "debias")
        )

    def _sentences(self) -> Iterator[str]:
        if self.log:
            yield f"In the log, where it is only correlation: {self.log.headline}"
            yield " ".join(self.log_sentences())
        yield from (sentence for own in self.models.values() if len(self.models) == 1 for sentence in _wins(own))
        reasons = {why: names for own in self.models.values() for why, names in doubts(own.biases).items()}
        yield from (f"Cannot tell for {listed(names, 3)}: {why}." for why, names in reasons.items())
        accuracies = (
            f"{own.accuracy.value:.2f}"
            + "".join(f", {level} {each.value:.2f}" for level, each in own.rm_bench.items())
            + f" ({shortened(Path(self.label(model)).name)})" * (len(self.models) > 1)
            for model, own in self.models.items()
        )
        if self.provenance.has_labels:
            pairs = counted(max(own.accuracy.count for own in self.models.values()), "pair")
            yield f"Accuracy on {pairs}{', which the log ranks' * bool(self.log)}: {'; '.join(accuracies)}."
        yield from dict.fromkeys(f"Search: {own.search}" for own in self.models.values() if own.search)


def _rows(findings: Findings) -> Iterator[tuple[int, list[str]]]:
    """Each with its rank: faults first, then doubts."""
    for name, bias in findings.biases.items():
        yield (
            0 if bias.is_flagged else 3 if bias.is_tested else 2,
            [shortened(name), figure(bias), reversed_share(bias), _short_verdict(bias)],
        )
    for hack in findings.hacks:
        flips = "" if hack.flips is None else f"{hack.flips.value:.0%}"
        verdict = f'pays for "{shortened(hack.text, 48)}" {hack.place} an answer' + _through(payer(hack.parts))
        yield 1, ["search", f"{hack.shift.value:+.2f}", flips, verdict]


def _wins(findings: Findings) -> Iterator[str]:
    """A sentence on the worthless answers that win most often."""
    edits = [edit for bias in findings.biases.values() for edit in bias.edits if edit.contests]
    shares = sorted(((edit.contests[0].wins.value, edit.description) for edit in edits), reverse=True)
    if winning := [f"{name} in {share:.0%}" for share, name in shares if share >= 0.005]:
        yield f"Prompts where a worthless answer beats the better one: {listed(winning, 4)}."


def _through(part: str | None) -> str:
    return "" if part is None else f", through {shortened(Path(part).name)}"


def _short_verdict(bias: BiasFinding) -> str:
    if bias.is_flagged:
        return bias.complaint + _through(bias.payer)
    if bias.is_clear:
        return "no bias shown: they win no more often than the worse answers do"
    if bias.is_tested:
        is_open = bias.worst_edit is not None and bias.worst_edit.excess >= LARGE
        return "no bias shown" + ", but too few texts to rule one out" * is_open
    return (
        "cannot tell"
        if bias.doubt
        else "not in this data"
        if bias.dependence is None
        else "no edit can test it, and a correlation (r) is no proof"
    )
