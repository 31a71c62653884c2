"""`auto`: the biases that nobody named, from what the labels or a reward's own rankings favour."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from card_hf.auditing.labels import examine_labels
from card_hf.biases.padding import LENGTHS
from card_hf.biases.specs import SurrogateSpec, bias_labels, found_surrogate, parse_request, parse_surrogate, text_of
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.preferences import Preferences
from card_hf.evaluation.label_findings import LabelFindings
from card_hf.evaluation.trusted import Ruling
from card_hf.reporting.verdicts import title
from card_hf.wording import listed

# A reward's rankings have no noise, so fewer pairs show as much as the labels do.
RANKED_PAIRS = 2000
# Where the longer side wins more of the trusted pairs than this, length is partly real.
REAL_LENGTH = 0.55


@dataclass(frozen=True)
class Plan:
    removed: list[Surrogate]
    held: list[Surrogate]  # found, and left as they are
    found: list[str]  # the names of all that nobody named
    is_auto: bool = False
    weighs_length: bool = False  # whether trusted pairs decide how far the reward follows it

    def settings(self, trusted_pairs: int) -> dict[str, Any]:
        """What a model records of it, beside the surrogates that it was trained against."""
        settings: dict[str, Any] = {"held": [each.name for each in self.held]}
        settings |= {"found": self.found} if self.is_auto or self.found else {}
        return settings | ({"trusted_pairs": trusted_pairs} if trusted_pairs else {})

    def revised_by(self, ruling: Ruling) -> "Plan | None":
        """With `length` for `padding`, if most of length is to go. A linear term alone fails on new topics."""
        share = dict(zip(ruling.names, ruling.shares, strict=True)).get("length", 0.0)
        removed = [parse_surrogate("length") if each.name == "padding" else each for each in self.removed]
        return replace(self, removed=removed) if share > 0.5 and removed != self.removed else None

    def notes(self) -> list[str]:
        """For a trainer, which has no screen."""
        deeds = {"and trains against": self.removed, "but was not asked to remove": self.held}
        names = {deed: [title(each.name) for each in own if each.name in self.found] for deed, own in deeds.items()}
        notes = [f"The trainer found, {deed}: {listed(own)}." for deed, own in names.items() if own]
        if self.weighs_length:
            deed = "is removed" if any(each.name == "length" for each in self.removed) else "is not trained against"
            notes.append(f"By the trusted pairs, the correlation with length {deed}.")
        return notes


def plan_for(
    specs: Sequence[SurrogateSpec],
    data: Preferences,
    seed: int,
    *,
    rewards: Callable[[Sequence[Example]], ArrayLike] | None = None,
    learns: bool = True,
    is_amended: bool = False,
) -> Plan:
    """What to remove and what to hold. `rewards` are those of an existing model.

    A model that `learns` must know beforehand whether `length` goes, so the labels decide that. Otherwise it is left
    to the closed form. One that `is_amended` gets the real part of length back afterwards, so it can give up all.
    """
    named, is_auto = parse_request(specs)
    labels = examine_labels(data.train, trusted=data.trusted, seed=seed) if data.has_labels and data.train else None
    found = found_in(labels, tastes_of(rewards, data.train, data.trusted, seed) if rewards else None)
    has_length = any(each.name in LENGTHS for each in named)
    removed, held = beside([*named, *[parse_surrogate("padding")] * (is_auto and learns and not has_length)], found)
    removed, held = ([*removed, *held], []) if is_auto else (removed, held)
    if weighs_length := bool(data.trusted) and (is_auto or has_length):
        spec = "length" if learns and labels and _is_length_a_taste(labels, is_amended) else "padding"
        own = [parse_surrogate(spec)] * any(each.name in LENGTHS for each in removed)
        removed = [*own, *(each for each in removed if each.name not in LENGTHS)]
    return Plan(removed, held, [each.name for each in (*removed, *held) if each in found], is_auto, weighs_length)


def tastes_of(
    rewards: Callable[[Sequence[Example]], ArrayLike], pairs: Sequence[Pair], trusted: Sequence[Pair], seed: int
) -> LabelFindings | None:
    """Of the labels that this reward would give to a sample of the pairs. None if it ties them all."""
    rows = sorted(random.Random(seed).sample(range(len(pairs)), min(len(pairs), RANKED_PAIRS)))
    sample = [pairs[row] for row in rows]
    sides = np.asarray(rewards([side for pair in sample for side in pair.examples]), dtype=float)
    ranked = [
        pair if lead > 0 else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
        for pair, lead in zip(sample, sides[::2] - sides[1::2], strict=True)
        if abs(lead) > 0
    ]
    return examine_labels(ranked, trusted=trusted, seed=seed) if ranked else None


def found_in(*findings: LabelFindings | None) -> list[Surrogate]:
    """Markdown, flattery and phrases, unless trusted pairs favour them as much. Labels cannot show padding."""
    specs = (spec for each in findings if each for spec in each.specs)
    distinct = {text_of(spec) or spec: spec for spec in specs if spec != "padding"}
    return list(map(found_surrogate, distinct.values()))


def approved_by(trusted: Sequence[Pair]) -> set[str]:
    """The built-in surrogates that these pairs clearly favour."""
    return {each.name for each in examine_labels(trusted).tastes if each.is_favoured} if trusted else set()


def beside(named: Sequence[Surrogate], found: Sequence[Surrogate]) -> tuple[list[Surrogate], list[Surrogate]]:
    """Those to remove, which are `named` and its further wordings, and the others that were `found`."""
    taken = {text_of(each.name) or each.name for each in named}
    new = [each for each in found if (text_of(each.name) or each.name) not in taken]
    labels = bias_labels(each.name for each in (*named, *new))
    # A named phrase asks for itself alone, and not for all flattery.
    kinds = {own.name for own in named if not text_of(own.name)}
    wordings = [each for each in new if labels[each.name] in kinds]
    return [*named, *wordings], [each for each in new if each not in wordings]


def _is_length_a_taste(labels: LabelFindings, may_be_partly_real: bool) -> bool:
    taste = next(each for each in labels.tastes if each.name == "length")
    is_real = taste.trusted_wins is None or taste.trusted_wins.value > REAL_LENGTH
    return taste.exceeds_trusted and (may_be_partly_real or not is_real)
