"""From what the user names as data to the corpus of a training run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from card_hf.data.columns import SIDES
from card_hf.data.corpus import Corpus, PairSet, build_corpus
from card_hf.data.examples import Example
from card_hf.data.files import EVALUATION_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, read_pairs, read_responses
from card_hf.data.ratings import holds_responses, pair_ratings, read_ratings
from card_hf.data.rows import Rows
from card_hf.data.splits import Label, split_by_group
from card_hf.data.spool import Selection, Spool
from card_hf.data.surrogates import BUILT_IN, Surrogate, SurrogateSpec, parse_surrogates
from card_hf.data.votes import Panel, annotators_with_enough_votes, collect_votes
from card_hf.errors import InputError, blaming
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions

DISTILLED = "There are no labels, so the source model's scores rank the pairs, and accuracy means agreement with it."


@dataclass(frozen=True)
class Splits:
    train: Sequence[Pair]
    validation: Sequence[Pair]
    notes: list[str]
    has_labels: bool = True


@dataclass(frozen=True)
class Reading:
    corpus: Corpus
    surrogates: list[Surrogate]
    validation: Sequence[Pair]  # those of `corpus.validation`, as texts
    notes: list[str]
    has_labels: bool = True
    panel: Panel | None = None  # with an annotator_column

    def ranked_by(self, scores: Tensor) -> "Reading":
        """With the side that `scores`, one for each example, prefers as every pair's chosen one."""

        def ranked(pairs: PairSet) -> tuple[PairSet, list[bool]]:
            stays = scores[pairs.chosen] >= scores[pairs.rejected]
            sides = pairs.chosen.where(stays, pairs.rejected), pairs.rejected.where(stays, pairs.chosen)
            return PairSet(*sides, pairs.margin), stays.tolist()

        (train, _), (validation, stays) = ranked(self.corpus.train), ranked(self.corpus.validation)
        texts = Spool(
            pair if stay else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
            for pair, stay in zip(self.validation, stays, strict=True)
        )
        return replace(self, corpus=replace(self.corpus, train=train, validation=validation), validation=texts)


def read_corpus(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    unlabeled: DataSource | None,
    specs: Sequence[SurrogateSpec],
    options: TrainOptions,
    *,
    needs_labels: bool = True,
) -> Reading:
    surrogates = parse_surrogates(specs)
    if options.annotator_column is not None and unlabeled is not None:
        raise InputError("With annotator_column stage 1 learns from labels alone, so it takes no unlabeled text.")
    if not surrogates and options.method != "vanilla" and options.annotator_column is None:
        raise InputError(f"The {options.method} method needs a surrogate, such as length, or an annotator_column.")
    # Beside preference pairs, response_column can only mean the unlabelled text.
    has_pairs = unlabeled is not None and (needs_labels or options.chosen_column is not None)
    columns = _columns(options, "prompt", *SIDES) if has_pairs else options.columns
    splits = _read_splits(dataset, eval_dataset, columns, options, needs_labels)
    if options.annotator_column is not None:
        return _read_annotated(splits, specs, options)
    pool, notes = ([], []) if unlabeled is None else _read_unlabeled(unlabeled, options)
    use_edits, seed = METHODS[options.method].uses_edits, options.data_seed
    corpus = build_corpus(splits.train, splits.validation, pool, surrogates, use_edits=use_edits, seed=seed)
    return Reading(corpus, surrogates, splits.validation, splits.notes + notes, splits.has_labels)


def _read_unlabeled(source: DataSource, options: TrainOptions) -> tuple[Sequence[Example], list[str]]:
    with blaming("unlabeled"):
        rows = load_rows(source, columns=_columns(options, "prompt", "response"))
        return Spool(read_responses(rows)), [f"unlabeled: {note}" for note in rows.notes()]


def _columns(options: TrainOptions, *names: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in options.columns.items() if ours in names}


def _read_splits(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    columns: Mapping[str, str],
    options: TrainOptions,
    needs_labels: bool,
) -> Splits:
    annotator, seed = options.annotator_column, options.data_seed
    with blaming("dataset"):
        rows = load_rows(dataset, columns=columns)
    notes: list[str] = []

    def split(read: Callable[[Rows, str | None], Sequence[Label]]) -> tuple[Sequence[Label], Sequence[Label]]:
        with blaming("dataset"):
            labels = read(rows, options.group_column)
        notes.extend(rows.notes())
        if eval_dataset is None:
            return split_by_group(labels, options.validation_share, seed)
        with blaming("eval_dataset"):
            eval_rows = load_rows(eval_dataset, EVALUATION_SPLITS, columns)
            held_out = read(eval_rows, None)
        notes.extend(f"eval_dataset: {note}" for note in eval_rows.notes())
        return labels, held_out

    if not holds_responses(rows) or (annotator is None and needs_labels):
        return Splits(*split(lambda part, group_column: read_pairs(part, group_column, annotator)), notes)
    ratings = split(lambda part, group_column: read_ratings(part, annotator, group_column))
    train, validation = (pair_ratings(part, seed) for part in ratings)
    return Splits(train, validation, notes if annotator else [*notes, DISTILLED], has_labels=annotator is not None)


def _read_annotated(splits: Splits, specs: Sequence[SurrogateSpec], options: TrainOptions) -> Reading:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    train, validation = splits.train, splits.validation
    names, left_out = annotators_with_enough_votes(train)
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    varying = [surrogate for surrogate in unnamed if _varies(surrogate, train)]
    surrogates = parse_surrogates([*specs, *varying])
    corpus = build_corpus(train, validation, [], surrogates, use_edits=False, seed=options.data_seed)
    panel = Panel(names, collect_votes(train, corpus.train, names), collect_votes(validation, corpus.validation, names))
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    # Tied ratings inform stage 1, but state no preference.
    in_train, in_validation = (torch.tensor([pair.gap != 0 for pair in pairs]) for pairs in (train, validation))
    corpus = replace(corpus, train=corpus.train.select(in_train), validation=corpus.validation.select(in_validation))
    decided = Selection(validation, in_validation.nonzero()[:, 0].tolist())
    return Reading(corpus, surrogates, decided, splits.notes + left_out, panel=panel)


def _varies(surrogate: Surrogate, pairs: Sequence[Pair]) -> bool:
    first = surrogate.measure(pairs[0].chosen)
    return any(surrogate.measure(side) != first for pair in pairs for side in (pair.chosen, pair.rejected))
