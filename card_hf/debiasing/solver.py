"""Linear systems with a run of similar matrices. Factoring one costs as much as fifty products with it."""

from collections.abc import Callable

import torch
from torch import Tensor

MOST_STEPS, MOST_COLUMNS, TOLERANCE = 30, 16, 1e-6


class Solver:
    """Keeps the last Cholesky factor, which guides conjugate gradients for as long as they settle quickly."""

    def __init__(self) -> None:
        self.factor: Tensor | None = None

    def solve(self, times: Callable[[Tensor], Tensor], matrix: Callable[[], Tensor], columns: Tensor) -> Tensor:
        """For a positive definite matrix, which `times` multiplies by. Of `matrix()`, the upper triangle is read."""
        is_cheap = self.factor is not None and columns.shape[1] <= MOST_COLUMNS
        if is_cheap and (found := self._iterated(times, columns)) is not None:
            return found
        self.factor = torch.linalg.cholesky(matrix().T)
        return self._by_factor(columns)

    def _iterated(self, times: Callable[[Tensor], Tensor], columns: Tensor) -> Tensor | None:
        found, residual, direction = torch.zeros_like(columns), columns, self._by_factor(columns)
        error = first = (residual * direction).sum(0)
        for _ in range(MOST_STEPS):
            image = times(direction)
            step = (error / (direction * image).sum(0)).nan_to_num(0, 0, 0)
            found, residual = found + step * direction, residual - step * image
            guided = self._by_factor(residual)
            before, error = error, (residual * guided).sum(0)
            if (error <= TOLERANCE**2 * first).all():
                return found
            direction = guided + (error / before).nan_to_num(0, 0, 0) * direction
        return None

    def _by_factor(self, columns: Tensor) -> Tensor:
        """As `torch.cholesky_solve`, which would first copy the factor."""
        assert self.factor is not None
        halfway = torch.linalg.solve_triangular(self.factor, columns, upper=False)
        solution: Tensor = torch.linalg.solve_triangular(self.factor.T, halfway, upper=True)
        return solution
