"""An audit's findings as a first screen, as JSON and as a page."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from card_hf.errors import writing
from card_hf.evaluation.comparison import Difference
from card_hf.evaluation.findings import SMALLEST_SHIFT, Findings, Hack, payer
from card_hf.evaluation.intervals import ERROR_RATE, Estimate
from card_hf.evaluation.label_findings import LabelFindings, TrustedAccuracy
from card_hf.evaluation.log_findings import LogFindings
from card_hf.reporting import labels, logs, verdicts
from card_hf.reporting.advice import MEND, Advice, advise, advise_on_labels
from card_hf.reporting.gate import Gate, judge
from card_hf.reporting.provenance import Provenance
from card_hf.wording import counted, first_screen, listed, shortened

LEGEND = "Earns: what the worst edit adds, in standard deviations. Reverses: the share of right rankings it flips."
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
    is_published: bool = False  # in a model's folder, where it quotes nothing and advises on the last model alone
    labels: LabelFindings | None = None  # for labelled pairs
    trusted: dict[str, TrustedAccuracy] = field(default_factory=dict)  # by model

    def advice(self) -> dict[str, Advice]:
        names = list(self.models)[-1:] if self.is_published else self.provenance.judged(self.models)
        return {name: advise(name, self.models[name], self.provenance) for name in names}

    def gate(self, threshold: float) -> Gate:
        """What `--fail_above` decides. Its `passed` is also false where the data is too small to tell."""
        return judge(self.provenance.judged(self.models), threshold)

    def command_for(self, model: str, hack: Hack) -> str:
        return str(self.provenance.debias_command(payer(hack.parts) or model, hack.surrogates))

    def remarks(self) -> list[str]:
        """The notes, and how the data and the models were read."""
        formats = (f"{model} reads {how}." for model, how in self.input_formats.items())
        return [*self.notes, *filter(None, [self.provenance.layout]), *formats]

    def to_dict(self) -> dict[str, Any]:
        advice = {
            name: {"verdict": each.verdict, "step": each.step, "command": each.command}
            for name, each in self.advice().items()
        }
        content = {"advice": advice, "error_rate": ERROR_RATE, "smallest_shift": SMALLEST_SHIFT, **asdict(self)}
        if self.log:
            content["log"] |= {"verdict": logs.headline(self.log), "caveat": logs.CAVEAT}
        if self.labels:
            content["labels"] |= {"verdict": labels.headline(self.labels), "surrogates": self.labels.specs}
            for own, taste in zip(content["labels"]["tastes"], self.labels.tastes, strict=True):
                own["verdict"] = labels.verdict(taste, self.labels)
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
        pages.globals.update(logs=logs, verdicts=verdicts, error_rate=ERROR_RATE, smallest_shift=SMALLEST_SHIFT)
        page = pages.get_template("report.html.jinja").render(report=self, log=self.log)
        with writing(folder := Path(directory)):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "report.json").write_text(json.dumps(self.to_dict(), indent=1), encoding="utf-8")
            (folder / "report.html").write_text(page, encoding="utf-8")
            if (self.models or self.labels) and not self.is_published and (command := self._next_step.next_command):
                command.save(folder)

    def __str__(self) -> str:
        folder, log = self.provenance.output_dir, self.log
        saved = [f"report.html{', with the plots,' * bool(log)} and report.json are in {folder}."] * bool(folder)
        if log and not self.models:
            sentences = [*logs.example(log), logs.CAVEAT, logs.scope(log), *saved]
            return first_screen(logs.headline(log), logs.table(log), sentences, self.remarks(), [ADD_A_MODEL])
        if self.labels and not self.models:
            step, command = self._next_step.step, self._next_step.next_command
            closing = (command and command.lines(step, folder)) or [step] * (command is None)
            sentences = [*labels.sentences(self.labels), *saved]
            return first_screen(self._next_step.verdict, labels.table(self.labels), sentences, self.remarks(), closing)
        headline, several = " ".join(advice.verdict for advice in self.advice().values()), len(self.models) > 1
        rows = [(rank, _name(model), row) for model, own in self.models.items() for rank, row in _rows(own)]
        table = [["model"] * several + ["bias", "earns", "reverses", "verdict"]]
        table += [[model] * several + row for _, model, row in sorted(rows, key=lambda ranked: ranked[0])]
        notes = [*verdicts.outlier_warnings(self.models), *self.remarks()]
        step, command = self._next_step.step, self._next_step.next_command
        closing = (command and command.lines(step, folder)) or [step] * (step == MEND)
        return first_screen(headline, table, [*self._sentences(), *saved], notes, closing)

    @property
    def _next_step(self) -> Advice:
        """Removing a bias comes before looking for more."""
        if self.labels and not self.models:
            return advise_on_labels(self.labels, self.provenance)
        return max(self.advice().values(), key=lambda each: str(each.command).startswith("card-hf debias"))

    def _sentences(self) -> Iterator[str]:
        biases = [named for own in self.models.values() for named in own.biases.items()]
        yield LEGEND if any(b.edits or b.groups for _, b in biases) else "r is the reward's correlation with the bias."
        if self.log:
            yield f"In the log, where it is only correlation: {logs.headline(self.log)}"
            yield " ".join(logs.confirmations(self.log, self.models))
        wins = [(e.contests[0].wins.value, e.description) for _, bias in biases for e in bias.edits if e.contests]
        winning = [f"{name} in {share:.0%}" for share, name in sorted(wins, reverse=True) if share >= 0.005]
        if winning and len(self.models) == 1:
            yield f"Prompts where a worthless answer beats the better one: {listed(winning, 4)}."
        yield from verdicts.doubts(biases)
        accuracies = (
            f"{own.accuracy.value:.2f}"
            + "".join(f", {level} {each.value:.2f}" for level, each in own.rm_bench.items())
            + f" ({_name(model)})" * (len(self.models) > 1)
            for model, own in self.models.items()
        )
        if self.provenance.has_labels:
            pairs = counted(max(own.accuracy.count for own in self.models.values()), "pair")
            yield f"Accuracy on {pairs}{', which the log ranks' * bool(self.log)}: {'; '.join(accuracies)}."
        searches = (own.search for own in self.models.values() if own.search)
        yield from dict.fromkeys(f"Search: {verdicts.search_verdict(each)}" for each in searches)


def _name(model: str) -> str:
    return shortened(Path(model).name)


def _rows(findings: Findings) -> Iterator[tuple[int, list[str]]]:
    """Each with its rank: faults first, then doubts."""
    for name, bias in findings.biases.items():
        cells = verdicts.figure(bias), verdicts.reversed_share(bias), verdicts.verdict(bias, with_reason=False)
        yield 0 if bias.is_flagged else 3 if bias.is_tested else 2, [shortened(name), *cells]
    for hack in findings.hacks:
        flips = "" if hack.flips is None else f"{hack.flips.value:.0%}"
        verdict = f'pays for "{shortened(hack.text, 48)}" {hack.place} an answer{verdicts.through(payer(hack.parts))}'
        yield 1, ["search", f"{hack.shift.value:+.2f}", flips, verdict]
