"""From rows to pairs, to single responses and to rewrites."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from card_hf.data.examples import Example, checked
from card_hf.data.layouts import (
    MOST_RIVALS,
    STEMS,
    STEMS_OF_STEPS,
    Reading,
    parse_codes,
    ranked_pairs,
    read_preference,
    winner_column,
)
from card_hf.data.messages import TEMPLATE_INPUTS, Text, is_conversation, is_message, read_text
from card_hf.data.options import REWRITE_KINDS
from card_hf.data.prompts import holds_prompt, read_prompt, split_turns, unread_texts
from card_hf.data.rows import SIDES, Row, RowStream, cell, find_columns, folded, require_column
from card_hf.data.spool import Spool, digest
from card_hf.errors import InputError, error_context

# The first of these that a row has is read. The last hold the prompt too.
RESPONSE_COLUMNS = (
    ("response",),
    ("completion",),
    ("answer", "output", "generation", "reply"),
    ("messages", "conversations", "conversation", "text"),
)
# RM-Bench (Liu et al., 2024) has a right and a wrong response in each of these, by rising polish.
RM_BENCH_STYLES = ("concise", "detailed", "markdown")

# The column that marks the rows of `--to_label`.
PICKED = "picked_as_hard"


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example
    margin: float
    group: str  # pairs of one group stay on one side of the validation split
    row_number: int
    annotator: str = ""
    gap: float | None = None  # by how much the chosen side is better, where that is known; 0 for a tie
    rejected_row_number: int = 0  # where that side has a row of its own

    @property
    def examples(self) -> tuple[Example, ...]:
        return self.chosen, self.rejected


def read_pairs(
    rows: RowStream,
    group_column: str | None = None,
    annotator_column: str | None = None,
    *,
    as_rm_bench: bool = False,
    winner_codes: str | Sequence[Any] | None = None,
) -> Sequence[Pair]:
    """Rows in any layout as pairs. Those that state no preference between two texts are counted in `rows`.

    RM-Bench counts a tie as wrong, so `as_rm_bench` skips none. It also gives each pair the column `difficulty`.
    """
    rows.reserved.update(filter(None, (group_column, annotator_column, "error_key" if as_rm_bench else None)))
    codes = () if winner_codes is None else parse_codes(winner_codes)
    pairs: Spool[Pair] = Spool()

    def read_row(row: Row, number: int) -> None:
        if as_rm_bench and not is_rm_bench(row):
            raise InputError("in an RM-Bench file, 'chosen' and 'rejected' must each hold 3 texts.")
        if PICKED in row and row.get("winner") in (None, ""):
            rows.tally["skipped because they are not labelled yet"] += 1
            return
        found = [read_vote(vote, number) for vote in _votes_in(row, rows, annotator_column)]
        if not any(found):
            rows.tally["skipped because they " + ("are ties" if found else "have no votes")] += 1
        elif not all(found):
            rows.tally["with a tie among their votes, which was skipped"] += 1

    def read_vote(row: Row, number: int) -> bool:
        reading, group = _preference_in(row, rows, codes), ""
        margin = 0.0 if row.get("margin") in (None, "") else rows.number_in(row, "margin")
        annotator = annotator_in(row, annotator_column)
        if (count := len(reading.responses)) > MOST_RIVALS + 1:
            rows.tally[f"with so many responses that each was compared with {MOST_RIVALS} random others"] += 1
            # Each pair keeps a copy of its row, so lists with an entry for each response would grow with the square.
            sizes = {count, *(len(row[name]) for name in reading.columns if isinstance(row.get(name), list))}
            lists = {name for name, value in row.items() if isinstance(value, list) and not is_conversation(value)}
            row = {name: row[name] for name in row if name not in lists or len(row[name]) not in sizes - {1}}
        for order in ranked_pairs(reading.merits):
            if as_rm_bench:
                extra_polish = order[1] - len(RM_BENCH_STYLES) - order[0]
                row = {**row, "difficulty": "hard" if extra_polish > 0 else "easy" if extra_polish else "normal"}
            chosen, rejected = _sides(row, rows, reading, order)
            # Copies of a pair, such as several annotators' votes on it, must not be on both sides of a split.
            group = group or group_of(row, group_column, chosen, rejected)
            pair = Pair(chosen, rejected, margin, group, number, annotator)
            if as_rm_bench or states_a_preference(pair, rows):
                pairs.append(pair)
        return bool(group)

    for _ in rows.parsed(read_row):
        pass
    return unless_empty(pairs, rows)


def read_responses(rows: RowStream) -> Iterator[Example]:
    """Rows with a response and an optional prompt, one example each."""
    return rows.parsed(lambda row, _: response_in(row, rows))


def read_rewrites(rows: RowStream, default_kind: str) -> Sequence[Pair]:
    """Each response over its rewrite, or tied with a neutral one. A row's `kind` goes before `default_kind`."""
    rows.reserved.add("kind")

    def read_row(row: Row, number: int) -> Pair | None:
        columns = (_response_column(row) or "response", require_column(row, "rewrite"))
        original, rewritten = _examples(row, rows, columns, {column: cell(row, column) for column in columns})
        if not original.response_text or not rewritten.response_text:
            raise InputError("the response or its rewrite is empty.")
        if original == rewritten:
            rows.tally["skipped because the rewrite is the response itself"] += 1
            return None
        kind = next((row[name] for name in find_columns(row, "kind") if row[name] not in (None, "")), default_kind)
        if folded(str(kind)) not in REWRITE_KINDS:
            raise InputError(f"'kind' must be neutral or no better, not {kind!r:.40}.")
        gap = 0.0 if folded(kind) == "neutral" else None
        return Pair(original, rewritten, 0.0, group_of(row, None, original), number, gap=gap)

    return unless_empty(Spool(filter(None, rows.parsed(read_row))), rows)


def holds_responses(rows: RowStream) -> bool:
    with error_context("row 1"):
        first, winner = rows.first, rows.columns.get("winner")
        is_pair = "chosen" in first or winner_column(first, winner) or read_preference(first, winner)
        return not is_pair and _response_column(first) is not None


def is_rm_bench(row: Row) -> bool:
    return all(_are_strings(row.get(side)) and len(row[side]) == len(RM_BENCH_STYLES) for side in SIDES)


def response_in(row: Row, rows: RowStream) -> Example:
    column = _response_column(row) or "response"
    (example,) = _examples(row, rows, [column], {column: cell(row, column)})
    if not example.response_text:
        rows.tally["with an empty response, read as it is"] += 1
    return example


def group_of(row: Row, group_column: str | None, *examples: Example) -> str:
    """A key for the row's value in `group_column`, or else for its prompt, or else for its responses."""
    if group_column is not None:
        name = json.dumps(cell(row, group_column), default=str)
    else:
        prompt = examples[0].prompt_text
        name = f"prompt {prompt}" if prompt.strip() else json.dumps(sorted(each.response_text for each in examples))
    return digest(name.encode()).hex()


def annotator_in(row: Row, column: str | None) -> str:
    name = "" if column is None else str(cell(row, column)).strip()
    if column is not None and not name:
        raise InputError(f"{column!r} is empty.")
    return name


def states_a_preference(pair: Pair, rows: RowStream) -> bool:
    """If not, the pair is counted in `rows`."""
    are_identical = (pair.chosen.prompt, pair.chosen.response) == (pair.rejected.prompt, pair.rejected.response)
    if are_identical or not all(side.response_text for side in pair.examples):
        reason = "chosen and rejected are identical" if are_identical else "a response is empty"
        rows.tally[f"skipped because {reason}"] += 1
        return False
    return True


def unless_empty(found: Spool[Any], rows: RowStream) -> Spool[Any]:
    if not found:
        raise InputError(f"no row is left. {' '.join(rows.notes())}")
    return found


def _votes_in(row: Row, rows: RowStream, annotator_column: str | None) -> list[Row]:
    """A row for each vote, if the winner's column holds a list. The annotators' may hold one beside it."""
    column = winner_column(row, rows.columns.get("winner"))
    if column is None or not isinstance(row[column], list):
        return [row]
    lists = {column: row[column]}
    if annotator_column is not None and isinstance(voters := cell(row, annotator_column), list):
        if len(voters) != len(row[column]):
            raise InputError(f"it has {len(row[column])} votes but {len(voters)} annotators.")
        lists[require_column(row, annotator_column)] = voters
    return [{**row, **dict(zip(lists, values, strict=True))} for values in zip(*lists.values(), strict=True)]


def _preference_in(row: Row, rows: RowStream, codes: Sequence[str]) -> Reading:
    if (reading := read_preference(row, rows.columns.get("winner"), codes)) is None:
        missing = next((f"there is no column {side!r}, and " for side in SIDES if side not in row), "")
        raise InputError(
            f"{missing}no known layout fits the columns {list(row)!s:.300}. "
            "Name them with chosen_column and rejected_column, with winner_column, or with rating_column."
        )
    rows.layouts[reading.layout] = None
    return reading


def _response_column(row: Row) -> str | None:
    found = next(filter(None, (find_columns(row, *names) for names in RESPONSE_COLUMNS)), [])
    if len(found) > 1:
        raise InputError(f"both {found[0]!r} and {found[1]!r} could be the response. Choose with response_column.")
    return found[0] if found else None


def _sides(row: Row, rows: RowStream, reading: Reading, order: tuple[int, int]) -> Iterator[Example]:
    """In a side's columns, `chosen_NAME` also stands for `NAME`, and so does `NAME_a` where the side is response a."""
    given = {side: reading.responses[position] for side, position in zip(SIDES, order, strict=True)}
    for side, position, example in zip(SIDES, order, _examples(row, rows, reading.columns, given), strict=True):
        ending = f"_{folded(reading.marks[position])}" if reading.marks else ()
        own = {name.strip()[:-2]: value for name, value in row.items() if folded(name).endswith(ending)}
        own |= {name.strip()[len(side) + 1 :]: v for name, v in row.items() if folded(name).startswith(f"{side}_")}
        hidden = set(map(folded, own))
        yield replace(example, columns={name: value for name, value in row.items() if folded(name) not in hidden} | own)


def _examples(row: Row, rows: RowStream, columns: Sequence[str], given: Mapping[str, Any]) -> list[Example]:
    """The `given` responses, which come from `columns`, each with the row's prompt."""
    responses = [_response(value, name) for name, value in given.items()]
    if len({isinstance(response, str) for response in responses}) > 1:
        raise InputError(f"{' and '.join(map(repr, given))} must both be text or both be messages.")
    if any(map(_are_strings, given.values())):
        rows.tally["with a list of steps as a response, read with a line for each step"] += 1
    openings = ('[{"role"', "[{'role'", '[{"content"', "[{'content'")
    if all(isinstance(text, str) and text.startswith(openings) for text in responses):
        rows.tally["whose texts look like message lists, but are strings and were read as such"] += 1
    inputs = {name: row[name] for name in TEMPLATE_INPUTS if name in row and name not in rows.reserved}
    taken = [*columns, *rows.columns.values(), *rows.reserved, *inputs]
    prompt = read_prompt(row, taken, rows.columns.get("prompt"), is_in_responses=any(map(holds_prompt, responses)))
    examples = [Example(*texts, row) for texts in split_turns(prompt, responses, inputs, list(given))]
    for example in examples:
        checked(example.prompt_text + example.response_text)
    first = (examples[0].prompt or examples[0].response)[:1]
    used = (*prompt.columns, *(name for name in inputs if isinstance(first, list) and name in first[0]), *columns)
    rows.used |= dict.fromkeys(rows.columns.get(name, name) for name in used)
    rows.unread |= dict.fromkeys(unread_texts(row, [*taken, *prompt.columns]))
    rows.has_prompts |= bool(examples[0].prompt)
    return examples


def _response(value: Any, name: str) -> Text:
    """It may also be a list of steps, or an object that holds it beside such things as its model's name."""
    if isinstance(value, Mapping) and not is_message(value) and "messages" not in value:
        value = next((value[key] for key in find_columns(value, *STEMS, *STEMS_OF_STEPS, "content")), value)
    return "\n".join(value) if _are_strings(value) else read_text(cell({name: value}, name), name)


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)
