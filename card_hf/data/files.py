"""Open whatever the user names as data, and hand out its rows one by one.

The readers of `datasets` guess types, and would turn a response such as 007 or 2020-01-01 into another text. So we read
text files ourselves.
"""

import glob
import gzip
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import datasets
import pyarrow
import pyarrow.parquet
from datasets.exceptions import DatasetsError

from card_hf.data.messages import media_error
from card_hf.data.options import WHOLE, DatasetPart
from card_hf.data.rows import TOO_DEEP, Row, RowStream, folded
from card_hf.data.tables import USUAL_COLUMNS, parse_table
from card_hf.errors import InputError, error_context

DataSource: TypeAlias = str | os.PathLike[str] | datasets.Dataset | datasets.DatasetDict | Iterable[Row] | Row

DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
EXTENSIONS = (".jsonl", ".ndjson", ".json", *DELIMITERS, ".parquet")
TRAINING_SPLITS = ("train", "train_prefs")
EVALUATION_SPLITS = ("validation", "test", "test_prefs")
OUR_OUTPUT = (".card-hf.lock", "report.html")
# How a file's path tells its split, as in `datasets`.
SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
SPLIT_WORD = re.compile(
    r"(?i)(?<![a-z])(?:(?P<train>train(ing)?)|(?P<validation>val(id(ation)?)?|dev)|(?P<test>test(ing)?|eval(uation)?))"
    r"(?![a-z])"
)
# A card with one of these says more about its files than our readers can follow.
CARD_OPTIONS = ("field", "column_names", "names", "delimiter", "skiprows", "encoding", "quoting")
# What `datasets` makes of JSON strings that look like dates, or that stand among numbers.
GUESSED_IN_JSON = re.compile(r"timestamp\[|Json\(")


def load_rows(
    source: DataSource,
    splits: Sequence[str] = TRAINING_SPLITS,
    columns: Mapping[str, str] | None = None,
    part: DatasetPart = WHOLE,
    reserved: Iterable[str] = (),
) -> RowStream:
    """The rows of a Hub id, a file, a folder, a data set, a list of rows or a dict of columns.

    Of several splits, `part`'s is read, or else the first one in `splits`. `columns` has the data's names for ours.
    """
    columns, left_out = columns or {}, list[str]()
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        return RowStream(_read(name, splits, part, left_out), name, columns, reserved, left_out)
    return RowStream(_rows_in_memory(source, splits, part), "The data set", columns, reserved, left_out)


def _read(name: str, splits: Sequence[str], part: DatasetPart, left_out: list[str]) -> Iterator[Any]:
    path = Path(name)
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            yield from _rows_in_memory(datasets.load_from_disk(name), splits, part)
        elif path.is_dir():
            yield from _read_folder(path, splits, part, left_out)
        elif path.exists():
            _refuse_choices(part, "config", "revision", "split")
            yield from _read_file(path)
        elif _extension(name) in EXTENSIONS or path.is_absolute():
            raise InputError("there is no such file or folder.")
        else:
            yield from _read_hub(name, splits, part)
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {name}: it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"Cannot read {name}: {TOO_DEEP}") from error
    except (OSError, ValueError, EOFError, zlib.error, DatasetsError) as error:
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        remedy = " Here, that is dataset_config." if "Config name is missing" in str(cause) else ""
        raise InputError(f"Cannot read {name}: {cause}{remedy}") from error


def _read_hub(name: str, splits: Sequence[str], part: DatasetPart) -> Iterator[Any]:
    """Offline, `datasets` has only its cached table, and lists no files."""
    builder = datasets.load_dataset_builder(name, part.config, revision=part.revision)
    if builder.info.builder_name != "csv":
        builder.download_and_prepare()
        may_be_changed = builder.info.builder_name == "json" and GUESSED_IN_JSON.search(str(builder.info.features))
        if not (may_be_changed and builder.config.data_files):
            return _rows_in_memory(builder.as_dataset(part.split), splits)
    if not builder.config.data_files:
        raise InputError("its cached copy has guessed types. Fetch its files with `hf download` and name their folder.")
    return _read_listed(name, builder, _split_to_read(builder.config.data_files, splits, part.split), part)


def _read_listed(name: str, builder: datasets.DatasetBuilder, split: str, part: DatasetPart) -> Iterator[Any]:
    """The files that `datasets` lists for a split. It reads them too, where our readers cannot."""
    files, config = list(builder.config.data_files[split]), builder.config
    kinds = builder.info.features or {}
    classes = {column: kind for column, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)}
    has_options = any(getattr(config, each, None) != getattr(type(config), each, None) for each in CARD_OPTIONS)
    is_usual = not classes and not has_options and getattr(config, "sep", ",") in ",;\t"
    if is_usual and all(_extension(file) in EXTENSIONS for file in files):
        return _read_files(map(Path, datasets.DownloadManager().download(files)))
    as_text = {}
    if builder.info.builder_name == "csv":
        texts = dict.fromkeys(next(iter(builder.as_streaming_dataset(split)), ()), datasets.Value("string"))
        as_text = {"features": datasets.Features(texts | classes), "na_filter": False}
    return _rows_in_memory(datasets.load_dataset(name, part.config, split=split, revision=part.revision, **as_text))


def _read_folder(folder: Path, splits: Sequence[str], part: DatasetPart, left_out: list[str]) -> Iterator[Any]:
    """The files of one split, from all subfolders. `left_out` gets the names of the others."""
    _refuse_choices(part, "revision")
    found = glob.glob("**", root_dir=folder, recursive=True)
    # verl's 9.jsonl comes before its 10.jsonl.
    found.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
    # An audit of this folder may write into a subfolder, now or in an earlier run.
    ours = tuple(name + os.sep for name in found if any((folder / name / each).exists() for each in OUR_OUTPUT))
    found = [name for name in found if (folder / name).is_file() and name != "README.md" and not name.startswith(ours)]
    # TRL keeps a run's log in this subfolder.
    start = f"completions{os.sep}" if (folder / "completions").is_dir() else ""
    names = [name for name in found if name.startswith(start) and _extension(name) in EXTENSIONS]
    card = folder / "README.md"
    if not names or (card.exists() and re.search(rb"^(configs|dataset_info):", card.read_bytes(), re.MULTILINE)):
        builder = datasets.load_dataset_builder(os.fspath(folder), part.config)
        split = _split_to_read(builder.config.data_files, splits, part.split)
        paths = list(map(Path, builder.config.data_files[split]))
        rows = _read_listed(os.fspath(folder), builder, split, part)
    else:
        _refuse_choices(part, "config")
        paths = _without_descriptions([folder / name for name in _files_of_split(names, splits, part.split)])
        rows = _read_files(paths)
    read = {path.resolve() for path in paths}
    left_out += [name for name in found if (folder / name).resolve() not in read]
    return rows


def _without_descriptions(paths: Sequence[Path]) -> list[Path]:
    """A file that shares no column with the one that looks most like data only describes the data."""
    firsts: dict[Path, Any] = {path: next(_read_files([path]), {}) for path in paths}
    columns = {path: set(map(folded, row)) if isinstance(row, Mapping) else set() for path, row in firsts.items()}

    def likeness(path: Path) -> tuple[int, ...]:
        return bool(columns[path] & USUAL_COLUMNS), bool(columns[path]), path.suffix != ".json", path.stat().st_size

    main = max(paths, key=likeness)
    return [path for path in paths if path == main or columns[path] & columns[main]]


def _files_of_split(names: Sequence[str], splits: Sequence[str], chosen: str | None) -> list[str]:
    by_split: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        by_split[_split_of(name)].append(name)
    if (unmarked := by_split.pop("", [])) and by_split.keys().isdisjoint(TRAINING_SPLITS):
        # These are the data, and a file such as eval_notes.jsonl must not push them out.
        by_split["train"], splits = unmarked, ["train"] if "train" in splits else splits
    return by_split[_split_to_read(by_split, splits, chosen)]


def _split_of(name: str) -> str:
    """The last word counts, so training_data/test.csv and test/part-00000-of-00002.csv are both for testing."""
    words = [str(word.lastgroup) for word in SPLIT_WORD.finditer(name)]
    if (shard := SHARD.search(name)) and (not words or SPLIT_WORD.search(shard[1])):
        return shard[1]
    return words[-1] if words else ""


def _read_files(paths: Iterable[Path]) -> Iterator[Any]:
    for path in paths:
        with error_context(path.name):
            yield from _read_file(path)


def _read_file(path: Path) -> Iterator[Any]:
    if (extension := _extension(path.name)) not in EXTENSIONS:
        raise InputError(f"its name must end in one of {', '.join(EXTENSIONS)}, with or without .gz.")
    if extension == ".parquet":
        # In pieces, as `load_dataset` would first copy the file into its cache.
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024, use_threads=False):
                table = pyarrow.Table.from_batches([batch], file.schema_arrow)
                yield from _rows_in_memory(datasets.Dataset(table, fingerprint="unused"))
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as text:
        yield from parse_table(text, DELIMITERS[extension]) if extension in DELIMITERS else _parse_json(text)


def _parse_json(file: TextIO) -> Iterator[Any]:
    """One row on each line, or else one array or object, which is read whole."""
    for index, (number, line) in enumerate(each for each in enumerate(file, start=1) if each[1].strip()):
        if index == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            document = json.loads("\n" * (number - 1) + line + "".join(file))
            yield from document if isinstance(document, list) else [document]
            return
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"line {number} is not one JSON object: {error.msg}.") from error


def _rows_in_memory(rows: Any, splits: Sequence[str] = (), part: DatasetPart = WHOLE) -> Iterator[Any]:
    _refuse_choices(part, "config", "revision")
    if isinstance(rows, datasets.DatasetDict | datasets.IterableDatasetDict):
        rows = rows[_split_to_read(rows, splits, part.split)]
    else:
        _refuse_choices(part, "split")
    if isinstance(columns := rows, Mapping):
        if any(isinstance(values, str) for values in columns.values()) or len(set(map(len, columns.values()))) > 1:
            raise InputError("a dict must hold columns, as lists of one length. Put a single row into a list.")
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    features = getattr(rows, "features", None) or {}
    if media := [name for name, kind in features.items() if isinstance(kind, datasets.Image | datasets.Audio)]:
        # Before a row is read, as decoding one would need other packages.
        raise media_error(media[0])
    # The integers of a `ClassLabel` column would pass for a continuous surrogate.
    names = {column: dict(enumerate(f.names)) for column, f in features.items() if isinstance(f, datasets.ClassLabel)}
    for row in rows:
        yield row | {column: names[column].get(row[column]) for column in names} if names else row


def _split_to_read(present: Collection[Any], splits: Sequence[str], chosen: str | None) -> Any:
    wanted = [chosen] if chosen else list(present if len(present) == 1 else splits)
    if (split := next((split for split in wanted if split in present), None)) is None:
        there = list(map(str, present))
        raise InputError(f"the data has the splits {there}, and none of {wanted}. Choose with dataset_split.")
    return split


def _refuse_choices(part: DatasetPart, *names: str) -> None:
    if given := [name for name in names if getattr(part, name) is not None]:
        raise InputError(f"this data has no {given[0]} to choose, as a Hub data set has.")


def _extension(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix
