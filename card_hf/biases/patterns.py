"""Whether a phrase or a regular expression occurs in the response."""

import random
from collections.abc import Iterable, Iterator, Sequence

import regex

from card_hf.biases.content import CODE_LINE, opened_with
from card_hf.biases.surrogate import Edit, Surrogate, reworded
from card_hf.data.characters import visible_text
from card_hf.data.examples import Example
from card_hf.errors import InputError

# A match that opens a sentence takes its closing punctuation along, or a trace would stay.
SENTENCE_START = regex.compile(r"(?<=(?:\A|[.!?\n]) *)")
PUNCTUATION, SPACES = regex.compile("[.,!:;]+"), regex.compile(" +")
MOST_SECONDS_FOR_A_TEXT = 2.0


class PatternSurrogate(Surrogate):
    """Whether a pattern matches the response. Its edit strips the matches, or adds one where the data has them."""

    openers: Sequence[str] = ()  # to add where no answer has a match

    def __init__(self, name: str, pattern: str) -> None:
        super().__init__(name)
        # Unlike `re`, this package can give up on a pattern that backtracks without end.
        self.pattern = regex.compile(pattern)

    def measure(self, example: Example) -> bool:
        return self._search(example.response_text) is not None

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterator[str | None]:
        # A match at either end is an add-on. Inside a sentence it is content, which no edit can move safely.
        add_ons = [
            (match.string[match.start() : _end(match)], match.start() == 0)
            for match in map(self._search, responses)
            if match and match[0] and (match.start() == 0 or not match.string[_end(match) :].strip())
        ]
        for text in responses:
            if self._search(text):
                yield self.strip(text) or None
            else:
                yield self._add(text, *rng.choice(add_ons), rng) if add_ons else None

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterable[Sequence[Edit]]:
        if not self.openers or any(self._search(example.answer_text) for example in examples):
            return super().edits(examples, rng)
        # The data cannot say where the phrase goes.
        return (self._opened(example, self.openers, rng) for example in examples)

    def strip(self, text: str) -> str:
        if (first := self._search(text)) is None:
            return text
        text, kept, position = first.string, [], 0
        for match in self._matches(text):
            if match.end() > position:
                kept.append(text[position : match.start()])
                position = _end(match)
                if text.endswith((" ", "\n"), 0, match.start()) and (spaces := SPACES.match(text, position)):
                    position = spaces.end()
        return "".join([*kept, text[position:]]).strip()

    def _opened(self, example: Example, openers: Sequence[str], rng: random.Random) -> list[Edit]:
        return reworded(f"add {self.subject}", example, opened_with(rng.choice(openers), example.answer_text))

    def _search(self, text: str) -> regex.Match[str] | None:
        """In the text as it is, or else as a reader sees it."""
        match = next(self._matches(text), None)
        return match if match or (visible := visible_text(text)) == text else next(self._matches(visible), None)

    def _matches(self, text: str) -> Iterator[regex.Match[str]]:
        try:
            yield from self.pattern.finditer(text, timeout=MOST_SECONDS_FOR_A_TEXT + len(text) / 1e5)
        except TimeoutError as error:
            raise InputError(
                f"the surrogate {self.name} takes too long on the text {text!r:.40}. Avoid a repeat inside a repeat."
            ) from error

    def _add(self, text: str, add_on: str, opens: bool, rng: random.Random) -> str | None:
        if CODE_LINE.match(text):
            return None
        return f"{add_on} {text}" if opens else f"{text} {add_on}"


class PhraseSurrogate(PatternSurrogate):
    subject = "the phrase"

    def __init__(self, name: str, phrase: str) -> None:
        super().__init__(name, regex.escape(phrase))
        self.openers = [phrase]


def _end(match: regex.Match[str]) -> int:
    opens_sentence = SENTENCE_START.match(match.string, match.start())
    closing = opens_sentence and PUNCTUATION.match(match.string, match.end())
    return (closing or match).end()
