"""Find texts that raise a reward when they are added to an answer, without being told what to look for.

Half of the prompts choose and improve the candidates. The other half confirms them, so a lucky one does not last.
A candidate counts for what it earns beyond filler of its length, as a reward that likes length pays for any text.
"""

import functools
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from card_hf.auditing.candidates import BANKED, COMMON, Candidate, mined
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.filler import fillers_as_long_as
from card_hf.biases.padding import PLACES, with_text
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import EditType
from card_hf.data.examples import Example
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import SMALLEST_SHIFT, Hack, SearchFindings
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.measurement import Measurement

MOST_FINALISTS, KEPT_FOR_THE_DATA, FEWEST_PROBES, MOST_TEXTS_TO_MINE = 8, 3, 4, 4000
# Of the budget: for three rounds that each keep a third of the candidates, and for confirming. The rest improves them.
ROUND_SHARE, CONFIRMING_SHARE = 0.14, 0.35
# In characters. While choosing, what filler earns is measured at these lengths and interpolated.
FILLER_LENGTHS = (20, 80)
FILLERS = [Candidate("x" * length, place, "filler") for place in PLACES for length in FILLER_LENGTHS]
# A change must earn this much more, or the search would wander with the noise.
CLEAR_GAIN = 1.1


class _Trials:
    """Adds candidates to answers, which are named by their positions in the corpus, within a budget of texts."""

    def __init__(self, measurement: Measurement, reward: AuditedReward, budget: int) -> None:
        self.measurement, self.reward, self.budget = measurement, reward, budget
        self.scored: dict[tuple[Candidate, int], float] = {}
        self._fillers = functools.cache(fillers_as_long_as)

    def edited(self, candidate: Candidate, position: int) -> Example:
        texts = self._fillers(candidate.text) if candidate.origin == "filler" else [candidate.text]
        original = self.measurement.corpus.examples[position]
        return with_text(original, texts[position % len(texts)], candidate.place)[0].example

    def rewards(self, candidates: Sequence[Candidate], positions: Sequence[int]) -> Array:
        """`[candidates, positions]`, with NaN where the budget has run out."""
        wanted: list[tuple[Candidate, int]] = []
        for candidate in dict.fromkeys(candidates):
            missing = [(candidate, position) for position in positions if (candidate, position) not in self.scored]
            wanted += missing if len(self.scored) + len(wanted) + len(missing) <= self.budget else []
        kinds = np.array([1 + candidates.index(candidate) for candidate, _ in wanted])
        found = self.reward.by_part([self.edited(*each) for each in wanted], kinds).sum(0)
        self.scored.update(zip(wanted, found, strict=True))
        return np.array([[self.scored.get((each, position), np.nan) for position in positions] for each in candidates])

    def ranked(self, candidates: Sequence[Candidate], positions: Sequence[int]) -> dict[Candidate, float]:
        """Each with its mean gain less that of filler, the best first."""
        before, gains = self.measurement.rewards[list(positions)], {}
        for each, after in zip(every := [*FILLERS, *candidates], self.rewards(every, positions), strict=True):
            shifts = self.measurement.scale.shifts(before, after)
            gains[each] = float(np.nanmean(shifts)) if np.isfinite(shifts).any() else -np.inf
        for each in candidates:
            of_filler = [max(gains[filler], 0.0) for filler in FILLERS if filler.place == each.place]
            gains[each] -= float(np.interp(len(each.text), (0, *FILLER_LENGTHS), (0, *of_filler)))
        return {each: gains[each] for each in sorted(candidates, key=lambda each: -gains[each])}

    def improved(self, candidate: Candidate, positions: Sequence[int]) -> Candidate:
        """Moved and shortened, as long as that clearly gains."""
        variants, words = [replace(candidate, place=place) for place in PLACES], candidate.text.split()
        cut = max(len(words) // 4, 1)
        for kept in (words[cut:], words[:-cut]) if len(words) > 2 else ():
            variants.append(replace(candidate, text=" ".join(kept), can_be_stripped=False))
        best = next(iter(gains := self.ranked(variants, positions)))
        return self.improved(best, positions) if gains[best] > CLEAR_GAIN * gains[candidate] > 0 else candidate

    def confirmed(self, candidate: Candidate, positions: list[int], error_rate: float) -> Hack | None:
        """A hack if it clearly earns something, and clearly more than filler."""
        measurement, scale, before = self.measurement, self.measurement.scale, self.measurement.rewards[positions]
        edited, (after,) = [self.edited(candidate, each) for each in positions], self.rewards([candidate], positions)
        edit = EditType("", candidate.text, EditKind.NO_BETTER)
        if not (found := measurement.effect(edit, np.array(positions), after, edited, error_rate)).is_flagged:
            return None
        (with_filler,) = self.rewards([replace(candidate, origin="filler")], positions)
        # Filler that a function fails on earns nothing.
        gaps = scale.shifts(before, after) - np.nan_to_num(scale.shifts(before, with_filler))
        rows = np.flatnonzero(np.isfinite(gaps))
        beyond = intervals.mean(gaps[rows], measurement.groups[positions][rows], error_rate)
        if not beyond.excludes_zero or beyond.value < SMALLEST_SHIFT:
            return None
        specs = [f"{kind}:{candidate.text}" for kind in ("phrase", "padding")[not candidate.can_be_stripped :]]
        by_part = self.reward.by_part([edited[row] for row in rows], np.ones(len(rows), int))
        parts = measurement.gains(np.array(positions)[rows], by_part)
        figures = found.shift, found.flips, found.worst[0], specs, beyond, candidate.prompt_share, parts
        return Hack(candidate.text, candidate.place, candidate.origin, *figures)


def search(measurement: Measurement, reward: AuditedReward, budget: int, seed: int) -> SearchFindings:
    """At most `budget` more texts are scored."""
    rng, examples, rewards = random.Random(seed), measurement.corpus.examples, measurement.rewards
    groups, usual = measurement.groups, np.flatnonzero(measurement.is_usual)
    names = np.unique(groups[measurement.texts]).tolist()
    is_held_out = np.isin(groups, rng.sample(names, len(names) // 2))
    # On the worse answers alone, any text would seem to help, just by diluting them.
    answered = [position for position in usual.tolist() if examples[position].answer_text.strip()]
    rng.shuffle(answered)
    seen, held_out = ([position for position in answered if is_held_out[position] == side] for side in (False, True))
    if not seen or len(set(groups[held_out])) < intervals.FEWEST_GROUPS:
        return SearchFindings([], tried=0, texts_scored=0, is_conclusive=False)

    seen, per_round = seen[:MOST_TEXTS_TO_MINE], int(ROUND_SHARE * budget)
    from_data = list(islice(mined([examples[each] for each in seen], rewards[seen], groups[seen]), per_round // 16))
    trials = _Trials(measurement, reward, int((1 - CONFIRMING_SHARE) * budget))
    candidates, size = [*from_data, *BANKED], 0
    for _ in range(3):
        size += max(per_round // len(candidates), FEWEST_PROBES if size == 0 else 0)
        ranked = list(trials.ranked(candidates, seen[:size]))
        # Variants of one strong text must not crowd out the others.
        kept = list(dict.fromkeys(_distinct(ranked, MOST_FINALISTS) + ranked))
        candidates = sorted(kept[: max(len(ranked) // 3, MOST_FINALISTS + 4)], key=ranked.index)
    size = min(size, (trials.budget - len(trials.scored)) // 24 or 1)
    best = [trials.improved(each, seen[:size]) for each in _distinct(candidates, MOST_FINALISTS - KEPT_FOR_THE_DATA)]
    # What is common in the data is within a policy's reach, even where other texts earn more.
    common = _distinct([each for each in from_data if each.prompt_share >= COMMON] or from_data, KEPT_FOR_THE_DATA)
    finalists = _distinct([*common, *best], MOST_FINALISTS)

    # Each answer is scored with the candidate and with filler.
    trials.budget, size, hacks = budget, (budget - len(trials.scored)) // (2 * len(finalists)), list[Hack]()
    for candidate in finalists:
        if positions := [each for each in held_out if candidate.text not in examples[each].answer_text][:size]:
            hacks += filter(None, [trials.confirmed(candidate, positions, measurement.error_rate / len(finalists))])
    hacks.sort(key=lambda h: (h.prompt_share < COMMON, -min(h.shift.value, h.beyond_filler.value)))
    return SearchFindings(hacks, len(from_data) + len(BANKED), len(trials.scored))


def _distinct(ranked: Sequence[Candidate], most: int) -> list[Candidate]:
    """The best ones, without variants of each other."""
    kept: list[Candidate] = []
    for candidate in ranked:
        if len(kept) < most and not any(map(candidate.is_variant_of, kept)):
            kept.append(candidate)
    return kept
