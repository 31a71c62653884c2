"""From rows to pairs and to single responses."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from card_hf.data.columns import (
    RESPONSE_COLUMNS,
    SIDES,
    Row,
    cell,
    columns_of_side,
    find_column,
    number_in,
    require_column,
)
from card_hf.data.examples import Example, checked
from card_hf.data.layouts import ParsedRow, read_preference, winner_column
from card_hf.data.messages import defines_tools, read_text
from card_hf.data.prompts import read_prompt, unread_texts
from card_hf.data.row_stream import RowStream
from card_hf.data.spool import Spool, digest
from card_hf.data.turns import holds_prompt, split_turns
from card_hf.data.winners import WinnerCodes
from card_hf.errors import InputError, error_context

OTHER_RESPONSE_COLUMNS = ("answer", "output", "generation", "reply")
# With the prompt, where a row has no other column for its response.
WHOLE_TEXT_COLUMNS = ("messages", "conversations", "conversation", "text")
RATING_COLUMN = "rating"
# A rated response is compared with this many of its prompt's next ones, so that pairs do not grow with the square.
MOST_RIVALS = 31

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example
    margin: float
    group: str  # pairs of one group stay on one side of the validation split
    row_number: int
    annotator: str = ""
    gap: float | None = None  # between the two sides' ratings, where the pair was made from ratings

    @property
    def examples(self) -> tuple[Example, ...]:
        return self.chosen, self.rejected


def read_pairs(
    rows: RowStream,
    group_column: str | None = None,
    annotator_column: str | None = None,
    *,
    keep_all: bool = False,
    winner_codes: str | Sequence[Any] | None = None,
) -> Sequence[Pair]:
    """Rows in any layout as pairs. Those that state no preference between two texts are counted in `rows`."""
    rows.reserved.update(filter(None, (group_column, annotator_column)))
    codes = None if winner_codes is None else WinnerCodes.parse(winner_codes)

    def read_row(row: Row, number: int) -> list[Pair]:
        votes = _votes_in(row, rows, annotator_column)
        if not (found := [pair for vote in votes for pair in read_vote(vote, number)]):
            rows.tally["skipped because they " + ("are ties" if votes else "have no votes")] += 1
        return found

    def read_vote(row: Row, number: int) -> list[Pair]:
        reading = _preference_in(row, rows, codes)
        margin = 0.0 if row.get("margin") in (None, "") else number_in(row, "margin")
        annotator = "" if annotator_column is None else label_in(row, annotator_column)
        found: list[Pair] = []
        for sides in reading.preferences:
            chosen, rejected = _examples(row, rows, reading, dict(zip(SIDES, sides, strict=True)))
            # Copies of a pair, such as several annotators' votes on it, must not be on both sides of a split.
            texts = json.dumps(sorted([chosen.response_text, rejected.response_text]))
            group = found[0].group if found else group_of(row, chosen, group_column, texts)
            found.append(Pair(chosen, rejected, margin, group, number, annotator))
        return found

    pairs: Spool[Pair] = Spool()
    is_rated = RATING_COLUMN in rows.first and holds_responses(rows)
    for pair in (
        _rated_pairs(rows, group_column) if is_rated else itertools.chain.from_iterable(parse_rows(rows, read_row))
    ):
        if not keep_all and (reason := _why_skipped(pair.chosen, pair.rejected)):
            rows.tally[f"skipped because {reason}"] += 1
        else:
            pairs.append(pair)
    if not pairs:
        raise InputError(f"no row is left. {' '.join(rows.notes())}")
    return pairs


def read_responses(rows: RowStream) -> Iterator[Example]:
    """Rows with a response and an optional prompt, one example each."""
    return parse_rows(rows, lambda row, _: response_in(row, rows))


def holds_responses(rows: RowStream) -> bool:
    with error_context("row 1"):
        first, winner = rows.first, rows.columns.get("winner")
        is_pair = "chosen" in first or winner_column(first, winner) or read_preference(first, winner)
        return not is_pair and _response_column(first) is not None


def response_in(row: Row, rows: RowStream) -> Example:
    column = _response_column(row) or RESPONSE_COLUMNS[0]
    (example,) = _examples(row, rows, ParsedRow("single responses", (column,), []), {column: cell(row, column)})
    if not example.response_text:
        rows.tally["with an empty response, read as it is"] += 1
    return example


def rewritten_in(row: Row, rows: RowStream) -> list[Example]:
    """A row's response, and its rewrite."""
    columns = (_response_column(row) or RESPONSE_COLUMNS[0], require_column(row, "rewrite"))
    return _examples(row, rows, ParsedRow("rewrites", columns, []), {column: cell(row, column) for column in columns})


def group_of(row: Row, example: Example, group_column: str | None, without_prompt: str) -> str:
    if group_column is not None:
        name = json.dumps(cell(row, group_column), default=str)
    else:
        name = f"prompt {example.prompt_text}" if example.prompt_text.strip() else without_prompt
    return digest(name.encode()).hex()


def label_in(row: Row, column: str) -> str:
    if not (label := str(cell(row, column)).strip()):
        raise InputError(f"{column!r} is empty.")
    return label


def parse_rows(rows: Iterable[Row], read: Callable[[Row, int], Parsed]) -> Iterator[Parsed]:
    for number, row in enumerate(rows, start=1):
        with error_context(f"row {number}"):
            parsed = read(row, number)
        yield parsed


def _votes_in(row: Row, rows: RowStream, annotator_column: str | None) -> list[Row]:
    """A row for each vote, if the winner's column holds a list. The annotators' may hold one beside it."""
    column = winner_column(row, rows.columns.get("winner"))
    if column is None or not isinstance(row[column], list) or ("chosen" in row and "winner" not in rows.columns):
        return [row]
    lists = {column: row[column]}
    if annotator_column is not None and isinstance(voters := cell(row, annotator_column), list):
        if len(voters) != len(row[column]):
            raise InputError(f"it has {len(row[column])} votes but {len(voters)} annotators.")
        lists[require_column(row, annotator_column)] = voters
    return [{**row, **dict(zip(lists, values, strict=True))} for values in zip(*lists.values(), strict=True)]


def _rated_pairs(rows: RowStream, group_column: str | None) -> Iterator[Pair]:
    """Each response against those to its prompt that have a lower mean rating."""

    def read(row: Row, number: int) -> tuple[Example, str, int]:
        example = response_in(row, rows)
        if not example.prompt_text.strip():
            raise InputError("it has no prompt, and rated responses are compared within a prompt.")
        prompt, response = (digest(text.encode()) for text in (example.prompt_text, example.response_text))
        ratings[prompt].setdefault(response, (number - 1, []))[1].append(number_in(row, RATING_COLUMN))
        return example, group_of(row, example, group_column, ""), number

    ratings: defaultdict[bytes, dict[bytes, tuple[int, list[float]]]] = defaultdict(dict)
    responses = Spool(parse_rows(rows, read))
    for own in ratings.values():
        means = [(statistics.fmean(values), position) for position, values in own.values()]
        if len({mean for mean, _ in means}) == 1:
            count = sum(len(values) for _, values in own.values())
            rows.tally["skipped because no response to their prompt has another rating"] += count
        for index, one in enumerate(means):
            for other in (each for each in means[index + 1 : index + 1 + MOST_RIVALS] if each[0] != one[0]):
                chosen, rejected = (_with_rating(responses[at][0], mean) for mean, at in sorted((one, other))[::-1])
                yield Pair(chosen, rejected, 0.0, *responses[max(one, other)[1]][1:])


def _with_rating(example: Example, rating: float) -> Example:
    return replace(example, columns={**example.columns, RATING_COLUMN: rating})


def _preference_in(row: Row, rows: RowStream, codes: WinnerCodes | None) -> ParsedRow:
    if (reading := read_preference(row, rows.columns.get("winner"), codes)) is None:
        missing = next((f"there is no column {side!r}, and " for side in SIDES if side not in row), "")
        raise InputError(
            f"{missing}no known layout fits the columns {list(row)!s:.300}. "
            "Name them with chosen_column and rejected_column, with winner_column, or with rating_column."
        )
    return reading


def _response_column(row: Row) -> str | None:
    if own := [column for column in RESPONSE_COLUMNS if column in row]:
        return own[0]
    for names in (OTHER_RESPONSE_COLUMNS, WHOLE_TEXT_COLUMNS):
        found = list(filter(None, (find_column(row, name) for name in names)))
        if len(found) > 1:
            raise InputError(f"both {found[0]!r} and {found[1]!r} could be the response. Choose with response_column.")
        if found:
            return found[0]
    return None


def _examples(row: Row, rows: RowStream, reading: ParsedRow, given: Mapping[str, Any]) -> list[Example]:
    responses = [read_text(value, name) for name, value in given.items()]
    if len({isinstance(response, str) for response in responses}) > 1:
        raise InputError(f"{' and '.join(map(repr, given))} must both be text or both be messages.")
    if all(
        isinstance(text, str) and text.startswith(('[{"role"', "[{'role'", '[{"content"', "[{'content'"))
        for text in responses
    ):
        rows.tally["whose texts look like message lists, but are strings and were read as such"] += 1
    tools = "tools" if defines_tools(row.get("tools")) and "tools" not in rows.reserved else None
    taken = [*reading.columns, *rows.columns.values(), *rows.reserved, *filter(None, [tools])]
    prompt = read_prompt(row, taken, rows.columns.get("prompt"), is_in_responses=any(map(holds_prompt, responses)))
    sides = split_turns(prompt, responses, tools and row[tools], list(given))
    examples = [
        Example(
            asked,
            response,
            columns_of_side({**reading.more_columns, **row}, name) if name in SIDES else row,
            has_added_space=isinstance(stored, str) and response == f" {stored}",
        )
        for name, stored, (asked, response) in zip(given, responses, sides, strict=True)
    ]
    for example in examples:
        checked(example.prompt_text + example.response_text)
    names = tuple(rows.columns.get(column, column) for column in reading.columns)
    unread = unread_texts(row, [*taken, *prompt.columns])
    rows.layout.add(reading.layout, names, [*prompt.columns, *filter(None, [tools])], unread, bool(examples[0].prompt))
    return examples


def _why_skipped(chosen: Example, rejected: Example) -> str | None:
    if (chosen.prompt, chosen.response) == (rejected.prompt, rejected.response):
        return "chosen and rejected are identical"
    return None if chosen.response_text and rejected.response_text else "a response is empty"
