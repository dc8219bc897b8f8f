"""Vectorized reductions over groups of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import combine_codes, factorize_column, find_run_starts


@dataclass(frozen=True)
class Groups:
    """An assignment of rows to groups."""

    ids: IntArray
    """Each row's group, from 0 to `count - 1`."""
    count: int
    is_tiled: bool = False
    """Whether `ids` repeats `range(count)`, as for concatenated aligned tables. This enables a faster reduction."""

    @cached_property
    def _run_starts(self) -> IntArray:
        return np.append(0, np.flatnonzero(self.ids[1:] != self.ids[:-1]) + 1)[: len(self.ids)]

    @cached_property
    def _is_sorted(self) -> bool:
        """Whether each group is exactly one run, and the runs are in order."""
        return np.array_equal(self.ids[self._run_starts], np.arange(self.count))

    def sum(self, values: FloatArray) -> FloatArray:
        """Sum `values` of shape (rows,) or (rows, columns) to shape (count,) or (count, columns)."""
        return self.reduce(np.add, np.float64(0), values)

    def reduce_min(self, values: FloatArray) -> FloatArray:
        """Return each group's minimum, ignoring NaN unless all its values are NaN."""
        return self.reduce(np.fmin, np.float64("nan"), values)

    def reduce_max(self, values: FloatArray) -> FloatArray:
        """Return each group's maximum, ignoring NaN unless all its values are NaN."""
        return self.reduce(np.fmax, np.float64("nan"), values)

    def average(self, values: FloatArray, weights: FloatArray) -> FloatArray:
        """Return each group's weighted mean, ignoring NaN unless all its values are NaN."""
        if (is_missing := np.isnan(values)).all():
            return np.full(self.count, np.nan)
        weights = np.where(is_missing, 0, weights)
        with np.errstate(invalid="ignore"):
            return self.sum(np.nan_to_num(values) * weights) / self.sum(weights)

    def reduce(self, operation: np.ufunc, identity: np.generic, values: NDArray[Any]) -> NDArray[Any]:
        """Reduce each group's `values` with `operation`. The result has the dtype of the operation's `identity`."""
        if values.ndim == 2:
            return np.array([self.reduce(operation, identity, column) for column in values.T]).T
        if self.is_tiled:
            return np.asarray(operation.reduce(values.reshape(-1, self.count)), identity.dtype)
        # Reducing runs of rows first is many times faster than `operation.at` on every row.
        starts = self._run_starts
        run_values = operation.reduceat(values, starts) if len(starts) < len(values) else values
        if self._is_sorted:
            return np.array(run_values, identity.dtype)
        result = np.full(self.count, identity)
        operation.at(result, self.ids[starts], run_values)
        return result


def group_rows(table: pa.Table, keys: Sequence[str]) -> tuple[Groups, IntArray]:
    """Group `table` by those `keys` that it has, in order of appearance. Also return each group's first row."""
    columns = [table[key] for key in keys if key in table.column_names]
    # A group's rows are usually consecutive, and comparing neighbors is faster than hashing every row.
    run_starts = find_run_starts(columns, len(table))
    run_groups, first_runs = combine_codes(
        np.zeros(len(run_starts), int), *(factorize_column(column.take(run_starts))[0] for column in columns)
    )
    return Groups(np.repeat(run_groups, np.diff(run_starts, append=len(table))), len(first_runs)), run_starts[
        first_runs
    ]
