"""CSV and TSV files. Every cell is text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator

from card_hf.data.columns import Row, folded
from card_hf.errors import InputError

DELIMITERS = ",;\t"
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
USUAL_COLUMN = re.compile(
    r"(chosen|rejected|prompt|question|instruction|response|completion|answer|winner)(_?[ab012])?"
)
MOST_TITLE_LINES = 8


def parse_table(lines: Iterator[str], named_columns: Collection[str]) -> Iterator[Row]:
    """The header decides the delimiter, unless a `sep=` line above it does."""
    numbered = enumerate(lines, start=1)
    number, start = _next_filled(numbered)
    if hint := EXCEL_HINT.fullmatch(start):
        number, start = _next_filled(numbered)
    opening = [start, *itertools.islice(lines, MOST_TITLE_LINES)]
    _refuse_title(opening, number, named_columns)
    csv.field_size_limit(2**31 - 1)
    delimiter = hint[1] if hint else max(DELIMITERS, key=start.count)
    table = csv.reader(itertools.chain(opening, lines), delimiter=delimiter, strict=True)
    row = 1
    try:
        header = [name or f"column {index}" for index, name in enumerate(next(table), start=1)]
        if len(set(header)) < len(header):
            raise InputError(f"its header has the column {max(header, key=header.count)!r} twice.")
        for cells in table:
            # Under a single column, a quoted empty cell is an empty text and no blank line.
            if not any(map(str.strip, cells)) and (cells != [""] or len(header) > 1):
                continue
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header in line {number} has {len(header)}")
            yield dict(zip(header, cells, strict=False))
            row += 1
    except csv.Error as error:
        raise InputError(f"row {row}: {error}. Put a text with a delimiter or a quote in double quotes.") from error


def _next_filled(numbered: Iterator[tuple[int, str]]) -> tuple[int, str]:
    return next(((number, line) for number, line in numbered if line.strip().strip(DELIMITERS)), (1, ""))


def _refuse_title(opening: list[str], number: int, named_columns: Collection[str]) -> None:
    def known(line: str) -> int:
        cells = {folded(cell.strip().strip('"')) for cell in re.split(f"[{DELIMITERS}]", line[:10_000])}
        return sum(bool(USUAL_COLUMN.fullmatch(cell)) or cell in map(folded, named_columns) for cell in cells)

    counts = list(map(known, opening))
    if counts[0] == 0 < max(counts):
        raise InputError(
            f"line {number}, {opening[0].strip()!r:.60}, seems to be a title, as the header is in line "
            f"{number + counts.index(max(counts))}. Delete what stands above the header."
        )
