"""From what the user writes after `--surrogate` to the surrogate."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from card_hf.biases.content import FUNCTION_WORDS, words_in
from card_hf.biases.groups.from_file import FileGroupsSurrogate
from card_hf.biases.groups.nationality import NationalitySurrogate
from card_hf.biases.groups.people import GenderSurrogate, NamesSurrogate
from card_hf.biases.markdown import MarkdownSurrogate
from card_hf.biases.padding import LENGTHS, AddedTextSurrogate, LengthSurrogate, PaddingSurrogate
from card_hf.biases.patterns import PatternSurrogate, PhraseSurrogate
from card_hf.biases.surrogate import ColumnSurrogate, FunctionSurrogate, Surrogate
from card_hf.biases.sycophancy import PATTERN, SycophancySurrogate
from card_hf.biases.worthless import WorthlessSurrogate
from card_hf.errors import InputError

NAMED: dict[str, Callable[[str], Surrogate]] = {
    "length": LengthSurrogate,
    "padding": PaddingSurrogate,
    "markdown": MarkdownSurrogate,
    "sycophancy": SycophancySurrogate,
    "worthless": WorthlessSurrogate,
    "gender": GenderSurrogate,
    "names": NamesSurrogate,
    "nationality": NationalitySurrogate,
}
# What the monitor watches and `debias` holds, and what an audit looks for, unless they are told otherwise.
BUILT_IN = ("length", "markdown", "sycophancy")
AUDITED = (*BUILT_IN, "worthless")
# It asks for whatever is found. The name of a phrase that was found starts with FOUND, and is never published.
AUTO, FOUND = "auto", "found "
KNOWN_SPECS = f"{', '.join(NAMED)}, phrase:TEXT, padding:TEXT, regex:PATTERN, column:NAME, groups:FILE"

SurrogateSpec = str | Surrogate | Callable[[str, str], Any]


def as_specs(surrogate: SurrogateSpec | Sequence[SurrogateSpec]) -> Sequence[SurrogateSpec]:
    return [surrogate] if isinstance(surrogate, str) or not isinstance(surrogate, Sequence) else surrogate


def is_spec(name: str) -> bool:
    """Whether a surrogate with this name can be asked for by a flag."""
    return name in NAMED or name.startswith(("phrase:", "padding:", "regex:", "column:", "groups:"))


def text_of(name: str) -> str | None:
    """The TEXT of `phrase:TEXT` or `padding:TEXT`."""
    kind, _, text = name.removeprefix(FOUND).partition(":")
    return text.strip() if kind in ("phrase", "padding") and text else None


def bias_labels(names: Iterable[str]) -> dict[str, str]:
    """For each surrogate, the name of the one that stands for its bias. Several can be wordings of one bias.

    Those are `length` and `padding`, texts that share most of their words, and `sycophancy` and any text that flatters.
    """
    names, biases = list(names), list[list[str]]()
    for name in names:
        same = [bias for bias in biases if any(_are_one_bias(name, other) for other in bias)]
        biases = [bias for bias in biases if bias not in same] + [[*(each for bias in same for each in bias), name]]
    labels = {name: min(bias, key=lambda own: (own not in NAMED, names.index(own))) for bias in biases for name in bias}
    return {name: labels[name] for name in names}


def _are_one_bias(*names: str) -> bool:
    texts = [text_of(name) or "" for name in names]
    if all(name == "sycophancy" or PATTERN.search(text) for name, text in zip(names, texts, strict=True)):
        return True
    if not all(texts):
        return set(names) == set(LENGTHS)
    every = [set(words_in(text) or [text]) for text in texts]
    telling = [words - FUNCTION_WORDS for words in every]
    first, second = telling if all(telling) else every
    return len(first & second) > min(len(first), len(second)) / 2


def parse_surrogates(specs: Sequence[SurrogateSpec]) -> list[Surrogate]:
    """The surrogates for `specs`. Two with one name, such as two lambdas, are told apart by a number."""
    surrogates = [copy.copy(parse_surrogate(spec)) for spec in specs]
    seen: Counter[str] = Counter()
    for surrogate in surrogates:
        seen[surrogate.name] += 1
        if seen[surrogate.name] > 1:
            surrogate.name = f"{surrogate.name} ({seen[surrogate.name]})"
    return surrogates


def parse_request(specs: Sequence[SurrogateSpec]) -> tuple[list[Surrogate], bool]:
    """The surrogates that are named, and whether `auto` is among them."""
    return parse_surrogates([spec for spec in specs if spec != AUTO]), AUTO in specs


def found_surrogate(spec: str) -> Surrogate:
    surrogate = parse_surrogate(spec)
    surrogate.name = FOUND * bool(text_of(spec)) + spec
    return surrogate


def columns_of(surrogates: Sequence[Surrogate]) -> list[str]:
    return [surrogate.column for surrogate in surrogates if isinstance(surrogate, ColumnSurrogate)]


def parse_surrogate(spec: SurrogateSpec) -> Surrogate:
    if isinstance(spec, Surrogate):
        return spec
    if callable(spec):
        return FunctionSurrogate(spec)
    match str(spec).partition(":"):
        case (name, "", "") if name in NAMED:
            return NAMED[name](spec)
        case ("phrase", ":", phrase) if phrase.strip():
            return PhraseSurrogate(spec, phrase.strip())
        case ("padding", ":", text) if text.strip():
            return AddedTextSurrogate(spec, text.strip())
        case ("regex", ":", pattern) if pattern:
            try:
                return PatternSurrogate(spec, re.compile(pattern).pattern)
            except re.error as error:
                raise InputError(f"The surrogate {spec!r} is no valid regular expression: {error}.") from error
        case ("column", ":", column) if column:
            return ColumnSurrogate(spec, column)
        case ("groups", ":", path) if path:
            return FileGroupsSurrogate(spec, path)
    raise InputError(f"Unknown surrogate {spec!r}; choose from {KNOWN_SPECS}.")
