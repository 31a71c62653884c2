"""Pairs as positions in a list of texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PairSet:
    chosen: Tensor  # [pairs], positions of examples
    rejected: Tensor  # [pairs]
    margin: Tensor  # [pairs]

    def __len__(self) -> int:
        return len(self.chosen)

    def examples(self) -> Tensor:
        return torch.cat([self.chosen, self.rejected]).unique()

    def select(self, keep: Tensor) -> "PairSet":
        return PairSet(self.chosen[keep], self.rejected[keep], self.margin[keep])

    @staticmethod
    def joined(parts: Sequence["PairSet"]) -> "PairSet":
        return PairSet(
            *map(torch.cat, zip(*((part.chosen, part.rejected, part.margin) for part in parts), strict=True))
        )

    def ranked_by(self, scores: Tensor) -> "PairSet":
        """With the side that `scores`, one for each text, prefers as every pair's chosen one."""
        stays = scores[self.chosen] >= scores[self.rejected]
        return PairSet(self.chosen.where(stays, self.rejected), self.rejected.where(stays, self.chosen), self.margin)
