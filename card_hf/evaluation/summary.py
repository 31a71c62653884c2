"""What `train` and `debias` say about their result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from card_hf.evaluation.findings import Findings
from card_hf.evaluation.metrics import Metrics
from card_hf.evaluation.outcomes import Outcome, Status, doubts, outlier_warnings
from card_hf.evaluation.strength import Tradeoff, choose_strength
from card_hf.wording import counted, first_screen, listed, shortened

SHOWN_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
THIN_EVIDENCE = 100  # held-out pairs
LEGEND = "Before and after: what the worst edit earns, in standard deviations, in wordings that were not trained on."


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Its `str` is what the command prints. `findings` are the report's own."""

    settings: dict[str, Any]
    counts: dict[str, int]
    notes: list[str]
    findings: dict[str, Findings]  # by model: "vanilla" or the "source" of `debias`, and then the result
    labels: Mapping[str, str] = field(default_factory=dict)  # what to call a model, where that is not its key
    dependence: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by model, its `latent_dependence`
    source: str | None = None  # the name of the model that `debias` started from
    tradeoffs: dict[float, Tradeoff] = field(default_factory=dict)  # by strength, on the wordings that train
    allowance: float = 1.0
    has_labels: bool = True
    was_chosen: bool = False  # the strength
    annotators: Any = None  # an `AnnotatorSummary`, after training on annotators
    latents: Any = None  # a `LatentCheck`, for the paper's recipe
    caveat: str | None = None  # why none of it can be trusted
    layout: str | None = None
    folder: str | None = None
    next_step: Sequence[str] = ()  # lines that end in a command

    @property
    def outcomes(self) -> list[Outcome]:
        """The worst first."""
        before, after = self._sides
        found = (Outcome(name, before.biases[name], bias) for name, bias in after.biases.items())
        return sorted(found, key=lambda outcome: list(Status).index(outcome.status))

    @property
    def removed_bias(self) -> bool:
        return self._is_changed and any(outcome.status is Status.REMOVED for outcome in self.outcomes)

    @property
    def headline(self) -> str:
        if "annotator_column" in self.settings:
            return "Trained a reward model on what all annotators agree on. Its biases are measured, not targeted."
        if self.settings["method"] == "vanilla":
            return "Trained a plain reward model, without debiasing."
        if not self._is_changed:
            return f"Nothing was removed{', and the model ranks as its source does' * bool(self.source)}: {self._why}."
        names = {status: [shortened(o.name) for o in self.outcomes if o.status is status] for status in Status}
        removed, left = names[Status.REMOVED], names[Status.GREW] + names[Status.REMAINS]
        place = f"from {self.source}" if self.source else "in training"
        if removed:
            total = len(removed + left + names[Status.UNKNOWN])
            what = listed(removed) if len(removed) == total <= 3 else f"{len(removed)} of {total} biases"
            return f"Removed {what} {place}."
        if left:
            return f"Could not remove {listed(left, 2)} {place}."
        if names[Status.UNKNOWN]:
            return f"Cannot tell whether {listed(names[Status.UNKNOWN], 2)} went. The model was changed all the same."
        return f"The result shows no bias, but neither did {self.source or 'a model trained without debiasing'}."

    @property
    def validation(self) -> dict[str, Metrics]:
        """By model, the result first: the findings without their intervals."""
        return {name: Metrics.of(own, self.dependence.get(name, {})) for name, own in reversed(self.findings.items())}

    @property
    def tried_strengths(self) -> dict[float, Metrics]:
        shown = {*SHOWN_STRENGTHS, self.settings.get("strength")}
        return {value: each.metrics for value, each in self.tradeoffs.items() if value in shown and each.metrics}

    def advice(self) -> list[str]:
        """What limits the verdict or the result, each with its remedy."""
        after = self._sides[1]
        lines = [f"Cannot tell for {listed(names, 3)}: {why}." for why, names in doubts(after.biases).items()]
        lines += filter(None, [self.caveat])
        if not lines and after.accuracy.count < THIN_EVIDENCE:
            lines.append(f"The evidence is thin: {counted(after.accuracy.count, 'pair')}. More data would settle it.")
        if self.source and self.was_chosen and choose_strength(self.tradeoffs, 1.0) > self.settings["strength"]:
            lines.append(f"The strength stopped at {self.settings['strength']:g}, as {self._flag} allows no more.")
        return lines

    def biases(self) -> list[list[str]]:
        """The table of the first screen, under its header row."""
        sides = ["before", "after"] if self.source else ["vanilla", "result"]
        return [["bias", *sides, "rankings reversed", "verdict"], *(outcome.row() for outcome in self.outcomes)]

    def figures(self) -> list[list[str]]:
        """The accuracies and correlations as rows of text, under a header row."""
        models = list(self.validation.values())
        rows = [
            ["held-out pairs", *(self.labels.get(name, name) for name in self.validation)],
            [self._measure, *(_number(metrics.accuracy) for metrics in models)],
            [f"worst-group {self._measure}", *(_number(metrics.worst_group_accuracy) for metrics in models)],
        ]
        for name, first in models[0].surrogates.items():
            figures = [metrics.surrogates[name] for metrics in models]
            rows.append([name, *[""] * len(models)])
            for group, size in first.groups.items():
                accuracies = (_number(figure.groups[group].accuracy) for figure in figures)
                rows.append([f"  {self._measure}, {group} ({counted(size.pairs, 'pair')})", *accuracies])
            rows.append(["  reward's correlation with it", *(_number(f.reward_correlation) for f in figures)])
            subject = "reward" if self.source else "z_c"
            rows.append([f"  {subject}'s dependence on it (HSIC)", *(_number(f.latent_dependence) for f in figures)])
        return rows

    def trade(self) -> list[list[str]]:
        """What each strength did to the texts that chose it, under a header row. Empty if only one was tried."""
        if len(self.tradeoffs) < 2:
            return []
        first, chosen = next(iter(self.tradeoffs.values())), self.settings["strength"]
        names = [f"shift by {name}" for name in first.shifts] + [f"correlation with {n}" for n in first.correlations]
        rows = [["strength", self._measure, *names]]
        for strength in self.tried_strengths:
            found = self.tradeoffs[strength]
            figures = (found.accuracy, *found.shifts.values(), *found.correlations.values())
            rows.append([f"{strength:g}{' (chosen)' * (strength == chosen)}", *map(_number, figures)])
        return rows

    def for_config(self) -> dict[str, Any]:
        """What the model stores for its card."""
        tables = {"biases": self.biases(), "figures": self.figures(), "trade": self.trade()}
        texts = {"headline": self.headline, "notes": [*self.advice(), *self.notes]}
        return {"settings": self.settings, "counts": self.counts, **tables, **texts}

    def __str__(self) -> str:
        headline = self.headline + (f" The result and report.html are in {self.folder}." if self.folder else "")
        legend = LEGEND if self.source else LEGEND.replace("Before and after", "Vanilla is not debiased. Figures")
        sentences = [*[legend] * bool(self.outcomes), self._accuracy, *self.advice()]
        return first_screen(
            headline,
            self.biases(),
            sentences,
            [*outlier_warnings(self.findings, self.labels), *self.notes, *filter(None, [self.layout])],
            self.next_step,
        )

    @property
    def _sides(self) -> tuple[Findings, Findings]:
        findings = list(self.findings.values())
        return findings[0], findings[-1]

    @property
    def _is_changed(self) -> bool:
        return bool(self.settings.get("strength")) and not self._has_nothing_to_fit

    @property
    def _has_nothing_to_fit(self) -> bool:
        return bool(self.tradeoffs) and not any(each.shifts | each.correlations for each in self.tradeoffs.values())

    @property
    def _measure(self) -> str:
        return "accuracy" if self.has_labels else "agreement"

    @property
    def _accuracy(self) -> str:
        before, after = (side.accuracy for side in self._sides)
        pairs = counted(after.count, "held-out pair")
        if not self.has_labels:
            return f"It ranks {after.value:.0%} of {pairs} as the source does."
        return f"Accuracy on {pairs}: {f'{before.value:.2f} -> ' * (len(self.findings) > 1)}{after.value:.2f}."

    @property
    def _flag(self) -> str:
        if self.has_labels:
            return f"--max_accuracy_drop {self.allowance:.3g}"
        return f"--min_agreement {max(1 - self.allowance, 0):.3g}"

    @property
    def _why(self) -> str:
        """Why the strength is 0."""
        source = self.tradeoffs.get(0.0)
        if self._has_nothing_to_fit:
            return next(iter(doubts(self._sides[0].biases)), "no edit applied")
        if not self.was_chosen or source is None:
            return "the strength is 0"
        if not source.pairs:
            return "no held-out pair can show what a correction would cost"
        if choose_strength(self.tradeoffs, 1.0) == 0:
            return "no strength leaves clearly less bias on held-out texts"
        return f"no strength that lowers the bias is safely within {self._flag}"


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
