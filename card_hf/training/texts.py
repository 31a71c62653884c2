"""From the rows and the surrogates that a trainer is given to its corpora."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import datasets

from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.train.settings import TrainOptions
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, holds_responses, read_pairs, read_responses, read_rewrites
from card_hf.data.options import NAMEABLE_COLUMNS
from card_hf.data.preferences import Preferences
from card_hf.data.ratings import pair_ratings, read_ratings
from card_hf.data.row_stream import RowStream
from card_hf.data.splits import sample_pairs
from card_hf.data.spool import Spool
from card_hf.errors import InputError, error_context

# The keywords of `card_hf.train` that the trainers take too.
READING_OPTIONS = (
    *(f"{name}_column" for name in NAMEABLE_COLUMNS),
    "winner_codes",
    "group_column",
    "rewrite_kind",
    "cache_dir",
)
# Each evaluation scores the edits of this many pairs.
AUDITED_PAIRS = 200


class DataWarning(UserWarning):
    """Rows or tokens that a trainer could not use."""


@dataclass(frozen=True)
class TrainingTexts:
    """Nothing is held out: a trainer learns from all that it is given."""

    data: Preferences
    surrogates: Sequence[Surrogate]
    options: TrainOptions

    @classmethod
    def read(
        cls,
        dataset: DataSource,
        surrogate: SurrogateSpec | Sequence[SurrogateSpec],
        options: TrainOptions,
        *,
        unlabeled: DataSource | None = None,
        rewrites: DataSource | None = None,
        needs_labels: bool = True,
    ) -> "TrainingTexts":
        named = parse_surrogates(as_specs(surrogate))
        rewritten = () if rewrites is None else read_rewrites(load_rows(rewrites), options.rewrite_kind)
        notes: list[str] = []
        pairs: Sequence[Pair] = ()
        pool: Spool[Any] = Spool()
        for name, source in {"train_dataset": dataset, "unlabeled": unlabeled}.items():
            if source is None:
                continue
            with error_context(name):
                rows = _rows(source, TRAINING_SPLITS, options, named, are_pairs=name == "train_dataset")
                if name == "unlabeled" or (not needs_labels and holds_responses(rows)):
                    for example in read_responses(rows):
                        pool.append(example)
                else:
                    pairs = read_pairs(rows, options.group_column, winner_codes=options.winner_codes)
            notes += [f"{name}: {note}" for note in rows.notes()]
        warn_of(notes)
        data = Preferences(pairs, (), pool, rewrites=rewritten, has_group_column=bool(options.group_column))
        return cls(data, with_rewrites(named, rewritten), options)

    def with_validation(self, dataset: DataSource, *, needs_labels: bool = True) -> "TrainingTexts":
        options = self.options
        with error_context("eval_dataset"):
            rows = _rows(dataset, EVALUATION_SPLITS, options, self.surrogates)
            if needs_labels or not holds_responses(rows):
                pairs = read_pairs(rows, options.group_column, winner_codes=options.winner_codes)
            else:
                pairs = pair_ratings(read_ratings(rows, None, options.group_column), options.data_seed)
        warn_of(f"eval_dataset: {note}" for note in rows.notes())
        return replace(self, data=replace(self.data, validation=pairs, has_own_validation=True))

    @cached_property
    def corpus(self) -> Corpus:
        return build_corpus(self.data, self.surrogates, Purpose.TRAIN, self.options.data_seed)

    @cached_property
    def audited(self) -> Corpus:
        """Some validation pairs, with edits in the audit's wordings."""
        seed = self.options.data_seed
        sample = sample_pairs(self.data.validation, AUDITED_PAIRS, seed)
        return build_corpus(
            replace(self.data, train=(), validation=sample, unlabeled=()), self.surrogates, Purpose.AUDIT, seed
        )


def reading_options(keywords: dict[str, Any], seed: int | None) -> TrainOptions:
    """Takes them out of `keywords`. `seed` is the arguments' `data_seed`."""
    given = {name: keywords.pop(name) for name in READING_OPTIONS if name in keywords}
    return TrainOptions(**given, data_seed=TrainOptions.data_seed if seed is None else seed)


def warn_of(notes: Iterable[str]) -> None:
    """A trainer has no summary to put them in."""
    for note in notes:
        warnings.warn(note.removeprefix("Warning: "), DataWarning, stacklevel=1)


def first_row(dataset: Any) -> Mapping[str, Any]:
    """Empty where it cannot be seen without reading a file or using the rows up."""
    if dataset is None or isinstance(dataset, str | os.PathLike | Iterator | datasets.DatasetDict):
        return {}
    if isinstance(dataset, Mapping):
        return dataset
    is_rows = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    row: Any = next(iter(dataset), {}) if is_rows else {}
    return row if isinstance(row, Mapping) else {}


def _rows(
    source: Any,
    splits: Sequence[str],
    options: TrainOptions,
    surrogates: Sequence[Surrogate],
    *,
    are_pairs: bool = True,
) -> RowStream:
    if isinstance(source, Mapping) and not isinstance(source, datasets.DatasetDict):
        if len({len(column) for column in source.values()}) > 1:
            raise InputError("its columns differ in length.")
        source = [dict(zip(source, values, strict=True)) for values in zip(*source.values(), strict=True)]
    columns = {ours: theirs for ours, theirs in options.columns.items() if are_pairs or ours in ("prompt", "response")}
    return load_rows(source, splits, columns, reserved=columns_of(surrogates))
