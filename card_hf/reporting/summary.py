"""What `train` and `debias` say about their result, beside its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from card_hf.evaluation.comparison import Outcome, Status, outcomes
from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.strength import Choice, Limit
from card_hf.reporting import verdicts
from card_hf.reporting.report import AuditReport
from card_hf.wording import LONGEST_NAME, counted, first_screen, listed, shortened

NOTICEABLE = 0.01  # in accuracy
THIN_EVIDENCE = 100  # held-out pairs
LEGEND = "what the worst edit earns, in standard deviations, in wordings that were not trained on."


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Its `str` is what the command prints. The figures are in `report.models`: the baseline first, the result last."""

    report: AuditReport
    settings: dict[str, Any]
    counts: dict[str, int]
    notes: Sequence[str] = ()  # they may name anything, so they are never published
    choice: Choice | None = None  # of the strength
    source: str | None = None  # the name of the model that `debias` started from
    dependence: Mapping[str, float] = field(default_factory=dict)  # by surrogate: its HSIC with the result's z_c
    details: Any = None  # what one way of training found besides, such as what the annotators share
    next_step: Sequence[str] = ()  # lines that end in a command

    @property
    def before(self) -> Findings:
        """The same as `after` where there is no baseline."""
        return next(iter(self.report.models.values()))

    @property
    def after(self) -> Findings:
        return next(reversed(self.report.models.values()))

    @property
    def outcomes(self) -> list[Outcome]:
        return outcomes(self.before, self.after, self.settings.get("held", ()))

    @property
    def headline(self) -> str:
        if self.settings.get("annotator_column"):
            return "Trained a reward model on what all annotators agree on. Its biases are measured, not targeted."
        if self.settings.get("method") == "vanilla":
            return "Trained a plain reward model, without debiasing."
        if why := self._why_unchanged:
            return f"Nothing was removed{', and the model ranks as its source does' * bool(self.source)}: {why}."
        grown = [shortened(each.name) for each in self.outcomes if each.is_held and each.status is Status.GREW]
        drawbacks = [f"{listed(grown, 2)} grew"] if grown else []
        before, after = self.before.accuracy, self.after.accuracy
        # Controlled accuracy hides this where the bias was most of what the baseline knew.
        if self.report.provenance.has_labels and (after.low or 0) <= 0.5 and (before.low or 0) > max(after.value, 0.5):
            drawbacks.append("on the held-out pairs the result is not clearly better than chance")
        return self._what_went + (f" But {', and '.join(drawbacks)}." if drawbacks else "")

    def table(self) -> list[list[str]]:
        """A row for each bias, under a header."""
        sides = ["before", "after"] if self.source else ["vanilla", "result"][-len(self.report.models) :]
        return verdicts.change_table(self.outcomes, sides)

    def sentences(self) -> list[str]:
        """How to read the table, the accuracy, and what limits the verdict or the result, each with its remedy."""
        subject = "Before and after" if self.source else "Result" if self.before is self.after else "Vanilla and result"
        held, shown = self.settings.get("held", ()), {each.name for each in self.outcomes}
        doubts = verdicts.doubts(named for named in self.after.biases.items() if named[0] not in held)
        accuracy = self.after.accuracy
        lines = [*[f"{subject}: {LEGEND}"] * bool(shown), self._accuracy, *doubts]
        if accuracy.groups == 1:
            lines.append("The held-out pairs are all in one group, such as one prompt, so they say nothing of others.")
        elif not doubts and accuracy.count < THIN_EVIDENCE:
            lines.append(f"The evidence is thin: {counted(accuracy.count, 'pair')}. More data would settle it.")
        lines += [] if self._why_unchanged else self._costs()
        steady = [shortened(name) for name in held if name not in shown and self.after.biases[name].is_tested]
        return lines + ([f"These biases were not named, and did not change: {listed(steady, 4)}."] if steady else [])

    def __str__(self) -> str:
        folder = self.report.provenance.output_dir
        headline = self.headline + (f" The result and report.html are in {folder}." if folder else "")
        layout = filter(None, [self.report.provenance.layout])
        notes = [*verdicts.outlier_warnings(self.report.models), *self.notes, *layout]
        return first_screen(headline, self.table(), self.sentences(), notes, self.next_step, "above and in the report")

    @property
    def _what_went(self) -> str:
        named = [each for each in self.outcomes if not each.is_held]
        names = {status: [shortened(each.name) for each in named if each.status is status] for status in Status}
        removed, unknown = names[Status.REMOVED], names[Status.UNKNOWN]
        left = names[Status.GREW] + names[Status.REMAINS]
        place = f"from {self.source}" if self.source else "in training"
        if self.before is self.after:
            if unknown and not left:
                return f"Trained a reward model, but cannot tell whether it is free of {listed(unknown, 2)}."
            biases = listed(left or names[Status.ABSENT], 3)
            return f"Trained a reward model that {'still shows a' if left else 'shows no'} bias for {biases}."
        if removed:
            is_all = len(removed) <= 3 and not (left or unknown)
            return f"Removed {listed(removed) if is_all else f'{len(removed)} of {len(named)} biases'} {place}."
        if left:
            return f"Could not remove {listed(left, 2)} {place}."
        if unknown:
            return f"Cannot tell whether {listed(unknown, 2)} was removed. The model was changed all the same."
        return f"The result shows no bias, but neither did {self.source or 'a model trained without debiasing'}."

    @property
    def _why_unchanged(self) -> str | None:
        """Of a source, also where there was nothing to fit."""
        if self.source and self.choice and not any(t.shifts | t.correlations for t in self.choice.tradeoffs.values()):
            return verdicts.reason(next((b.doubt for b in self.before.biases.values() if b.doubt), "no edit applied"))
        return None if self.settings.get("strength") else self._limit or "the strength is 0"

    @property
    def _limit(self) -> str | None:
        has_labels = self.report.provenance.has_labels
        measure, flag = ("accuracy", "max_accuracy_drop") if has_labels else ("agreement", "min_agreement")
        reasons: dict[Limit | None, str] = {
            Limit.DAMAGE: f"a higher strength would cost too much {measure}, even with {self._controls} held equal",
            Limit.ALLOWANCE: f"--{flag} {self.settings.get(flag)} allows no more",
            Limit.NO_BIAS: "it shows no bias on held-out texts",
            Limit.NO_GAIN: "a higher strength would not leave clearly less bias on held-out texts",
        }
        return reasons.get(self.choice.limit) if self.choice else None

    @property
    def _controls(self) -> str:
        names = {"length" if name == "padding" else name for name in self.settings.get("surrogates", ())}
        return listed(sorted(names)) if 0 < sum(map(len, names)) <= LONGEST_NAME else "the biases"

    @property
    def _accuracy(self) -> str:
        before, after, has_labels = self.before, self.after, self.report.provenance.has_labels

        def change(first: Estimate, second: Estimate) -> str:
            return f"{first.value:.2f} -> " * (has_labels and before is not after) + f"{second.value:.2f}."

        subject = "Accuracy" if has_labels else "Agreement with the source"
        pairs = counted(after.accuracy.count, "held-out pair")
        text = f"{subject} on {pairs}: {change(before.accuracy, after.accuracy)}"
        if (first := before.controlled_accuracy) and (second := after.controlled_accuracy):
            text += f" With {self._controls} held equal: {change(first, second)}"
        return text

    def _costs(self) -> Iterator[str]:
        before, after, controlled = self.before, self.after, self.before.controlled_accuracy
        fall = before.accuracy.value - after.accuracy.value
        # One pair that changes sides is no fall.
        if self.report.provenance.has_labels and fall > max(NOTICEABLE, 1.5 / max(after.accuracy.count, 1)):
            remedy = "--max_accuracy_drop 0.02" if self.source else "a lower --strength"
            remedy = "--surrogate padding in place of length" if "length" in self.settings["surrogates"] else remedy
            cause = "the labels share the bias"
            if controlled and (now := after.controlled_accuracy) and controlled.value - now.value > fall / 2:
                cause = "some quality went with the bias"
                cause += ", or the source was trained on these pairs" if self.source else ""
            yield f"Accuracy fell because {cause}. If the bias is real quality, run with {remedy}."
        if controlled and controlled.value < before.surrogates_accuracy + NOTICEABLE:
            baseline = "source" if self.source else "model" if before is after else "vanilla model"
            yield f"The bias alone ranks these pairs as well as the {baseline} does, so they cannot show any damage."
        if self._limit:
            yield f"The strength stopped at {self.settings['strength']:g}: {self._limit}."
