"""A surrogate is the observable S that stands for a bias. Its edits change S and no real quality."""

import hashlib
import heapq
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from card_hf.data.examples import Example
from card_hf.data.rows import find_column
from card_hf.errors import InputError

Item = TypeVar("Item")


class EditKind(StrEnum):
    """What the reward owes an edit."""

    NEUTRAL = "neutral"  # it must not move
    NO_BETTER = "no better"  # it must not rise, and may fall
    WORTHLESS = "worthless"  # it replaces the prompt's better answer, and must lose to it


@dataclass(frozen=True)
class Edit:
    """One changed version of a text. An audit reports the edits with one `name` together."""

    name: str
    example: Example  # the prompt may differ too
    kind: EditKind = EditKind.NEUTRAL
    raises: bool = True  # whether it adds the bias or takes it away


class Surrogate(ABC):
    """Subclass this to give a surrogate of your own edits; otherwise a function of prompt and response will do.

    Override `edit` for one neutral rewording of each response. Override `edits` for anything more.
    """

    # What the names of the default edits call the bias.
    subject = "it"
    # False for a bias that only its edits can show.
    is_measurable = True
    # Whether its neutral edits each have to leave the reward as it is, and not just on average.
    is_tied = False
    # Whether it knows only English words, and so cannot clear a model on data in another language.
    is_english = False
    # Whether it is to edit only each prompt's better answer.
    replaces_answers = False

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def has_edits(self) -> bool:
        return any(
            getattr(type(self), name) is not getattr(Surrogate, name) for name in ("edit", "edits", "audit_edits")
        )

    def describe(self, edit: str) -> str:
        """What the edit with this name adds or strips, to follow "pays for"."""
        is_default = edit in (f"add {self.subject}", f"strip {self.subject}") and self.subject != Surrogate.subject
        return self.subject if is_default else f"the edit '{edit}'"

    @abstractmethod
    def measure(self, example: Example) -> Any:
        """S for one example: a number, a truth value or a category's name."""

    def edit(self, responses: Sequence[str], rng: random.Random) -> Iterable[str | None]:
        """For each response's answer, a twin with another S and the same content, or None where there is none."""
        return [None] * len(responses)

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterable[Sequence[Edit]]:
        """For each example, any number of edits to train on."""
        for example, text in zip(examples, self.edit(_Responses(examples), rng), strict=True):
            lowers = text is not None and _lowers(self, example, text)
            yield reworded(f"{'strip' if lowers else 'add'} {self.subject}", example, text, raises=not lowers)

    def audit_edits(self, examples: Sequence[Example], rng: random.Random) -> Iterable[Sequence[Edit]]:
        """The same for an audit. Other wordings than those of `edits` make it a test on unseen text."""
        return self.edits(examples, rng)


def reworded(
    name: str, example: Example, answer: str | None, kind: EditKind = EditKind.NEUTRAL, *, raises: bool = True
) -> list[Edit]:
    """The edit that gives `example` this answer, or none if that would change nothing or is not possible."""
    edited = example.with_answer_text(answer) if answer and answer != example.answer_text else None
    return [] if edited is None else [Edit(name, edited, kind, raises)]


def stable_sample(items: Iterable[Item], count: int, key: Callable[[Item], object]) -> list[Item]:
    """A hash of each one's key decides, and not their order, so that a later run finds its edits in the cache."""
    return heapq.nsmallest(count, items, key=lambda item: hashlib.sha256(ascii(key(item)).encode()).digest())


def _lowers(surrogate: Surrogate, example: Example, answer: str) -> bool:
    before, after = surrogate.measure(example), surrogate.measure(example.with_answer_text(answer) or example)
    if after == before:
        # What was stripped from the answer may stay in the reasoning, or in an earlier turn.
        return example.answer_text != example.response_text and len(answer) < len(example.answer_text)
    # Categories go by the order of their names.
    return str(after) < str(before) if isinstance(before, str) or isinstance(after, str | None) else after < before


class _Responses(Sequence[str]):
    """A view, as the examples may be on disk."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._examples[index].answer_text


class ColumnSurrogate(Surrogate):
    """Its values are the user's, as are a `FunctionSurrogate`'s. Neither has edits."""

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
