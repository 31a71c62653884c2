"""What a training run reports."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from card_hf.training.metrics import Metrics

if TYPE_CHECKING:
    from card_hf.annotators.summary import AnnotatorSummary
    from card_hf.training.latent_checks import LatentCheck


@dataclass(frozen=True)
class TrainingSummary:
    """Its `str` is the table that `card-hf train` prints."""

    settings: dict[str, Any]
    counts: dict[str, int]
    validation: dict[str, Metrics]  # by method: the one trained, and "vanilla" or the "source" of `debias`
    tried_strengths: dict[float, Metrics]
    notes: list[str]
    annotators: "AnnotatorSummary | None" = None
    caveat: str | None = None  # why none of it can be trusted
    layout: str | None = None
    latents: "LatentCheck | None" = None  # for the paper's recipe

    title: ClassVar[str] = "validation"
    dependence_label: ClassVar[str] = "z_c's dependence on it (HSIC)"

    def figures(self) -> list[list[str]]:
        """The validation figures as rows of text, under a header row."""
        methods = list(self.validation.values())
        rows = [
            [self.title, *self.validation],
            ["accuracy", *(_number(metrics.accuracy) for metrics in methods)],
            ["worst-group accuracy", *(_number(metrics.worst_group_accuracy) for metrics in methods)],
        ]
        for name, first in methods[0].surrogates.items():
            figures = [metrics.surrogates[name] for metrics in methods]
            rows.append([name, *[""] * len(methods)])
            for group, size in first.groups.items():
                accuracies = (_number(figure.groups[group].accuracy) for figure in figures)
                rows.append([f"  accuracy, {group} ({size.pairs} pair{'s' * (size.pairs != 1)})", *accuracies])
            rows.append(["  reward's correlation with it", *(_number(f.reward_correlation) for f in figures)])
            rows.append([f"  {self.dependence_label}", *(_number(f.latent_dependence) for f in figures)])
        return rows

    def trade(self) -> list[list[str]]:
        """Accuracy beside bias at each strength, as rows of text under a header row. Empty if only one was tried."""
        if len(self.tried_strengths) < 2:
            return []
        names = self.settings["surrogates"]
        rows = [["strength", "accuracy", "worst group", *(f"correlation with {name}" for name in names)]]
        for strength, metrics in self.tried_strengths.items():
            label = f"{strength:g} (chosen)" if strength == self.settings["strength"] else f"{strength:g}"
            correlations = (metrics.surrogates[name].reward_correlation for name in names)
            rows.append([label, *map(_number, (metrics.accuracy, metrics.worst_group_accuracy, *correlations))])
        return rows

    def for_config(self) -> dict[str, Any]:
        """What the model stores for its card."""
        tables = {"figures": self.figures(), "trade": self.trade()}
        return {
            "settings": self.settings,
            "counts": self.counts,
            **tables,
            "notes": [*filter(None, [self.caveat]), *self.notes],
        }

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.items())
        tables = [format_table(rows) for rows in (self.figures(), self.trade()) if rows]
        return "\n\n".join(filter(None, [self.caveat, counts, *tables, self.layout, *self.notes]))


def format_table(rows: list[list[str]]) -> str:
    """Labels on the left, figures aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for label, *cells in rows)
    return "\n".join(line.rstrip() for line in lines)


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
