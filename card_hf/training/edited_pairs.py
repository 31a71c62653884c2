"""Batches for a classifier that learns whole: labelled pairs, and some edits of their own texts.

An edit is compared with a text that the batch reads anyway, so it costs one more text and not two.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.sparse import csr_array
from torch import Tensor

from card_hf.training.batches import Batch, BatchedRows, Collator, IndexedColumn
from card_hf.training.global_batch import FILLER
from card_hf.training.objective import Objective

# A collator takes texts two by two, so this many further pairs hold twice as many edits.
EDITED_PAIRS_PER_PAIR = 0.25


class EditedPairs(BatchedRows):
    """A batch has the collator's tensors for all its texts, and comparisons between them: `first` against `second`.

    A label is learnt on `stripped[text]`, the text without what a neutral edit can strip, unless another edit needs it.
    The labelled pairs come first. Two hinges follow for each edit, one in each direction, of which any that the
    objective lacks is not `is_real`. `values` has the surrogates of the pairs' texts, `[pairs, 2, width]`.
    """

    def __init__(
        self, objective: Objective, token_ids: Sequence[Tensor], values: Tensor, stripped: Tensor, collator: Collator
    ) -> None:
        self.stripped = stripped
        labelled = replace(objective, no_better=None).columns(token_ids, "ids")
        super().__init__(labelled, list(labelled), collator)
        self.pairs, self.hinges, self.token_ids, self.values = objective.pairs, objective.no_better, token_ids, values
        if self.hinges is not None:
            links, size = self.hinges.pairs, len(token_ids)
            # From two texts to one more than the place of their hinge.
            kept = torch.zeros(len(links), dtype=torch.bool)
            keys, places = (links.chosen * size + links.rejected).unique(return_inverse=True)
            kept[torch.zeros_like(keys).scatter_reduce(0, places, torch.arange(len(links)), "amax")] = True
            ends = links.chosen[kept].numpy(), links.rejected[kept].numpy()
            self.hinge_of = csr_array((1 + kept.nonzero()[:, 0].numpy(), ends), shape=(size, size))
            self.linked = (self.hinge_of + self.hinge_of.T).tocsr()
            # For the fingerprint of a run.
            self.source |= {"hinged": IndexedColumn(self.hinges.weights, torch.stack([links.chosen, links.rejected]))}

    def __getitems__(self, indices: list[int]) -> Batch:
        rows, size = [0 if index == FILLER else index for index in indices], len(indices)
        is_real = torch.tensor(indices) != FILLER
        sides = torch.stack([self.pairs.chosen[rows], self.pairs.rejected[rows]], dim=1)
        edits = self._drawn(indices, sides)
        added, labelled = len(edits) // 2, self.stripped[sides]
        for row, side, text in edits:
            labelled[row, side] = labelled[row, side] if text == self.stripped[sides[row, side]] else sides[row, side]
        # Where the label went to the edit, the text itself takes the edit's place.
        edits = [
            (row, side, int(sides[row, side]) if text == labelled[row, side] else text) for row, side, text in edits
        ]
        texts = torch.cat([labelled, sides.new_tensor([text for _, _, text in edits]).view(-1, 2)])
        margin = self.column("margin", rows)
        batch = self.collated(
            {
                "chosen_ids": [self.token_ids[text] for text in texts[:, 0].tolist()],
                "rejected_ids": [self.token_ids[text] for text in texts[:, 1].tolist()],
                "margin": torch.cat([margin, torch.zeros(added)]),
            }
        )

        def place(row: int, side: int) -> int:
            return row + side * len(texts)

        hinges = []
        for index, (row, side, text) in enumerate(edits):
            ends = (place(row, side), int(labelled[row, side])), (place(size + index // 2, index % 2), text)
            hinges += [(a, b, self.hinge_of[one, other] - 1) for (a, one), (b, other) in (ends, ends[::-1])]
        # Every process must have as many comparisons as the others.
        hinges += [(0, 0, -1)] * (4 * int(size * EDITED_PAIRS_PER_PAIR + 1) - len(hinges))
        first, second, hinge = torch.tensor(hinges).T
        weights, margins = torch.zeros(2, len(hinge))
        if self.hinges is not None:
            # A small batch gets its edits only now and then.
            weights = self.hinges.weights[hinge] / min(size * EDITED_PAIRS_PER_PAIR, 1)
            margins = self.hinges.pairs.margin[hinge]
        return batch | {
            "first": torch.cat([torch.arange(size), first]),
            "second": torch.cat([torch.arange(size) + len(texts), second]),
            "margin": torch.cat([batch["margin"][:size], margins]),
            "no_better": torch.cat([torch.zeros(size), weights]),
            "is_real": torch.cat([is_real, hinge >= 0]),
            "values": self.values[sides],
        }

    def _drawn(self, indices: list[int], sides: Tensor) -> list[tuple[int, int, int]]:
        """An even number of edits: each one's row and side in the batch, and its own text."""
        if self.hinges is None:
            return []
        # The batch seeds its draw, so that a resumed run makes the same one and another epoch does not.
        rng, starts = random.Random(repr(indices)), self.linked.indptr
        offers = [
            (row, side, int(other))
            for row, texts in enumerate(sides.tolist())
            for side, text in enumerate(texts if indices[row] != FILLER else ())
            for other in self.linked.indices[starts[text] : starts[text + 1]]
        ]
        count = 2 * int(len(indices) * EDITED_PAIRS_PER_PAIR + rng.random())
        drawn = rng.sample(offers, min(count, len(offers)))
        return drawn + drawn[: len(drawn) % 2]
