"""Open whatever the user names as data, and hand out its rows one by one."""

import csv
import glob
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import datasets
from datasets.exceptions import DatasetsError

from card_hf.data.columns import Row
from card_hf.data.row_stream import RowStream
from card_hf.errors import InputError

DataSource: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Iterable[Row]

TABLES = (".csv", ".tsv")
EXTENSIONS = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet")
DELIMITERS = ",;\t"
TRAINING_SPLITS = ("train", "train_prefs")
EVALUATION_SPLITS = ("validation", "test", "test_prefs")


def load_rows(
    source: DataSource, splits: Sequence[str] = TRAINING_SPLITS, columns: Mapping[str, str] | None = None
) -> RowStream:
    """The rows of a Hub id, a `save_to_disk` folder, a file, a data set or a list.

    Of several splits, the first one named in `splits` is read. `columns` has the data's names for some of ours.
    """
    if isinstance(source, str | os.PathLike):
        return RowStream(_read(os.fspath(source), splits), os.fspath(source), columns)
    return RowStream(_rows_of(source, splits), "The data set", columns)


def _read(name: str, splits: Sequence[str]) -> Iterator[Any]:
    path = Path(name)
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            yield from _rows_of(datasets.load_from_disk(name), splits)
        elif path.exists() and not path.is_dir():
            yield from _read_file(path, extension)
        elif not path.is_dir() and (extension in EXTENSIONS or path.is_absolute()):
            raise InputError("there is no such file or folder.")
        else:
            yield from _rows_of(datasets.load_dataset(name), splits)
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {name}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, EOFError, zlib.error, DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        raise InputError(f"Cannot read {name}: {cause}") from error


def _read_file(path: Path, extension: str) -> Iterator[Any]:
    if extension not in EXTENSIONS:
        raise InputError(f"its name must end in one of {', '.join(EXTENSIONS)}, with or without .gz.")
    if extension == ".parquet":
        yield from _rows_of(datasets.load_dataset("parquet", data_files=glob.escape(str(path))), TRAINING_SPLITS)
        return
    # The readers of `datasets` guess types, and would turn a response such as 007 or 2020-01-01 into another text.
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines:
        yield from _parse_table(lines) if extension in TABLES else _parse_json(lines)


def _parse_json(lines: Iterator[str]) -> Iterator[Any]:
    """One row on each line, or one array, which is read whole."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for index, (number, line) in enumerate(filled):
        if index == 0 and line.lstrip().startswith("["):
            yield from json.loads("\n" * (number - 1) + line + "".join(lines))
            return
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} is not one JSON object: {error.msg}.") from error


def _parse_table(lines: Iterator[str]) -> Iterator[Row]:
    """Every cell is text. The header decides the delimiter."""
    start = next((line for line in lines if line.strip().strip(DELIMITERS)), "")
    csv.field_size_limit(2**31 - 1)
    table = csv.reader(itertools.chain([start], lines), delimiter=max(DELIMITERS, key=start.count), strict=True)
    number = 1
    try:
        header = [name or f"column {index}" for index, name in enumerate(next(table), start=1)]
        if len(set(header)) < len(header):
            raise InputError(f"its header has the column {max(header, key=header.count)!r} twice.")
        for cells in table:
            # Under a single column, a quoted empty cell is an empty text and no blank line.
            if not any(map(str.strip, cells)) and (cells != [""] or len(header) > 1):
                continue
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
            yield dict(zip(header, cells, strict=False))
            number += 1
    except csv.Error as error:
        raise InputError(f"row {number}: {error}. Put a text with a delimiter or a quote in double quotes.") from error


def _rows_of(rows: Any, splits: Sequence[str]) -> Iterator[Any]:
    if isinstance(rows, datasets.DatasetDict):
        present = [split for split in splits if split in rows] if len(rows) > 1 else list(rows)
        if not present:
            raise InputError(f"the data has the splits {list(rows)}, and none of {list(splits)}.")
        rows = rows[present[0]]
    features = rows.features if isinstance(rows, datasets.Dataset) else {}
    # The integers of a `ClassLabel` column would pass for a continuous surrogate.
    names = {column: dict(enumerate(f.names)) for column, f in features.items() if isinstance(f, datasets.ClassLabel)}
    for row in rows:
        yield row | {column: names[column].get(row[column]) for column in names} if names else row
