"""Open whatever the user names as data."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pandas
from datasets.exceptions import DatasetsError

from card_hf.errors import InputError

Row = Mapping[str, Any]
DataSource = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Sequence[Row]

BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}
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
        if not path.is_dir() and (extension in BUILDERS or path.is_absolute()):
            raise InputError("there is no such file or folder.")
        return datasets.load_dataset(name)
    except (OSError, ValueError, DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        raise InputError(f"Cannot read {name}: {cause}") from error


def _read_file(path: Path, extension: str) -> Any:
    if extension not in BUILDERS:
        raise InputError(f"its name must end in one of {', '.join(BUILDERS)}, with or without .gz.")
    options: dict[str, Any] = {}
    if extension == ".csv":
        # Every cell is read as text, or a response such as `NA` or `007` would change.
        columns = pandas.read_csv(path, nrows=0).columns
        text_columns = datasets.Features({column: datasets.Value("string") for column in columns})
        options = {"features": text_columns, "keep_default_na": False}
    try:
        return datasets.load_dataset(BUILDERS[extension], data_files=glob.escape(str(path)), **options)
    except StopIteration:
        return []


def _with_class_names(rows: datasets.Dataset) -> datasets.Dataset:
    """Spell out `ClassLabel` columns, whose integers would pass for a continuous surrogate."""
    for column, feature in rows.features.items():
        if isinstance(feature, datasets.ClassLabel):
            names = [None if label is None or label < 0 else feature.names[label] for label in rows[column]]
            rows = rows.remove_columns(column).add_column(column, names)
    return rows
