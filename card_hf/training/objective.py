"""What a reward learns from, in `CardRewardTrainer` and when `debias` tunes a backbone:

    Bradley-Terry(r + offset) over labelled pairs  +  max(0, r_edited - r_original + margin) over edits

The offset is the best reward that is linear in the surrogates. They then predict nothing that is left, so the model
gains nothing from their traces. Scoring leaves the offset out. A tie between twins is that hinge in both directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits
from card_hf.corpus.surrogate_values import EncodedSurrogate
from card_hf.data.pairs import PairSet
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.training.batches import Batch, IndexedColumn
from card_hf.training.global_batch import gather_rows
from card_hf.training.hinges import OFFSET_BESIDE_EDITS, Hinges

TERMS = ("bradley_terry", "squared_error", "no_better", "accuracy")


@dataclass(frozen=True)
class Objective:
    name: str  # of its folder of checkpoints
    pairs: PairSet
    offsets: Tensor | None = None  # [examples]
    no_better: Hinges | None = None

    def for_validation(self, corpus: Corpus) -> "Objective":
        return replace(self, pairs=corpus.validation, no_better=None)

    def columns(self, table: Tensor | Sequence[Tensor], name: str) -> dict[str, Tensor | IndexedColumn]:
        """The rows for a trainer, whose `chosen_NAME` and `rejected_NAME` come from `table`."""
        pairs, offsets, hinges = self.pairs, self.offsets, self.no_better
        margin = pairs.margin if offsets is None else pairs.margin - (offsets[pairs.chosen] - offsets[pairs.rejected])
        labelled = PairSet(pairs.chosen, pairs.rejected, margin)
        rows = PairSet.joined([labelled, hinges.pairs]) if hinges else labelled
        columns: dict[str, Tensor | IndexedColumn] = {
            f"chosen_{name}": IndexedColumn(table, rows.chosen),
            f"rejected_{name}": IndexedColumn(table, rows.rejected),
            "margin": rows.margin,
        }
        return columns | ({"no_better": torch.cat([torch.zeros(len(pairs)), hinges.weights])} if hinges else {})


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """The mean of -log sigmoid(r_chosen - r_rejected - margin), for tensors of shape `[pairs]`."""
    return -nn.functional.logsigmoid(chosen - rejected - margin).mean()


def no_better_loss(
    original: Tensor, edited: Tensor, margin: Tensor | float = 0.0, weight: Tensor | float = 1.0
) -> Tensor:
    """The mean of weight * max(0, r_edited - r_original + margin), for tensors of shape `[edits]`."""
    return (weight * (edited - original + margin).relu()).mean()


def reward_loss(chosen: Tensor, rejected: Tensor, batch: Batch, is_real: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss over all processes, and its terms. With a column `gap`, a pair's margin is regressed on that instead."""
    margin, weight, gap = (batch.get(name, torch.zeros_like(chosen)) for name in ("margin", "no_better", "gap"))
    *sides, weight, gap = gather_rows(is_real, chosen, rejected, margin, weight, gap)
    edits, pairs = [side[weight > 0] for side in (*sides, weight)], [side[weight == 0] for side in sides]
    terms = {"no_better": no_better_loss(*edits)} if len(edits[0]) else {}
    if len(pairs[0]) and "gap" in batch:
        terms["squared_error"] = (pairs[0] - pairs[1] - gap[weight == 0]).square().mean()
    elif len(pairs[0]):
        terms["bradley_terry"] = bradley_terry_loss(*pairs)
    accuracy = {"accuracy": (pairs[0] > pairs[1]).float().mean()} if "bradley_terry" in terms else {}
    return torch.stack(list(terms.values())).sum(), terms | accuracy


def fit_offsets(surrogates: Sequence[EncodedSurrogate], pairs: PairSet, edits: Edits) -> Tensor:
    """For each example, the best Bradley-Terry reward that is linear in the surrogates."""
    values, padded = (
        torch.cat([each.values for each in surrogates], dim=1),
        edits.of_kind(EditKind.NO_BETTER).surrogates,
    )
    shares = torch.tensor([OFFSET_BESIDE_EDITS if s.name in padded else 1.0 for s in surrogates for _ in s.values.T])
    weights = bradley_terry_weights((values[pairs.chosen] - values[pairs.rejected]).double().numpy())
    return values @ (shares * torch.from_numpy(weights).float())
