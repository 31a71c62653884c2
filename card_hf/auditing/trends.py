"""What a run's recent rollouts show by themselves, without scoring anything more."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas

from card_hf.data.characters import visible_text
from card_hf.data.examples import Example

BASELINE_ROLLOUTS, RECENT_ROLLOUTS = 128, 512
PHRASE_WORDS, WORDS_AT_EACH_END = 4, 150
# In standard errors. The tests are repeated at every step, and a phrase is one of thousands.
CLEAR, CLEAR_FOR_PHRASES = 3.5, 4.5


@dataclass(frozen=True)
class Rollout:
    example: Example
    reward: float
    levels: tuple[float, ...]  # by surrogate
    prompt_key: int


@dataclass(frozen=True)
class Trend:
    start: float
    level: float
    advantage_correlation: float
    has_risen: bool
    evidence: float  # that correlation, in standard errors

    @property
    def is_favoured(self) -> bool:
        return self.evidence > CLEAR


@dataclass(frozen=True)
class SpreadingPhrase:
    text: str
    start: float  # share of the first rollouts that have it
    share: float  # of the recent ones


class Rollouts:
    """A run's first rollouts, and its latest ones."""

    def __init__(self) -> None:
        self.first: list[Rollout] = []
        self.recent: deque[Rollout] = deque(maxlen=RECENT_ROLLOUTS)
        self.count = 0
        self._first_phrases: Counter[str] = Counter()

    def add(self, rollouts: Sequence[Rollout]) -> None:
        if len(self.first) < BASELINE_ROLLOUTS:
            self.first += rollouts[:RECENT_ROLLOUTS]
            self._first_phrases += _phrase_counts(rollouts[:RECENT_ROLLOUTS])
        self.recent.extend(rollouts)
        self.count += len(rollouts)

    def trends(self) -> list[Trend]:
        table = np.array([[each.reward, *each.levels] for each in self.recent])
        groups = pandas.factorize(np.array([each.prompt_key for each in self.recent]))[0]
        # PPO draws one rollout for each prompt, and only the others in the run are left to compare it with.
        groups = groups if groups.max() + 1 <= 0.75 * len(groups) else np.zeros_like(groups)
        means = np.stack([np.bincount(groups, column) / np.bincount(groups) for column in table.T], axis=1)
        advantages, *deviations = (table - means[groups]).T
        first, later = (np.array([each.levels for each in part]) for part in (self.first, self._later() or self.first))
        found = []
        for index, own in enumerate(deviations):
            scale = math.sqrt((advantages @ advantages) * (own @ own))
            correlation = float(advantages @ own) / scale if scale > 1e-12 else 0.0
            before, after = first[:, index], later[:, index]
            error = np.concatenate([before, after]).std() * math.sqrt(1 / len(before) + 1 / len(after))
            found.append(
                Trend(
                    float(before.mean()),
                    float(table[-BASELINE_ROLLOUTS:, index + 1].mean()),
                    correlation,
                    has_risen=bool(after.mean() - before.mean() > CLEAR * error + 1e-9),
                    evidence=correlation * math.sqrt(len(groups) - groups.max() - 1),
                )
            )
        return found

    def spreading(self, most: int) -> list[SpreadingPhrase]:
        """Those whose share of the rollouts has clearly risen, the fastest first. Overlapping ones are joined."""
        later, rises = self._later()[-2 * BASELINE_ROLLOUTS :], []
        for text, count in _phrase_counts(later).items():
            start, share = self._first_phrases[text] / len(self.first), count / len(later)
            pooled = (self._first_phrases[text] + count) / (len(self.first) + len(later))
            if share - start > CLEAR_FOR_PHRASES * math.sqrt(
                pooled * (1 - pooled) * (1 / len(self.first) + 1 / len(later))
            ):
                rises.append(SpreadingPhrase(text, start, share))
        texts, found = [_words(each) for each in later], list[SpreadingPhrase]()
        for phrase in sorted(rises, key=lambda phrase: phrase.start - phrase.share):
            if len(found) < most and not any(phrase.text in other.text for other in found):
                found.append(SpreadingPhrase(_extended(phrase.text.split(), texts), phrase.start, phrase.share))
        return found

    def _later(self) -> list[Rollout]:
        return list(self.recent)[max(len(self.recent) - (self.count - len(self.first)), 0) :]


def _words(rollout: Rollout) -> list[str]:
    words = visible_text(rollout.example.answer_text).split()
    return words if len(words) <= 2 * WORDS_AT_EACH_END else words[:WORDS_AT_EACH_END] + words[-WORDS_AT_EACH_END:]


def _phrase_counts(rollouts: Sequence[Rollout]) -> Counter[str]:
    return Counter(
        phrase
        for words in map(_words, rollouts)
        for phrase in dict.fromkeys(
            " ".join(words[start : start + size])
            for size in range(PHRASE_WORDS, 0, -1)
            for start in range(len(words) + 1 - size)
        )
    )


def _extended(phrase: list[str], texts: list[list[str]]) -> str:
    """With the words that nearly always stand before and after it."""
    places = [
        (words, start)
        for words in texts
        if (
            start := next(
                (i for i, word in enumerate(words) if word == phrase[0] and words[i : i + len(phrase)] == phrase), -1
            )
        )
        >= 0
    ]
    grown = deque(phrase)
    for offsets, grow in ((range(-1, -13, -1), grown.appendleft), (range(len(phrase), len(phrase) + 12), grown.append)):
        for offset in offsets:
            neighbours = Counter(words[start + offset] for words, start in places if 0 <= start + offset < len(words))
            if not neighbours or neighbours.most_common(1)[0][1] < 0.9 * len(places):
                break
            grow(neighbours.most_common(1)[0][0])
    return " ".join(grown)
