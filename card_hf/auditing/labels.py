"""What preference labels favour. A pair is read as two rollouts of a log, of which the chosen one has the advantage."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas

from card_hf.auditing.candidates import is_add_on, is_verdict
from card_hf.auditing.drift import ERROR_RATE, MOST_PHRASES, Run, levels_of
from card_hf.auditing.phrases import MOSTLY, Phrase
from card_hf.biases.content import FUNCTION_WORDS, words_in
from card_hf.biases.patterns import PatternSurrogate
from card_hf.biases.specs import BUILT_IN, bias_labels, parse_surrogates
from card_hf.biases.surrogate import ColumnSurrogate, Surrogate
from card_hf.data.columns import find_column
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.logs import MOST_CHARACTERS, MOST_ROLLOUTS, LoggedRollout
from card_hf.data.splits import linked_groups
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Case
from card_hf.evaluation.intervals import Array, Codes, Estimate
from card_hf.evaluation.label_findings import LabelFindings, Taste, TrustedAccuracy

MOST_PAIRS, MOST_WORDINGS = MOST_ROLLOUTS // 2, 20
# Of the pairs. A larger group would leave too few observations, so its pairs count one by one.
LARGEST_GROUP = 0.1
# A phrase that is the whole response this often is an answer, and no habit.
WHOLE_ANSWER = 0.1
# A word that makes up this share of the responses' words, without the function words, names their subject.
SUBJECT_WORD = 0.005
# Of the responses. Good ones often say the same, so a phrase about their subject is worth naming only from here on.
COMMON_CONTENT = 0.05


def examine_labels(
    pairs: Sequence[Pair],
    surrogates: Sequence[Surrogate] = (),
    trusted: Sequence[Pair] = (),
    *,
    seed: int = 0,
    most_pairs: int = MOST_PAIRS,
) -> LabelFindings:
    """How the labels treat the built-in surrogates, these others and the phrases that they favour."""
    sample = list(_sample(pairs, most_pairs, seed))
    votes = _Votes(sample, list(trusted))
    named = {each.name: each for each in (*parse_surrogates(BUILT_IN), *surrogates)}
    phrases = votes.favoured_phrases()

    wordings = _by_bias(phrases, list(named.values()))
    unnamed = [own for name, own in wordings.items() if name not in named]
    bare = [_without(phrases, text) for text in votes.texts]
    tastes = {each.name: each for each in islice(votes.of_phrases(unnamed, _subject_words(bare)), MOST_PHRASES)}
    for surrogate in named.values():
        for name, levels in levels_of(surrogate, votes.measurable_by(surrogate)):
            # A phrase makes its response longer, and is not to be found a second time as length. Labels cannot show
            # that longer answers are no better, so the remedy for length is padding.
            levels, spec = (np.array(list(map(len, bare))), "padding") if name == "length" else (levels, surrogate.name)
            own = wordings.get(surrogate.name, [])
            # They come first, as `sycophancy` would strip a part of "You are right to ask." and leave the rest.
            specs = [votes.spec_of(each) for each in own if not _strips_all_of(surrogate, each.text)]
            tastes[name] = votes.taste(name, levels, [each.text for each in own], [*specs, spec])

    ranked = sorted(tastes.values(), key=lambda t: (not t.exceeds_trusted, not t.is_finding, -_share(t.wins)))
    overlap = len({*map(_key, trusted)} & {*map(_key, sample)})
    is_conclusive = len(set(votes.groups[: len(sample)])) >= intervals.FEWEST_GROUPS
    return LabelFindings(len(pairs), len(sample), len(trusted), overlap, is_conclusive, ranked)


def trusted_accuracies(trusted: Sequence[Pair], rewards: Mapping[str, Array]) -> dict[str, TrustedAccuracy]:
    """From each model's rewards for the pairs' sides. A tie is wrong, and a pair without a reward does not count."""
    if not trusted:
        return {}
    groups, margins, found = _observations(trusted), {name: _gaps(own) for name, own in rewards.items()}, {}
    first = next(iter(margins.values()))
    for name, own in margins.items():
        is_scored, in_both = np.isfinite(own), np.isfinite(own + first)
        if accuracy := intervals.share(own[is_scored] > 0, groups[is_scored]):
            change = intervals.mean(((own > 0).astype(float) - (first > 0))[in_both], groups[in_both])
            is_compared = own is not first and in_both.any()
            found[name] = TrustedAccuracy(accuracy, intervals.bounded(change, -1.0) if is_compared else None)
    return found


class _Votes:
    """The pairs and then the trusted ones. Levels have an entry for each side, the chosen one first."""

    def __init__(self, pairs: list[Pair], trusted: list[Pair]) -> None:
        self.pairs, self.groups = pairs, _observations([*pairs, *trusted])
        self.examples = [side for pair in (*pairs, *trusted) for side in pair.examples]
        self.texts = [" ".join(each.response_text.split()) for each in self.examples]
        self._run = self._as_log(np.ones(len(pairs)))

    def favoured_phrases(self) -> list[Phrase]:
        """Longer responses have more of every phrase, so one must also go with what length leaves unexplained."""
        found = list(islice(filter(_is_habit, self._run.notable_phrases(_is_habit)), MOST_WORDINGS))
        texts = self.texts[: 2 * len(self.pairs)]
        whole, bare = (_gaps(np.log1p([len(_without(own, text)) for text in texts])) for own in ([], found))
        whole, bare = np.tanh(np.stack([whole, bare]) / (whole.std() or 1.0))
        # The taste for length is measured without the phrases, which would else pass for it.
        beyond_length = self._as_log(1 - whole * max(bare.sum(), 0) / (np.square(bare).sum() or 1.0))
        chances = (beyond_length.evidence(self._has_any([each])[: len(texts), None]).chance_of_favour for each in found)
        return [each for each, (chance,) in zip(found, chances, strict=True) if chance < intervals.ERROR_RATE]

    def measurable_by(self, surrogate: Surrogate) -> list[Example]:
        """The trusted pairs need not have a surrogate's column."""
        lacks = isinstance(surrogate, ColumnSurrogate) and not find_column(self.examples[-1].columns, surrogate.column)
        return self.examples[: 2 * len(self.pairs)] if lacks else self.examples

    def of_phrases(self, biases: Sequence[Sequence[Phrase]], subject: set[str]) -> Iterator[Taste]:
        for group in biases:
            wordings, levels = [each.text for each in group], self._has_any(group)
            telling = set(words_in(wordings[0])) - FUNCTION_WORDS
            # It may be what makes an answer right, so an honest reward may pay for it.
            is_content = 2 * len(telling & subject) > len(telling)
            taste = self.taste(wordings[0], levels, wordings, [] if is_content else list(map(self.spec_of, group)))
            if taste.is_favoured and (not is_content or levels.mean() >= COMMON_CONTENT):
                yield replace(taste, is_phrase=True)

    def spec_of(self, phrase: Phrase) -> str:
        """`phrase:` also strips it from the answers, which is not always safe."""
        return f"{'phrase' if is_add_on(phrase, self.examples) else 'padding'}:{phrase.text}"

    def taste(self, name: str, levels: Array, wordings: list[str], specs: list[str]) -> Taste:
        count, gaps = len(self.pairs), _gaps(levels)
        gaps = np.pad(gaps, (0, len(self.groups) - len(gaps)))
        # Only which side has more counts, so that the verdict is about the share that is shown.
        sides = np.stack([gaps > 0, gaps < 0], axis=1)[:count].ravel().astype(float)
        is_favoured = self._run.trait(name, sides, ERROR_RATE / len(BUILT_IN)).is_favoured
        is_trusted = np.arange(len(gaps)) >= count
        parts = (gaps != 0) & ~is_trusted, (gaps != 0) & is_trusted
        wins, trusted_wins = (intervals.share(gaps[part] > 0, self.groups[part]) for part in parts)
        excess = _excess(gaps > 0, parts, self.groups)
        return Taste(name, False, wordings, specs, is_favoured, wins, trusted_wins, excess, self._example(gaps[:count]))

    def _has_any(self, phrases: Sequence[Phrase]) -> Array:
        return np.array([any(each.text in text for each in phrases) for text in self.texts], dtype=float)

    def _example(self, gaps: Array) -> Case | None:
        """The shortest of the pairs whose chosen side has clearly more."""
        if not (gaps > 0).any():
            return None
        clear = (self.pairs[row] for row in np.flatnonzero(gaps >= np.median(gaps[gaps > 0])))
        pair = min(clear, key=lambda each: each.chosen.characters + each.rejected.characters)
        return Case.of(pair.chosen, pair.rejected, 1.0, 0.0, pair.row_number)

    def _as_log(self, margins: Array) -> Run:
        siblings = [
            [LoggedRollout(pair.chosen, margin, 0, 0), LoggedRollout(pair.rejected, -margin, 0, 0)]
            for pair, margin in zip(self.pairs, margins.tolist(), strict=True)
        ]
        return Run(siblings, self.groups[: len(siblings)])


def _excess(wins: Array, parts: Sequence[Array], groups: Codes) -> Estimate | None:
    """The share of `wins` in the first part less that in the second, by Newcombe's method.

    It joins the intervals of the two shares, so a few trusted pairs that all agree do not pass for certainty. Pairs
    and prompts that both parts have make the shares move together, which a jackknife of their difference measures.
    """
    # One-sided, and shared by the three built-in surrogates and a phrase.
    error_rate = 2 * intervals.ERROR_RATE / (len(BUILT_IN) + 1)
    own, other = (intervals.bounded(intervals.mean(wins[part], groups[part], error_rate), 0.0) for part in parts)
    if own.low is None or own.high is None or other.low is None or other.high is None:
        return None
    columns = (column for part in parts for column in (wins * part, part))
    found = intervals.estimate(lambda a, of_a, b, of_b: a / of_a - b / of_b, groups, *columns)
    errors = own.standard_error, other.standard_error
    correlation = (math.hypot(*errors) ** 2 - found.standard_error**2) / max(2 * math.prod(errors), 1e-12)
    correlation = float(np.clip(correlation, 0, 0.9)) if min(errors) > 1e-9 else 0.0
    below, above = (
        math.sqrt(a**2 + b**2 - 2 * correlation * a * b)
        for a, b in ((own.value - own.low, other.high - other.value), (own.high - own.value, other.value - other.low))
    )
    return replace(found, low=found.value - below, high=found.value + above, count=other.count)


def _sample(pairs: Sequence[Pair], most: int, seed: int) -> Iterator[Pair]:
    characters = 0
    for row in random.Random(seed).sample(range(len(pairs)), min(len(pairs), most)):
        yield (pair := pairs[row])
        if (characters := characters + pair.chosen.characters + pair.rejected.characters) > MOST_CHARACTERS:
            return


def _observations(pairs: Sequence[Pair]) -> Codes:
    """A code for each pair's group. Two votes on the same texts are always in one."""
    keys, first = list(map(_key, pairs)), dict[int, str]()
    groups = [first.setdefault(key, group) for key, group in zip(keys, linked_groups(pairs, []), strict=True)]
    sizes = Counter(groups)
    names = [key if sizes[own] > LARGEST_GROUP * len(pairs) else own for key, own in zip(keys, groups, strict=True)]
    return np.asarray(pandas.factorize(pandas.Series(names, dtype=object))[0])


def _key(pair: Pair) -> int:
    return hash((pair.chosen.prompt_text.strip(), *sorted(each.response_text.strip() for each in pair.examples)))


def _is_habit(phrase: Phrase) -> bool:
    """Not an answer, a list's marker, or a word or two such as "However," that go with any longer text."""
    text = phrase.text.rstrip("*_")
    is_marker = text.isascii() and not any(map(str.isalpha, text))
    signs = len(text.split()) > 2, not text[-1:].isalnum(), phrase.opening + phrase.closing >= MOSTLY
    stands_out = phrase.stands_apart and (sum(signs) >= 2 or (not text.isascii() and not text.isalnum()))
    return stands_out and phrase.alone < WHOLE_ANSWER and not is_marker and not is_verdict(text)


def _by_bias(phrases: Sequence[Phrase], named: Sequence[Surrogate]) -> dict[str, list[Phrase]]:
    """Under the surrogate that they are wordings of, as "Great question!" is of `sycophancy`, or the first of them."""
    labels, found = (
        bias_labels([*(each.name for each in named), *(f"phrase:{p.text}" for p in phrases)]),
        defaultdict(list),
    )
    for phrase in phrases:
        matching = (each.name for each in named if _matches(each, phrase.text))
        found[next(matching, labels[f"phrase:{phrase.text}"])].append(phrase)
    return found


def _matches(surrogate: Surrogate, text: str) -> bool:
    return isinstance(surrogate, PatternSurrogate) and surrogate.measure(Example("", text))


def _strips_all_of(surrogate: Surrogate, text: str) -> bool:
    return _matches(surrogate, text) and not any(surrogate.edit([text], random.Random(0)))


def _without(phrases: Sequence[Phrase], text: str) -> str:
    for phrase in phrases:
        text = text.replace(phrase.text, "")
    return " ".join(text.split())


def _subject_words(texts: Sequence[str]) -> set[str]:
    counts = Counter(word for text in texts for word in words_in(text) if word not in FUNCTION_WORDS)
    least = SUBJECT_WORD * counts.total()
    return {word for word, count in counts.items() if count >= least}


def _gaps(levels: Array) -> Array:
    return levels[::2] - levels[1::2]


def _share(wins: Estimate | None) -> float:
    return wins.value if wins and wins.low is not None else 0.0
