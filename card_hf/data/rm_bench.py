# SHIM
from card_hf.data import formats
from card_hf.data.row_stream import RowStream


def is_rm_bench(rows: RowStream) -> bool:
    return formats.is_rm_bench(rows.first)


def style_pairs(rows: RowStream) -> RowStream:
    return rows
