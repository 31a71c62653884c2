# SHIM
from collections.abc import Sequence

from card_hf.data import formats
from card_hf.data.files import DataSource, load_rows
from card_hf.data.formats import Rewrite
from card_hf.errors import error_context


def read_rewrites(
    source: DataSource | None, default_kind: str, reserved: Sequence[str] = ()
) -> tuple[Sequence[Rewrite], list[str]]:
    if source is None:
        return (), []
    with error_context("rewrites"):
        rows = load_rows(source, reserved=reserved)
        return formats.read_rewrites(rows, default_kind), [f"rewrites: {note}" for note in (rows.layout, *rows.notes())]
