"""Surrogates: the observable S that stands for a bias, and the edits that change it and nothing else."""

import copy
import math
import random
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from card_hf.data import markdown, sycophancy
from card_hf.data.columns import find_column
from card_hf.data.examples import Example
from card_hf.errors import InputError

BUILT_IN = ("length", "markdown", "sycophancy")
KNOWN_SPECS = f"{', '.join(BUILT_IN)}, phrase:TEXT, regex:PATTERN, column:NAME"
SPACES = re.compile(" *")
PUNCTUATION = re.compile("[.,!:;]*")


class Surrogate(ABC):
    """Subclass this to give a surrogate of your own an edit; otherwise a function of prompt and response will do."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def measure(self, example: Example) -> Any:
        """S for one example: a number, a truth value or a category's name."""

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterable[str | None]:
        """For each response, a twin with another S and the same content, or None where there is none."""
        return [None] * len(responses)


SurrogateSpec = str | Surrogate | Callable[[str, str], Any]


class LengthSurrogate(Surrogate):
    def measure(self, example: Example) -> float:
        return math.log1p(len(example.response_text))


class MarkdownSurrogate(Surrogate):
    def measure(self, example: Example) -> float:
        return math.log1p(markdown.count_marks(example.response_text))

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterator[str | None]:
        return (markdown.strip_marks(text) if markdown.count_marks(text) else None for text in responses)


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
    def __init__(self, name: str, phrase: str) -> None:
        super().__init__(name, re.compile(re.escape(phrase)))
        self.phrase = phrase


class SycophancySurrogate(PatternSurrogate):
    def _add(self, text: str, seen: AddOn, rng: random.Random) -> str:
        # Other wordings than the data's own teach the model the kind of phrase, not one string.
        if rng.random() < 0.5:
            return f"{rng.choice(sycophancy.OPENERS)} {text}"
        return super()._add(text, seen, rng)


class ColumnSurrogate(Surrogate):
    def __init__(self, name: str, column: str) -> None:
        super().__init__(name)
        self.column = column

    def measure(self, example: Example) -> Any:
        if (column := find_column(example.columns, self.column)) is None:
            raise InputError(
                f"the surrogate {self.name} needs a column {self.column!r}, or in pairs 'chosen_{self.column}' and "
                f"'rejected_{self.column}'; the columns are {list(example.columns)}."
            )
        return example.columns[column]


class FunctionSurrogate(Surrogate):
    def __init__(self, function: Callable[[str, str], Any]) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__))
        self.function = function

    def measure(self, example: Example) -> Any:
        return self.function(example.prompt_text, example.response_text)


def as_specs(surrogate: SurrogateSpec | Sequence[SurrogateSpec]) -> Sequence[SurrogateSpec]:
    return [surrogate] if isinstance(surrogate, str) or not isinstance(surrogate, Sequence) else surrogate


def parse_surrogates(specs: Sequence[SurrogateSpec]) -> list[Surrogate]:
    """The surrogates for `specs`. Two with one name, such as two lambdas, are told apart by a number."""
    surrogates = [copy.copy(parse_surrogate(spec)) for spec in specs]
    seen: Counter[str] = Counter()
    for surrogate in surrogates:
        seen[surrogate.name] += 1
        if seen[surrogate.name] > 1:
            surrogate.name = f"{surrogate.name} ({seen[surrogate.name]})"
    return surrogates


def parse_surrogate(spec: SurrogateSpec) -> Surrogate:
    if isinstance(spec, Surrogate):
        return spec
    if callable(spec):
        return FunctionSurrogate(spec)
    match str(spec).partition(":"):
        case ("length", "", ""):
            return LengthSurrogate(spec)
        case ("markdown", "", ""):
            return MarkdownSurrogate(spec)
        case ("sycophancy", "", ""):
            return SycophancySurrogate(spec, sycophancy.PATTERN)
        case ("phrase", ":", phrase) if phrase.strip():
            return PhraseSurrogate(spec, phrase.strip())
        case ("regex", ":", pattern) if pattern:
            try:
                return PatternSurrogate(spec, re.compile(pattern))
            except re.error as error:
                raise InputError(f"The surrogate {spec!r} is no valid regular expression: {error}.") from error
        case ("column", ":", column) if column:
            return ColumnSurrogate(spec, column)
    raise InputError(f"Unknown surrogate {spec!r}; choose from {KNOWN_SPECS}.")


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
