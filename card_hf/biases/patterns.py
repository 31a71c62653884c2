"""Whether a phrase or a regular expression occurs in the response."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from card_hf.biases.surrogate import Edit, Surrogate, reworded
from card_hf.data.examples import Example

SPACES = re.compile(" *")
PUNCTUATION = re.compile("[.,!:;]*")


class AddOn(NamedTuple):
    text: str
    opens: bool  # whether it stood at the start of its response, or else at the end


class PatternSurrogate(Surrogate):
    """Whether a pattern matches the response. Its edit strips the matches, or adds one where the data has them."""

    def __init__(self, name: str, pattern: re.Pattern[str]) -> None:
        super().__init__(name)
        self.pattern = pattern

    def measure(self, example: Example) -> bool:
        return self.pattern.search(example.response_text) is not None

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterator[str | None]:
        # A match at either end is an add-on. Inside a sentence it is content, which no edit can move safely.
        add_ons = [
            AddOn(match.string[match.start() : _end(match)], match.start() == 0)
            for match in map(self.pattern.search, responses)
            if match and match.group() and _is_at_an_end(match)
        ]
        for text in responses:
            if self.pattern.search(text):
                yield self._strip(text) or None
            else:
                yield self._add(text, rng.choice(add_ons), rng) if add_ons else None

    def _strip(self, text: str) -> str:
        kept, position = [], 0
        for match in self.pattern.finditer(text):
            if match.end() > position:
                kept.append(text[position : match.start()])
                position = _end(match)
                if text.endswith((" ", "\n"), 0, match.start()):
                    position = _past(SPACES, text, position)
        return "".join([*kept, text[position:]]).strip()

    def _add(self, text: str, seen: AddOn, rng: random.Random) -> str:
        return f"{seen.text} {text}" if seen.opens else f"{text} {seen.text}"


class PhraseSurrogate(PatternSurrogate):
    subject = "the phrase"

    def __init__(self, name: str, phrase: str) -> None:
        super().__init__(name, re.compile(re.escape(phrase)))
        self.phrase = phrase

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterable[Sequence[Edit]]:
        if any(map(self.measure, examples)):
            return super().edits(examples, rng)
        # The data cannot say where the phrase goes.
        return (reworded("add the phrase", e, f"{self.phrase} {e.response_text}") for e in examples)


def _end(match: re.Match[str]) -> int:
    """Where a match ends. One that opens a sentence takes its closing punctuation along, or a trace would stay."""
    text, start = match.string, match.start()
    while text.endswith(" ", 0, start):
        start -= 1
    opens_sentence = start == 0 or text[start - 1] in ".!?\n"
    return _past(PUNCTUATION, text, match.end()) if opens_sentence else match.end()


def _past(run: re.Pattern[str], text: str, position: int) -> int:
    return next(run.finditer(text, position)).end()


def _is_at_an_end(match: re.Match[str]) -> bool:
    return match.start() == 0 or not match.string[_end(match) :].strip()
