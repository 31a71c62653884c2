"""Products with a table of many wide rows, in float64."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from card_hf.features.tables import ROWS_PER_CHUNK

# The second are so few that their copy in float64 stays in the processor's cache.
ROWS_PER_PRODUCT, ROWS_IN_CACHE = 2048, 64
# A sum is symmetric, so it is computed in this many bands, each from the diagonal on.
BANDS = 8
# If taking rows out leaves less than this share of a sum, rounding may be all that is left of it.
SMALLEST_REMAINDER = 1e-6


def with_float64(device: torch.device) -> torch.device:
    """That device, or the CPU for one such as MPS."""
    try:
        torch.zeros(1, device=device).double()
    except TypeError:
        return torch.device("cpu")
    return device


def in_float64(table: Tensor, device: torch.device) -> Iterator[Tensor]:
    return (part.to(device).double() for part in table.split(ROWS_IN_CACHE if device.type == "cpu" else ROWS_PER_CHUNK))


def centred_product(table: Tensor, mean: Tensor, weights: Tensor) -> Tensor:
    """`(table - mean) @ weights`, on the CPU."""
    return (torch.cat([part @ weights for part in in_float64(table, weights.device)]) - mean @ weights).cpu()


class OuterSum:
    """Σ x xᵀ over a choice of the rows that `rows(positions)` gives. Another choice costs only the rows that differ."""

    def __init__(self, rows: Callable[[Tensor], Tensor], count: int, width: int, device: torch.device) -> None:
        self.rows, self.chosen = rows, torch.zeros(count, dtype=torch.bool)
        self.outer = torch.zeros(width, width, dtype=torch.float64, device=device)
        self.plain = self.outer.new_zeros(width)  # Σ x
        self.largest = self.outer.new_zeros(width)  # that the diagonal has been

    def over(self, chosen: Tensor) -> "OuterSum":
        if is_cheaper := (chosen != self.chosen).sum() <= chosen.sum():
            self._add(chosen & ~self.chosen, 1)
            self._add(self.chosen & ~chosen, -1)
        if not is_cheaper or (self.outer.diagonal() < SMALLEST_REMAINDER * self.largest).any():
            for each in (self.outer, self.plain, self.largest):
                each.zero_()
            self._add(chosen, 1)
        self.chosen = chosen.clone()
        return self

    def _add(self, mask: Tensor, sign: int) -> None:
        size = -(-len(self.plain) // BANDS)
        for rows in map(self.rows, mask.nonzero()[:, 0].split(ROWS_PER_PRODUCT) if mask.any() else ()):
            self.plain += sign * rows.sum(0)
            for start in range(0, len(self.plain), size):
                band = self.outer[start : start + size, start:]
                band.addmm_(rows[:, start : start + size].T, rows[:, start:], alpha=sign)
                self.outer[start + size :, start : start + size] = band[:, size:].T
        self.largest = self.largest.maximum(self.outer.diagonal())
