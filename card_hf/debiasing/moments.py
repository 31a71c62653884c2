"""Sums over a table that is too large to hold at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from card_hf.features.tables import ROWS_PER_CHUNK

Table = Callable[[Tensor], Tensor]  # from positions to their rows of [x, r, S]


def moments(
    table: Table, first: Tensor, second: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mean and the mean outer product of the rows at `first`, or of their differences from those at `second`."""
    total = products = torch.zeros((), dtype=torch.float64)
    for part in torch.arange(len(first)).split(ROWS_PER_CHUNK):
        rows = table(first[part]) if second is None else table(first[part]) - table(second[part])
        rows = rows if scales is None else rows * scales[part, None]
        total, products = total + rows.sum(0), products + rows.T @ rows
    return total / len(first), products / len(first)
