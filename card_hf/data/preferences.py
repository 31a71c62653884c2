"""From what the user names as data to training pairs, validation pairs and unlabelled text."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from card_hf.commands.train.settings import TrainOptions
from card_hf.data.columns import SIDES, find_column
from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, holds_responses, read_pairs, read_responses
from card_hf.data.options import WHOLE, DatasetPart
from card_hf.data.ratings import pair_ratings, read_ratings
from card_hf.data.rewrites import Rewrite, read_rewrites
from card_hf.data.row_stream import RowStream
from card_hf.data.splits import Label, linked_groups, split_by_group
from card_hf.data.spool import Selection, Spool
from card_hf.errors import InputError, error_context

DISTILLED = "There are no labels, so the source model's scores rank the pairs, and accuracy means agreement with it."


@dataclass(frozen=True)
class Preferences:
    train: Sequence[Pair]
    validation: Sequence[Pair]
    unlabeled: Sequence[Example] = ()
    notes: Sequence[str] = ()
    has_labels: bool = True  # or else single responses were paired, in no order
    has_own_validation: bool = False  # the user gave it
    name: str | None = None  # of the data set, unless it was given in memory
    layout: str | None = None  # a line on how its rows were read
    rewrites: Sequence[Rewrite] = ()
    held_out_rewrites: Sequence[Rewrite] = ()
    has_group_column: bool = False  # or else pairs without a prompt that share a text are one group


def read_preferences(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    unlabeled: DataSource | None,
    options: TrainOptions,
    *,
    needs_labels: bool = True,
    reserved: Sequence[str] = (),
    rewrites: DataSource | None = None,
) -> Preferences:
    """`reserved` are the columns that surrogates read."""
    name = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
    if options.eval_dataset_split is not None and eval_dataset is None:
        raise InputError("eval_dataset_split needs an eval_dataset, which may be the same id as dataset.")
    annotator = options.annotator_column
    if annotator is not None and unlabeled is not None:
        raise InputError("With annotator_column stage 1 learns from labels alone, so it takes no unlabeled text.")
    # Beside preference pairs, response_column can only mean the unlabelled text.
    is_rated = "rating" in options.columns
    has_pairs = unlabeled is not None and not is_rated and (needs_labels or "chosen" in options.columns)
    columns = _columns(options, "prompt", *SIDES, "winner") if has_pairs else options.columns
    with error_context("dataset"):
        rows = load_rows(dataset, columns=columns, part=options.dataset_part, reserved=reserved)
        as_responses = (annotator is not None or not (needs_labels or is_rated)) and holds_responses(rows)
    notes: list[str] = []

    def part_of(source: DataSource, split: str | None) -> DatasetPart:
        is_same = isinstance(source, str | os.PathLike) and os.fspath(source) == name
        return replace(options.dataset_part if is_same else WHOLE, split=split)

    def split(read: Callable[[RowStream, str | None], Sequence[Label]]) -> tuple[Sequence[Label], Sequence[Label]]:
        with error_context("dataset"):
            labels = read(rows, options.group_column)
        notes.extend(rows.notes())
        if eval_dataset is None:
            groups = None if options.group_column else linked_groups(labels, notes)
            return split_by_group(labels, options.validation_share, options.data_seed, groups)
        with error_context("eval_dataset"):
            eval_rows = load_rows(
                eval_dataset,
                EVALUATION_SPLITS,
                columns,
                part_of(eval_dataset, options.eval_dataset_split),
                rows.reserved,
            )
            held_out = read(eval_rows, options.group_column and find_column(eval_rows.first, options.group_column))
        notes.extend(f"eval_dataset: {note}" for note in eval_rows.notes())
        notes.extend([f"eval_dataset: {eval_rows.layout}"] * (str(eval_rows.layout) != str(rows.layout)))
        return labels, held_out

    has_labels = not as_responses or annotator is not None
    if as_responses:
        ratings = split(lambda part, group_column: read_ratings(part, annotator, group_column))
        train, validation = (pair_ratings(part, options.data_seed) for part in ratings)
    else:
        train, validation = split(
            lambda part, group_column: read_pairs(part, group_column, annotator, winner_codes=options.winner_codes)
        )
    notes += [] if has_labels else [DISTILLED]
    pool, more_notes = (
        ((), []) if unlabeled is None else _read_unlabeled(unlabeled, options, part_of(unlabeled, None), rows.reserved)
    )
    rewritten, rewrite_notes = read_rewrites(rewrites, options.rewrite_kind, reserved)
    notes += more_notes + rewrite_notes
    data = Preferences(train, validation, pool, notes, has_labels, eval_dataset is not None, name, str(rows.layout))
    data = replace(data, has_group_column=options.group_column is not None)
    return _with_rewrites(data, rewritten, options) if rewritten else data


def _with_rewrites(data: Preferences, rewrites: Sequence[Rewrite], options: TrainOptions) -> Preferences:
    """A share of them is held out, and with it any whose prompt is a validation pair's."""
    if len({each.group for each in rewrites}) < 2:
        raise InputError("rewrites: all rows have one prompt, so none can be held out to judge the result.")
    held_out = {each.group for each in split_by_group(rewrites, options.validation_share, options.data_seed)[1]}
    prompts = {hash(pair.chosen.prompt_text) for pair in data.validation if pair.chosen.prompt_text.strip()}
    flags = [each.group in held_out or hash(each.original.prompt_text) in prompts for each in rewrites]
    if all(flags):
        raise InputError("rewrites: every row is held out or has a validation pair's prompt, so none can be learnt.")
    kept, judged = (Selection(rewrites, (i for i, flag in enumerate(flags) if flag is side)) for side in (False, True))
    return replace(data, rewrites=kept, held_out_rewrites=judged)


def _read_unlabeled(
    source: DataSource, options: TrainOptions, part: DatasetPart, reserved: set[str]
) -> tuple[Sequence[Example], list[str]]:
    with error_context("unlabeled"):
        rows = load_rows(source, columns=_columns(options, "prompt", "response"), part=part, reserved=reserved)
        examples = Spool(read_responses(rows))
        return examples, [f"unlabeled: {note}" for note in (str(rows.layout), *rows.notes())]


def _columns(options: TrainOptions, *names: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in options.columns.items() if ours in names}
