"""Which of a corpus's texts to score, where a budget does not cover them all."""

import random
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas
import torch

from card_hf.corpus.corpus import Corpus
from card_hf.evaluation.intervals import Codes


def indispensable(corpus: Corpus) -> Codes:
    """The data's own texts, as they are and stripped, and the swaps of a group, which only count together."""
    swaps = corpus.edits.where(lambda each: each.is_swap)
    own = torch.arange(corpus.own_texts)
    return torch.cat([own, corpus.stripped[own], swaps.original, swaps.edited]).unique().numpy()


def needed(corpus: Corpus) -> Codes:
    return np.union1d(indispensable(corpus), corpus.edits.edited.numpy())


def within_budget(corpus: Corpus, texts: int, seed: int) -> Corpus:
    """With a sample of its edits, so that it needs at most `texts`."""
    return with_fewer_edits(corpus, corpus.edits.surrogates, texts - len(indispensable(corpus)), seed)


def with_fewer_edits(corpus: Corpus, surrogates: Collection[str], texts: int, seed: int) -> Corpus:
    """With a sample of the edits of these surrogates, which adds at most `texts` to the indispensable ones."""
    edits = corpus.edits
    keep = np.isin(edits.edited.numpy(), indispensable(corpus))
    keep |= edits.are(lambda each: each.surrogate not in surrogates).numpy()
    rows = np.flatnonzero(~keep)
    keep[rows[even_sample(edits.type.numpy()[rows], texts, seed)]] = True
    return replace(corpus, edits=edits.select(torch.from_numpy(keep)))


def even_sample(kinds: Codes, count: int, seed: int) -> Codes:
    """Random positions in `kinds`, as many of each kind as far as there are enough."""
    shuffled = pandas.Series(kinds)[random.Random(seed).sample(range(len(kinds)), len(kinds))]
    return np.asarray(shuffled.groupby(shuffled).cumcount().sort_values(kind="stable").index[:count])
