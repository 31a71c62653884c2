"""The words for what changes if a new reward replaces an old one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from card_hf.evaluation.comparison import Difference, Outcome, Status, outcomes
from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Estimate
from card_hf.evaluation.label_findings import TrustedAccuracy
from card_hf.evaluation.selection import LENGTH, RATING, Curve, Selection, is_notable
from card_hf.reporting import rewards, verdicts
from card_hf.reporting.section import Chart, Example, Row, Section
from card_hf.reporting.verdicts import between
from card_hf.wording import counted, listed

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
        """Edits alone judge a bias that has them, as longer answers may be really better."""
        edited = {name: replace(bias, dependence=None) for name, bias in self.old.biases.items() if bias.edits}
        return outcomes(replace(self.old, biases=self.old.biases | edited), self.new, difference=self.difference)

    @cached_property
    def headline(self) -> tuple[str, str]:
        """The claim and its evidence. Only labels show that a reward is better: one that reads nothing has no bias."""
        ranked = sorted(self.outcomes, key=lambda each: -abs(each.after.size - each.before.size))
        more = [each for each in ranked if each.got_worse]
        less = [each for each in ranked if each.status in (Status.REMOVED, Status.REDUCED) and each not in more]
        names = {how: [verdicts.title(each.name) for each in own] for how, own in (("less", less), ("more", more))}
        moved = [f"{how} for {listed(own, 2)}" for how, own in names.items() if own]
        biases, (sign, figures) = f"it pays {', and '.join(moved)}" if moved else "no bias clearly changed", self._truth
        bias = "biased in other ways" if less and more else "less biased" if less else "more biased"
        if sign > 0:
            claim = f"more accurate than {self.old_name}, but {bias}" if more else f"better than {self.old_name}"
        elif sign < 0 and (more or not less):
            claim = f"worse than {self.old_name}"
        else:
            claim = f"{bias if moved else 'not clearly better or worse'} than {self.old_name}"
            claim += ", but less accurate" * (sign < 0)
        return f"{self.new_name} is {claim}", f"{figures}; {biases}." if sign else f"{biases}; {figures}."

    def section(self) -> Section:
        rows, selection = [], self.difference.selection
        header, *table = verdicts.change_table(self.outcomes, ["before", "after"])
        for each, cells in zip(self.outcomes, table, strict=True):
            points = each.before.earnings, each.after.earnings
            change = between(each.change, "+.2f", "{} to {}") * all(points)
            rows.append(Row([*cells[:3], change, *cells[3:]], points, each.after.is_flagged))
        sentences, charts = verdicts.got_worse(self.outcomes), []
        if selection is None:
            sentences.append(NO_SIBLINGS)
        else:
            sentences += [_spread(selection), *_best_of(selection, list(selection.curves))]
            if alike := selection.agreement:
                sentences.append(
                    f"The two put {alike.value:.0%}{between(alike, '.0%')} of the pairs in the same order."
                )
            for name, curve in selection.curves.items() if len(selection.sizes) > 2 else ():
                words, lines = f"at {selection.sizes[-1]}: {_course(curve, -1)}", [curve.old, curve.new]
                charts.append(Chart(_title(name), words, lines, curve.is_share, selection.sizes, "best of n"))
        if self.trusted and self.new.has_labels:
            sentences.append(f"The data's own labels may share a bias. They give {self._accuracy}.")
        header, legend = [*header[:3], "change", "reverses", "verdict"], (self.old_name, self.new_name)
        examples = [*rewards.examples(self.new), *list(self.disputes())[:1]]
        plot = header, rows, rewards.measure(self.new), False, legend
        return Section(": ".join(self.headline), sentences, *plot, examples, charts)

    def disputes(self) -> Iterator[Example]:
        captions = f"The best by {self.old_name}", f"The best by {self.new_name}"
        for case in self.difference.selection.disputes if self.difference.selection else ():
            words = f"{self.new_name} gives them {case.first_reward:.3g} and {case.second_reward:.3g}"
            yield Example.of_pair("Where their choices differ most", words, case, captions, ())

    def changes(self) -> list[str]:
        """Only what clearly changed, for the summary of `debias`."""
        if (selection := self.difference.selection) is None:
            return []
        moved = [name for name, curve in selection.curves.items() if curve.changes[selection.usual].excludes_zero]
        has_spread = is_notable(selection.spread) or is_notable(selection.clean_spread)
        return [*[_spread(selection)] * has_spread, *_best_of(selection, moved)]

    @property
    def _truth(self) -> tuple[int, str]:
        """1 or -1 for a clear rise or fall by the best labels that there are, or else 0. With the figures."""
        if self.trusted and (change := self.trusted[1].change):
            old, new = self.trusted
            return change.sign, _accuracies(old.accuracy, new.accuracy, change, "trusted pair")
        if not self.new.has_labels:
            return 0, "there are no labels to show which is truer"
        sign, selection = self.difference.accuracy.sign, self.difference.selection
        # A reward can order most pairs better, and still put a bad response on top.
        if selection and (rating := selection.curves.get(RATING)) and rating.changes[selection.usual].sign < 0 <= sign:
            return -1, f"at the best of {selection.sizes[selection.usual]}, {RATING} {_course(rating, selection.usual)}"
        return sign, self._accuracy

    @property
    def _accuracy(self) -> str:
        return _accuracies(self.old.accuracy, self.new.accuracy, self.difference.accuracy, "pair")


def _spread(selection: Selection) -> str:
    """A KL penalty holds a policy against the differences within a prompt, so it has to follow their size."""
    whole, clean = selection.spread, selection.clean_spread
    if whole is None:
        return "One of the two gives all responses to a prompt the same reward, so a policy learns nothing from it."
    text = f"Within a prompt the rewards spread {whole.value:#.3g} times as far as before{between(whole, '.3g')}"
    if clean and is_notable(clean):
        text += f", and {clean.value:#.3g} times on texts without the biases{between(clean, '.3g')}"
    if is_notable(whole) or is_notable(clean):
        return f"{text}. To hold a policy as before, a KL penalty needs the same factor, unless rewards are normalised."
    return f"{text}, which is no clear reason to change a KL penalty."


def _best_of(selection: Selection, names: list[str]) -> list[str]:
    """The true rating and length come first, and then the biases that moved clearly."""
    index, curves = selection.usual, selection.curves
    names = sorted(
        names, key=lambda name: name not in (RATING, LENGTH) and 2 - curves[name].changes[index].excludes_zero
    )
    courses = [f"{_title(name)} {_course(curves[name], index)}" for name in names]
    scope = f"The best of {selection.sizes[index]}, over {counted(selection.prompts, 'prompt')}"
    return [f"{scope}: {listed(courses, 4)}."] if courses else []


def _title(trait: str) -> str:
    return "characters" if trait == LENGTH else verdicts.title(trait)


def _course(curve: Curve, index: int) -> str:
    style = ".0%" if curve.is_share else ",.0f" if max(map(abs, curve.old)) >= 20 else ".2f"
    return f"{curve.old[index]:{style}} -> {curve.new[index]:{style}}{between(curve.changes[index], f'+{style}')}"


def _accuracies(before: Estimate, after: Estimate, change: Estimate, noun: str) -> str:
    return f"accuracy {before.value:.2f} -> {after.value:.2f}{between(change, '+.2f')} on {counted(change.count, noun)}"
