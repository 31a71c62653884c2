"""Other ways to change a model's reward. They get the texts, edits, folds and rule for strength that we do."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LinearRegression
from statsmodels.nonparametric.smoothers_lowess import lowess
from torch import Tensor

from card_hf import EditKind
from card_hf.closed_form.settling import held_out_folds
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.evaluation.strength import Tradeoff, choose_strength

SHARES = tuple(step / 10 for step in range(11))
RANKS = (1, 4, 16)


@dataclass(frozen=True)
class Inputs:
    """The tensors have the corpus's examples first, and then the exam's."""

    corpus: Corpus
    features: Tensor
    levels: Tensor  # [texts, surrogates]
    head: Tensor  # [width]

    def training(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.features[: len(mask)][mask], self.levels[: len(mask)][mask]


# From the examples to fit on, to the change in every text's reward at full strength.
Peer = Callable[[Inputs, Tensor], Tensor]


def projection(inputs: Inputs, mask: Tensor) -> Tensor:
    """The mean difference between twins leaves the head's weights. Without twins, that between a pair's sides does."""
    corpus, directions = inputs.corpus.within(mask), []
    for surrogate, levels in zip(corpus.biases, inputs.levels.T, strict=True):
        twins = corpus.edits.of(surrogate.name).of_kind(EditKind.NEUTRAL)
        first, second = (twins.edited, twins.original) if twins else (corpus.pairs.chosen, corpus.pairs.rejected)
        directions.append((levels[first] - levels[second]).sign() @ (inputs.features[first] - inputs.features[second]))
    if padded := corpus.edits.of_kind(EditKind.NO_BETTER):
        directions.append(padded.shifts(inputs.features).mean(0))
    basis = torch.linalg.qr(torch.stack(directions, dim=1)).Q
    return -inputs.features @ (basis @ (basis.T @ inputs.head))


def leace(inputs: Inputs, mask: Tensor) -> Tensor:
    return (LeaceEraser.fit(*inputs.training(mask))(inputs.features) - inputs.features) @ inputs.head


def penalty(inputs: Inputs, mask: Tensor) -> Tensor:
    """Unlike the others it needs S when scoring, so it does not keep the architecture."""
    features, levels = inputs.training(mask)
    return -inputs.levels @ torch.from_numpy(LinearRegression().fit(levels, features @ inputs.head).coef_)


def lowess_penalty(inputs: Inputs, mask: Tensor) -> Tensor:
    """Post-hoc calibration (arXiv:2409.17407): a local regression on each S, fitted to the data's own texts."""
    texts = inputs.corpus.own(mask)
    left, change = (inputs.features[texts] @ inputs.head).numpy(), np.zeros(len(inputs.levels))
    for levels in inputs.levels.T.numpy():
        steps, heights = lowess(left, levels[texts], frac=0.9, it=0, delta=0.02).T
        fit = np.interp(levels, steps, heights)
        left, change = left - fit[texts], change - fit
    return torch.from_numpy(change)


def subspace_projection(rank: int, inputs: Inputs, mask: Tensor) -> Tensor:
    """As HARVE (arXiv:2606.03131): the leading singular vectors of each surrogate's edits leave the head."""
    edits = inputs.corpus.within(mask).edits
    moves = (edits.of(name).shifts(inputs.features) for name in edits.surrogates)
    basis = torch.linalg.qr(torch.cat([torch.linalg.eigh(own.T @ own).eigenvectors[:, -rank:] for own in moves], 1)).Q
    return -inputs.features @ (basis @ (basis.T @ inputs.head))


# Each with its variants.
PEERS: dict[str, list[Peer]] = {
    "projection": [projection],
    "subspace projection": [partial(subspace_projection, rank) for rank in RANKS],
    "LEACE": [leace],
    "penalty": [penalty],
    "LOWESS penalty": [lowess_penalty],
}


def at_one_spread(peer: Peer, inputs: Inputs, mask: Tensor) -> Tensor:
    """With the peer's reward brought back to the source's spread, so that a share means what our strength does."""
    source, texts = inputs.features @ inputs.head, inputs.corpus.own(mask)
    changed = source + peer(inputs, mask)
    return (changed - changed[texts].mean()) * source[texts].std() / changed[texts].std() - (
        source - source[texts].mean()
    )


def tuned(variants: list[Peer], inputs: Inputs) -> tuple[float, Tensor, list[Tensor]]:
    """The share that `debias`'s rule chooses, for the variant that then leaves the least bias.

    With that variant's change in the exam's rewards at full strength, and every variant's.
    """
    size = len(inputs.corpus.examples)
    changes = [at_one_spread(peer, inputs, inputs.corpus.folds != VALIDATION)[size:] for peer in variants]
    chosen = [_chosen_share(peer, inputs) for peer in variants]
    best = min(range(len(variants)), key=lambda index: chosen[index][1].total_bias)
    return chosen[best][0], changes[best], changes


def _chosen_share(peer: Peer, inputs: Inputs) -> tuple[float, Tradeoff]:
    corpus, size = inputs.corpus, len(inputs.corpus.examples)
    source, folds = inputs.features[:size] @ inputs.head, held_out_folds(corpus)
    change = torch.zeros_like(source)
    for fold in folds:
        inside = corpus.folds == fold
        change[inside] = at_one_spread(peer, inputs, ~inside)[:size][inside]
    held_out = torch.isin(corpus.folds, torch.tensor(folds))
    choice = choose_strength(lambda share: source + share * change, SHARES, corpus, held_out, must_help=True)
    return choice.strength, choice.tradeoffs[choice.strength]
