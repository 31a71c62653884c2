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
    annotator: str = ""
    gap: float | None = None  # between the two sides' ratings, where the pair was made from ratings


def read_pairs(
    rows: Iterable[Row],
    group_column: str | None = None,
    annotator_column: str | None = None,
    *,
    keep_identical: bool = False,
) -> tuple[list[Pair], Counter[str]]:
    """TRL's preference rows as pairs, and how many rows were skipped for each reason."""

    def read_pair(row: Row, number: int) -> Pair:
        chosen, rejected = (_example(row, side) for side in SIDES)
        if isinstance(row["chosen"], str) != isinstance(row["rejected"], str):
            raise InputError("'chosen' and 'rejected' must both be text or both be messages.")
        margin = 0.0 if row.get("margin") in (None, "") else number_in(row, "margin")
        if annotator_column is None:
            return Pair(chosen, rejected, margin, group_of(row, chosen, group_column, f"row {number}"), number)
        # Several annotators judge one pair, which must not be on both sides of the validation split.
        texts = json.dumps(sorted([chosen.response_text, rejected.response_text]))
        group = group_of(row, chosen, group_column, texts)
        return Pair(chosen, rejected, margin, group, number, label_in(row, annotator_column))

    pairs = []
    skipped: Counter[str] = Counter()
    for pair in parse_rows(rows, read_pair):
        is_identical = (pair.chosen.prompt, pair.chosen.response) == (pair.rejected.prompt, pair.rejected.response)
        if is_identical and not keep_identical:
            skipped["chosen and rejected are identical"] += 1
        else:
            pairs.append(pair)
    if not pairs:
        raise InputError("chosen and rejected are identical in every row.")
    return pairs, skipped


def skipped_notes(skipped: Counter[str]) -> list[str]:
    return [f"Rows skipped because {reason}: {count}." for reason, count in skipped.items()]


def read_responses(rows: Iterable[Row]) -> Iterator[Example]:
    """Rows with a `response` or `completion` and an optional `prompt`, one example each."""
    return parse_rows(rows, lambda row, _: response_in(row))


def response_in(row: Row) -> Example:
    return _example(row, next((column for column in RESPONSE_COLUMNS if column in row), RESPONSE_COLUMNS[0]))


def group_of(row: Row, example: Example, group_column: str | None, without_prompt: str) -> str:
    if group_column is not None:
        return json.dumps(_cell(row, group_column), default=str)
    return f"prompt {example.prompt_text}" if example.prompt_text.strip() else without_prompt


def label_in(row: Row, column: str) -> str:
    if not (label := str(_cell(row, column)).strip()):
        raise InputError(f"{column!r} is empty.")
    return label


def number_in(row: Row, column: str) -> float:
    value = _cell(row, column)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{column!r} must be a number, not {value!r}.")
    return number


def parse_rows(rows: Iterable[Row], read: Callable[[Row, int], Parsed]) -> Iterator[Parsed]:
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
