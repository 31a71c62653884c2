"""Other ways to change a model's reward. They get the texts, edits, folds and rule for strength that we do."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from concept_erasure import LeaceEraser
from sklearn.linear_model import LinearRegression
from torch import Tensor

from card_hf import EditKind
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.debiasing.head import STRENGTHS, held_out_folds
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.strength import choose_strength, weigh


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


PEERS: dict[str, Peer] = {"projection": projection, "LEACE": leace, "penalty": penalty}


def tuned(peer: Peer, inputs: Inputs, allowance: float) -> tuple[float, Tensor]:
    """The share that `debias`'s rule chooses, and the change in the exam's rewards at full strength."""
    corpus, size = inputs.corpus, len(inputs.corpus.examples)
    source, folds = inputs.features[:size] @ inputs.head, held_out_folds(corpus)
    change = torch.zeros_like(source)
    for fold in folds:
        inside = corpus.folds == fold
        fitted = peer(inputs, ~inside)[:size]
        change[inside] = (fitted - fitted[~inside].mean())[inside]
    held_out = torch.isin(corpus.folds, torch.tensor(folds))
    before = Measurement(source, corpus, held_out, source)
    tried = {
        share: weigh(Measurement(source + share * change, corpus, held_out, source), before) for share in STRENGTHS
    }
    return choose_strength(tried, allowance), peer(inputs, corpus.folds != VALIDATION)[size:]
