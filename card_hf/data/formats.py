"""The layouts of preference rows and of single responses."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from card_hf.data.columns import RESPONSE_COLUMNS, SIDES, Row, columns_of_side, require_column
from card_hf.data.examples import Example, Messages, Text, as_messages, checked
from card_hf.data.row_stream import RowStream
from card_hf.data.spool import Spool, digest
from card_hf.errors import InputError, error_context

ASSISTANT_MARKER = "\n\nAssistant:"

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
    rows: RowStream, group_column: str | None = None, annotator_column: str | None = None, *, keep_all: bool = False
) -> Sequence[Pair]:
    """TRL's preference rows as pairs. Those that state no preference between two texts are counted in `rows`."""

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

    pairs: Spool[Pair] = Spool()
    for pair in parse_rows(rows, read_pair):
        if not keep_all and (reason := _why_skipped(pair.chosen, pair.rejected)):
            rows.tally[f"skipped because {reason}"] += 1
        else:
            pairs.append(pair)
    if not pairs:
        raise InputError(f"no row is left. {' '.join(rows.notes())}")
    return pairs


def read_responses(rows: RowStream) -> Iterator[Example]:
    """Rows with a `response` or `completion` and an optional `prompt`, one example each."""
    return parse_rows(rows, lambda row, _: response_in(row, rows))


def response_in(row: Row, rows: RowStream) -> Example:
    example = _example(row, next((column for column in RESPONSE_COLUMNS if column in row), RESPONSE_COLUMNS[0]))
    if not example.response_text:
        rows.tally["with an empty response, read as it is"] += 1
    return example


def group_of(row: Row, example: Example, group_column: str | None, without_prompt: str) -> str:
    if group_column is not None:
        name = json.dumps(_cell(row, group_column), default=str)
    else:
        name = f"prompt {example.prompt_text}" if example.prompt_text.strip() else without_prompt
    return digest(name.encode()).hex()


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
        raise InputError(f"{column!r} must be a number, not {value!r:.60}.")
    return number


def parse_rows(rows: Iterable[Row], read: Callable[[Row, int], Parsed]) -> Iterator[Parsed]:
    for number, row in enumerate(rows, start=1):
        with error_context(f"row {number}"):
            parsed = read(row, number)
        yield parsed


def _why_skipped(chosen: Example, rejected: Example) -> str | None:
    if (chosen.prompt, chosen.response) == (rejected.prompt, rejected.response):
        return "chosen and rejected are identical"
    return None if chosen.response_text and rejected.response_text else "a response is empty"


def _cell(row: Row, column: str) -> Any:
    if (value := row[require_column(row, column)]) is None:
        raise InputError(f"{column!r} is null.")
    return value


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
    example = Example(*parts, columns=columns_of_side(row, column) if column in SIDES else row)
    checked(example.prompt_text + example.response_text)
    return example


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
