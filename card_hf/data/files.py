"""Open whatever the user names as data."""

import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pandas
from datasets.exceptions import DatasetsError

from card_hf.errors import InputError

Row = Mapping[str, Any]
DataSource: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Sequence[Row]

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".parquet")
TRAINING_SPLITS = ("train", "train_prefs")
EVALUATION_SPLITS = ("validation", "test", "test_prefs")


def load_rows(source: DataSource, splits: Sequence[str] = TRAINING_SPLITS) -> Sequence[Row]:
    """The rows of a Hub id, a `save_to_disk` folder, a file, a data set or a list.

    Of several splits, the first one named in `splits` is read.
    """
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data set"
    rows = _open(name) if isinstance(source, str | os.PathLike) else source
    if isinstance(rows, datasets.DatasetDict):
        present = [split for split in splits if split in rows] if len(rows) > 1 else list(rows)
        if not present:
            raise InputError(f"{name} has the splits {list(rows)}, and none of {list(splits)}.")
        rows = rows[present[0]]
    if len(rows) == 0:
        raise InputError(f"{name} has no rows.")
    return _with_class_names(rows) if isinstance(rows, datasets.Dataset) else rows


def _open(name: str) -> Any:
    path = Path(name)
    extension = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        if path.is_file():
            return _read_file(path, extension)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(name)
        if not path.is_dir() and (extension in EXTENSIONS or path.is_absolute()):
            raise InputError("there is no such file or folder.")
        return datasets.load_dataset(name)
    except (OSError, ValueError, DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        raise InputError(f"Cannot read {name}: {cause}") from error


def _read_file(path: Path, extension: str) -> Any:
    if extension not in EXTENSIONS:
        raise InputError(f"its name must end in one of {', '.join(EXTENSIONS)}, with or without .gz.")
    if path.stat().st_size == 0:
        return []
    pattern = glob.escape(str(path))
    if extension == ".parquet":
        return datasets.load_dataset("parquet", data_files=pattern)
    if extension == ".csv":
        start = pandas.read_csv(path, nrows=1)
        # Every cell is read as text, or a response such as `NA` or `007` would change.
        features = datasets.Features({column: datasets.Value("string") for column in start.columns})
        options = {"features": features, "keep_default_na": False}
        return [] if start.empty else datasets.load_dataset("csv", data_files=pattern, **options)
    # Arrow's JSON reader would turn text that looks like a date into a timestamp.
    lines = datasets.load_dataset("text", data_files=pattern, encoding="utf-8-sig", split="train")["text"]
    return _parse_json(list(lines))


def _parse_json(lines: list[str]) -> list[Any]:
    """One array, or one row on each line."""
    if next((line for line in lines if line.strip()), "").lstrip().startswith("["):
        return list(json.loads("\n".join(lines)))
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} is not one JSON object: {error.msg}.") from error
    return rows


def _with_class_names(rows: datasets.Dataset) -> Sequence[Row]:
    """Spell out `ClassLabel` columns, whose integers would pass for a continuous surrogate."""
    labels = {column: feature for column, feature in rows.features.items() if isinstance(feature, datasets.ClassLabel)}
    if not labels:
        return rows
    names = {column: dict(enumerate(feature.names)) for column, feature in labels.items()}
    return [row | {column: names[column].get(row[column]) for column in labels} for row in rows]
