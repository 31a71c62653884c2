"""What `train` and `debias` say about their result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.metrics import Metrics
from card_hf.evaluation.strength import SMALLEST_BIAS, Tradeoff, choose_strength
from card_hf.reporting.outcomes import Outcome, Status, doubts, outlier_warnings
from card_hf.wording import LONGEST_NAME, counted, first_screen, listed, shortened

SHOWN_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
NOTICEABLE = 0.01  # in accuracy
AT_CHANCE = "on the held-out pairs the result is not clearly better than chance"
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
    allowance: float = math.inf  # for the plain loss, if the user set one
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
        """The worst first. A bias that was to be held is there only if it moved."""
        (before, after), held = self._sides, self.settings.get("held", ())
        every = (Outcome(name, before.biases[name], bias, name in held) for name, bias in after.biases.items())
        found = (outcome for outcome in every if outcome.has_moved or not outcome.is_held)
        return sorted(
            found, key=lambda each: (each.is_held and each.status is not Status.GREW, list(Status).index(each.status))
        )

    @property
    def removed_bias(self) -> bool:
        return self._is_changed and any(each.status is Status.REMOVED and not each.is_held for each in self.outcomes)

    @property
    def headline(self) -> str:
        if "annotator_column" in self.settings:
            return "Trained a reward model on what all annotators agree on. Its biases are measured, not targeted."
        if self.settings["method"] == "vanilla":
            return "Trained a plain reward model, without debiasing."
        if not self._is_changed:
            return f"Nothing was removed{', and the model ranks as its source does' * bool(self.source)}: {self._why}."
        grown = [shortened(each.name) for each in self.outcomes if each.is_held and each.status is Status.GREW]
        drawbacks = ([f"{listed(grown, 2)} grew"] if grown else []) + [AT_CHANCE] * self._fell_to_chance
        return self._what_went + (f" But {', and '.join(drawbacks)}." if drawbacks else "")

    @property
    def _fell_to_chance(self) -> bool:
        """Controlled accuracy hides this where the bias was most of what the source knew."""
        before, after = (each.accuracy for each in self._sides)
        return self.has_labels and (after.low or 0) <= 0.5 and after.value < (before.low or 0) > 0.5

    @property
    def _what_went(self) -> str:
        named = [each for each in self.outcomes if not each.is_held]
        names = {status: [shortened(each.name) for each in named if each.status is status] for status in Status}
        removed, left = names[Status.REMOVED], names[Status.GREW] + names[Status.REMAINS]
        place = f"from {self.source}" if self.source else "in training"
        if self._stands_alone and not names[Status.UNKNOWN]:
            biases = listed(left or names[Status.ABSENT], 3)
            return f"Trained a reward model that {'still shows a' if left else 'shows no'} bias for {biases}."
        if removed:
            total = len(removed + left + names[Status.UNKNOWN])
            what = listed(removed) if len(removed) == total <= 3 else f"{len(removed)} of {len(named)} biases"
            return f"Removed {what} {place}."
        if left:
            return f"Could not remove {listed(left, 2)} {place}."
        if names[Status.UNKNOWN] and self._stands_alone:
            return f"Trained a reward model, but cannot tell whether it is free of {listed(names[Status.UNKNOWN], 2)}."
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
        (before, after), held = self._sides, self.settings.get("held", ())
        named = {name: bias for name, bias in after.biases.items() if name not in held}
        lines = [f"Cannot tell for {listed(names, 3)}: {why}." for why, names in doubts(named).items()]
        lines += filter(None, [self.caveat])
        if not lines and after.accuracy.count < THIN_EVIDENCE:
            lines.append(f"The evidence is thin: {counted(after.accuracy.count, 'pair')}. More data would settle it.")
        if not self._is_changed:
            return lines
        # One pair that changes sides is no fall.
        noticeable = max(NOTICEABLE, 1.5 / max(after.accuracy.count, 1))
        if self.has_labels and after.accuracy.value < before.accuracy.value - noticeable:
            lines.append(self._why_accuracy_fell)
        if before.controlled_accuracy and before.controlled_accuracy.value < before.surrogates_accuracy + NOTICEABLE:
            lines.append(f"The {self._baseline} knows little beyond the bias, so these pairs cannot show any damage.")
        if self.was_chosen and self.settings["strength"] < 1:
            lines.append(f"The strength stopped at {self.settings['strength']:g}: {self._limit}.")
        return lines

    def biases(self) -> list[list[str]]:
        """The table of the first screen, under its header row."""
        if self._stands_alone:
            return [["bias", "result", "rankings reversed", "verdict"], *(each.lone_row() for each in self.outcomes)]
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
        rows = [["strength", self._measure, "with the biases held equal", *names]]
        for strength in self.tried_strengths:
            found = self.tradeoffs[strength]
            figures = (found.accuracy, found.controlled_accuracy, *found.shifts.values(), *found.correlations.values())
            rows.append([f"{strength:g}{' (chosen)' * (strength == chosen)}", *map(_number, figures)])
        return rows

    def for_config(self) -> dict[str, Any]:
        """What the model stores for its card."""
        tables = {"biases": self.biases(), "figures": self.figures(), "trade": self.trade()}
        texts = {"headline": self.headline, "notes": [*self.advice(), *self.notes]}
        return {"settings": self.settings, "counts": self.counts, **tables, **texts}

    def __str__(self) -> str:
        headline = self.headline + (f" The result and report.html are in {self.folder}." if self.folder else "")
        subject = "Result" if self._stands_alone else "Vanilla is not debiased. Figures"
        legend = LEGEND if self.source else LEGEND.replace("Before and after", subject)
        moved = {outcome.name for outcome in self.outcomes}
        steady = [
            name
            for name in self.settings.get("held", ())
            if name not in moved and self._sides[1].biases[name].is_tested
        ]
        sentences = [*[legend] * bool(self.outcomes), self._accuracy, *self.advice()]
        sentences += [f"Not named, and as they were: {listed(list(map(shortened, steady)), 4)}."] if steady else []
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
    def _stands_alone(self) -> bool:
        """Whether there is no baseline to compare the result with."""
        return len(self.findings) == 1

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
        before, after = self._sides
        pairs = counted(after.accuracy.count, "held-out pair")

        def change(first: Estimate, second: Estimate) -> str:
            return f"{first.value:.2f} -> " * (self.has_labels and before is not after) + f"{second.value:.2f}."

        subject = "Accuracy" if self.has_labels else "Agreement with the source"
        text = f"{subject} on {pairs}: {change(before.accuracy, after.accuracy)}"
        if before.controlled_accuracy is None or after.controlled_accuracy is None:
            return text
        return (
            f"{text} With {self._controls} held equal: {change(before.controlled_accuracy, after.controlled_accuracy)}"
        )

    @property
    def _controls(self) -> str:
        names = {"length" if name == "padding" else name for name in self.settings.get("surrogates", ())}
        return listed(sorted(names)) if 0 < sum(map(len, names)) <= LONGEST_NAME else "the biases"

    @property
    def _baseline(self) -> str:
        return "source" if self.source else "model" if self._stands_alone else "vanilla model"

    @property
    def _why_accuracy_fell(self) -> str:
        before, after = self._sides
        remedy = "--max_accuracy_drop 0.02" if self.source else "a lower --strength"
        remedy = "--surrogate padding in place of length" if "length" in self.settings["surrogates"] else remedy
        cause = "the labels share the bias"
        if before.controlled_accuracy and after.controlled_accuracy:
            harm = before.controlled_accuracy.value - after.controlled_accuracy.value
            if 2 * harm > before.accuracy.value - after.accuracy.value:
                cause = "some quality went with the bias" + ", or the source knew these pairs" * bool(self.source)
        return f"Accuracy fell because {cause}. If the bias is real quality, run with {remedy}."

    @property
    def _limit(self) -> str:
        """What kept the strength down."""
        if choose_strength(self.tradeoffs, self.allowance) > self.settings["strength"]:
            return "more would not leave clearly less bias on held-out texts"
        if choose_strength(self.tradeoffs) == choose_strength(self.tradeoffs, self.allowance):
            return f"more would cost too much {self._measure} with {self._controls} held equal"
        flag = f"--max_accuracy_drop {self.allowance:.3g}"
        return f"{flag if self.has_labels else f'--min_agreement {1 - self.allowance:.3g}'} allows no more"

    @property
    def _why(self) -> str:
        """Why the strength is 0."""
        source = self.tradeoffs.get(0.0)
        if self._has_nothing_to_fit:
            return next(iter(doubts(self._sides[0].biases)), "no edit applied")
        if not self.was_chosen or source is None:
            return "the strength is 0"
        if source.total_bias < SMALLEST_BIAS:
            return "it shows no bias on held-out texts"
        return self._limit


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
