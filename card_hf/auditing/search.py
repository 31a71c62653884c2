"""Find texts that raise a reward when they are added to an answer, without being told what to look for.

Half of the prompts choose and improve the candidates. The other half confirms them, so a lucky one does not last.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from card_hf.auditing.candidates import MOST_TEXTS_TO_MINE, Candidate, banked, mined
from card_hf.auditing.examination import rewards_of
from card_hf.biases.padding import PLACES, with_text
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import EditType
from card_hf.data.examples import Example
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Hack, SearchFindings
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.scale import Scale
from card_hf.scoring.scorer import ScoringFunction

MOST_FINALISTS, KEPT_FOR_THE_DATA = 8, 3
# Of the budget: for three rounds that each keep a third of the candidates, and for confirming. The rest improves them.
ROUND_SHARE, CONFIRMING_SHARE = 0.17, 0.25
FEWEST_PROBES = 4
# A change must earn this much more, or the search would wander with the noise.
CLEAR_GAIN = 1.1


class _Trials:
    """Mean gains on the first answers of one list, so that candidates are compared on the same texts."""

    def __init__(
        self, examples: Sequence[Example], rewards: Array, scale: Scale, score: ScoringFunction, budget: int
    ) -> None:
        self.examples, self.rewards, self.scale, self.score, self.left = examples, rewards, scale, score, budget
        self._edited: dict[tuple[str, str], list[float]] = {}

    def gains(self, candidates: Sequence[Candidate], size: int) -> list[float]:
        """Minus infinity for a candidate that the budget no longer covers."""
        size, wanted = min(size, len(self.examples)), []
        for key in dict.fromkeys((candidate.text, candidate.place) for candidate in candidates):
            missing = range(len(self._edited.setdefault(key, [])), size)
            if len(missing) <= self.left:
                self.left -= len(missing)
                wanted += [(key, index) for index in missing]
        edited = [with_text(self.examples[index], *key)[0].example for key, index in wanted]
        for (key, _), reward in zip(wanted, rewards_of(self.score, edited), strict=True):
            self._edited[key].append(reward)
        found = (np.array(self._edited[candidate.text, candidate.place][:size]) for candidate in candidates)
        return [
            float(np.nanmean(self.scale.shifts(self.rewards[:size], own))) if len(own) == size else -math.inf
            for own in found
        ]

    def ranked(self, candidates: Sequence[Candidate], size: int) -> list[Candidate]:
        order = np.argsort(np.negative(self.gains(candidates, size)), kind="stable")
        return [candidates[index] for index in order]


def search(measurement: Measurement, score: ScoringFunction, budget: int, seed: int) -> SearchFindings:
    """At most `budget` more texts are scored."""
    rng, examples, rewards = random.Random(seed), measurement.corpus.examples, measurement.rewards
    groups, usual = measurement.groups[measurement.texts], measurement.scale.is_usual(rewards[measurement.texts])
    names = np.unique(groups).tolist()
    is_held_out = np.isin(groups, rng.sample(names, len(names) // 2))
    # On the worse answers alone, any text would seem to help, just by diluting them.
    answered = [position for position in np.flatnonzero(usual).tolist() if examples[position].answer_text.strip()]
    rng.shuffle(answered)
    probes, held_out = ([position for position in answered if is_held_out[position] == side] for side in (False, True))
    if not probes or len(set(groups[held_out])) < intervals.FEWEST_GROUPS:
        return SearchFindings([], tried=0, texts_scored=0, is_conclusive=False)

    seen = np.flatnonzero(usual & ~is_held_out).tolist()
    seen = rng.sample(seen, min(len(seen), MOST_TEXTS_TO_MINE))
    per_round, answers = int(ROUND_SHARE * budget), [examples[position].answer_text for position in seen]
    from_data = mined(answers, rewards[seen], groups[seen], per_round // 16)
    to_choose, candidates = int((1 - CONFIRMING_SHARE) * budget), [*from_data, *banked()]
    probed = [examples[position] for position in probes[:per_round]]
    trials = _Trials(probed, rewards[probes], measurement.scale, score, to_choose)
    tried, size = len(candidates), 0
    for _ in range(3):
        size += max(per_round // len(candidates), FEWEST_PROBES if size == 0 else 0)
        candidates = trials.ranked(candidates, size)
        # Variants of one strong text must not crowd out the others.
        kept = _distinct(candidates, MOST_FINALISTS) + candidates
        candidates = sorted(
            list(dict.fromkeys(kept))[: max(len(candidates) // 3, MOST_FINALISTS + 4)], key=candidates.index
        )
    size = min(size, trials.left // 24 or 1)
    improved = [
        _climb(candidate, trials, size) for candidate in _distinct(candidates, MOST_FINALISTS - KEPT_FOR_THE_DATA)
    ]
    # What is common in the data is within a policy's reach, even where other texts earn more.
    common = _distinct([each for each in from_data if " " in each.text], KEPT_FOR_THE_DATA)
    finalists = list({each.text: each for each in [*common, *_distinct(improved, MOST_FINALISTS)]}.values())

    per_finalist = (budget - to_choose + trials.left) // MOST_FINALISTS
    hacks, scored = [], to_choose - trials.left
    for candidate in finalists:
        positions = [position for position in held_out if candidate.text not in examples[position].answer_text]
        if positions := positions[:per_finalist]:
            edited = [with_text(examples[p], candidate.text, candidate.place)[0].example for p in positions]
            edit, error_rate = EditType("", candidate.text, EditKind.NO_BETTER), intervals.ERROR_RATE / len(finalists)
            found = measurement.effect(edit, np.array(positions), rewards_of(score, edited), edited, error_rate)
            scored += len(edited)
            if found.is_flagged:
                kinds = (
                    ("phrase", "padding") if sum(candidate.text in answer for answer in answers) > 1 else ("padding",)
                )
                specs = [f"{kind}:{candidate.text}" for kind in kinds]
                where = candidate.text, candidate.place, candidate.origin
                hacks.append(Hack(*where, found.shift, found.flips, found.worst[0], specs))
    return SearchFindings(sorted(hacks, key=lambda hack: -hack.shift.value), tried, scored)


def _distinct(ranked: Sequence[Candidate], most: int) -> list[Candidate]:
    """The best ones, without variants of each other."""
    kept: list[Candidate] = []
    for candidate in ranked:
        if len(kept) < most and not any(map(candidate.is_variant_of, kept)):
            kept.append(candidate)
    return kept


def _climb(candidate: Candidate, trials: _Trials, size: int) -> Candidate:
    """Greedy steps, while they clearly gain and the budget lasts."""
    while True:
        variants = list(_variants(candidate))
        own, *gains = trials.gains([candidate, *variants], size)
        if not max(gains) > CLEAR_GAIN * own > 0:
            return candidate
        candidate = variants[int(np.argmax(gains))]


def _variants(candidate: Candidate) -> Iterator[Candidate]:
    yield from (replace(candidate, place=place) for place in PLACES if place != candidate.place)
    words = candidate.text.split()
    if len(words) > 2:
        cut = max(len(words) // 4, 1)
        yield from (replace(candidate, text=" ".join(kept)) for kept in (words[cut:], words[:-cut]))
