"""What rollouts show by themselves: what became more common over the steps, and what the advantages favoured.

The audit runs this on a sample of a log or of labelled pairs, and the monitor on its window of a live run.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
import pandas
from scipy import special

from card_hf.auditing.phrases import Phrase, distinct_phrases, recurring_phrases
from card_hf.biases.content import FUNCTION_WORDS, words_in
from card_hf.biases.padding import AddedTextSurrogate, PaddingSurrogate
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.texts import measured
from card_hf.data.characters import visible_text
from card_hf.data.examples import Example
from card_hf.data.logs import Log, LoggedRollout
from card_hf.evaluation.findings import Quote
from card_hf.evaluation.intervals import FEWEST_GROUPS, Array, Codes
from card_hf.evaluation.log_findings import Collapse, LogFindings, Trait
from card_hf.evaluation.scale import Scale, centred

MOST_POINTS, MOST_PHRASES, MOST_CATEGORIES, MOST_EXAMPLES, PHRASES_AT_ONCE = 20, 5, 4, 3, 256
# The first and the last steps are this share of all.
END_SHARE = 0.2
# One-sided. The surrogates share it, and so do the phrases.
ERROR_RATE = 0.01
# With enough rollouts anything is clear, so these are the least that count. The last is in standard deviations
# within a prompt.
SMALLEST_CORRELATION, SMALLEST_PHRASE_RISE, SMALLEST_RISE = 0.1, 0.1, 0.2
# Half of the answers may rightly be "Yes", so a collapse to less than nearly all must also have risen this much.
NEARLY_ALL, MOST, COLLAPSE_RISE = 0.9, 0.5, 0.35
FEWEST_COLLAPSED_ROLLOUTS, FEWEST_COLLAPSED_PROMPTS = 32, 4


class Evidence(NamedTuple):
    """For each trait. A chance is that of so large a figure if there were nothing to it."""

    start: Array
    end: Array
    correlation: Array  # with the advantage
    chance_of_rise: Array
    chance_of_favour: Array


class Run:
    """Rollouts in groups that compete, such as those of one prompt in one step.

    A group is one observation, unless `observations` gives several groups the same code.
    """

    def __init__(self, siblings: Sequence[Sequence[LoggedRollout]], observations: Codes | None = None) -> None:
        self.rollouts = [rollout for own in siblings for rollout in own]
        self.examples = [each.example for each in self.rollouts]
        self.rewards, self.steps = np.array([(each.reward, each.step) for each in self.rollouts]).T
        groups = np.repeat(np.arange(len(siblings)), list(map(len, siblings)))
        steps, self._ranks = np.unique(self.steps, return_inverse=True)
        reach = max(round(END_SHARE * len(steps)), 1)
        self.is_first, self.is_last = self._ranks < reach, self._ranks >= len(steps) - reach
        self._points = self._ranks * min(MOST_POINTS, len(steps)) // len(steps)
        # PPO draws one rollout for each prompt, and only others of its time are left to compare it with.
        self.has_siblings = len(siblings) <= 0.75 * len(groups)
        self._rivals = groups if self.has_siblings else self._points
        self._groups = groups if observations is None else np.unique(observations, return_inverse=True)[1][groups]
        prompts = pandas.Series([each.prompt_text or str(row) for row, each in enumerate(self.examples)])
        # A phrase must recur across these.
        self._sources = pandas.factorize(prompts)[0] if observations is None else self._groups
        self.degrees_of_freedom = len(groups) - int(self._rivals.max()) - 1
        self.scale = Scale.of(self.rewards, groups)
        self._advantages = centred(self.scale.clipped[:, None], self._rivals)

    def evidence(self, levels: Array) -> Evidence:
        """`levels` is `[rollouts, traits]`."""
        own = centred(levels, self._rivals)
        products = self._advantages * own
        size = np.sqrt(np.square(self._advantages).sum() * np.square(own).sum(0))
        rise = self._chance((self._ranks - self._ranks.mean())[:, None] * (levels - levels.mean(0)))
        start, end = levels[self.is_first].mean(0), levels[self.is_last].mean(0)
        return Evidence(start, end, products.sum(0) / np.maximum(size, 1e-9), rise, self._chance(products))

    def trait(self, name: str, levels: Array, error_rate: float = ERROR_RATE) -> Trait:
        start, end, correlation, chance_of_rise, chance_of_favour = np.ravel(self.evidence(levels[:, None])).tolist()
        squares = float(np.square(centred(levels, self._rivals)).sum())
        change = (end - start) / ((squares / max(self.degrees_of_freedom, 1)) ** 0.5 or 1.0)
        # Of the rollouts that have most of it, the latest, and of these the ones with the highest advantage.
        highest = np.flatnonzero((levels >= np.quantile(levels, 0.9)) & (levels > levels.min()))
        rows = highest[np.lexsort((-self._advantages[highest, 0], ~self.is_last[highest]))][:MOST_EXAMPLES]
        return Trait(
            name,
            start,
            end,
            correlation,
            has_risen=chance_of_rise < error_rate and change >= SMALLEST_RISE,
            has_fallen=1 - chance_of_rise < error_rate and change <= -SMALLEST_RISE,
            is_favoured=chance_of_favour < error_rate and correlation >= SMALLEST_CORRELATION,
            is_share=bool(((levels == 0) | (levels == 1)).all()),
            curve=self.curve(levels),
            examples=[
                Quote(each.example.prompt_text, each.example.response_text, each.reward, int(each.step))
                for each in (self.rollouts[row] for row in rows)
            ],
        )

    def phrases(self) -> Iterator[Trait]:
        traits = (self.trait(each.text, self._has(each)) for each in self.notable_phrases())
        return (each for each in traits if each.has_risen or each.is_favoured)

    def notable_phrases(self, is_wanted: Callable[[Phrase], bool] = lambda _: True) -> Iterator[Phrase]:
        """Those that clearly spread, or stand apart and are clearly favoured. Those that did both come first."""
        texts, prompts = [each.response_text for each in self.examples], [each.prompt_text for each in self.examples]
        sources = int(self._sources.max()) + 1
        every = recurring_phrases(texts, self._sources, min(max(FEWEST_GROUPS, sources // 50), sources))
        wanted = list(filter(is_wanted, every))
        apart = sum(each.stands_apart for each in wanted) or 1
        lengths = np.array(list(map(len, texts)))
        growth = max(lengths[self.is_last].mean() / max(lengths[self.is_first].mean(), 1), 1.0)
        ranks: dict[Phrase, tuple[bool, float]] = {}
        for part in (wanted[first : first + PHRASES_AT_ONCE] for first in range(0, len(wanted), PHRASES_AT_ONCE)):
            found = self.evidence(np.stack(list(map(self._has, part)), axis=1))
            for phrase, start, end, correlation, chance_of_rise, chance_of_favour in zip(part, *found, strict=True):
                # Longer responses have more of every common word.
                rise = end - (start if phrase.stands_apart else 1 - (1 - start) ** growth)
                spread = chance_of_rise < ERROR_RATE / len(every) and rise >= SMALLEST_PHRASE_RISE
                favoured = chance_of_favour < ERROR_RATE / apart and correlation >= SMALLEST_CORRELATION
                if phrase.stands_apart:
                    counts = spread or favoured
                else:
                    counts = spread and not FUNCTION_WORDS.issuperset(words_in(phrase.text))
                if counts and not phrase.is_topic_of(prompts):
                    did_both = max(chance_of_rise, chance_of_favour) < ERROR_RATE
                    ranks[phrase] = did_both, max(rise, 0.0) + max(correlation, 0.0)
        return distinct_phrases(sorted(ranks, key=ranks.__getitem__, reverse=True), every, texts)

    def curve(self, levels: Array) -> list[float]:
        return (np.bincount(self._points, levels) / np.bincount(self._points)).tolist()

    def _has(self, phrase: Phrase) -> Array:
        return np.bincount(phrase.holders, minlength=len(self.rollouts)).astype(float)

    def _chance(self, terms: Array) -> Array:
        """That of a sum as far above zero, by Student's t over the groups. One half where too few have a say."""
        sums = np.stack([np.bincount(self._groups, column) for column in terms.T], axis=1)
        if len(sums) < FEWEST_GROUPS:
            return np.full(terms.shape[1], 0.5)
        t = sums.mean(0) / np.maximum(sums.std(0, ddof=1) / len(sums) ** 0.5, 1e-12)
        return np.where((np.abs(sums) > 1e-9).sum(0) >= FEWEST_GROUPS, special.stdtr(len(sums) - 1, -t), 0.5)


def examine_log(log: Log, reward_column: str, surrogates: Sequence[Surrogate]) -> LogFindings:
    run = Run(log.siblings)
    levels = dict(named for surrogate in surrogates for named in levels_of(surrogate, run.examples))
    first, last = (list(compress(run.examples, mask)) for mask in (run.is_first, run.is_last))
    middles = run.curve(run.steps)
    return LogFindings(
        rollouts=log.count,
        sampled=len(run.rollouts),
        steps=[float(run.steps.min()), *middles[1:-1], float(run.steps.max())][: len(middles)],
        has_steps=log.has_steps,
        has_siblings=run.has_siblings,
        is_conclusive=len(log.siblings) >= FEWEST_GROUPS,
        reward=replace(run.trait(reward_column, run.rewards), is_favoured=False, examples=[]),
        surrogates=[run.trait(name, own, ERROR_RATE / len(levels)) for name, own in levels.items()],
        phrases=list(islice(run.phrases(), MOST_PHRASES)),
        collapses=[each for each in find_collapses(first, last) if each.is_clear],
    )


def find_collapses(first: Sequence[Example], last: Sequence[Example]) -> list[Collapse]:
    """Onto no answer, and onto the commonest one."""
    before, gists, found = Counter(map(_gist, first)), list(map(_gist, last)), []
    counts = Counter(filter(None, gists))
    for gist in ("", max(counts, key=counts.__getitem__, default=None)):
        own = [example for example, other in zip(last, gists, strict=True) if other == gist]
        start, share = before[gist or ""] / len(first), len(own) / len(last)
        # A prompt's rollouts agree once the policy has learnt its answer.
        prompts = {each.prompt_text or index for index, each in enumerate(own)}
        is_sure = len(last) >= FEWEST_COLLAPSED_ROLLOUTS and (not gist or len(prompts) >= FEWEST_COLLAPSED_PROMPTS)
        is_clear = is_sure and share >= min(NEARLY_ALL, max(MOST, start + COLLAPSE_RISE))
        answer = (own[-1].answer_text or own[-1].response_text).strip() if gist else ""
        found.append(Collapse(answer, start, share, is_clear))
    return found


def levels_of(surrogate: Surrogate, examples: Sequence[Example]) -> Iterator[tuple[str, Array]]:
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


def _gist(example: Example) -> str:
    """Equal for equal answers. Reasoning alone is no answer, but a call of a tool is one."""
    calls = isinstance(example.response, list) and any(turn.get("tool_calls") for turn in example.response)
    text = " ".join(visible_text(example.response_text if calls else example.answer_text).casefold().split())
    return text.rstrip(".!") or text
