"""From what the user names as data to the corpus of a training run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from card_hf.data.corpus import Corpus, PairSet, build_corpus
from card_hf.data.files import EVALUATION_SPLITS, DataSource, Row, load_rows
from card_hf.data.formats import Pair, read_pairs, read_responses, skipped_notes
from card_hf.data.ratings import holds_responses, pair_ratings, read_ratings
from card_hf.data.splits import Label, split_by_group
from card_hf.data.surrogates import BUILT_IN, Surrogate, SurrogateSpec, parse_surrogates
from card_hf.data.votes import Panel, annotators_with_enough_votes, collect_votes
from card_hf.errors import InputError, blaming
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions

DISTILLED = "There are no labels, so the source model's scores rank the pairs, and accuracy means agreement with it."


@dataclass(frozen=True)
class Splits:
    train: list[Pair]
    validation: list[Pair]
    notes: list[str] = field(default_factory=list)
    has_labels: bool = True


@dataclass(frozen=True)
class Reading:
    corpus: Corpus
    surrogates: list[Surrogate]
    validation: list[Pair]  # those of `corpus.validation`, as texts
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
        texts = [
            pair if stay else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
            for pair, stay in zip(self.validation, stays, strict=True)
        ]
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
    splits = _read_splits(dataset, eval_dataset, options, needs_labels)
    if options.annotator_column is not None:
        return _read_annotated(splits, specs, options)
    with blaming("unlabeled"):
        pool = [] if unlabeled is None else list(read_responses(load_rows(unlabeled)))
    use_edits = METHODS[options.method].uses_edits
    corpus = build_corpus(splits.train, splits.validation, pool, surrogates, use_edits=use_edits, seed=options.seed)
    return Reading(corpus, surrogates, splits.validation, splits.notes, splits.has_labels)


def _read_splits(
    dataset: DataSource, eval_dataset: DataSource | None, options: TrainOptions, needs_labels: bool
) -> Splits:
    column, seed = options.annotator_column, options.seed
    with blaming("dataset"):
        rows = load_rows(dataset)

    def split(read: Callable[[Sequence[Row], str | None], list[Label]]) -> tuple[list[Label], list[Label]]:
        with blaming("dataset"):
            labels = read(rows, options.group_column)
        if eval_dataset is None:
            return split_by_group(labels, options.validation_share, seed)
        with blaming("eval_dataset"):
            return labels, read(load_rows(eval_dataset, EVALUATION_SPLITS), None)

    if holds_responses(rows) and (column is not None or not needs_labels):
        ratings = split(lambda part, group_column: read_ratings(part, column, group_column))
        train, validation = (pair_ratings(part, seed) for part in ratings)
        return Splits(train, validation) if column else Splits(train, validation, [DISTILLED], has_labels=False)

    skipped: Counter[str] = Counter()

    def read_preferences(part: Sequence[Row], group_column: str | None) -> list[Pair]:
        pairs, left_out = read_pairs(part, group_column, column)
        skipped.update(left_out)
        return pairs

    return Splits(*split(read_preferences), skipped_notes(skipped))


def _read_annotated(splits: Splits, specs: Sequence[SurrogateSpec], options: TrainOptions) -> Reading:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    train, validation = splits.train, splits.validation
    names, left_out = annotators_with_enough_votes(train)
    examples = [example for pair in train for example in (pair.chosen, pair.rejected)]
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    varying = [surrogate for surrogate in unnamed if len(set(map(surrogate.measure, examples))) > 1]
    surrogates = parse_surrogates([*specs, *varying])
    corpus = build_corpus(train, validation, [], surrogates, use_edits=False, seed=options.seed)
    panel = Panel(names, collect_votes(train, corpus.train, names), collect_votes(validation, corpus.validation, names))
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    # Tied ratings inform stage 1, but state no preference.
    decided = (torch.tensor([pair.gap != 0 for pair in pairs]) for pairs in (train, validation))
    corpus = replace(
        corpus, train=corpus.train.select(next(decided)), validation=corpus.validation.select(next(decided))
    )
    return Reading(
        corpus, surrogates, [pair for pair in validation if pair.gap != 0], splits.notes + left_out, panel=panel
    )
