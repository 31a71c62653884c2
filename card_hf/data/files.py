"""Open whatever the user names as data, and hand out its rows one by one."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pyarrow
import pyarrow.parquet
from datasets.exceptions import DatasetsError

from card_hf.data.columns import Row
from card_hf.data.messages import media_error
from card_hf.data.options import WHOLE, DatasetPart
from card_hf.data.row_stream import TOO_DEEP, RowStream
from card_hf.data.tables import parse_table
from card_hf.errors import InputError, error_context

DataSource: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Iterable[Row]

TABLES = (".csv", ".tsv")
EXTENSIONS = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet")
TRAINING_SPLITS = ("train", "train_prefs")
EVALUATION_SPLITS = ("validation", "test", "test_prefs")
# By these words in its files' names, `datasets` tells a folder's splits apart.
SPLIT_NAME = re.compile(r"(?<![a-z])(?:train(?:ing)?|val|valid|validation|dev|test(?:ing)?|eval(?:uation)?)(?![a-z])")
ROWS_AT_ONCE = 1024


def load_rows(
    source: DataSource,
    splits: Sequence[str] = TRAINING_SPLITS,
    columns: Mapping[str, str] | None = None,
    part: DatasetPart = WHOLE,
    reserved: Iterable[str] = (),
) -> RowStream:
    """The rows of a Hub id, a `save_to_disk` folder, a file or a folder of them, a data set or a list.

    Of several splits, `part`'s is read, or else the first one in `splits`. `columns` has the data's names for ours.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        return RowStream(_read(name, splits, part, (columns or {}).values()), name, columns, reserved)
    _refuse_unusable(part, has_splits=isinstance(source, datasets.DatasetDict))
    return RowStream(_rows_of(source, splits, part.split), "The data set", columns, reserved)


def _read(name: str, splits: Sequence[str], part: DatasetPart, named_columns: Collection[str]) -> Iterator[Any]:
    path = Path(name)
    extension = _extension(path)
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            _refuse_unusable(part, has_splits=(path / "dataset_dict.json").exists())
            yield from _rows_of(datasets.load_from_disk(name), splits, part.split)
        elif path.exists() and not path.is_dir():
            _refuse_unusable(part, has_splits=False)
            yield from _read_file(path, extension, named_columns)
        elif part == WHOLE and (files := _parts_in(path)):
            for file in files:
                with error_context(file.name):
                    yield from _read_file(file, _extension(file), named_columns)
        elif not path.is_dir() and (extension in EXTENSIONS or path.is_absolute()):
            raise InputError("there is no such file or folder.")
        elif path.is_dir() and part.revision is not None:
            raise InputError("a folder has no revisions.")
        else:
            yield from _rows_of(
                datasets.load_dataset(name, part.config, split=part.split, revision=part.revision), splits
            )
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {name}: it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"Cannot read {name}: {TOO_DEEP}") from error
    except (OSError, ValueError, EOFError, zlib.error, DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        remedy = " Here, that is dataset_config." if "Config name is missing" in str(cause) else ""
        raise InputError(f"Cannot read {name}: {cause}{remedy}") from error


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parts_in(folder: Path) -> list[Path]:
    """The files of a log, such as verl's `7.jsonl`, by their numbers. None for a data set with a card or splits."""
    # Where TRL keeps it in a run's output_dir.
    folder = folder / "completions" if (folder / "completions").is_dir() else folder
    files = [each for each in folder.glob("[!.]*") if each.is_file() and _extension(each) in EXTENSIONS]
    has_splits = any(SPLIT_NAME.search(each.name.lower()) for depth in ("*", "*/*") for each in folder.glob(depth))
    if not files or has_splits or (folder / "README.md").exists() or (folder / "data").is_dir():
        return []
    # A small file of another kind describes the data.
    kind = _extension(max(files, key=lambda each: each.stat().st_size))
    parts = (each for each in files if _extension(each) == kind)
    return sorted(parts, key=lambda each: (list(map(int, re.findall(r"\d+", each.name))), each.name))


def _refuse_unusable(part: DatasetPart, *, has_splits: bool) -> None:
    given = {"config": part.config, "revision": part.revision, "split": None if has_splits else part.split}
    if names := [name for name, value in given.items() if value is not None]:
        raise InputError(f"this data has no {names[0]} to choose, as a Hub data set has.")


def _read_file(path: Path, extension: str, named_columns: Collection[str]) -> Iterator[Any]:
    if extension not in EXTENSIONS:
        raise InputError(f"its name must end in one of {', '.join(EXTENSIONS)}, with or without .gz.")
    if extension == ".parquet":
        # In pieces, as `load_dataset` would first copy each file into its cache.
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(ROWS_AT_ONCE, use_threads=False):
                table = pyarrow.Table.from_batches([batch], file.schema_arrow)
                yield from _rows_of(datasets.Dataset(table, fingerprint="unused"), TRAINING_SPLITS)
        return
    # The readers of `datasets` guess types, and would turn a response such as 007 or 2020-01-01 into another text.
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as lines:
        yield from parse_table(lines, named_columns) if extension in TABLES else _parse_json(lines)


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


def _rows_of(rows: Any, splits: Sequence[str], chosen: str | None = None) -> Iterator[Any]:
    if isinstance(rows, datasets.DatasetDict):
        splits = splits if chosen is None else [chosen]
        present = [split for split in splits if split in rows] if len(rows) > 1 or chosen else list(rows)
        if not present:
            raise InputError(
                f"the data has the splits {list(rows)}, and none of {list(splits)}. Choose with dataset_split."
            )
        rows = rows[present[0]]
    features = rows.features if isinstance(rows, datasets.Dataset) else {}
    if media := [name for name, kind in features.items() if isinstance(kind, datasets.Image | datasets.Audio)]:
        # Before a row is read, as decoding one would need other packages.
        raise media_error(media[0])
    # The integers of a `ClassLabel` column would pass for a continuous surrogate.
    names = {column: dict(enumerate(f.names)) for column, f in features.items() if isinstance(f, datasets.ClassLabel)}
    for row in rows:
        yield row | {column: names[column].get(row[column]) for column in names} if names else row
