"""From what the user names as data to the corpus of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from card_hf.data.corpus import Corpus, build_corpus
from card_hf.data.files import EVALUATION_SPLITS, DataSource, load_rows
from card_hf.data.formats import Pair, read_pairs, read_responses
from card_hf.data.ratings import holds_ratings, pair_ratings, read_ratings
from card_hf.data.splits import split_by_group
from card_hf.data.surrogates import BUILT_IN, SurrogateSpec, parse_surrogates
from card_hf.data.votes import Panel, annotators_with_enough_votes, collect_votes
from card_hf.errors import InputError, blaming
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions


@dataclass(frozen=True)
class Reading:
    corpus: Corpus
    panel: Panel | None  # with an annotator_column
    notes: list[str]


def read_corpus(
    dataset: DataSource,
    eval_dataset: DataSource | None,
    unlabeled: DataSource | None,
    specs: Sequence[SurrogateSpec],
    options: TrainOptions,
) -> Reading:
    surrogates = parse_surrogates(specs)
    if options.annotator_column is not None:
        if unlabeled is not None:
            raise InputError("With annotator_column stage 1 learns from labels alone, so it takes no unlabeled text.")
        return _read_annotated(*_read_splits(dataset, eval_dataset, options), specs, options)
    if not surrogates and options.method != "vanilla":
        raise InputError(f"The {options.method} method needs a surrogate, such as length, or an annotator_column.")
    train, validation, notes = _read_splits(dataset, eval_dataset, options)
    with blaming("unlabeled"):
        pool = [] if unlabeled is None else list(read_responses(load_rows(unlabeled)))
    use_edits = METHODS[options.method].uses_edits
    return Reading(
        build_corpus(train, validation, pool, surrogates, use_edits=use_edits, seed=options.seed), None, notes
    )


def _read_splits(
    dataset: DataSource, eval_dataset: DataSource | None, options: TrainOptions
) -> tuple[list[Pair], list[Pair], list[str]]:
    column, share, seed = options.annotator_column, options.validation_share, options.seed
    with blaming("dataset"):
        rows = load_rows(dataset)
    with blaming("eval_dataset"):
        held_out = None if eval_dataset is None else load_rows(eval_dataset, EVALUATION_SPLITS)

    if column is not None and holds_ratings(rows):
        with blaming("dataset"):
            ratings = read_ratings(rows, column, options.group_column)
        with blaming("eval_dataset"):
            own = None if held_out is None else read_ratings(held_out, column)
        first, second = split_by_group(ratings, share, seed) if own is None else (ratings, own)
        return pair_ratings(first, seed), pair_ratings(second, seed), []

    with blaming("dataset"):
        train, skipped = read_pairs(rows, options.group_column, column)
    if held_out is None:
        train, validation = split_by_group(train, share, seed)
    else:
        with blaming("eval_dataset"):
            validation, also_skipped = read_pairs(held_out, annotator_column=column)
        skipped += also_skipped
    return train, validation, [f"Rows skipped because {reason}: {count}." for reason, count in skipped.items()]


def _read_annotated(
    train: list[Pair], validation: list[Pair], notes: list[str], specs: Sequence[SurrogateSpec], options: TrainOptions
) -> Reading:
    """Surrogates only describe the result here, so the built-in ones that vary are measured too."""
    names, left_out = annotators_with_enough_votes(train)
    examples = [example for pair in train for example in (pair.chosen, pair.rejected)]
    unnamed = parse_surrogates([name for name in BUILT_IN if name not in specs])
    varying = [surrogate for surrogate in unnamed if len(set(map(surrogate.measure, examples))) > 1]
    corpus = build_corpus(
        train, validation, [], parse_surrogates([*specs, *varying]), use_edits=False, seed=options.seed
    )
    panel = Panel(names, collect_votes(train, corpus.train, names), collect_votes(validation, corpus.validation, names))
    if not len(panel.validation.pairs):
        raise InputError("No validation label is from an annotator seen in training. Split by text, not by annotator.")
    # Tied ratings inform stage 1, but state no preference.
    decided = (torch.tensor([pair.gap != 0 for pair in pairs]) for pairs in (train, validation))
    corpus = replace(
        corpus, train=corpus.train.select(next(decided)), validation=corpus.validation.select(next(decided))
    )
    return Reading(corpus, panel, notes + left_out)
