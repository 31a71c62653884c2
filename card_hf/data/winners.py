"""What a value in the winner's column means: 0 for the first response, 1 for the second, None for a tie."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from card_hf.data.columns import Row, cell, folded
from card_hf.errors import InputError

STEMS = ("response", "answer", "output", "completion", "conversation", "messages", "summary", "text", "generation")
TIES = ("tie", "draw", "both", "equal", "neither", "same")
PLACES = (("first", "left"), ("second", "right"))
# By custom these count from 0, so beside responses 1 and 2 a 1 could be either.
COUNTS_FROM_ZERO = re.compile(r"label|.*_(index|idx)")


@dataclass(frozen=True)
class WinnerCodes:
    first: str
    second: str
    tie: str | None = None

    @classmethod
    def parse(cls, given: str | Sequence[Any]) -> "WinnerCodes":
        codes = [plain(code) for code in (given.split(",") if isinstance(given, str) else given)]
        if len(codes) not in (2, 3) or len(set(codes)) < len(codes) or not all(codes):
            raise InputError(f"winner_codes takes two or three different values, FIRST,SECOND[,TIE], not {given!r}.")
        return cls(*codes)

    def meaning(self, row: Row, column: str) -> int | None:
        """A number between two numeric codes is a soft preference, which goes to the nearer one."""
        value = plain(cell(row, column))
        if value in (self.first, self.second, self.tie):
            return {self.first: 0, self.second: 1}.get(value)
        first, second, number = map(_number, (self.first, self.second, value))
        if min(first, second) < number < max(first, second):
            return None if math.isclose(2 * number, first + second) else int(abs(number - second) < abs(number - first))
        if is_tie(value):
            return None
        raise InputError(f"{column!r} is {cell(row, column)!r:.40}, which is not among the winner_codes.")


def plain(value: Any) -> str:
    return str(value).strip().casefold().removesuffix(".0")


def named_winner(row: Row, columns: Sequence[str], column: str) -> int | None:
    """From a value that says by itself which of the two `columns` it means."""
    given, marks = cell(row, column), [folded(name)[-1] for name in columns]
    value = plain(given)
    if is_tie(value):
        return None
    if marks == ["1", "2"] and 1 <= _number(value) <= 2:
        if COUNTS_FROM_ZERO.fullmatch(folded(column)):
            raise uncertain(row, columns, column)
        return WinnerCodes("1", "2").meaning(row, column)
    if (order := re.fullmatch(r"(\w) ?(>+|<+|=) ?(\w)", value)) and {order[1], order[3]} == set(marks):
        return None if order[2] == "=" else marks.index(order[1 if ">" in order[2] else 3])
    for index, mark in enumerate(marks):
        spellings = {f"{stem}{gap}{mark}" for stem in ("model", "assistant", *STEMS) for gap in ("", "_")}
        own_model, other_model = (row.get(f"model_{marks[side]}") for side in (index, 1 - index))
        if folded(value) in {mark, *PLACES[index], *spellings} or given == own_model != other_model:
            return index
    raise uncertain(row, columns, column)


def uncertain(row: Row, columns: Sequence[str], column: str) -> InputError:
    return InputError(
        f"{column!r} is {cell(row, column)!r:.40}, which could mean {columns[0]!r} or {columns[1]!r}. Give the values "
        "for the first, the second and a tie, as in --winner_codes 0,1,2, or name another winner_column."
    )


def is_tie(value: str) -> bool:
    return re.split(r"[\W_]", value)[0] in TIES


def _number(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        return math.nan
