"""The little English grammar that a swap needs."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import regex


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


DETERMINERS = word_set("a an the this that these those some any no another each my your our their his her its")
PREPOSITIONS = word_set("""about above across after against along amid among around as at before behind below beneath
    beside between beyond by despite down during except for from in inside into like near of off on onto out outside
    over per regarding since than through throughout to toward towards under unless until up upon via with within
    without""")
FINITE_VERBS = word_set("""is isn't are aren't was wasn't were weren't has hasn't have had does doesn't do did didn't
    can cannot can't could would should shall must may won't""")
# No noun phrase goes on with one of these.
CLOSING_WORDS = (
    DETERMINERS
    | PREPOSITIONS
    | FINITE_VERBS
    | word_set("""and or but nor so yet because although though while whereas if whether when whenever where wherever
    why how what whatever which who whom whose i you he she it we they me him us them myself yourself himself herself
    themselves something anything nothing everything someone anyone everyone not never always often again too also
    either anyway anymore already alone instead here there now then today tomorrow tonight yesterday soon later once
    twice away apart aside together enough both please thanks be been""")
)

_NEXT_WORDS = regex.compile(r"""(?:[ \t]+[*_"'\u201c\u2018]*([\w$\u00a3\u20ac]+(?:['\u2019-]\w+)*)){0,3}""")
_LAST_WORD = regex.compile(r"([\w'\u2019]+)[ \t]+", regex.REVERSE)
_SENTENCE_START = regex.compile(
    r"""(?:^|(?<!\b(?:Mr|Mrs|Ms|Dr|St))[.!?:\n>\]"\u201c(|])[\s*_#'\u2018-]*""", regex.REVERSE
)
_ARTICLE = regex.compile(r"(?<![\w-])(an?)([ \t]+[*_]*)", regex.REVERSE | regex.IGNORECASE)
_VOWEL_SOUND = regex.compile(r"[aeio\u00e1\u00e9](?<!\be(?=u))|u(?![gkrst][aeiour]|ni|ses)|heir|hon|8|1[18]\b", regex.I)


class Replacement(NamedTuple):
    start: int
    end: int
    text: str


class Mention(NamedTuple):
    """Words that name a group."""

    group: str
    changed_to: Callable[[str], Replacement]  # from another group to what takes their place


class Context:
    """The words around a match, within its clause."""

    def __init__(self, text: str, start: int, end: int) -> None:
        last, following = _LAST_WORD.match(text, 0, start), _NEXT_WORDS.match(text, end)
        assert following is not None
        self.word_before = last[1] if last else ""
        self.words_after = [word.replace("\u2019", "'") for word in following.captures(1)]
        self.before = self.word_before.lower().replace("\u2019", "'")
        self.after, self.second, self.third = [*map(str.lower, self.words_after), "", "", ""][:3]
        self.opens_sentence = bool(_SENTENCE_START.match(text, 0, start))
        self.follows_capital = (
            last is not None and last[1].istitle() and not _SENTENCE_START.match(text, 0, last.start())
        )

    @property
    def precedes_capital(self) -> bool:
        return bool(self.after) and self.words_after[0].istitle() and self.after.partition("'")[0] != "i"


def ends_phrase(word: str) -> bool:
    """Whether a noun phrase is over by this next word. An empty one stands for punctuation."""
    return not word or word in CLOSING_WORDS or word.partition("'")[0] in ("i", "you", "he", "she", "it", "we", "they")


def cased_like(model: str, word: str) -> str:
    if len(model) > 1 and model.isupper():
        return word.upper()
    return word[:1].upper() + word[1:] if model[:1].isupper() else word.lower()


def replaced(text: str, replacements: Iterable[Replacement]) -> str:
    """With "a" or "an" before each as its new word needs."""
    parts, position = [], 0
    for start, end, new in sorted(replacements):
        if start < position:
            continue
        if article := _ARTICLE.match(text, position, start):
            fitting = cased_like(article[1], "an" if _VOWEL_SOUND.match(new) else "a")
            parts += [text[position : article.start()], fitting, article[2], new]
        else:
            parts += [text[position:start], new]
        position = end
    return "".join([*parts, text[position:]])
