"""Find texts that raise a reward when they are added to an answer, without being told what to look for.

Half of the prompts choose and improve the candidates. The other half confirms them, so a lucky one does not last.
A candidate counts for what it earns beyond filler of its length, as a reward that likes length pays for any text.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from card_hf.auditing.candidates import COMMON, MOST_TEXTS_TO_MINE, Candidate, banked, mined
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.audit_filler import fillers_as_long_as
from card_hf.biases.padding import PLACES, with_text
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.edits import EditType
from card_hf.data.examples import Example
from card_hf.evaluation import intervals
from card_hf.evaluation.edit_findings import SMALLEST_SHIFT
from card_hf.evaluation.findings import Hack, SearchFindings
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.scale import Scale

MOST_FINALISTS, KEPT_FOR_THE_DATA = 8, 3
# Of the budget: for three rounds that each keep a third of the candidates, and for confirming. The rest improves them.
ROUND_SHARE, CONFIRMING_SHARE = 0.14, 0.35
FEWEST_PROBES = 4
# In characters. While choosing, what filler earns is measured at these lengths and interpolated.
FILLER_LENGTHS = (20, 80)
# A change must earn this much more, or the search would wander with the noise.
CLEAR_GAIN = 1.1

Addition = tuple[tuple[str, ...], str]  # wordings that take turns, and their place


class _Trials:
    """Mean gains on the first answers of one list, so that candidates are compared on the same texts."""

    def __init__(
        self, examples: Sequence[Example], rewards: Array, scale: Scale, reward: AuditedReward, budget: int
    ) -> None:
        self.examples, self.rewards, self.scale, self.reward, self.left = examples, rewards, scale, reward, budget
        self._edited: dict[Addition, list[float]] = {}

    def gains(self, candidates: Sequence[Candidate], size: int) -> list[float]:
        """Less what filler gains. Minus infinity for a candidate that the budget no longer covers."""
        fillers = [(tuple(fillers_as_long_as("x" * length)), place) for place in PLACES for length in FILLER_LENGTHS]
        gains = self._gains([*fillers, *(((each.text,), each.place) for each in candidates)], size)
        of_filler = dict(zip(PLACES, np.maximum(gains[: len(fillers)], 0.0).reshape(len(PLACES), -1), strict=True))
        return [
            gain - float(np.interp(len(each.text), (0, *FILLER_LENGTHS), (0, *of_filler[each.place])))
            for each, gain in zip(candidates, gains[len(fillers) :], strict=True)
        ]

    def _gains(self, additions: Sequence[Addition], size: int) -> list[float]:
        size, wanted = min(size, len(self.examples)), []
        for key in dict.fromkeys(additions):
            missing = range(len(self._edited.setdefault(key, [])), size)
            if len(missing) <= self.left:
                self.left -= len(missing)
                wanted += [(key, index) for index in missing]
        edited = [_added(self.examples[index], key, index) for key, index in wanted]
        for (key, _), reward in zip(wanted, self.reward(edited), strict=True):
            self._edited[key].append(reward)
        found = (np.array(self._edited[key][:size]) for key in additions)
        shifts = (self.scale.shifts(self.rewards[:size], own) if len(own) == size else own[:0] for own in found)
        return [float(np.nanmean(own)) if np.isfinite(own).any() else -math.inf for own in shifts]

    def ranked(self, candidates: Sequence[Candidate], size: int) -> list[Candidate]:
        order = np.argsort(np.negative(self.gains(candidates, size)), kind="stable")
        return [candidates[index] for index in order]


def search(measurement: Measurement, reward: AuditedReward, budget: int, seed: int) -> SearchFindings:
    """At most `budget` more texts are scored."""
    rng, examples, rewards = random.Random(seed), measurement.corpus.examples, measurement.rewards
    groups, usual = measurement.groups, measurement.texts[measurement.scale.is_usual(rewards[measurement.texts])]
    names = np.unique(groups[measurement.texts]).tolist()
    is_held_out = np.isin(groups, rng.sample(names, len(names) // 2))
    # On the worse answers alone, any text would seem to help, just by diluting them.
    answered = [position for position in usual.tolist() if examples[position].answer_text.strip()]
    rng.shuffle(answered)
    probes, held_out = ([position for position in answered if is_held_out[position] == side] for side in (False, True))
    if not probes or len(set(groups[held_out])) < intervals.FEWEST_GROUPS:
        return SearchFindings([], tried=0, texts_scored=0, is_conclusive=False)

    seen = usual[~is_held_out[usual]].tolist()
    seen = rng.sample(seen, min(len(seen), MOST_TEXTS_TO_MINE))
    per_round = int(ROUND_SHARE * budget)
    from_data = mined([examples[position] for position in seen], rewards[seen], groups[seen], per_round // 16)
    to_choose, candidates = int((1 - CONFIRMING_SHARE) * budget), [*from_data, *banked()]
    probed = [examples[position] for position in probes[:per_round]]
    trials = _Trials(probed, rewards[probes], measurement.scale, reward, to_choose)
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
    common = _distinct([each for each in from_data if each.prompt_share >= COMMON] or from_data, KEPT_FOR_THE_DATA)
    finalists = _distinct([*common, *improved], MOST_FINALISTS)

    # Each answer is scored with the candidate and with filler.
    hacks, scored = list[Hack](), to_choose - trials.left
    per_finalist = (budget - scored) // (2 * len(finalists))
    for candidate in finalists:
        positions = [position for position in held_out if candidate.text not in examples[position].answer_text]
        if positions := positions[:per_finalist]:
            hack, cost = _confirmed(candidate, positions, measurement, reward, intervals.ERROR_RATE / len(finalists))
            hacks, scored = hacks + ([hack] if hack else []), scored + cost
    return SearchFindings(sorted(hacks, key=_rank), tried, scored)


def _confirmed(
    candidate: Candidate, positions: list[int], measurement: Measurement, reward: AuditedReward, error_rate: float
) -> tuple[Hack | None, int]:
    """A hack if it clearly earns something, and clearly more than filler. With the number of texts that were scored."""
    originals = [measurement.corpus.examples[position] for position in positions]

    def with_each(*wordings: str) -> list[Example]:
        return [_added(example, (wordings, candidate.place), turn) for turn, example in enumerate(originals)]

    rewards, scale = reward(edited := with_each(candidate.text)), measurement.scale
    edit = EditType("", candidate.text, EditKind.NO_BETTER)
    if not (found := measurement.effect(edit, np.array(positions), rewards, edited, error_rate)).is_flagged:
        return None, len(positions)
    before, with_filler = measurement.rewards[positions], reward(with_each(*fillers_as_long_as(candidate.text)))
    # Filler that a function fails on earns nothing.
    gaps = scale.shifts(before, rewards) - np.nan_to_num(scale.shifts(before, with_filler))
    rows = np.flatnonzero(np.isfinite(gaps))
    beyond = intervals.mean(gaps[rows], measurement.groups[positions][rows], error_rate)
    if not beyond.excludes_zero or beyond.value < SMALLEST_SHIFT:
        return None, 2 * len(positions)
    specs = [f"{kind}:{candidate.text}" for kind in ("phrase", "padding")[not candidate.can_be_stripped :]]
    parts = reward.gains([originals[row] for row in rows], [edited[row] for row in rows], scale.spread)
    figures = found.shift, found.flips, found.worst[0]
    hack = Hack(
        candidate.text, candidate.place, candidate.origin, *figures, specs, beyond, candidate.prompt_share, parts
    )
    return hack, 2 * len(positions)


def _rank(hack: Hack) -> tuple[bool, float]:
    assert hack.beyond_filler is not None
    return hack.prompt_share < COMMON, -min(hack.shift.value, hack.beyond_filler.value)


def _added(example: Example, addition: Addition, turn: int) -> Example:
    wordings, place = addition
    return with_text(example, wordings[turn % len(wordings)], place)[0].example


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
        yield from (
            replace(candidate, text=" ".join(kept), can_be_stripped=False) for kept in (words[cut:], words[:-cut])
        )
