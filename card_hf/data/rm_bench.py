"""RM-Bench (Liu et al., 2024): every prompt has a right and a wrong response in three styles of rising polish."""

import itertools

from card_hf.data.columns import SIDES, Row
from card_hf.data.formats import parse_rows
from card_hf.data.row_stream import RowStream
from card_hf.errors import InputError

STYLES = 3  # concise, detailed, markdown


def is_rm_bench(rows: RowStream) -> bool:
    return all(_is_styled(rows.first.get(side)) for side in SIDES)


def style_pairs(rows: RowStream) -> RowStream:
    """Nine preference rows for each, with their `difficulty`: hard where the wrong response is the more polished."""

    def expand(row: Row, _: int) -> list[Row]:
        if not all(_is_styled(row.get(side)) for side in SIDES):
            raise InputError(f"in an RM-Bench file, 'chosen' and 'rejected' must each hold {STYLES} texts.")
        return [
            {**row, "chosen": row["chosen"][i], "rejected": row["rejected"][j]}
            | {"difficulty": "hard" if i < j else "normal" if i == j else "easy"}
            for i, j in itertools.product(range(STYLES), repeat=2)
        ]

    return RowStream(
        itertools.chain(*parse_rows(rows, expand)), "The RM-Bench file", reserved=["error_key", *rows.reserved]
    )


def _is_styled(value: object) -> bool:
    return isinstance(value, list) and len(value) == STYLES and all(isinstance(text, str) for text in value)
