"""A blocked Cholesky factorization and its triangular solves, in float32.

NumPy has no triangular solver, and SciPy's holds the GIL, so members could not train in parallel threads. Here nearly
all work is in matrix products, which release the GIL.
"""

import numpy as np

from asctool.arrays import FloatArray

_BLOCK_SIZE = 64


class CholeskyFactor:
    """The lower triangular L for which L @ L.T is the positive definite `matrix`, which is overwritten."""

    def __init__(self, matrix: FloatArray) -> None:
        self._lower = matrix  # only the part below the diagonal blocks is valid
        self._diagonal_inverses: list[tuple[int, int, FloatArray]] = []
        for start in range(0, len(matrix), _BLOCK_SIZE):
            stop = min(start + _BLOCK_SIZE, len(matrix))
            panel = matrix[start:, start:stop] - matrix[start:, :start] @ matrix[start:stop, :start].T
            inverse = np.linalg.inv(np.linalg.cholesky(panel[: stop - start]))
            matrix[stop:, start:stop] = panel[stop - start :] @ inverse.T
            self._diagonal_inverses.append((start, stop, inverse))

    def solve(self, rows: FloatArray) -> FloatArray:
        """Return the solution x of L @ x = row, for each of `rows`."""
        solutions = np.empty_like(rows)
        for start, stop, inverse in self._diagonal_inverses:
            residuals = rows[:, start:stop] - solutions[:, :start] @ self._lower[start:stop, :start].T
            solutions[:, start:stop] = residuals @ inverse.T
        return solutions

    def solve_transposed(self, rows: FloatArray) -> FloatArray:
        """Return the solution x of L.T @ x = row, for each of `rows`."""
        solutions = np.empty_like(rows)
        for start, stop, inverse in reversed(self._diagonal_inverses):
            residuals = rows[:, start:stop] - solutions[:, stop:] @ self._lower[stop:, start:stop]
            solutions[:, start:stop] = residuals @ inverse
        return solutions
