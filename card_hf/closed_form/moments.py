"""Sums of outer products over many wide rows, in float64. Newton's rounds and the folds hand them on.

Each round factors its matrix anew: too many edits change sides for an old factor to guide conjugate gradients.
"""

from collections.abc import Callable

import torch
from torch import Tensor

ROWS_PER_PRODUCT = 2048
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


class OuterSum:
    """Σ x xᵀ over a choice of the rows that `rows(positions)` gives. Another choice costs only the rows that differ."""

    def __init__(self, rows: Callable[[Tensor], Tensor], count: int, width: int, device: torch.device) -> None:
        self.rows, self.chosen = rows, torch.zeros(count, dtype=torch.bool)
        self.outer = torch.zeros(width, width, dtype=torch.float64, device=device)  # only its upper triangle is right
        self.plain = self.outer.new_zeros(width)  # Σ x
        self.largest = self.outer.new_zeros(width)  # that the diagonal has been

    def over(self, chosen: Tensor) -> "OuterSum":
        is_cheaper = (chosen != self.chosen).sum() <= chosen.sum()
        if is_cheaper:
            self._move_to(chosen)
        if not is_cheaper or (self.outer.diagonal() < SMALLEST_REMAINDER * self.largest).any():
            for each in (self.outer, self.plain, self.chosen, self.largest):
                each.zero_()
            self._move_to(chosen)
        return self

    def _move_to(self, chosen: Tensor) -> None:
        for sign, changed in ((1, chosen & ~self.chosen), (-1, self.chosen & ~chosen)):
            for positions in changed.nonzero()[:, 0].split(ROWS_PER_PRODUCT) if changed.any() else ():
                self._add(self.rows(positions), sign)
            self.largest = self.largest.maximum(self.outer.diagonal())
        self.chosen = chosen.clone()

    def _add(self, rows: Tensor, sign: int) -> None:
        self.plain += sign * rows.sum(0)
        band = -(-len(self.plain) // BANDS)
        for start in range(0, len(self.plain), band):
            self.outer[start : start + band, start:].addmm_(
                rows[:, start : start + band].T, rows[:, start:], alpha=sign
            )


def symmetric(upper: Tensor) -> Tensor:
    strictly = upper.triu(1)
    return upper.triu().add_(strictly.T)


def solved(factor: Tensor, columns: Tensor) -> Tensor:
    """As `torch.cholesky_solve`, which would first copy the factor."""
    halfway = torch.linalg.solve_triangular(factor, columns, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return solution


def leading_components(covariance: Tensor, count: int) -> Tensor:
    """`[width, count]`: uncorrelated, and close to the first principal ones, which would cost far more."""
    start = torch.randn(len(covariance), count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    basis = start.to(covariance.device)
    for _ in range(2):
        basis = torch.linalg.qr(covariance @ basis).Q
    return basis @ torch.linalg.eigh(basis.T @ covariance @ basis).eigenvectors.flip(1)
