"""Which texts of a corpus are edits of which."""

from dataclasses import dataclass

import torch
from torch import Tensor

from card_hf.corpus.edits import Edits
from card_hf.data.pairs import PairSet


@dataclass(frozen=True)
class Twins:
    """The neutral edits. Row k of `partners` holds each text's k-th twin, or the text itself where it has no more."""

    partners: Tensor  # [most twins of one text, texts]

    @classmethod
    def from_edits(cls, neutral: Edits, texts: int) -> "Twins":
        """A twin without edits of its own has its original as its partner."""
        edited: dict[int, list[int]] = {}
        for original, twin in zip(neutral.original.tolist(), neutral.edited.tolist(), strict=True):
            edited.setdefault(original, []).append(twin)
        partners = torch.arange(texts).repeat(max(map(len, edited.values())), 1)
        for rank, row in enumerate(partners):
            forward = {original: twins[rank] for original, twins in edited.items() if rank < len(twins)}
            links = {twin: original for original, twin in forward.items()} | forward
            row[list(links)] = torch.tensor(list(links.values()))
        return cls(partners)

    def links(self, texts: Tensor) -> tuple[Tensor, Tensor]:
        """Each of `texts` with its first partner, and once more with every further twin."""
        partners = self.partners[:, texts]
        keep = partners != texts
        keep[0] = True
        return texts.expand_as(partners)[keep], partners[keep]

    def augment(self, pairs: PairSet) -> PairSet:
        """Each pair with either side edited or not: the edit then says nothing about the label."""
        parts = []
        for twins in self.partners:
            chosen = torch.cat([pairs.chosen, pairs.chosen, twins[pairs.chosen], twins[pairs.chosen]])
            rejected = torch.cat([pairs.rejected, twins[pairs.rejected]] * 2)
            # A pair that differs by an edit alone states no preference.
            keep = (chosen != rejected) & (self.partners[:, chosen] != rejected).all(0)
            parts.append(PairSet(chosen, rejected, pairs.margin.repeat(4)).select(keep))
        return PairSet.joined(parts) or pairs
