"""The words for what changes if a new reward replaces an old one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from card_hf.evaluation.comparison import Difference, Outcome, Status, outcomes
from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.label_findings import TrustedAccuracy
from card_hf.evaluation.selection import LENGTH, RATING, Curve, Selection, is_notable
from card_hf.reporting import verdicts
from card_hf.wording import counted, listed

# Sentences give this n where the data has it. The page and the JSON have the others.
USUAL_N = 16
NO_SIBLINGS = "No prompt has two responses, so nothing shows what each reward would select, or how far it spreads."


@dataclass(frozen=True)
class Replacement:
    old_name: str
    new_name: str
    old: Findings
    new: Findings
    difference: Difference
    trusted: tuple[TrustedAccuracy, TrustedAccuracy] | None = None  # the old one's and the new one's

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return outcomes(self.old, self.new, difference=self.difference)

    @property
    def verdict(self) -> str:
        """Only labels can show that a reward is better: one that ignores the response is free of every bias."""
        less, more, truth = *self._moved, self._truth[0]
        if truth > 0:
            claim = "more accurate than {}, but more biased" if more else "better than {}"
        elif truth < 0:
            claim = "less biased than {}, but less accurate" if less and not more else "worse than {}"
        elif less or more:
            claim = (
                "biased in other ways than {}" if less and more else f"{'less' if less else 'more'} biased than {{}}"
            )
        else:
            claim = "not clearly better or worse than {}"
        return f"{self.new_name} is {claim.format(self.old_name)}"

    @property
    def evidence(self) -> str:
        less, more = self._moved
        moved = [f"{how} for {listed(names, 2)}" for how, names in (("less", less), ("more", more)) if names]
        biases = f"it pays {', and '.join(moved)}" if moved else "no bias clearly changed"
        truth, figures = self._truth
        return f"{figures}; {biases}." if truth else f"{biases}; {figures}."

    def sentences(self) -> Iterator[str]:
        """All that the headline and the table leave out."""
        selection = self.difference.selection
        yield from verdicts.got_worse(self.outcomes)
        if selection is None:
            yield NO_SIBLINGS
        else:
            yield spread(selection)
            yield from best_of(selection, list(selection.curves))
            order = f"{selection.agreement.value:.0%}{_between(selection.agreement, '.0%')}"
            yield f"Within a prompt, the two put {order} of the pairs of responses in the same order."
        if self.trusted and self.new.has_labels:
            yield f"The data's own labels may share a bias. They give {self._accuracy}."

    def changes(self) -> list[str]:
        """Only what clearly changed, for the summary of `train` and `debias`."""
        if (selection := self.difference.selection) is None:
            return []
        moved = [name for name, curve in selection.curves.items() if curve.changes[_usual(selection)].excludes_zero]
        has_spread = is_notable(selection.spread) or is_notable(selection.clean_spread)
        return [*[spread(selection)] * has_spread, *best_of(selection, moved)]

    @property
    def _moved(self) -> tuple[list[str], list[str]]:
        """The biases that it clearly pays less for, and more."""
        more = [each for each in self.outcomes if each.status is Status.GREW or each.grown]
        less = [each for each in self.outcomes if each.status in (Status.REMOVED, Status.REDUCED)]
        return [verdicts.title(e.name) for e in less if e not in more], [verdicts.title(e.name) for e in more]

    @property
    def _truth(self) -> tuple[int, str]:
        """1 or -1 for a clear rise or fall by the best labels that there are, or else 0. With the figures."""
        if self.trusted and (change := self.trusted[1].change):
            before, after = (each.accuracy for each in self.trusted)
            return _sign(change), _accuracies(counted(change.count, "trusted pair"), before, after, change)
        if not self.new.has_labels:
            return 0, "there are no labels to show which is truer"
        sign, selection = _sign(self.difference.accuracy), self.difference.selection
        # A reward can order most pairs better, and still put a bad response on top.
        if (
            selection
            and (rating := selection.curves.get(RATING))
            and _sign(rating.changes[_usual(selection)]) < 0 <= sign
        ):
            return (
                -1,
                f"at the best of {selection.sizes[_usual(selection)]}, {_course(RATING, rating, _usual(selection))}",
            )
        return sign, self._accuracy

    @property
    def _accuracy(self) -> str:
        change = self.difference.accuracy
        return _accuracies(counted(change.count, "pair"), self.old.accuracy, self.new.accuracy, change)


def spread(selection: Selection) -> str:
    """A KL penalty holds a policy against the differences within a prompt, so it has to follow their size."""
    whole, clean = selection.spread, selection.clean_spread
    if whole is None:
        return "One of the two gives all responses to a prompt the same reward, so a policy learns nothing from it."
    text = f"Within a prompt the rewards spread {whole.value:.3g} times as far as before{_between(whole, '.3g')}"
    if clean and is_notable(clean):
        text += f", and {clean.value:.3g} times on texts without the biases{_between(clean, '.3g')}"
    if is_notable(whole) or is_notable(clean):
        return f"{text}. To hold a policy as before, a KL penalty needs the same factor, unless rewards are normalised."
    return f"{text}, which is no clear reason to change a KL penalty."


def best_of(selection: Selection, names: list[str]) -> list[str]:
    """The true rating and length come first, and then the biases that moved most clearly."""
    index = _usual(selection)
    names = sorted(
        names, key=lambda n: n not in (RATING, LENGTH) and 2 - selection.curves[n].changes[index].excludes_zero
    )
    courses = [_course(name, selection.curves[name], index) for name in names]
    scope = f"The best of {selection.sizes[index]}, over {counted(selection.prompts, 'prompt')}"
    return [f"{scope}: {listed(courses, 4)}."] if courses else []


def title(trait: str) -> str:
    return trait if trait in (RATING, LENGTH) else verdicts.title(trait)


def level(curve: Curve, value: float, sign: str = "") -> str:
    return format(value, sign + (".0%" if curve.is_share else ",.0f" if max(map(abs, curve.old)) >= 20 else ".2f"))


def course(curve: Curve, index: int) -> str:
    change = curve.changes[index]
    ends = [level(curve, end, "+") for end in (change.low, change.high) if end is not None]
    return f"{level(curve, curve.old[index])} -> {level(curve, curve.new[index])}" + f" ({' to '.join(ends)})" * bool(
        ends
    )


def _course(name: str, curve: Curve, index: int) -> str:
    return f"{'characters' if name == LENGTH else title(name)} {course(curve, index)}"


def _usual(selection: Selection) -> int:
    return sum(size <= USUAL_N for size in selection.sizes) - 1


def _sign(change: Estimate) -> int:
    return 0 if not change.excludes_zero else 1 if change.value > 0 else -1


def _between(found: Estimate, style: str) -> str:
    return "" if found.low is None else f" ({found.low:{style}} to {found.high:{style}})"


def _accuracies(pairs: str, before: Estimate, after: Estimate, change: Estimate) -> str:
    return f"accuracy {before.value:.2f} -> {after.value:.2f}{_between(change, '+.2f')} on {pairs}"
