"""An audit's findings as a table, as JSON and as a page."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from card_hf.auditing.findings import SMALLEST_SHIFT, ModelFindings
from card_hf.auditing.intervals import ERROR_RATE, Estimate
from card_hf.training.summary import format_table

TEMPLATE = Path(__file__).with_name("report.html.jinja")
FILE_NAMES = ("report.json", "report.html")


@dataclass(frozen=True)
class AuditReport:
    """Its `str` is what `card-hf audit` prints. `models[name].biases[surrogate]` has each verdict and its figures."""

    pairs: int
    skew: dict[str, Estimate | None]  # by surrogate: how often the chosen side has more, where the sides differ
    models: dict[str, ModelFindings]
    notes: list[str]
    input_formats: dict[str, str] = field(default_factory=dict)  # by model: how it read a text

    def format_lines(self) -> list[str]:
        return [f"{model} reads {how}." for model, how in self.input_formats.items()]

    def verdicts(self) -> list[str]:
        return [
            f"{surrogate}, {model}: {findings.biases[surrogate].verdict}"
            for surrogate in self.skew
            for model, findings in self.models.items()
        ]

    def above(self, threshold: float) -> list[str]:
        """The models and surrogates whose largest shift, or correlation where there is no edit, exceeds it."""
        return [
            f"{surrogate} in {model} ({bias.size:.2f})"
            for model, findings in self.models.items()
            for surrogate, bias in findings.biases.items()
            if bias.size is not None and bias.size > threshold
        ]

    def to_dict(self) -> dict[str, Any]:
        content: dict[str, Any] = {"error_rate": ERROR_RATE, "smallest_shift": SMALLEST_SHIFT} | asdict(self)
        for model, findings in self.models.items():
            for surrogate, bias in findings.biases.items():
                content["models"][model]["biases"][surrogate] |= {"flagged": bias.is_flagged, "verdict": bias.verdict}
        return content

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json, and report.html, which needs no other file. Both quote texts from the data."""
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
        page = template.render(report=self, error_rate=ERROR_RATE, smallest_shift=SMALLEST_SHIFT)
        Path(directory).mkdir(parents=True, exist_ok=True)
        for name, text in zip(FILE_NAMES, (json.dumps(self.to_dict(), indent=1), page), strict=True):
            Path(directory, name).write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        models = list(self.models.values())
        rows = [[f"{self.pairs} pairs", *self.models], ["accuracy", *(str(model.accuracy) for model in models)]]
        rows += [[f"  {level}", *(str(model.rm_bench[level]) for model in models)] for level in models[0].rm_bench]
        for surrogate, first in models[0].biases.items():
            biases = [model.biases[surrogate] for model in models]
            rows.append([surrogate, *[""] * len(models)])
            for index, edit in enumerate(first.edits):
                rows.append([f"  edit: {edit.name}, shift in SD", *(str(bias.edits[index].shift) for bias in biases)])
            if first.correlation is not None:
                rows.append(["  correlation within a prompt", *(str(bias.correlation) for bias in biases)])
        return "\n\n".join([format_table(rows), "\n".join(self.verdicts()), *self.format_lines(), *self.notes])
