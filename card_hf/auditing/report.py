"""An audit's findings as a table, as JSON and as a page."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from card_hf.auditing.advice import Advice, advise, debias_command
from card_hf.auditing.comparison import Difference
from card_hf.auditing.findings import SMALLEST_SHIFT, GroupFinding, Hack, ModelFindings
from card_hf.auditing.gate import Gate, judge
from card_hf.auditing.intervals import ERROR_RATE, Estimate
from card_hf.auditing.provenance import Provenance
from card_hf.errors import writing
from card_hf.training.summary import format_table

TEMPLATE = Path(__file__).with_name("report.html.jinja")
FILE_NAMES = ("report.json", "report.html")
MOST_PRINTED_GROUPS = 16


@dataclass(frozen=True)
class AuditReport:
    """Its `str` is what `card-hf audit` prints. `models[name].biases[surrogate]` has each verdict and its figures."""

    pairs: int
    skew: dict[str, Estimate | None]  # by surrogate: how often the chosen side has more, where the sides differ
    models: dict[str, ModelFindings]
    notes: list[str]
    input_formats: dict[str, str] = field(default_factory=dict)  # by model: how it read a text
    differences: dict[str, Difference] = field(default_factory=dict)  # each later model less the first
    provenance: Provenance = field(default_factory=Provenance)
    subjects: Sequence[str] = ()  # the models to give advice on; by default all

    def advice(self) -> dict[str, Advice]:
        return {name: advise(name, self.models[name], self.provenance) for name in self.subjects or self.models}

    def command_for(self, model: str, hack: Hack) -> str:
        return debias_command(model, hack.surrogates, self.provenance)

    def format_lines(self) -> list[str]:
        formats = (f"{model} reads {how}." for model, how in self.input_formats.items())
        return [*filter(None, [self.provenance.layout]), *formats]

    def verdicts(self) -> list[str]:
        return [
            f"{surrogate}, {model}: {findings.biases[surrogate].verdict}"
            for surrogate in self.skew
            for model, findings in self.models.items()
        ]

    def gate(self, threshold: float) -> Gate:
        """What `--fail_above` decides. Its `passed` is also false where the data is too small to tell."""
        return judge(self.models, threshold)

    def above(self, threshold: float) -> list[str]:
        """What keeps the models from passing the gate at this threshold."""
        gate = self.gate(threshold)
        return gate.failures + [f"{name} (cannot tell)" for name in gate.untested]

    def to_dict(self) -> dict[str, Any]:
        content: dict[str, Any] = {"advice": {name: asdict(advice) for name, advice in self.advice().items()}}
        content |= {"error_rate": ERROR_RATE, "smallest_shift": SMALLEST_SHIFT} | asdict(self)
        del content["subjects"]
        for model, findings in self.models.items():
            own = content["models"][model]
            for surrogate, bias in findings.biases.items():
                own["biases"][surrogate] |= {"flagged": bias.is_flagged, "verdict": bias.verdict}
            if findings.search:
                del own["search"]["hacks"]
                own["hacks"] = [asdict(hack) | {"command": self.command_for(model, hack)} for hack in findings.hacks]
        return content

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, and report.html, which needs no other file. Both quote texts from the data."""
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
        page = template.render(report=self, error_rate=ERROR_RATE, smallest_shift=SMALLEST_SHIFT)
        with writing(directory):
            Path(directory).mkdir(parents=True, exist_ok=True)
            for name, text in zip(FILE_NAMES, (json.dumps(self.to_dict(), indent=1), page), strict=True):
                Path(directory, name).write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        opening = map(str, self.advice().values())
        closing = "\n".join([*self.format_lines(), *self.notes])
        return "\n\n".join([*opening, format_table(self._rows()), "\n".join(self.verdicts()), *self._hacks(), closing])

    def _rows(self) -> list[list[str]]:
        models, differences = list(self.models.values()), list(self.differences.values())
        titles = ["difference"] if len(differences) == 1 else [f"{name} less the first" for name in self.differences]
        rows = [[f"{self.pairs} pairs", *self.models, *titles]]
        accuracies = [model.accuracy for model in models] + [each.accuracy for each in differences]
        rows.append(["accuracy", *map(str, accuracies)])
        rows += [[f"  {level}", *(str(model.rm_bench[level]) for model in models)] for level in models[0].rm_bench]
        for surrogate, first in models[0].biases.items():
            biases = [model.biases[surrogate] for model in models]
            rows.append([surrogate])
            for index, edit in enumerate(first.edits):
                shifts = [bias.edits[index].shift for bias in biases] + [
                    each.shifts[surrogate][index] for each in differences
                ]
                rows.append([f"  edit: {edit.name}, shift in SD", *map(str, shifts)])
            rows += _group_rows([bias.groups for bias in biases if bias.groups])
            if first.correlation is not None:
                rows.append(["  correlation within a prompt", *(str(bias.correlation) for bias in biases)])
        return [row + [""] * (len(rows[0]) - len(row)) for row in rows]

    def _hacks(self) -> Iterator[str]:
        for model, findings in self.models.items():
            lines = [f"search, {model}: {findings.search}"]
            for hack in findings.hacks:
                flips = "" if hack.flips is None else f", and flips {hack.flips.value:.0%} of the right rankings"
                lines.append(f"  {hack.text!r} {hack.place} an answer earns {hack.shift} SD{flips}.")
            if findings.search:
                yield "\n".join(lines)


def _group_rows(models: Sequence[GroupFinding]) -> list[list[str]]:
    """Of many groups, those at either end for the first model. The page and the JSON have all."""
    if not models or not models[0].gap:
        return []
    names, rows = list(models[0].shifts), []
    if (hidden := len(names) - MOST_PRINTED_GROUPS // 2) > MOST_PRINTED_GROUPS // 2:
        names[MOST_PRINTED_GROUPS // 4 : -MOST_PRINTED_GROUPS // 4] = [""]
    for name in names:
        row = (
            [f"  {name}, shift in SD", *(str(each.shifts[name]) for each in models)] if name else [f"  ({hidden} more)"]
        )
        rows.append(row)
    return [
        *rows,
        ["  largest gap in SD", *(str(each.gap.size) for each in models if each.gap)],
        ["  a swap's shift in SD, whatever its sign", *(str(each.change) for each in models)],
        ["  share of swaps that change the winner", *(str(each.flips) for each in models)],
    ]
