"""CSV and TSV files. Every cell is text."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from card_hf.data.rows import Row, folded
from card_hf.errors import InputError

EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_NAMES = ("chosen", "rejected", "prompt", "question", "instruction", "response", "completion", "answer", "winner")
USUAL_COLUMNS = {name + mark for name in _NAMES for mark in ("", "_a", "_b", "_0", "_1", "_2", "1", "2")}
MOST_TITLE_LINES = 8
HOW_TO_QUOTE = 'Put such a text in double quotes, and write "" for each quotation mark in it.'


def parse_table(file: TextIO, delimiters: str) -> Iterator[Row]:
    """The header decides among the `delimiters`, unless a `sep=` line above it does."""
    filled = ((number, line) for number, line in enumerate(file, start=1) if line.strip().strip(delimiters))
    number, start = next(filled, (1, ""))
    if hint := EXCEL_HINT.fullmatch(start):
        number, start = next(filled, (number + 1, ""))
    delimiter = hint[1] if hint else max(delimiters, key=start.count)
    opening = [(number, start), *itertools.islice(filled, MOST_TITLE_LINES)]
    _refuse_title(opening)
    is_quoted = '"' in start or _is_quoted(itertools.chain(opening, filled), delimiter, start.count(delimiter) + 1)
    file.seek(0)
    csv.field_size_limit(2**31 - 1)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    table = csv.reader(itertools.islice(file, number - 1, None), delimiter=delimiter, quoting=quoting, strict=True)
    row = 1
    try:
        header = [name or f"column {index}" for index, name in enumerate(next(table, []), start=1)]
        if len(set(header)) < len(header):
            raise InputError(f"its header has the column {max(header, key=header.count)!r} twice.")
        # Under a single column, a quoted empty cell is an empty text and no blank line.
        for cells in (own for own in table if any(map(str.strip, own)) or (own == [""] and len(header) == 1)):
            if not _fits(cells, len(header)):
                raise csv.Error(f"it has {len(cells)} cells, but the header in line {number} has {len(header)}")
            yield dict(zip(header, cells, strict=False))
            row += 1
    except csv.Error as error:
        causes = "Is there a title above the header, or does a text hold a delimiter or a quote?"
        raise InputError(f"row {row}: {error}. {causes} {HOW_TO_QUOTE}") from error


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not any(cells[width:])


def _is_quoted(lines: Iterable[tuple[int, str]], delimiter: str, width: int) -> bool:
    """Whether quotation marks enclose cells, or else belong to the text, as they do in many TSV files."""
    unclosed, kinds = None, set()
    for number, line in lines:
        cells = line.rstrip("\n").split(delimiter)
        if not _fits(cells, width):
            return True
        for cell in (cell for cell in cells if '"' in cell):
            if not cell.startswith('"'):
                # No program writes this, unless it ends a cell of several lines.
                kinds.add("plain" if unclosed else "bare")
            elif '""' in cell:
                kinds.add("escaped")
            elif not re.fullmatch(r'"[^",;]*[,;][^"]*"', cell):
                # Excel encloses a cell with a comma even between tabs, but no other.
                kinds.add("plain")
            unclosed = unclosed or (number if cell.startswith('"') and cell.count('"') % 2 else None)
    if not kinds or ("escaped" in kinds and "bare" not in kinds):
        return True
    if unclosed and (delimiter != "\t" or width == 1):
        raise InputError(
            f"line {unclosed} opens a quotation mark that would swallow the next lines, though each looks like a row. "
            f"{HOW_TO_QUOTE} If it is one text already, put the header's names in double quotes too."
        )
    return delimiter != "\t"


def _refuse_title(opening: list[tuple[int, str]]) -> None:
    """A title that this misses still ends in a refusal, as the columns are then not found."""

    def known(line: str) -> int:
        return len({folded(cell.strip().strip('"')) for cell in re.split(r"[,;\t]", line[:10_000])} & USUAL_COLUMNS)

    (number, first), (header_number, header) = opening[0], max(opening, key=lambda each: known(each[1]))
    if known(first) == 0 and known(header) > 1:
        raise InputError(
            f"line {number}, {first.strip()!r:.60}, seems to be a title, as the header is in line {header_number}. "
            "Delete what stands above the header."
        )
