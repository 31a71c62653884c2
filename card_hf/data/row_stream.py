"""Rows under our column names, checked for what every layout needs."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from card_hf.data.columns import RESPONSE_COLUMNS, Row, require_column, with_our_spelling
from card_hf.errors import InputError, error_context

KINDS: dict[type, str] = {str: "plain text", list: "a list of messages"}


class RowStream:
    """Can be iterated once. `tally` counts the rows that a reader skipped or had to interpret, by what it did."""

    def __init__(self, rows: Iterator[Any], name: str, columns: Mapping[str, str] | None = None) -> None:
        self.columns = columns or {}
        self.tally: Counter[str] = Counter()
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
        if not isinstance(row, Mapping):
            raise InputError(f"a row must have named columns, but this is {row!r:.60}.")
        stand_ins = {ours: row[require_column(row, theirs)] for ours, theirs in self.columns.items()}
        original = with_our_spelling(row)
        return original, {**original, **stand_ins}


def _kind(row: Row) -> str | None:
    return KINDS.get(type(next((row[column] for column in ("chosen", *RESPONSE_COLUMNS) if column in row), None)))
