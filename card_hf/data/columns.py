"""A row's columns, whose names are matched whatever their letter case and spacing, and the numbers in them."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from card_hf.errors import InputError

Row = Mapping[str, Any]

SIDES = ("chosen", "rejected")
# Its mark could stand before the decimals or between the thousands.
AMBIGUOUS_NUMBER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
COMMAS_BETWEEN_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
DECIMAL_COMMA = re.compile(r"[-+\u2212]?(\d*|\d{1,3}([.\s]\d{3})+),\d+([eE][-+]?\d+)?")


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def find_column(row: Row, name: str) -> str | None:
    """The row's own spelling of `name`. An exact match comes first."""
    if name in row:
        return name
    matches = _by_folded_name(tuple(row)).get(folded(name), [])
    if len(matches) > 1:
        raise InputError(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}. Rename one.")
    return matches[0] if matches else None


def find_columns(row: Row, *names: str) -> list[str]:
    """The row's spellings of those `names` that it has."""
    return [column for name in names if (column := find_column(row, name)) is not None]


def require_column(row: Row, name: str) -> str:
    if (column := find_column(row, name)) is None:
        raise InputError(f"there is no column {name!r}; the columns are {list(row)!s:.300}.")
    return column


def cell(row: Row, column: str) -> Any:
    if (value := row[require_column(row, column)]) is None:
        raise InputError(f"{column!r} is null.")
    return value


def has_decimal_comma(value: Any) -> bool:
    """As 2,4 has beyond doubt, and 1,234 has not."""
    text = value.strip() if isinstance(value, str) else ""
    return bool(DECIMAL_COMMA.fullmatch(text) and not AMBIGUOUS_NUMBER.fullmatch(text))


def as_number(value: Any, among_commas: bool = False) -> float:
    """NaN for what is no number, or could be either of two. `among_commas`: its column has decimal commas."""
    if isinstance(value, str):
        value = value.strip().replace("\u2212", "-")
        if (is_ambiguous := AMBIGUOUS_NUMBER.fullmatch(value)) and ("," in value) != among_commas:
            return math.nan
        if has_decimal_comma(value) or (is_ambiguous and among_commas):
            value = re.sub(r"[.\s]", "", value).replace(",", ".")
        elif COMMAS_BETWEEN_THOUSANDS.fullmatch(value):
            value = value.replace(",", "")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number_in(row: Row, column: str, among_commas: bool = False) -> float:
    if not math.isfinite(number := as_number(value := cell(row, column), among_commas)):
        raise InputError(f"{column!r} must be a number, not {value!r:.60}. {how_to_write(value)}".strip())
    return number


def numbers_in(cells: Sequence[tuple[str, Any]]) -> list[float]:
    """A row's scores, each beside its column's name. A decimal comma in one tells how the others are written."""
    among_commas = any(has_decimal_comma(value) for _, value in cells)
    return [number_in({column: value}, column, among_commas) for column, value in cells]


def how_to_write(value: Any) -> str:
    """Empty unless `value` could be either of two numbers."""
    if not isinstance(value, str) or not AMBIGUOUS_NUMBER.fullmatch(text := value.strip()):
        return ""
    return f"It could be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}, so write its column without commas."


@functools.lru_cache(maxsize=64)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, list[str]]:
    return {key: [name for name in names if folded(name) == key] for key in map(folded, names)}
