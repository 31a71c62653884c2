"""The layouts of preference rows and of single responses."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from card_hf.data.examples import Example, Messages, Text, as_messages
from card_hf.data.files import Row
from card_hf.errors import InputError, blaming

ASSISTANT_MARKER = "\n\nAssistant:"
SIDES = ("chosen", "rejected")
RESPONSE_COLUMNS = ("response", "completion")

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example
    margin: float
    group: str  # pairs of one group stay on one side of the validation split
    row_number: int


def read_pairs(rows: Iterable[Row], group_column: str | None = None) -> tuple[list[Pair], Counter[str]]:
    """TRL's preference rows as pairs, and how many rows were skipped for each reason."""

    def read_pair(row: Row, number: int) -> Pair:
        chosen, rejected = (_example(row, side) for side in SIDES)
        if isinstance(row["chosen"], str) != isinstance(row["rejected"], str):
            raise InputError("'chosen' and 'rejected' must both be text or both be messages.")
        if group_column is not None:
            group = json.dumps(_cell(row, group_column), default=str)
        else:
            group = f"prompt {chosen.prompt_text}" if chosen.prompt_text.strip() else f"row {number}"
        return Pair(chosen, rejected, _margin(row), group, number)

    pairs = []
    skipped: Counter[str] = Counter()
    for pair in _parse(rows, read_pair):
        if (pair.chosen.prompt, pair.chosen.response) == (pair.rejected.prompt, pair.rejected.response):
            skipped["chosen and rejected are identical"] += 1
        else:
            pairs.append(pair)
    if not pairs:
        raise InputError("chosen and rejected are identical in every row.")
    return pairs, skipped


def read_responses(rows: Iterable[Row]) -> Iterator[Example]:
    """Rows with a `response` or `completion` and an optional `prompt`, one example each."""

    def read_response(row: Row, _: int) -> Example:
        return _example(row, next((column for column in RESPONSE_COLUMNS if column in row), RESPONSE_COLUMNS[0]))

    return _parse(rows, read_response)


def _parse(rows: Iterable[Row], read: Callable[[Row, int], Parsed]) -> Iterator[Parsed]:
    for number, row in enumerate(rows, start=1):
        with blaming(f"row {number}"):
            if not isinstance(row, Mapping):
                raise InputError(f"a row must have named columns, but this is {row!r:.60}.")
            parsed = read(row, number)
        yield parsed


def _cell(row: Row, column: str) -> Any:
    if column not in row:
        raise InputError(f"there is no column {column!r}; the columns are {list(row)}.")
    if row[column] is None:
        raise InputError(f"{column!r} is null.")
    return row[column]


def _margin(row: Row) -> float:
    value = row.get("margin")
    try:
        margin = 0.0 if value in (None, "") else float(value)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise InputError(f"'margin' must be a number, not {value!r}.")
    return margin


def _text(row: Row, column: str) -> Text:
    value = _cell(row, column)
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return value
    raise InputError(f"{column!r} must be text or a list of messages with a role and content, not {value!r:.60}.")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


def _example(row: Row, column: str) -> Example:
    response = _text(row, column)
    prompt = "" if row.get("prompt") in (None, []) else _text(row, "prompt")
    if isinstance(response, str) and isinstance(prompt, str):
        parts: tuple[Text, Text] = _split_string(prompt, response)
    else:
        parts = _split_messages(prompt, as_messages(response, "assistant"), column)
    if column not in SIDES:
        return Example(*parts, columns=row)
    own_prefix = f"{column}_"
    own_columns = {name.removeprefix(own_prefix): row[name] for name in row if name.startswith(own_prefix)}
    return Example(*parts, columns={**row, **own_columns})


def _split_string(prompt: str, response: str) -> tuple[str, str]:
    if not prompt:
        # Splitting at the first differing character, as TRL does, would hide a phrase that both sides share.
        before, marker, after = response.rpartition(ASSISTANT_MARKER)
        return before + marker, after
    touching = response and not prompt[-1].isspace() and not response[0].isspace()
    return prompt, f" {response}" if touching else response


def _split_messages(prompt: Text, response: Messages, column: str) -> tuple[Messages, Messages]:
    # Some sets, such as UltraFeedback, repeat the prompt at the start of both conversations.
    opens_with_prompt = isinstance(prompt, str) and response[0]["role"] != "assistant"
    repeats_prompt = opens_with_prompt or response[: len(prompt)] == prompt
    if prompt and not repeats_prompt:
        return as_messages(prompt, "user"), response
    replies = [index for index, message in enumerate(response) if message["role"] == "assistant"]
    if not replies:
        raise InputError(f"{column!r} has no assistant message.")
    return response[: replies[-1]], response[replies[-1] :]
