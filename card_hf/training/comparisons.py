"""The rows from which a reward learns: labelled pairs, and in each batch some edits of their texts.

An edit is compared with a text that the batch reads anyway, so it costs one more text and not two.
"""

import math
from typing import Any

import torch
from torch import Tensor

from card_hf.biases.padding import LENGTHS
from card_hf.biases.surrogate import EditKind
from card_hf.corpus.corpus import Corpus
from card_hf.data.pairs import PairSet
from card_hf.training.objective import EDITS_PER_PAIR, MARGINS, Objective, surrogate_values
from card_hf.training.rows import Batch, Collator, Indexed, Rows, Table

OF_A_PAIR = ("values", "winner", "gap", "tokens")


def pair_rows(table: Table, pairs: PairSet, collator: Collator | None, **more: Any) -> Rows:
    """In TRL's layout if `table` holds token ids. `winner` is the label that `compute_metrics` gets."""
    kind = "z_c" if isinstance(table, Tensor) else "ids"
    sides = {f"chosen_{kind}": Indexed(table, pairs.chosen), f"rejected_{kind}": Indexed(table, pairs.rejected)}
    return Rows({**sides, "margin": pairs.margin, "winner": torch.zeros(len(pairs)), **more}, collator)


def text_rows(table: Table, texts: Tensor, collator: Collator | None) -> Rows:
    """The `texts` two by two, as a collator takes them. An odd one is read twice."""
    sides = torch.cat([texts, texts[: len(texts) % 2]]).view(-1, 2).T
    return pair_rows(table, PairSet(sides[0], sides[1], torch.zeros(sides.shape[1])), collator)


def pair_values(corpus: Corpus, pairs: PairSet) -> Indexed:
    """The surrogates of each pair's two sides, `[2, width]`."""
    return Indexed(surrogate_values(corpus), torch.stack([pairs.chosen, pairs.rejected], dim=1))


class Comparisons(Rows):
    """A row is a training pair of `corpus`. `table` has the z_c or the token ids of each of its texts.

    A batch holds texts, and comparisons between them: the text at `first` against that at `second`. The labelled pairs
    come first. The others are edits, whose `no_better` is the weight of their hinge.
    """

    def __init__(
        self, corpus: Corpus, table: Table, strength: float, seed: int, collator: Collator | None = None, **more: Any
    ) -> None:
        self.table, self.pairs, self.seed = table, corpus.train, seed
        self.edits = corpus.edits.where(lambda _: strength > 0)
        self.margins = torch.tensor([MARGINS[each.kind] for each in self.edits.types])[self.edits.type]
        self.is_neutral = self.edits.are(lambda each: each.kind is EditKind.NEUTRAL)
        self.is_gentle = self.edits.are(lambda each: each.surrogate in LENGTHS)
        self.objective = Objective(corpus, strength, on_epoch=self.draw_edits)
        # A label is learnt on the text without what a neutral edit can strip, so that this cannot explain the label.
        strips = self.edits.where(lambda each: each.kind is EditKind.NEUTRAL and not each.raises)
        stripped = torch.arange(len(table)).index_put((strips.original,), strips.edited)
        self.labelled = PairSet(stripped[self.pairs.chosen], stripped[self.pairs.rejected], self.pairs.margin)
        # A collator takes texts two by two, so an odd one gets a short partner.
        self.filler = torch.tensor([min(range(min(len(table), 100)), key=lambda text: len(table[text]))])
        values = pair_values(corpus, self.pairs)
        super().__init__(pair_rows(table, self.labelled, collator, values=values, **more).columns, collator)
        self.draw_edits(0)

    def draw_edits(self, epoch: int) -> None:
        """Give each of this epoch's edits to a pair. A run is then the same however its pairs are batched."""
        edits, count, generator = (
            self.edits,
            len(self.pairs),
            torch.Generator().manual_seed(self.seed * 100_003 + epoch),
        )
        turns = torch.arange(math.ceil(count * EDITS_PER_PAIR) if edits else 0)
        self.drawn = torch.randperm(len(edits), generator=generator)[turns % max(len(edits), 1)]
        # Each use of an edit goes to another pair that holds its original, and to any pair once there is none left.
        members, order = torch.cat([self.pairs.chosen, self.pairs.rejected]).sort(stable=True)
        start, end = (torch.searchsorted(members, edits.original[self.drawn], right=side) for side in (False, True))
        use, first_choice = turns // max(len(edits), 1), torch.randint(2**31, (len(edits),), generator=generator)
        own = order[(start + (first_choice[self.drawn] + use) % (end - start).clamp(min=1)) % len(order)] % count
        self.hosts = own.where(use < end - start, torch.randint(count, turns.shape, generator=generator))

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = torch.tensor(indices)
        drawn, labelled = self.drawn[torch.isin(self.hosts, rows)], self.labelled.select(rows)
        # A neutral edit must neither rise nor fall, so it gets the hinge in both directions, at half the weight each.
        ends, is_neutral = torch.stack([self.edits.original[drawn], self.edits.edited[drawn]]), self.is_neutral[drawn]
        ends, drawn = torch.cat([ends, ends[:, is_neutral].flip(0)], dim=1), torch.cat([drawn, drawn[is_neutral]])

        further = ends[~torch.isin(ends, torch.cat([labelled.chosen, labelled.rejected]))].unique()
        further = torch.cat([further, self.filler[: len(further) % 2]]).view(2, -1)
        read = PairSet.joined([labelled, PairSet(further[0], further[1], torch.zeros(further.shape[1]))])
        batch = self.collated({name: each[:] for name, each in pair_rows(self.table, read, None).columns.items()})
        places = (ends[..., None] == torch.cat([read.chosen, read.rejected])).int().argmax(2)
        own = torch.arange(len(rows))
        return batch | {
            **{name: each[rows] for name, each in self.columns.items() if name in OF_A_PAIR},
            "first": torch.cat([own, places[0]]),
            "second": torch.cat([own + len(read), places[1]]),
            "margin": torch.cat([batch["margin"][own], self.margins[drawn]]),
            "is_gentle": torch.cat([torch.zeros(len(rows), dtype=torch.bool), self.is_gentle[drawn]]),
            "no_better": torch.cat([torch.zeros(len(rows)), self.objective.edit_weight / (1 + self.is_neutral[drawn])]),
        }
