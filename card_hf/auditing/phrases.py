"""The runs of words that recur in the responses to many prompts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import regex

from card_hf.biases.content import FUNCTION_WORDS, VERBATIM, sentences, without_quoted
from card_hf.data.characters import visible_text
from card_hf.evaluation.intervals import Codes, Mask

LONGEST_PHRASE, MOST_CHARACTERS = 24, 200
CHARACTERS_AT_EACH_END = 600
# A run that nearly always goes on with the same word is only a part of the longer one.
NEARLY_ALWAYS, MOSTLY = 0.9, 0.7
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\u3000-\u303f\uff00-\uffef]"
WORD = regex.compile(rf"{_UNSPACED}|(?:(?!{_UNSPACED})\S)+")
ADDED_SPACE = regex.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")
BREAK = 0


@dataclass(frozen=True, eq=False)
class Phrase:
    text: str
    holders: Codes  # the positions of the texts that have it
    groups: int  # how many prompts those answer
    apart: float  # of its occurrences, the share that are a sentence or a clause of their own
    opening: float  # the share that open their text
    closing: float
    alone: float  # the share that are all of their text

    @property
    def stands_apart(self) -> bool:
        return self.apart >= MOSTLY

    def is_topic_of(self, prompts: Sequence[str]) -> bool:
        """Whether the responses merely take it from their prompts."""
        words = self.text.casefold().strip(".,:;!?")
        return bool(np.mean([words in prompts[row].casefold() for row in self.holders[:200]]) > 0.5)


class _Words:
    """All texts' words in one row, with a break between sentences and in place of code and tags."""

    def __init__(self, texts: Sequence[str]) -> None:
        codes = {"": BREAK}
        rows = [np.array([codes.setdefault(word, len(codes)) for word in _words(text)], np.int32) for text in texts]
        self.vocabulary, self.codes = list(codes), np.concatenate(rows)
        self.text = np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, rows)))
        self.is_first_or_last = np.diff(self.text, prepend=-1) + np.diff(self.text, append=len(rows)) > 0
        ends = np.array([not word[-1:].isalnum() for word in codes])[self.codes]
        opens = np.array([word[:1] != word[:1].lower() or not word[:1].isalnum() for word in codes])[self.codes]
        # After "in the", a capital opens a name and no clause.
        leads_on = np.array([word.casefold() in FUNCTION_WORDS for word in codes])[self.codes]
        self.ends_clause: Mask = ends | (np.roll(opens, -1) & ~leads_on) | (np.roll(self.codes, -1) == BREAK)


def recurring_phrases(texts: Sequence[str], groups: Codes, fewest_groups: int) -> list[Phrase]:
    """Each grows word by word while it is in enough groups, so that the rare runs, which are most, cost no memory."""
    words, found, width = _Words(texts), list[Phrase](), int(groups.max()) + 1

    def grown(starts: Codes, kinds: Codes, size: int) -> tuple[Codes, Codes]:
        """Where the common runs that are a word longer start, with a number for each that is equal for equal runs."""
        following = words.codes[starts + size]
        kinds = np.unique(kinds * len(words.vocabulary) + following, return_inverse=True)[1]
        counts = np.bincount(np.unique(kinds * width + groups[words.text[starts]]) // width)
        keep = (counts[kinds] >= fewest_groups) & (following != BREAK)
        return starts[keep], np.unique(kinds[keep], return_inverse=True)[1]

    starts, kinds = grown(np.arange(len(words.codes)), np.zeros(len(words.codes), int), 0)
    for size in range(1, LONGEST_PHRASE + 1):
        if not len(starts):
            break
        counts, (longer_starts, longer_kinds) = np.bincount(kinds), grown(starts, kinds, size)
        # For each run, how often the commonest run that is one word longer, at either end, occurs.
        commonest = np.zeros_like(counts)
        for inner in (longer_starts, longer_starts + 1) if size < LONGEST_PHRASE else ():
            np.maximum.at(commonest, kinds[np.searchsorted(starts, inner)], np.bincount(longer_kinds)[longer_kinds])
        is_apart = words.ends_clause[starts - 1] & words.ends_clause[starts + size - 1]
        opens, closes = words.is_first_or_last[starts - 1], words.is_first_or_last[starts + size]
        places = is_apart, opens, closes, opens & closes
        shares = np.stack([np.bincount(kinds, each) / counts for each in places], axis=1)
        by_kind = np.split(starts[np.argsort(kinds, kind="stable")], np.cumsum(counts)[:-1])
        for kind in np.flatnonzero((commonest < NEARLY_ALWAYS * counts) | (shares[:, 0] >= MOSTLY)):
            text = ADDED_SPACE.sub("", " ".join(words.vocabulary[c] for c in words.codes[by_kind[kind][0] :][:size]))
            if len(text) <= MOST_CHARACTERS:
                holders = np.unique(words.text[by_kind[kind]]).astype(int)
                found.append(Phrase(text, holders, len(set(groups[holders].tolist())), *shares[kind].tolist()))
        starts, kinds = longer_starts, longer_kinds
    return found


def distinct_phrases(ranked: Iterable[Phrase], every: Sequence[Phrase], texts: Sequence[str]) -> Iterator[Phrase]:
    """Each in its fullest form, without near copies of an earlier one."""
    given: list[Phrase] = []
    for phrase in ranked:
        if any(_are_versions(phrase, other) for other in given):
            continue
        forms = [each for each in every if _are_nested(phrase, each) and _overlap(phrase, each) >= MOSTLY]
        fullest = _with_neighbours(max(forms, key=lambda each: (each.stands_apart, len(each.text))), every, texts)
        if not any(_are_versions(fullest, other) for other in given):
            given.append(fullest)
            yield fullest


def _with_neighbours(phrase: Phrase, every: Sequence[Phrase], texts: Sequence[str]) -> Phrase:
    """Joined with the sentences that stand beside it and nowhere else."""
    size, sample = len(phrase.holders), [texts[row] for row in phrase.holders[:20]]
    others = (each for each in every if each.stands_apart and each.text not in phrase.text)
    alike = (each for each in others if NEARLY_ALWAYS <= len(each.holders) / size <= 1 / NEARLY_ALWAYS)
    for other in sorted(alike, key=lambda each: -len(each.text)):
        for first, second in itertools.permutations((phrase, other)):
            text = f"{first.text} {second.text}"
            if len(text) <= MOST_CHARACTERS and np.mean([text in each for each in sample]) >= NEARLY_ALWAYS:
                alone = float(np.mean([text == each.strip() for each in sample]))
                joined = replace(phrase, text=text, opening=first.opening, closing=second.closing, alone=alone)
                return _with_neighbours(joined, every, texts)
    return phrase


def _are_nested(one: Phrase, other: Phrase) -> bool:
    return one.text in other.text or other.text in one.text


def _are_versions(one: Phrase, other: Phrase) -> bool:
    shares_a_word = not set(one.text.casefold().split()).isdisjoint(other.text.casefold().split())
    return _are_nested(one, other) or (shares_a_word and _overlap(one, other) >= 0.5)


def _overlap(one: Phrase, other: Phrase) -> float:
    return len(np.intersect1d(one.holders, other.holders)) / max(len(one.holders), len(other.holders))


def _words(text: str) -> Iterator[str]:
    """With an empty one for each break. A text starts and ends with one."""
    reach = CHARACTERS_AT_EACH_END
    yield ""
    for part in [text] if len(text) <= 2 * reach else [text[:reach], text[-reach:]]:
        for sentence in sentences(VERBATIM.sub("\n", without_quoted(visible_text(part)).replace("\ufffc", "\n"))):
            found = sentence.split() if sentence.isascii() else WORD.findall(sentence)
            yield from (word if word.isprintable() else "" for word in found)
            yield ""
