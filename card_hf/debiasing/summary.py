"""What `debias` reports: first whether anything was removed and at what cost, then the figures behind that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from card_hf.debiasing.corpus import VALIDATION, DebiasCorpus
from card_hf.debiasing.fitting import Repair
from card_hf.debiasing.selection import SMALLEST_BIAS, Tradeoff, allowance_for, choose_strength
from card_hf.options.stages import StrengthSettings
from card_hf.training.metrics import measure
from card_hf.training.summary import TrainingSummary, format_table

SHOWN_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
FOR_TUNING = ("seed", "learning_rate", "per_device_train_batch_size")
THIN_EVIDENCE = 300  # held-out pairs
# A bias stays if this share of the source's does, and it is not small in itself.
LASTING_SHARE, SMALL_BIAS = 0.3, 0.1


@dataclass(frozen=True, kw_only=True)
class DebiasSummary(TrainingSummary):
    """Its `str` is what `card-hf debias` prints. `validation` measures the held-out pairs as they are."""

    tradeoffs: dict[float, Tradeoff] = field(default_factory=dict)  # by strength; 0 is the source
    allowance: float
    has_labels: bool
    was_chosen: bool

    title = "held-out pairs as they are"
    dependence_label = "reward's dependence on it (HSIC)"

    @property
    def removed_bias(self) -> bool:
        return self.caveat is None and self._result.improves_on(self.tradeoffs[0.0])

    @property
    def headline(self) -> str:
        source, result, strength = self.tradeoffs[0.0], self._result, self.settings["strength"]
        if strength == 0:
            return f"Nothing was removed, and the model ranks as its source does: {self._why_nothing()}."
        if self.caveat is not None:
            return f"{self.caveat} The model was changed at strength {strength:g}."
        changes = ", ".join(
            f"{name} from {source.bias(name):.2f} to {result.bias(name):.2f}"
            for name in source.shifts | source.correlations
        )
        cost = f"Accuracy went from {source.accuracy:.3f} to {result.accuracy:.3f}"
        if not self.has_labels:
            cost = f"It agrees with the source on {result.accuracy:.1%} of the pairs"
        cost += ", which is worse than the allowance." if result.loss > self.allowance + 1e-9 else "."
        if not self.removed_bias:
            return f"No better than the source: at strength {strength:g} the held-out bias went for {changes}. {cost}"
        return f"At strength {strength:g} the held-out bias fell: {changes}. {cost}"

    def advice(self) -> list[str]:
        source, result, strongest = self.tradeoffs[0.0], self._result, self.tradeoffs[max(self.tradeoffs)]
        lines = []
        if result.pairs < THIN_EVIDENCE:
            caution = " The default strength is the lower for it." if self.was_chosen else ""
            lines.append(f"The evidence is thin: {result.pairs} held-out pairs.{caution} More texts would settle it.")
        if self.was_chosen and (offer := self._larger_allowance()):
            lines.append(offer)
        for name in source.shifts.keys() & source.correlations.keys():
            if result.shifts[name] > max(LASTING_SHARE * source.shifts[name], SMALL_BIAS):
                lines.append(f"The edits of {name} still earn reward. --surrogate padding puts them first.")
        for name in source.shifts | source.correlations if self.settings["tune"] == "head" else ():
            limit = max(LASTING_SHARE * source.bias(name), SMALL_BIAS)
            if strongest.bias(name) > limit:
                lines.append(f"The last layer alone cannot remove {name}, even at full strength. Try --tune lora.")
            elif result.bias(name) > limit and self.was_chosen:
                lines.append(
                    f"The last layer alone cannot remove {name} within the allowance. --tune lora may do more."
                )
        return lines

    def trade(self) -> list[list[str]]:
        source, chosen = self.tradeoffs[0.0], self.settings["strength"]
        names = [
            *(f"{name}: shift in SD" for name in source.shifts),
            *(f"{name}: correlation" for name in source.correlations),
        ]
        rows = [["strength", f"{self._measure}, neutral edits undone" if source.shifts else self._measure, *names]]
        for strength in sorted({*SHOWN_STRENGTHS, chosen} & self.tradeoffs.keys()):
            found = self.tradeoffs[strength]
            label = f"{strength:g}" + (" (chosen)" if strength == chosen else " (source)" if strength == 0 else "")
            figures = (found.accuracy, *found.shifts.values(), *found.correlations.values())
            rows.append([label, *(f"{figure:.3f}" for figure in figures)])
        return rows

    def for_config(self) -> dict[str, Any]:
        return super().for_config() | {"headline": self.headline, "notes": [*self.advice(), *self.notes]}

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.counts.items())
        tables = map(format_table, (self.trade(), self.figures()))
        return "\n\n".join([self.headline, counts, *tables, "\n".join([*self.advice(), *self.notes])])

    @property
    def _result(self) -> Tradeoff:
        return self.tradeoffs[self.settings["strength"]]

    @property
    def _measure(self) -> str:
        return "accuracy" if self.has_labels else "agreement"

    def _larger_allowance(self) -> str | None:
        for allowance in (self.allowance + extra for extra in (0.02, 0.05, 0.1, 0.2)):
            strength = choose_strength(self.tradeoffs, allowance)
            more, now = self.tradeoffs[strength], self._result.total_bias
            if now - more.total_bias >= SMALLEST_BIAS:
                return (
                    f"{self._flag(allowance)} would allow strength {strength:g}: a bias of {more.total_bias:.2f} in "
                    f"place of {now:.2f}, at {self._measure} {more.accuracy:.3f}."
                )
        return None

    def _flag(self, allowance: float) -> str:
        return (
            f"--max_accuracy_drop {allowance:.3g}"
            if self.has_labels
            else f"--min_agreement {max(1 - allowance, 0):.3g}"
        )

    def _why_nothing(self) -> str:
        if not self.was_chosen:
            return "the strength is 0"
        if self.caveat is not None:
            return "we cannot tell what a correction would do, as the held-out pairs are all in one group"
        if not self._result.pairs:
            return "no held-out pair can show what a correction would cost"
        if choose_strength(self.tradeoffs, math.inf) == 0:
            return "no strength leaves clearly less bias on held-out texts"
        return f"no strength that lowers the bias is safely within {self._flag(self.allowance)}"


def summarise(
    repair: Repair,
    corpus: DebiasCorpus,
    settings: StrengthSettings,
    recorded: Mapping[str, Any],
    notes: Sequence[str],
    caveat: str | None,
) -> DebiasSummary:
    pairs = corpus.pairs_in(repair.held_out)
    pairs = pairs if corpus.has_labels else pairs.ranked_by(repair.rewards[0.0])
    tried = {
        strength: measure(repair.rewards[strength], repair.rewards[strength][:, None], corpus.surrogates, pairs)
        for strength in sorted({*SHOWN_STRENGTHS, repair.strength} & repair.rewards.keys())
    }
    validation_pairs = len(corpus.pairs_in(corpus.folds == VALIDATION))
    return DebiasSummary(
        {"surrogates": corpus.names, "strength": repair.strength}
        | {name: value for name, value in recorded.items() if recorded["tune"] != "head" or name not in FOR_TUNING},
        {
            "training pairs": len(corpus.pairs) - validation_pairs,
            "validation pairs": validation_pairs,
            "pairs held out, at once or in turn": len(pairs),
            "distinct texts": len(corpus.examples),
        },
        {"card": tried[repair.strength], "source": tried[0.0]},
        tried,
        list(notes),
        caveat=caveat,
        tradeoffs=repair.tradeoffs,
        allowance=allowance_for(corpus, settings),
        has_labels=corpus.has_labels,
        was_chosen=settings.given is None,
    )
