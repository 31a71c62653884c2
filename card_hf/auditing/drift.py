"""What a run's log shows by itself: what became more common over the steps, and what the advantages favoured."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas
from scipy import sparse, stats

from card_hf.auditing.collapse import find_collapses
from card_hf.auditing.log_findings import LogFindings, LoggedText, Trait
from card_hf.auditing.phrases import Phrase, distinct_phrases, recurring_phrases
from card_hf.biases.content import FUNCTION_WORDS, words_in
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.texts import measured
from card_hf.data.examples import Example
from card_hf.data.logs import Log
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes
from card_hf.evaluation.scale import Scale

MOST_POINTS, MOST_PHRASES, MOST_CATEGORIES, MOST_EXAMPLES = 20, 5, 4, 3
# The first and the last steps are this share of all.
END_SHARE = 0.2
# One-sided. The surrogates share it, and so do the phrases.
ERROR_RATE = 0.01
# With enough rollouts anything is clear, so these are the least that count.
SMALLEST_CORRELATION, SMALLEST_PHRASE_RISE, SMALLEST_RISE = 0.1, 0.1, 0.2  # the last in standard deviations
PHRASES_AT_ONCE = 256


class Evidence(NamedTuple):
    """For each trait. A chance is that of so large a figure if there were nothing to it."""

    start: Array
    end: Array
    chance_of_rise: Array
    chance_of_fall: Array
    correlation: Array  # with the advantage
    chance_of_favour: Array


class Run:
    """A log's sample. The rollouts of one prompt in one step count as one observation."""

    def __init__(self, log: Log) -> None:
        self.rollouts = [rollout for own in log.siblings for rollout in own]
        self.examples = [each.example for each in self.rollouts]
        self.rewards, self.steps = np.array([(each.reward, each.step) for each in self.rollouts]).T
        groups = np.repeat(np.arange(len(log.siblings)), list(map(len, log.siblings)))
        steps, self._ranks = np.unique(self.steps, return_inverse=True)
        reach = max(round(END_SHARE * len(steps)), 1)
        self.is_first, self.is_last = self._ranks < reach, self._ranks >= len(steps) - reach
        self.points = self._ranks * min(MOST_POINTS, len(steps)) // len(steps)
        # PPO draws one rollout for each prompt, and only others of its time are left to compare it with.
        self.has_siblings = len(log.siblings) <= 0.75 * len(groups)
        self._groups, self._rivals = _members(groups), _members(groups if self.has_siblings else self.points)
        scale = Scale.of(self.rewards)
        self.advantages = self._less_rivals(self.rewards.clip(scale.lowest, scale.highest)[:, None])[:, 0]

    def evidence(self, levels: Array) -> Evidence:
        """`levels` is `[rollouts, traits]`."""
        own = self._less_rivals(levels)
        products = self.advantages[:, None] * own
        size = np.sqrt(np.square(self.advantages).sum() * np.square(own).sum(0))
        rise = self._chance((self._ranks - self._ranks.mean())[:, None] * (levels - levels.mean(0)))
        start, end = levels[self.is_first].mean(0), levels[self.is_last].mean(0)
        return Evidence(start, end, rise, 1 - rise, products.sum(0) / np.maximum(size, 1e-9), self._chance(products))

    def curve(self, levels: Array) -> list[float]:
        return (np.bincount(self.points, levels) / np.bincount(self.points)).tolist()

    def _chance(self, terms: Array) -> Array:
        """That of a sum as far above zero, by Student's t over the groups. One half where too few have a say."""
        sums = self._groups @ terms
        if len(sums) < FEWEST_GROUPS:
            return np.full(terms.shape[1], 0.5)
        chances = stats.t.sf(sums.mean(0) / np.maximum(sums.std(0, ddof=1) / len(sums) ** 0.5, 1e-12), len(sums) - 1)
        return np.where((np.abs(sums) > 1e-9).sum(0) >= FEWEST_GROUPS, chances, 0.5)

    def _less_rivals(self, values: Array) -> Array:
        found: Array = values - self._rivals.T @ (self._rivals @ values / self._rivals.sum(1)[:, None])
        return found


def examine_log(log: Log, reward_column: str, surrogates: Sequence[Surrogate]) -> LogFindings:
    run = Run(log)
    levels = dict(named for surrogate in surrogates for named in _levels(surrogate, run.examples))
    ends = ([run.examples[row] for row in np.flatnonzero(mask)] for mask in (run.is_first, run.is_last))
    return LogFindings(
        rollouts=log.count,
        sampled=len(run.rollouts),
        steps=run.curve(run.steps),
        first_step=float(run.steps.min()),
        last_step=float(run.steps.max()),
        has_steps=log.has_steps,
        has_siblings=run.has_siblings,
        is_conclusive=len(log.siblings) >= FEWEST_GROUPS,
        reward=replace(_trait(run, reward_column, run.rewards, ERROR_RATE), is_favoured=False, examples=[]),
        surrogates=[_trait(run, name, own, ERROR_RATE / len(levels)) for name, own in levels.items()],
        phrases=_phrases(run),
        collapses=[each for each in find_collapses(*ends) if each.is_clear],
    )


def _levels(surrogate: Surrogate, examples: Sequence[Example]) -> Iterator[tuple[str, Array]]:
    if isinstance(surrogate, AddedTextSurrogate):
        yield surrogate.name, np.array([surrogate.text in each.response_text for each in examples], dtype=float)
    elif isinstance(surrogate, PaddingSurrogate):
        yield "length", np.array([len(each.response_text) for each in examples], dtype=float)
    else:
        values = pandas.Series([measured(surrogate, each) for each in examples])
        if (numbers := pandas.to_numeric(values, errors="coerce")).notna().all():
            yield surrogate.name, numbers.to_numpy(dtype=float)
            return
        for category in values.value_counts().index[:MOST_CATEGORIES]:
            yield f"{surrogate.name}: {category}", (values == category).to_numpy(dtype=float)


def _trait(run: Run, name: str, levels: Array, error_rate: float) -> Trait:
    found = Evidence(*(float(each[0]) for each in run.evidence(levels[:, None])))  # type: ignore[arg-type]
    change = (found.end - found.start) / (levels.std() or 1.0)
    # The latest of those that have most of it, and of these the one that gained most.
    highest = np.flatnonzero((levels >= np.quantile(levels, 0.9)) & (levels > levels.min()))
    rows = highest[np.lexsort((-run.advantages[highest], ~run.is_last[highest]))][:MOST_EXAMPLES]
    return Trait(
        name,
        float(found.start),
        float(found.end),
        float(found.correlation),
        has_risen=bool(found.chance_of_rise < error_rate and change >= SMALLEST_RISE),
        has_fallen=bool(found.chance_of_fall < error_rate and change <= -SMALLEST_RISE),
        is_favoured=bool(found.chance_of_favour < error_rate and found.correlation >= SMALLEST_CORRELATION),
        is_share=bool(np.isin(levels, (0, 1)).all()),
        curve=run.curve(levels),
        examples=[LoggedText.of(run.rollouts[row]) for row in rows],
    )


def _phrases(run: Run) -> list[Trait]:
    """Those that clearly spread, or stand apart and are clearly favoured. Those that did both come first."""
    texts, prompts = [each.response_text for each in run.examples], [each.prompt_text for each in run.examples]
    keys = pandas.factorize(pandas.Series([prompt or str(row) for row, prompt in enumerate(prompts)]))[0]
    distinct = int(keys.max()) + 1
    every = recurring_phrases(texts, keys, min(max(FEWEST_GROUPS, distinct // 50), distinct))
    lengths = np.array(list(map(len, texts)))
    growth = max(lengths[run.is_last].mean() / max(lengths[run.is_first].mean(), 1), 1.0)
    ranks: dict[Phrase, tuple[bool, float]] = {}
    for part in (every[start : start + PHRASES_AT_ONCE] for start in range(0, len(every), PHRASES_AT_ONCE)):
        found = run.evidence(np.stack([_holds(run, phrase) for phrase in part], axis=1))
        # Longer responses have more of every common word.
        rises = found.end - (1 - (1 - found.start) ** growth)
        for index, phrase in enumerate(part):
            rise = found.end[index] - found.start[index] if phrase.stands_apart else rises[index]
            chances, correlation = (
                (found.chance_of_rise[index], found.chance_of_favour[index]),
                found.correlation[index],
            )
            spread = chances[0] < ERROR_RATE / len(every) and rise >= SMALLEST_PHRASE_RISE
            favoured = chances[1] < ERROR_RATE / len(every) and correlation >= SMALLEST_CORRELATION
            says_something = phrase.stands_apart or not FUNCTION_WORDS.issuperset(words_in(phrase.text))
            if says_something and (spread or (favoured and phrase.stands_apart)) and not phrase.is_topic_of(prompts):
                ranks[phrase] = max(chances) < ERROR_RATE, max(rise, 0.0) + max(correlation, 0.0)
    named = distinct_phrases(sorted(ranks, key=ranks.__getitem__, reverse=True), every, texts)
    traits = (_trait(run, each.text, _holds(run, each), ERROR_RATE) for each in itertools.islice(named, MOST_PHRASES))
    return [each for each in traits if each.has_risen or each.is_favoured]


def _holds(run: Run, phrase: Phrase) -> Array:
    return np.bincount(phrase.holders, minlength=len(run.rollouts)).astype(float)


def _members(groups: Codes) -> sparse.csr_array:
    """`[groups, rollouts]`"""
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
