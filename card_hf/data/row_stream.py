"""Rows under our column names, checked for what every layout needs."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from card_hf.data.columns import RESPONSE_COLUMNS, Row, find_column, require_column, with_our_spelling
from card_hf.data.messages import is_conversation
from card_hf.data.nested import at_paths, from_label_studio
from card_hf.data.prompts import NO_PROMPT
from card_hf.errors import InputError, error_context

# Far beyond any tool's schema, and far short of what would exhaust Python's stack.
DEEPEST_NESTING = 100
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} levels deep."


class FoundLayout:
    """Its `str` says in one line how the rows were read."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[str, ...], str] = {}
        self._prompt: dict[str, None] = {}
        self._unread: dict[str, None] = {}
        self._has_prompts = False

    def add(
        self, name: str, sides: tuple[str, ...], prompt: Sequence[str], unread: Sequence[str], has_prompt: bool
    ) -> None:
        self._layouts.setdefault(sides, name)
        self._prompt |= dict.fromkeys(prompt)
        self._unread |= dict.fromkeys(unread)
        self._has_prompts |= has_prompt

    def __str__(self) -> str:
        layouts = " and ".join(f"{name}, from {', '.join(sides)}" for sides, name in self._layouts.items())
        prompt = (
            f"the prompt from {', '.join(self._prompt) or 'their opening turns'}" if self._has_prompts else "no prompt"
        )
        unread = [name for name in self._unread if name not in self._prompt]
        return f"Layout: {layouts}; {prompt}" + (f"; not read: {', '.join(unread)}." if unread else ".")


class RowStream:
    """Can be iterated once. `tally` counts the rows that a reader skipped or had to interpret, by what it did."""

    def __init__(
        self, rows: Iterator[Any], name: str, columns: Mapping[str, str] | None = None, reserved: Iterable[str] = ()
    ) -> None:
        self.columns = columns or {}
        self.reserved = set(reserved)  # columns with another use, such as a surrogate's, and so no part of a prompt
        self.tally: Counter[str] = Counter()
        self.layout = FoundLayout()
        start = list(itertools.islice(rows, 1))
        if not start:
            raise InputError(f"{name} has no rows.")
        self._rows = itertools.chain(start, rows)
        with error_context("row 1"):
            self.first = self._named(start[0])[1]

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self.with_originals())

    def with_originals(self) -> Iterator[tuple[Row, Row]]:
        """Each row without and with the columns that stand in for ours."""
        expected = _kind(self.first)
        for number, source in enumerate(self._rows, start=1):
            with error_context(f"row {number}"):
                original, row = self._named(source)
                if expected and _kind(row) not in (expected, None):
                    raise InputError(f"it holds {_kind(row)}, but row 1 holds {expected}. Use one format.")
            if row.get("prompt", "") is None:
                self.tally["with a null prompt, read as having none"] += 1
            yield original, row

    def notes(self) -> list[str]:
        return [f"Rows {treatment}: {count}." for treatment, count in self.tally.items()]

    def _named(self, row: Any) -> tuple[Row, Row]:
        check_depth(row)
        if not isinstance(row, Mapping):
            raise InputError(f"a row must have named columns, but this is {row!r:.60}.")
        original = with_our_spelling(row)
        row = {**from_label_studio(row), **at_paths(row, [*self.columns.values(), *self.reserved])}
        named = dict(with_our_spelling(row))
        for ours, theirs in self.columns.items():
            if (ours, theirs.casefold()) == ("prompt", NO_PROMPT) and find_column(row, theirs) is None:
                named.pop(ours, None)
            else:
                named[ours] = row[require_column(row, theirs)]
        return original, named


def _kind(row: Row) -> str | None:
    value = next((row[column] for column in ("chosen", *RESPONSE_COLUMNS) if column in row), None)
    return "plain text" if isinstance(value, str) else "a list of messages" if is_conversation(value) else None


def check_depth(row: Any) -> None:
    level = [row]
    for _ in range(DEEPEST_NESTING):
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := list(itertools.chain.from_iterable(parts))):
            return
    raise InputError(TOO_DEEP)
