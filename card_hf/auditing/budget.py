"""Which of a corpus's texts to score, where a budget does not cover them all."""

import random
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
    """With a sample of its edits, as many of each kind, so that it needs at most `texts`."""
    edits, fixed = corpus.edits, indispensable(corpus)
    is_free = np.isin(edits.edited.numpy(), fixed)
    rows = np.array(random.Random(seed).sample(np.flatnonzero(~is_free).tolist(), int((~is_free).sum())), dtype=int)
    turns = pandas.Series(rows).groupby(edits.type.numpy()[rows]).cumcount().to_numpy()
    is_free[rows[np.argsort(turns, kind="stable")][: texts - len(fixed)]] = True
    return replace(corpus, edits=edits.select(torch.from_numpy(is_free)))
