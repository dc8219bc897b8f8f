"""The row types of the `level` column, and the pooling weights that follow from them."""

from enum import IntEnum

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import find_run_starts, get_column_or_nulls, to_float_array
from asctool.errors import AsctoolError
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.row_errors import reject_rows


class RowLevel(IntEnum):
    """A value of the `level` column. The rows of a `PeriodTable` have the level SEGMENT."""

    UNSPECIFIED = 0
    WINDOW = 1
    SEGMENT = 2
    CLIP = 3


def read_row_levels(table: pa.Table) -> IntArray:
    """Return each row's `RowLevel`."""
    if "level" not in table.column_names:
        return np.full(len(table), RowLevel.UNSPECIFIED, np.int8)
    run_starts = find_run_starts([table["level"]], len(table))
    names = table["level"].take(run_starts).to_pylist()
    levels = np.array([RowLevel.__members__.get(str(name).upper(), RowLevel.UNSPECIFIED) for name in names], np.int8)
    return np.repeat(levels, np.diff(run_starts, append=len(table)))


def compute_row_weights(table_name: str, table: pa.Table, levels: IntArray, method: str) -> FloatArray | None:
    """Return each row's pooling weight: a segment's non-silent milliseconds, or else 1. None means that all are 1."""
    start_s, end_s = (to_float_array(get_column_or_nulls(table, name, pa.float64())) for name in ("start_s", "end_s"))
    lacks_start = np.isnan(start_s)
    if "start_s" in table.column_names and lacks_start.any():
        needs_start = np.where(levels == RowLevel.UNSPECIFIED, not lacks_start.all(), levels != RowLevel.CLIP)
        reject_rows(
            table, lacks_start & needs_start, "start_s is empty", "fill it in or remove the row", origin=table_name
        )
    is_segment = levels == RowLevel.SEGMENT
    if "level" not in table.column_names and "pool" not in table.column_names and method in ("mean", "vote"):
        is_segment = end_s > start_s  # timed rows from another tool may also differ in duration
    if not is_segment.any():
        return None
    if method not in ("mean", "vote"):
        raise AsctoolError(
            f"{table_name}: contains segments or periods, which {method} cannot pool; use --method mean or vote"
        )
    is_empty = is_segment & ~(end_s > start_s)
    reject_rows(table, is_empty, "a segment has no duration", "write a start_s and a later end_s", origin=table_name)
    duration_s = (
        PeriodTable(table_name, table).non_silent_s if PeriodTable.matches(table.column_names) else end_s - start_s
    )
    return np.where(is_segment, np.maximum(1, np.rint(1000 * duration_s)), 1)
