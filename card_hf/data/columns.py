"""Column names, whose letter case and spacing do not matter."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from card_hf.errors import InputError

Row = Mapping[str, Any]

SIDES = ("chosen", "rejected")
RESPONSE_COLUMNS = ("response", "completion")
OUR_COLUMNS = ("prompt", *SIDES, *RESPONSE_COLUMNS, "rating", "margin", "tools")


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_column(row: Row, name: str) -> str | None:
    """The row's own spelling of `name`. An exact match comes first."""
    if name in row:
        return name
    matches = _by_folded_name(tuple(row)).get(folded(name), [])
    if len(matches) > 1:
        raise InputError(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}. Rename one.")
    return matches[0] if matches else None


def require_column(row: Row, name: str) -> str:
    if (column := find_column(row, name)) is None:
        raise InputError(f"there is no column {name!r}; the columns are {list(row)!s:.300}.")
    return column


def cell(row: Row, column: str) -> Any:
    if (value := row[require_column(row, column)]) is None:
        raise InputError(f"{column!r} is null.")
    return value


def number_in(row: Row, column: str) -> float:
    value = cell(row, column)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{column!r} must be a number, not {value!r:.60}.")
    return number


def with_our_spelling(row: Row) -> Row:
    return dict(zip(_spelled(tuple(row)), row.values(), strict=True))


def columns_of_side(row: Row, side: str) -> Row:
    """The row, in which `chosen_NAME` or `rejected_NAME` also stands for `NAME`."""
    own = {name.strip()[len(side) + 1 :]: value for name, value in row.items() if folded(name).startswith(f"{side}_")}
    hidden = set(map(folded, own))
    return {name: value for name, value in row.items() if folded(name) not in hidden} | own


@functools.lru_cache(maxsize=64)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    return {key: [name for name in names if folded(str(name)) == key] for key in map(folded, map(str, names))}


@functools.lru_cache(maxsize=64)
def _spelled(names: tuple[str, ...]) -> list[str]:
    ours = {find_column(dict.fromkeys(names), name): name for name in OUR_COLUMNS}
    return [ours.get(name, str(name)) for name in names]
