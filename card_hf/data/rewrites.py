"""The user's own rows of a prompt, a response and a rewrite of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.data.columns import Row, cell, find_column, folded
from card_hf.data.examples import Example
from card_hf.data.files import DataSource, load_rows
from card_hf.data.formats import group_of, parse_rows, rewritten_in
from card_hf.data.options import REWRITE_KINDS
from card_hf.data.spool import Spool
from card_hf.errors import InputError, error_context


@dataclass(frozen=True)
class Rewrite:
    original: Example
    rewritten: Example
    is_neutral: bool  # or else no better
    group: str

    @property
    def examples(self) -> tuple[Example, ...]:
        return self.original, self.rewritten


def read_rewrites(
    source: DataSource | None, default_kind: str, reserved: Sequence[str] = ()
) -> tuple[Sequence[Rewrite], list[str]]:
    """With notes on how they were read. A row's column `kind` goes before `default_kind`."""
    if source is None:
        return (), []

    def read_row(row: Row, _: int) -> Rewrite | None:
        original, rewritten = rewritten_in(row, rows)
        if not original.response_text or not rewritten.response_text:
            raise InputError("the response or its rewrite is empty.")
        if (original.prompt, original.response) == (rewritten.prompt, rewritten.response):
            rows.tally["skipped because the rewrite is the response itself"] += 1
            return None
        column = find_column(row, "kind")
        kind = cell(row, column) if column and row[column] not in (None, "") else default_kind
        if folded(str(kind)) not in REWRITE_KINDS:
            raise InputError(f"'kind' must be neutral or no better, not {kind!r:.40}.")
        group = group_of(row, original, None, original.response_text)
        return Rewrite(original, rewritten, folded(str(kind)) == "neutral", group)

    with error_context("rewrites"):
        rows = load_rows(source, reserved=[*reserved, "kind"])
        rewrites = Spool(filter(None, parse_rows(rows, read_row)))
        if not rewrites:
            raise InputError(f"no row is left. {' '.join(rows.notes())}")
    return rewrites, [f"rewrites: {note}" for note in (str(rows.layout), *rows.notes())]
