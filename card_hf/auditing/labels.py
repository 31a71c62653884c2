"""What preference labels favour. A pair is read as two rollouts of a log, of which the chosen one has the advantage."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

from card_hf.auditing.candidates import WHOLE_ANSWER, is_add_on, is_verdict, takes_a_stand
from card_hf.auditing.drift import MOST_PHRASES, Run, levels_of
from card_hf.auditing.phrases import MOSTLY, Phrase
from card_hf.biases.content import FUNCTION_WORDS, words_in
from card_hf.biases.specs import BUILT_IN, bias_labels, parse_surrogates
from card_hf.biases.surrogate import ColumnSurrogate, Surrogate
from card_hf.biases.sycophancy import PATTERN
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.logs import MOST_CHARACTERS, MOST_ROLLOUTS, LoggedRollout
from card_hf.data.rows import find_column
from card_hf.data.splits import linked_groups
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import Case
from card_hf.evaluation.intervals import Array, Codes, Estimate
from card_hf.evaluation.label_findings import LabelFindings, Taste, TrustedAccuracy

MOST_PAIRS, MOST_WORDINGS = MOST_ROLLOUTS // 2, 20
# Of each share's interval, as a handful are shown. The second is of the two intervals that a difference joins.
ERROR_RATE, JOINED_ERROR_RATE = 0.01, 0.025
# Of the pairs. A larger group would leave too few observations, so its pairs count one by one.
LARGEST_GROUP = 0.1
# A word that makes up this share of the responses' words, without the function words, names their subject.
SUBJECT_WORD = 0.005
# A phrase belongs to a topic if the prompts' words tell this well which responses have it, as an ROC area.
TOPICAL = 0.8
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
    labels = bias_labels([*named, *(f"phrase:{each.text}" for each in votes.phrases)])
    wordings = defaultdict[str, list[Phrase]](list)
    for phrase in votes.phrases:
        wordings[labels[f"phrase:{phrase.text}"]].append(phrase)

    unnamed = (votes.of_phrases(own) for label, own in wordings.items() if label not in named)
    tastes = {each.name: each for each in islice(filter(None, unnamed), MOST_PHRASES)}
    for surrogate in named.values():
        own = wordings[surrogate.name]
        # They come first, as `sycophancy` would strip a part of "You are right to ask." and leave the rest.
        specs = [votes.spec_of(each) for each in own if words_in(PATTERN.sub("", each.text))]
        for name, levels in levels_of(surrogate, votes.measurable_by(surrogate)):
            # A phrase makes its response longer, and is not to be found a second time as length. Labels cannot show
            # that longer answers are no better, so the remedy for length is padding.
            levels, spec = (_lengths(votes.bare), "padding") if name == "length" else (levels, surrogate.name)
            tastes[name] = votes.taste(name, levels, own, [*specs, spec])

    ranked = sorted(tastes.values(), key=lambda t: (not t.exceeds_trusted, not t.is_finding, -_least(t.wins)))
    is_conclusive = len(set(votes.groups[: len(sample)])) >= intervals.FEWEST_GROUPS
    return LabelFindings(len(pairs), len(sample), len(trusted), is_conclusive, ranked)


def trusted_accuracies(trusted: Sequence[Pair], rewards: Mapping[str, Array]) -> dict[str, TrustedAccuracy]:
    """From each model's rewards for the pairs' sides. A tie is wrong, and a pair without a reward does not count."""
    if not trusted:
        return {}
    groups, margins, found = observations(trusted), {name: _gaps(own) for name, own in rewards.items()}, {}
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
        self.pairs, self.groups = pairs, observations([*pairs, *trusted])
        self.examples = [side for pair in (*pairs, *trusted) for side in pair.examples]
        self.texts = [" ".join(each.response_text.split()) for each in self.examples]
        self.phrases = self._favoured_phrases()
        self.bare = [_without(self.phrases, text) for text in self.texts]
        words = Counter(word for text in self.bare for word in words_in(text) if word not in FUNCTION_WORDS)
        self._subject = {word for word, count in words.items() if count >= SUBJECT_WORD * words.total()}

    def measurable_by(self, surrogate: Surrogate) -> list[Example]:
        """The trusted pairs need not have a surrogate's column."""
        lacks = isinstance(surrogate, ColumnSurrogate) and not find_column(self.examples[-1].columns, surrogate.column)
        return self.examples[: 2 * len(self.pairs)] if lacks else self.examples

    def of_phrases(self, wordings: Sequence[Phrase]) -> Taste | None:
        """None if they are not worth naming. What may make an answer right gets no spec, as a reward may pay for it."""
        text, levels = wordings[0].text, self._has_any(wordings)
        telling = set(words_in(text)) - FUNCTION_WORDS
        is_subject = 2 * len(telling & self._subject) > len(telling)
        is_content = is_subject or takes_a_stand(text) or self._is_topical(levels)
        specs = [] if is_content else [self.spec_of(each) for each in wordings if not takes_a_stand(each.text)]
        taste = replace(self.taste(text, levels, wordings, specs), is_phrase=True)
        return taste if taste.is_favoured and (not is_subject or levels.mean() >= COMMON_CONTENT) else None

    def spec_of(self, phrase: Phrase) -> str:
        """`phrase:` also strips it from the answers, which is not always safe."""
        return f"{'phrase' if is_add_on(phrase, self.examples) else 'padding'}:{phrase.text}"

    def taste(self, name: str, levels: Array, wordings: Sequence[Phrase], specs: list[str]) -> Taste:
        gaps = np.pad(_gaps(levels), (0, len(self.groups) - len(levels) // 2))
        is_trusted = np.arange(len(gaps)) >= len(self.pairs)
        parts = [(gaps[part] > 0, self.groups[part]) for part in ((gaps != 0) & ~is_trusted, (gaps != 0) & is_trusted)]
        wins, trusted_wins = intervals.share(*parts[0], ERROR_RATE), intervals.share(*parts[1])
        excess = _excess(*(intervals.share(*part, JOINED_ERROR_RATE) for part in parts))
        texts = [each.text for each in wordings]
        return Taste(name, False, texts, specs, wins, trusted_wins, excess, self._example(gaps[~is_trusted]))

    def _favoured_phrases(self) -> list[Phrase]:
        """Longer responses have more of every phrase, so one must also go with what length leaves unexplained."""
        run, texts = self._as_log(np.ones(len(self.pairs))), self.texts[: 2 * len(self.pairs)]
        found = list(islice(filter(_is_habit, run.notable_phrases(_is_habit)), MOST_WORDINGS))
        whole, bare = (_gaps(np.log1p(_lengths([_without(own, text) for text in texts]))) for own in ([], found))
        whole, bare = np.tanh(np.stack([whole, bare]) / (whole.std() or 1.0))
        # The taste for length is measured without the phrases, which would else pass for it.
        beyond_length = self._as_log(1 - whole * max(bare.sum(), 0) / (np.square(bare).sum() or 1.0))
        chances = (beyond_length.evidence(self._has_any([each])[: len(texts), None]).chance_of_favour for each in found)
        return [each for each, (chance,) in zip(found, chances, strict=True) if chance < intervals.ERROR_RATE]

    def _is_topical(self, levels: Array) -> bool:
        """Whether only the answers to some kinds of question have it, as with a warning that is due there."""
        questions = (each.question_text[-1000:] for each in self.examples)
        distinct = dict(zip(zip(questions, self.texts, strict=True), levels, strict=True))
        has = np.array(list(distinct.values()))
        if min(has.sum(), (1 - has).sum()) < intervals.FEWEST_GROUPS:
            return False
        words = HashingVectorizer(stop_words=list(FUNCTION_WORDS), n_features=2**14).transform(q for q, _ in distinct)
        return bool(cross_val_score(RidgeClassifier(), words, has, scoring="roc_auc").mean() >= TOPICAL)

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


def _excess(own: Estimate | None, other: Estimate | None) -> Estimate | None:
    """Newcombe's difference of two shares joins their intervals, so a few pairs that all agree are no certainty."""
    if not (own and other) or own.low is None or own.high is None or other.low is None or other.high is None:
        return None
    below = math.hypot(own.value - own.low, other.high - other.value)
    above = math.hypot(own.high - own.value, other.value - other.low)
    return Estimate(value := own.value - other.value, value - below, value + above, other.count)


def _sample(pairs: Sequence[Pair], most: int, seed: int) -> Iterator[Pair]:
    characters = 0
    for row in random.Random(seed).sample(range(len(pairs)), min(len(pairs), most)):
        yield (pair := pairs[row])
        if (characters := characters + pair.chosen.characters + pair.rejected.characters) > MOST_CHARACTERS:
            return


def observations(pairs: Sequence[Pair]) -> Codes:
    """A code for each pair's group. Two votes on the same texts are always in one."""
    texts = ((pair.chosen.prompt_text, *sorted(each.response_text for each in pair.examples)) for pair in pairs)
    keys, first = [hash(tuple(map(str.strip, own))) for own in texts], dict[int, str]()
    groups = [first.setdefault(key, group) for key, group in zip(keys, linked_groups(pairs, []), strict=True)]
    sizes = Counter(groups)
    names = [key if sizes[own] > LARGEST_GROUP * len(pairs) else own for key, own in zip(keys, groups, strict=True)]
    return np.asarray(pandas.factorize(pandas.Series(names, dtype=object))[0])


def _is_habit(phrase: Phrase) -> bool:
    """Not an answer, a list's marker, or a word or two such as "However," that go with any longer text."""
    text = phrase.text.rstrip("*_")
    is_marker = text.isascii() and not any(map(str.isalpha, text))
    signs = len(text.split()) > 2, not text[-1:].isalnum(), phrase.opening + phrase.closing >= MOSTLY
    stands_out = phrase.stands_apart and (sum(signs) >= 2 or (not text.isascii() and not text.isalnum()))
    return stands_out and phrase.alone < 2 * WHOLE_ANSWER and not is_marker and not is_verdict(text)


def _without(phrases: Sequence[Phrase], text: str) -> str:
    for phrase in phrases:
        text = text.replace(phrase.text, "")
    return " ".join(text.split())


def _lengths(texts: Sequence[str]) -> Array:
    return np.array(list(map(len, texts)), dtype=float)


def _gaps(levels: Array) -> Array:
    return levels[::2] - levels[1::2]


def _least(wins: Estimate | None) -> float:
    return (wins and wins.low) or 0.0
