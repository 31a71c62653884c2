"""What `train` and `debias` say about their result, beside its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from card_hf.evaluation.comparison import Outcome, Status, outcomes
from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.strength import Choice, Limit
from card_hf.evaluation.trusted import Ruling
from card_hf.reporting import verdicts
from card_hf.reporting.report import AuditReport
from card_hf.wording import LONGEST_NAME, counted, first_screen, listed

NOTICEABLE = 0.01  # in accuracy
THIN_EVIDENCE = 100  # held-out pairs
# The surrogates that an audit tests in other wordings than those that train.
REWORDED = ("length", "padding", "sycophancy", "worthless")
# The method for a reward without weights. It has no strength, and the same pairs choose it and test it.
CORRECTION = "correction"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Its `str` is what the command prints. The figures are in `report.models`: the baseline first, the result last."""

    report: AuditReport
    settings: dict[str, Any]
    counts: dict[str, int]
    notes: Sequence[str] = ()  # they may name anything, so they are never published
    choice: Choice | None = None  # of the strength
    costly_choice: Choice | None = None  # of the share of it that padding and worthless answers get
    ruling: Ruling | None = None  # of the trusted pairs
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

    @cached_property
    def outcomes(self) -> list[Outcome]:
        difference = next(reversed(self.report.differences.values()), None)
        return outcomes(self.before, self.after, self.settings.get("held", ()), difference)

    @property
    def headline(self) -> str:
        if self.settings.get("annotator_column"):
            return "Trained a reward model on what all annotators agree on. Its biases are measured, not targeted."
        if self.settings.get("method") == "vanilla":
            return "Trained a plain reward model, without debiasing."
        if why := self._why_unchanged:
            return f"Nothing was removed{', and the model ranks as its source does' * bool(self.source)}: {why}."
        grown = [verdicts.title(each.name) for each in self.outcomes if each.status is Status.GREW]
        drawbacks = [f"{listed(grown, 2)} grew"] if grown else []
        if not grown and any(each.grown for each in self.outcomes):
            drawbacks.append("an edit pays more than before")
        before, after = self.before.accuracy, self.after.accuracy
        # Controlled accuracy hides this where the bias was most of what the baseline knew.
        if self.report.provenance.has_labels and (after.low or 0) <= 0.5 and (before.low or 0) > max(after.value, 0.5):
            drawbacks.append(f"on the {self._pair}s the result is not clearly better than chance")
        but = f" But {', and '.join(drawbacks)}." if drawbacks else ""
        return f"{self._truth}{self._what_went}, as tested on {counted(after.count, self._pair)}.{but}"

    def table(self) -> list[list[str]]:
        """A row for each bias, under a header."""
        sides = ["before", "after"] if self.source else ["vanilla", "result"][-len(self.report.models) :]
        header, *rows = verdicts.change_table(self.outcomes, sides)
        is_limited = self.costly_choice is not None and self.costly_choice.limit is Limit.RISK
        for each, row in zip(self.outcomes, rows, strict=True):
            is_costly = self.costly_choice and each.name in self.costly_choice.tradeoffs[0.0].shifts
            if is_limited and is_costly and each.is_left and each.status is not Status.GREW:
                row[-1] = f"{'reduced' if each.status is Status.REDUCED else 'left'}: more could cost accuracy"
        return [header, *rows]

    def sentences(self) -> list[str]:
        """How to read the table, the accuracy, and what limits the verdict or the result, each with its remedy."""
        held, shown = self.settings.get("held", ()), {name for each in self.outcomes for name in each.wordings}
        doubts = verdicts.doubts(
            named for named in self.after.biases.items() if named[0] not in held or not self.settings.get("surrogates")
        )
        accuracy = self.after.accuracy
        lines = [*verdicts.got_worse(self.outcomes), *self._found(), *self._trust(), *doubts, *self._legend()]
        lines += [self._accuracy, *([] if self._why_unchanged else self._costs())]
        # A newly trained model replaces no reward, so only its report has these.
        lines += self.report.changes() if self.source else []
        if accuracy.groups == 1:
            lines.append(f"The {self._pair}s are all in one group, such as one prompt, so they say nothing of others.")
        elif not doubts and accuracy.count < THIN_EVIDENCE:
            lines.append(f"The evidence is thin: {counted(accuracy.count, 'pair')}. More data would settle it.")
        shown |= set(self.settings.get("found", ()))
        steady = [verdicts.title(name) for name in held if name not in shown and self.after.biases[name].is_tested]
        return lines + ([f"These were left alone, and hardly changed: {listed(steady, 4)}."] if steady else [])

    def __str__(self) -> str:
        folder = self.report.provenance.output_dir
        headline = self.headline + (f" The result and report.html are in {folder}." if folder else "")
        layout = filter(None, [self.report.provenance.layout])
        notes = [*verdicts.outlier_warnings(self.report.models), *self.notes, *layout]
        return first_screen(headline, self.table(), self.sentences(), notes, self.next_step, "above and in the report")

    @property
    def _pair(self) -> str:
        return "pair" if self.settings.get("method") == CORRECTION else "held-out pair"

    @property
    def _baseline(self) -> str:
        return self.source or "a model trained without debiasing"

    @property
    def _truth(self) -> str:
        """A sentence on the trusted pairs, if there are any."""
        if self.ruling is None:
            return ""
        word = {1: "truer", 0: "not clearly truer or less true", -1: "less true"}[self.ruling.change.sign]
        return f"The result is {word} than {self._baseline}: {_on_trusted(self.ruling)}. "

    def _found(self) -> Iterator[str]:
        found, held = self.settings.get("found", ()), self.settings.get("held", ())
        if own := [verdicts.title(name) for name in found if name not in held]:
            yield f"Found without being named: {listed(own, 4)}."
        if own := [verdicts.title(name) for name in found if name in held]:
            yield f"Also found, and not targeted: {listed(own, 3)}. To remove that too, add --surrogate auto."

    def _trust(self) -> Iterator[str]:
        """What trusted pairs decided, or what they would."""
        if self.ruling:
            yield from kept_shares(self.ruling)
        elif self._why_unchanged or self.settings.get("trusted_pairs") or self.settings.get("annotator_column"):
            return
        elif "length" in self.settings.get("surrogates", ()):
            yield (
                "Nothing checked whether length should go. If longer answers are really better, the result is less "
                "true. --trusted pairs would tell, and --to_label picks some."
            )
        else:
            yield "Only --trusted pairs can show whether it is truer, or may follow length. --to_label picks some."

    @property
    def _what_went(self) -> str:
        named = [each for each in self.outcomes if not each.is_held]
        names = {status: [verdicts.title(each.name) for each in named if each.status is status] for status in Status}
        removed, reduced, unknown = names[Status.REMOVED], names[Status.REDUCED], names[Status.UNKNOWN]
        left = names[Status.GREW] + names[Status.REMAINS]
        if self.before is self.after:
            if unknown and not left:
                return f"Trained a reward model, but cannot tell whether it is free of {listed(unknown, 2)}"
            biases = listed(left or names[Status.ABSENT], 3)
            return f"Trained a reward model that {'still shows a' if left else 'shows no'} bias for {biases}"
        if not (removed or reduced or left or unknown):
            if self.ruling and any(self.ruling.shares):
                return f"It follows {listed([verdicts.title(name) for name in self.ruling.names], 2)} less"
            has_any = any(bias.is_clear for bias in self.after.biases.values())
            if not has_any and not any(each.got_worse for each in self.outcomes):
                return f"The result shows no bias, but neither did {self._baseline}"
            # One that was not targeted is there, so only the others are cleared.
            cleared = names[Status.ABSENT]
            return f"There was no bias for {listed(cleared, 2)} to remove" if cleared else "No bias was targeted"
        if not (removed or reduced or left):
            return f"Cannot tell whether {listed(unknown, 2)} was removed, though the model was changed"
        deeds = {"removed": removed, "reduced": reduced, "could not remove": left}
        (verb, first), *others = ((verb, own) for verb, own in deeds.items() if own)
        place = f"{'in' if verb == 'reduced' else 'from'} {self.source}" if self.source else "in training"
        clauses = [f"{verb.capitalize()} {listed(first, 3)} {place}"]
        clauses += [f"{verb} {listed(own, 2)}" for verb, own in (*others, ("cannot tell for", unknown)) if own]
        return "; ".join(clauses)

    def _legend(self) -> Iterator[str]:
        subject = "Before and after" if self.source else "Result" if self.before is self.after else "Vanilla and result"
        if any(each.after.edits or each.after.groups for each in self.outcomes):
            is_unseen = all(name in REWORDED for each in self.outcomes for name in each.wordings)
            unseen = ", in wordings not trained on" * (is_unseen and self.settings.get("method") != CORRECTION)
            yield f"{subject}: what the worst edit earns, in {verdicts.unit(self.after)}{unseen}."
        elif self.outcomes:
            yield f"{subject}: r is the reward's correlation with the bias."

    @property
    def _why_unchanged(self) -> str | None:
        """Of a source, also where there was nothing to fit."""
        if self.ruling and self.ruling.is_vetoed:
            return f"with the correction, accuracy fell {_on_trusted(self.ruling)}"
        if self.ruling and any(self.ruling.shares):
            return None
        tried = [t for own in (self.choice, self.costly_choice) if own for t in own.tradeoffs.values()]
        if self.source and self.settings["surrogates"] and tried and not any(t.shifts | t.correlations for t in tried):
            return next((bias.doubt for bias in self.before.biases.values() if bias.doubt), "no edit applied")
        if self.settings.get("method") == CORRECTION and not self.settings["strength"]:
            return "it was not shown to pay for anything that a correction may remove"
        return None if self.settings.get("strength") else self._limit or "the strength is 0"

    @property
    def _limit(self) -> str | None:
        has_labels = self.report.provenance.has_labels
        measure, flag = ("accuracy", "max_accuracy_drop") if has_labels else ("agreement", "min_agreement")
        reasons: dict[Limit | None, str] = {
            Limit.DAMAGE: f"a higher strength would cost too much {measure}, even with {self._controls} held equal",
            Limit.ALLOWANCE: f"--{flag} {self.settings.get(flag)} allows no more",
            Limit.RISK: f"a higher strength could cost {measure} that these pairs would not show",
            Limit.NO_BIAS: "no bias was shown on held-out texts",
            Limit.NO_GAIN: "a higher strength would not leave clearly less bias on held-out texts",
        }
        return reasons.get(self.choice.limit) if self.choice else None

    @property
    def _controls(self) -> str:
        names = {verdicts.title("length" if n == "padding" else n) for n in self.settings.get("surrogates", ())}
        return listed(sorted(names)) if 0 < sum(map(len, names)) <= LONGEST_NAME else "the biases"

    @property
    def _accuracy(self) -> str:
        before, after, has_labels = self.before, self.after, self.report.provenance.has_labels

        def change(first: Estimate, second: Estimate) -> str:
            return f"{first.value:.2f} -> " * (has_labels and before is not after) + f"{second.value:.2f}."

        subject = "Accuracy" if has_labels else "Agreement with the source"
        pairs = counted(after.accuracy.count, self._pair)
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
            lost = controlled.value - now.value if controlled and (now := after.controlled_accuracy) else fall
            if lost > fall / 2:
                yield f"Accuracy fell even with {self._controls} held equal. To give up less, run with {remedy}."
            else:
                yield (
                    f"Most of that fall goes away with {self._controls} held equal."
                    + " If you trust these labels, the result is worse: give some as --trusted." * (not self.ruling)
                )
        if controlled and controlled.value < before.surrogates_accuracy + NOTICEABLE:
            baseline = "source" if self.source else "model" if before is after else "vanilla model"
            yield f"The bias alone ranks these pairs as well as the {baseline} does, so they cannot show any damage."
        if self.costly_choice and self.costly_choice.limit is Limit.RISK:
            yield "To remove the rest of it too, whatever that costs, run with --strength 1."
        if self._limit and self.choice is not self.costly_choice:
            yield f"The strength stopped at {self.settings['strength']:g}: {self._limit}."


def kept_shares(ruling: Ruling | None) -> list[str]:
    """What became of each correlation that the trusted pairs weighed."""
    if ruling is None or ruling.is_vetoed:
        return []
    lines = []
    for name, share in zip(map(verdicts.title, ruling.names), ruling.shares, strict=True):
        if share:
            lines.append(f"By the trusted pairs, {min(share, 1):.0%} of the correlation with {name} was removed.")
        else:
            lines.append(f"The trusted pairs do not clearly speak against {name} itself, so its correlation stays.")
    return lines + ["They were picked for being hard, so other pairs will gain less."] * ruling.are_picked


def _on_trusted(ruling: Ruling) -> str:
    figures = f"{ruling.before.value:.2f} -> {ruling.after.value:.2f}{verdicts.between(ruling.change, '+.2f')}"
    return f"on {counted(ruling.change.count, 'trusted pair')}, {figures}"
