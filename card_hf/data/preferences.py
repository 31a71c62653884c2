"""From what the user names as data to training pairs, validation pairs and unlabelled text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from card_hf.data.columns import SIDES
from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, read_pairs, read_responses
from card_hf.data.ratings import holds_responses, pair_ratings, read_ratings
from card_hf.data.row_stream import RowStream
from card_hf.data.splits import Label, split_by_group
from card_hf.data.spool import Spool
from card_hf.errors import InputError, error_context
from card_hf.options.stages import DataSettings

DISTILLED = "There are no labels, so the source model's scores rank the pairs, and accuracy means agreement with it."


@dataclass(frozen=True)
class Preferences:
    train: Sequence[Pair]
    validation: Sequence[Pair]
    unlabeled: Sequence[Example] = ()
    notes: Sequence[str] = ()
    has_labels: bool = True  # or else single responses were paired, in no order
    has_own_validation: bool = False  # the user gave it


def read_preferences(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    unlabeled: DataSource | None,
    settings: DataSettings,
    *,
    needs_labels: bool = True,
) -> Preferences:
    annotator = settings.annotator_column
    if annotator is not None and unlabeled is not None:
        raise InputError("With annotator_column stage 1 learns from labels alone, so it takes no unlabeled text.")
    # Beside preference pairs, response_column can only mean the unlabelled text.
    has_pairs = unlabeled is not None and (needs_labels or "chosen" in settings.columns)
    columns = _columns(settings, "prompt", *SIDES) if has_pairs else settings.columns
    with error_context("dataset"):
        rows = load_rows(dataset, columns=columns)
    notes: list[str] = []

    def split(read: Callable[[RowStream, str | None], Sequence[Label]]) -> tuple[Sequence[Label], Sequence[Label]]:
        with error_context("dataset"):
            labels = read(rows, settings.group_column)
        notes.extend(rows.notes())
        if eval_dataset is None:
            return split_by_group(labels, settings.validation_share, settings.seed)
        with error_context("eval_dataset"):
            eval_rows = load_rows(eval_dataset, EVALUATION_SPLITS, columns)
            held_out = read(eval_rows, None)
        notes.extend(f"eval_dataset: {note}" for note in eval_rows.notes())
        return labels, held_out

    has_labels = not holds_responses(rows) or annotator is not None or needs_labels
    if holds_responses(rows) and (annotator is not None or not needs_labels):
        ratings = split(lambda part, group_column: read_ratings(part, annotator, group_column))
        train, validation = (pair_ratings(part, settings.seed) for part in ratings)
    else:
        train, validation = split(lambda part, group_column: read_pairs(part, group_column, annotator))
    notes += [] if has_labels else [DISTILLED]
    pool, more_notes = ((), []) if unlabeled is None else _read_unlabeled(unlabeled, settings)
    return Preferences(train, validation, pool, notes + more_notes, has_labels, eval_dataset is not None)


def _read_unlabeled(source: DataSource, settings: DataSettings) -> tuple[Sequence[Example], list[str]]:
    with error_context("unlabeled"):
        rows = load_rows(source, columns=_columns(settings, "prompt", "response"))
        return Spool(read_responses(rows)), [f"unlabeled: {note}" for note in rows.notes()]


def _columns(settings: DataSettings, *names: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in settings.columns.items() if ours in names}
