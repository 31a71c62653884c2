"""The one reader of data sets, for the commands, the trainers and the audit."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, TRAINING_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, holds_responses, is_rm_bench, read_pairs, read_responses, read_rewrites
from card_hf.data.logs import Log, pairs_in_log, read_log
from card_hf.data.options import WHOLE, DataOptions, SplitOptions
from card_hf.data.ratings import Rating, pair_ratings, pair_within_prompts, read_ratings, sample_prompts
from card_hf.data.rows import RowStream, find_column
from card_hf.data.splits import apart_from, linked_groups, sample_pairs, split_by_group, split_rewrites
from card_hf.data.spool import Spool
from card_hf.errors import InputError, error_context
from card_hf.wording import counted

DISTILLED = "There are no labels, so the source model's scores rank the pairs."


@dataclass(frozen=True)
class Preferences:
    train: Sequence[Pair]
    validation: Sequence[Pair]
    unlabeled: Sequence[Example] = ()
    notes: Sequence[str] = ()  # on what was left out or interpreted; they quote no row
    has_labels: bool = True  # or else single responses were paired, in no order
    has_own_validation: bool = False  # the user gave it
    name: str | None = None  # of the data set, unless it was given in memory
    layout: str | None = None  # a line on how its rows were read
    rewrites: Sequence[Pair] = ()  # each with the original as its chosen side
    held_out_rewrites: Sequence[Pair] = ()
    has_group_column: bool = False  # or else pairs without a prompt that share a text are one group
    log: Log | None = None  # where the pairs come from a run's log
    is_rm_bench: bool = False
    trusted: Sequence[Pair] = ()
    samples: Sequence[Rating] = ()  # in an audit, the single responses that the pairs were made of

    def with_at_most(self, pairs: int | None, seed: int) -> "Preferences":
        """With a random sample of the validation pairs."""
        return replace(self, validation=sample_pairs(self.validation, pairs, seed))

    def with_whole_prompts(self, pairs: int | None, seed: int) -> "Preferences":
        """The same, but single responses are drawn by prompt and all kept, to see which of them a reward selects.

        A log's own rewards then rank nothing, as its best and worst rollouts are no fair sample.
        """
        if not self.samples:
            return self.with_at_most(pairs, seed)
        samples = sample_prompts(self.samples, pairs and 2 * pairs, seed)
        if is_rated := self.has_labels and self.log is None:
            rows = {each.row_number for each in samples}
            kept: Sequence[Pair] = Spool(p for p in self.validation if {p.row_number, p.rejected_row_number} <= rows)
            if not kept:
                raise InputError("no prompt in the sample has responses with different ratings. Audit more pairs.")
        else:
            kept = pair_ratings(samples, seed)
        examples = Spool((each.showing(each.value) if is_rated else each).example for each in samples)
        return replace(self, validation=sample_pairs(kept, pairs, seed), unlabeled=examples, has_labels=is_rated)


def read_preferences(
    dataset: DataSource, held_out: DataSource | None, unlabeled: DataSource | None, options: SplitOptions, **more: Any
) -> Preferences:
    """`read_data`, with the split that `options` ask for."""
    more |= {"eval_dataset": held_out, "eval_dataset_split": options.eval_dataset_split, "unlabeled": unlabeled}
    return read_data(dataset, options, seed=options.data_seed, validation_share=options.validation_share, **more)


def read_data(
    dataset: DataSource,
    options: DataOptions,
    *,
    seed: int,
    validation_share: float,
    eval_dataset: DataSource | None = None,
    eval_dataset_split: str | None = None,
    unlabeled: DataSource | None = None,
    rewrites: DataSource | None = None,
    trusted: DataSource | None = None,
    splits: Sequence[str] | None = None,
    needs_labels: bool = True,
    reserved: Sequence[str] = (),
    name: str = "dataset",
) -> Preferences:
    """Read `dataset`, which errors call `name`, and whatever comes with it.

    A `validation_share` of 0 holds nothing out, as in a trainer. With 1 all pairs are for validation, as in an audit.
    Without `needs_labels`, single responses will do. `reserved` are the columns that surrogates read.
    `splits` are those to look for, where they are not the usual ones.
    """
    group, annotator, reward = map(options.column, ("group", "annotator", "reward"))
    if eval_dataset_split is not None and eval_dataset is None:
        raise InputError("eval_dataset_split needs an eval_dataset, which may be the same id as dataset.")
    if annotator is not None and unlabeled is not None:
        raise InputError("With annotator_column stage 1 learns from labels alone, so it takes no unlabeled text.")
    is_audit = validation_share == 1 and name != "eval_dataset"
    location = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None
    reserved, columns, notes = [*reserved, *filter(None, (group, annotator, reward))], options.columns, list[str]()
    if unlabeled is not None and "rating" not in columns and (needs_labels or "chosen" in columns):
        # Beside preference pairs, response_column can only mean the unlabelled text.
        columns.pop("response", None)

    @contextmanager
    def opened(source: DataSource, role: str, columns: dict[str, str], split: str | None = None) -> Iterator[RowStream]:
        """A further source. It gets the data set's config and revision if it has the same id."""
        is_same = isinstance(source, str | os.PathLike) and os.fspath(source) == location
        part = replace(options.dataset_part if is_same else WHOLE, split=split)
        splits = EVALUATION_SPLITS if role == "eval_dataset" else TRAINING_SPLITS
        with error_context(role):
            yield (own := load_rows(source, splits, columns, part, reserved))
        # A trainer turns notes into warnings, which the columns do not deserve.
        layout = [own.layout] if validation_share > 0 and own.layout != rows.layout else []
        notes.extend(f"{role}: {note}" for note in (*layout, *own.notes()))

    def labels_in(rows: RowStream, group: str | None) -> tuple[Sequence[Any], Sequence[Rating]]:
        """Pairs, or else ratings that are to be chained after the split. And the single responses, if any."""
        if is_chained:
            return (ratings := read_ratings(rows, annotator, group)), ratings
        return _pairs_in(rows, group, annotator, as_rm_bench=is_styled, winner_codes=options.winner_codes)

    labels: Sequence[Any] = ()
    samples: Sequence[Rating] = ()
    pool: Spool[Example] = Spool()
    log = None
    with error_context(name):
        usual = TRAINING_SPLITS if validation_share < 1 else EVALUATION_SPLITS + (TRAINING_SPLITS if is_audit else ())
        rows = load_rows(dataset, splits or usual, columns, options.dataset_part, reserved)
        is_single, is_styled = holds_responses(rows), is_audit and is_rm_bench(rows.first)
        is_rated = "rating" in (rows.first if is_audit else columns)
        has_labels = not is_single or needs_labels or is_rated or annotator is not None
        is_chained = is_single and reward is None and (annotator is not None or not has_labels)
        if reward is not None:
            if not is_single:
                raise InputError("reward_column needs one response in each row. Name its column with response_column.")
            log = read_log(rows, reward, seed)
            labels, samples, has_labels = pairs_in_log(log, group, seed)
        elif validation_share == 0 and is_single and not needs_labels:
            pool, is_chained = Spool(read_responses(rows)), False
        else:
            labels, samples = labels_in(rows, group)
    notes += [note if name == "dataset" else f"{name}: {note}" for note in rows.notes()]

    if eval_dataset is not None:
        with opened(eval_dataset, "eval_dataset", columns, eval_dataset_split) as own:
            judged = labels_in(own, group and find_column(own.first, group))[0]
            parts = apart_from(judged, labels), judged
            if not parts[0]:
                raise InputError("it has every row of dataset, so none is held out. Give other rows, or leave it out.")
        if shared := len(labels) - len(parts[0]):
            notes.append(f"Warning: left out {counted(shared, 'row')} of dataset that eval_dataset has too.")
    elif 0 < validation_share < 1:
        parts = split_by_group(labels, validation_share, seed, None if group else linked_groups(labels, notes))
    else:
        parts = ((), labels) if validation_share else (labels, ())
    train, validation = (pair_ratings(part, seed) if is_chained and part else part for part in parts)
    notes += [DISTILLED] if not has_labels and 0 < validation_share < 1 else []

    if unlabeled is not None:
        named = {ours: theirs for ours, theirs in options.columns.items() if ours in ("prompt", "response")}
        with opened(unlabeled, "unlabeled", named) as own:
            pool.extend(read_responses(own))
    rewritten: Sequence[Pair] = ()
    held_out: Sequence[Pair] = ()
    if rewrites is not None:
        with opened(rewrites, "rewrites", {}) as own:
            rewritten = read_rewrites(own, options.rewrite_kind)
            if 0 < validation_share < 1:
                rewritten, held_out = split_rewrites(rewritten, validation, validation_share, seed)
    return Preferences(
        train,
        validation,
        pool,
        notes,
        has_labels,
        has_own_validation=eval_dataset is not None,
        name=location,
        layout=rows.layout,
        rewrites=rewritten,
        held_out_rewrites=held_out,
        has_group_column=group is not None,
        log=log,
        is_rm_bench=is_styled,
        trusted=() if trusted is None else _read_trusted(trusted, options, reserved, notes),
        samples=samples if is_audit else (),
    )


def _pairs_in(
    rows: RowStream, group: str | None, annotator: str | None, **options: Any
) -> tuple[Sequence[Pair], Sequence[Rating]]:
    if "rating" in rows.first and holds_responses(rows):
        return pair_within_prompts(ratings := read_ratings(rows, None, group, are_rated=True), rows), ratings
    return read_pairs(rows, group, annotator, **options), ()


@error_context("trusted")
def _read_trusted(
    source: DataSource, options: DataOptions, reserved: Sequence[str], notes: list[str]
) -> Sequence[Pair]:
    """In the data set's own layout if it has the columns that the flags name, and else in any that needs no flags."""
    source = list(source) if isinstance(source, Iterator) else source
    splits, codes = TRAINING_SPLITS + EVALUATION_SPLITS, options.winner_codes
    try:
        rows = load_rows(source, splits, options.columns, reserved=reserved)
    except InputError:
        rows, codes = load_rows(source, splits, reserved=reserved), None
    group = options.group_column and find_column(rows.first, options.group_column)
    pairs, _ = _pairs_in(rows, group, None, winner_codes=codes if rows.columns or "chosen" not in rows.first else None)
    notes += [f"trusted: {note}" for note in rows.notes()]
    return pairs
