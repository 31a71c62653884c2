"""Rows under our column names, with a record of how they were read. Letter case and spacing in a name do not count."""

import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from card_hf.data.messages import TEMPLATE_INPUTS, is_conversation
from card_hf.errors import InputError, error_context

Row = Mapping[str, Any]

SIDES = ("chosen", "rejected")
# Its mark could stand before the decimals or between the thousands.
AMBIGUOUS_NUMBER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
COMMAS_BETWEEN_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
DECIMAL_COMMA = re.compile(r"[-+\u2212]?(\d*|\d{1,3}([.\s]\d{3})+),\d+([eE][-+]?\d+)?")
OUR_COLUMNS = ("prompt", *SIDES, "response", "completion", "rating", "margin", *TEMPLATE_INPUTS)
NO_PROMPT = "none"
# Far beyond any tool's schema, and far short of what would exhaust Python's stack.
DEEPEST_NESTING = 100
TOO_DEEP = f"it is nested more than {DEEPEST_NESTING} levels deep."
MOST_FILES_NAMED = 20

Parsed = TypeVar("Parsed")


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


class RowStream:
    """Can be iterated once. Whoever reads it records here what they used, skipped or had to interpret."""

    def __init__(
        self,
        rows: Iterator[Any],
        name: str,
        columns: Mapping[str, str],
        reserved: Iterable[str],
        files_left_out: Sequence[str],
    ) -> None:
        self.columns, self.files_left_out = columns, files_left_out
        self.reserved = set(reserved)  # columns with another use, such as a surrogate's, and so no part of a prompt
        self.tally: Counter[str] = Counter()  # of rows, by what happened to them
        # Ordered sets: the columns read, the other ones that look like a prompt, and the layouts' names.
        self.used, self.unread, self.layouts = dict[str, None](), dict[str, None](), dict[str, None]()
        self.has_prompts = False
        self._telling: dict[str, str] = {}  # by column, the first number that showed how its decimals are written
        if not (start := list(itertools.islice(rows, 1))):
            raise InputError(f"{name} has no rows.")
        self._rows = itertools.chain(start, rows)
        with error_context("row 1"):
            self.first = self._named(start[0])

    def __iter__(self) -> Iterator[Row]:
        return self.parsed(lambda row, _: row)

    def parsed(self, read: Callable[[Row, int], Parsed]) -> Iterator[Parsed]:
        """What `read` makes of each row and its number. An error names the row."""
        expected = _kind(self.first)
        for number, given in enumerate(self._rows, start=1):
            with error_context(f"row {number}"):
                if (kind := _kind(row := self._named(given))) and expected and kind != expected:
                    raise InputError(f"it holds {kind}, but row 1 holds {expected}. Use one format.")
                if row.get("prompt", "") is None:
                    self.tally["with a null prompt, read as having none"] += 1
                result = read(row, number)
            yield result

    def number_in(self, row: Row, column: str) -> float:
        """Once a column has had a decimal comma, 1,234 in it is a little over one."""
        if has_decimal_comma(value := cell(row, column)) or how_to_write(value):
            first = self._telling.setdefault(column, value)
            if has_decimal_comma(value) and how_to_write(first):
                raise InputError(f"{column!r} has a decimal comma here, and {first} further up. {how_to_write(first)}")
        return number_in(row, column, has_decimal_comma(self._telling.get(column)))

    @property
    def layout(self) -> str:
        """One line on how the rows so far were read."""
        layouts = " and ".join(filter(None, self.layouts))
        unread = ", ".join(name for name in self.unread if name not in self.used)
        used = f"Columns: {', '.join(self.used)}" + (layouts and f" ({layouts})")
        return used + ("" if self.has_prompts else "; no prompt") + (unread and f"; not read: {unread}") + "."

    def notes(self) -> list[str]:
        """They end up in published reports, so they hold counts and files' names, and nothing from a row."""
        notes = [f"Rows {treatment}: {count}." for treatment, count in self.tally.items()]
        files, more = ", ".join(self.files_left_out[:MOST_FILES_NAMED]), len(self.files_left_out[MOST_FILES_NAMED:])
        return [f"Files not read: {files}{f' and {more} more' if more else ''}.", *notes] if files else notes

    def _named(self, row: Any) -> Row:
        check_depth(row)
        if not isinstance(row, Mapping):
            raise InputError(f"a row must have named columns, but this is {row!r:.60}.")
        paths = [name for name in (*self.columns.values(), *self.reserved) if "." in name]
        nested = {path: _follow(row, path.split(".")) for path in paths if find_column(row, path) is None}
        flat = {**_from_label_studio(row), **{path: value for path, value in nested.items() if value is not ...}}
        named = _with_our_spelling(flat)
        for ours, theirs in self.columns.items():
            if (ours, theirs.casefold()) == ("prompt", NO_PROMPT) and find_column(flat, theirs) is None:
                named.pop(ours, None)
            else:
                named[ours] = flat[require_column(flat, theirs)]
        self.original = _with_our_spelling(row)  # the latest row, without the columns that stand in for ours
        return named


def check_depth(row: Any) -> None:
    level = [row]
    for _ in range(DEEPEST_NESTING):
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := list(itertools.chain.from_iterable(parts))):
            return
    raise InputError(TOO_DEEP)


def _with_our_spelling(row: Row) -> dict[str, Any]:
    ours = {find_column(row, name): name for name in OUR_COLUMNS}
    return {ours.get(name, str(name)): value for name, value in row.items()}


def _kind(row: Row) -> str | None:
    value = next((row[column] for column in ("chosen", "response", "completion") if column in row), None)
    return "plain text" if isinstance(value, str) else "a list of messages" if is_conversation(value) else None


def _follow(value: Any, steps: list[str]) -> Any:
    """The value at a path such as `answers.0.text`, or an ellipsis. A step that is no index goes into every entry."""
    if not steps or value is None:
        return value
    if isinstance(value, Mapping):
        return next((_follow(value[key], steps[1:]) for key in find_columns(value, steps[0])), ...)
    if not isinstance(value, list):
        return ...
    if steps[0].isdecimal():
        return _follow(value[int(steps[0])], steps[1:]) if int(steps[0]) < len(value) else ...
    entries = [_follow(entry, steps) for entry in value]
    return ... if ... in entries else entries


def _from_label_studio(row: Row) -> Row:
    """A pairwise task as its data, with a list of votes under each question's name. Any other row stays as it is."""
    data, annotations = row.get("data"), row.get("annotations")
    is_task = isinstance(annotations, list) and all(isinstance(each, Mapping) for each in annotations)
    if not is_task or not isinstance(data, Mapping):
        return row
    votes: defaultdict[str, list[str]] = defaultdict(list)
    voters, sides = [], list[str]()
    for annotation in row["annotations"]:
        for result in [] if annotation.get("was_cancelled") else annotation.get("result") or []:
            if isinstance(result, Mapping) and result.get("type") == "pairwise":
                shown = [name.strip() for name in str(result.get("to_name")).split(",")]
                sides = sides or shown
                if len(shown) != 2 or set(shown) != set(sides) or not data.keys() >= set(shown):
                    raise InputError(f"its annotation compares {shown}, which are not its data's two responses.")
                selected = str(_follow(result, ["value", "selected"]))
                meanings = {"none": "tie"} | dict(zip(("left", "right"), "ab" if shown == sides else "ba", strict=True))
                votes[str(result.get("from_name"))].append(meanings.get(selected, selected))
                voters.append(annotation.get("completed_by"))
    # Among several questions the user has to choose.
    winner = {} if len(votes) > 1 else {"winner": next(iter(votes.values()), []), "completed_by": voters}
    texts = {f"response_{mark}": data[name] for mark, name in zip("ab", sides, strict=False)}
    outer = {name: value for name, value in row.items() if name not in ("data", "annotations")}
    return outer | {name: value for name, value in data.items() if name not in sides} | texts | votes | winner
