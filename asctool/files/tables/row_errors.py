"""Error messages that identify table rows by their file and row number."""

import numpy as np
import pyarrow as pa

from asctool.arrays import BoolArray
from asctool.arrow_utils import Column, to_string_array
from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.sources import escape_path

ROW_NUMBER_COLUMN = "#row"
"""Internal column with each row's 1-based number, as an editor or a spreadsheet shows it."""
ORIGIN_COLUMN = "#origin"
"""Internal column with each row's file, for tables that combine the rows of several files."""
MAX_REPORTED_ROWS = 3
_MAX_VALUE_LENGTH = 80


def build_origin_column(origin: str, row_count: int) -> Column:
    """Return an `ORIGIN_COLUMN` that assigns `row_count` rows to the file `origin`."""
    return pa.DictionaryArray.from_arrays(np.zeros(row_count, np.int32), to_string_array([escape_path(origin)]))


def describe_rows(
    table: pa.Table, mask: BoolArray, cause: str, values: Column = None, *, origin: str | None = None
) -> str:
    """Return `FILE: CAUSE in rows 2 (bus), 3 (car)` for the rows of `table` where `mask` is true.

    `table` must have a `ROW_NUMBER_COLUMN`. `values` is indexed like `table` and is shown in parentheses. `origin` is
    the file name, and defaults to the table's `ORIGIN_COLUMN`.
    """
    indices = np.flatnonzero(mask)[: MAX_REPORTED_ROWS + 1].tolist()
    origins = [origin or table[ORIGIN_COLUMN][index].as_py() for index in indices]
    descriptions = [
        str(table[ROW_NUMBER_COLUMN][index])
        + ("" if row_origin == origins[0] else f" of {row_origin}")
        + ("" if values is None else f" ({str(values[index])[:_MAX_VALUE_LENGTH]})")
        for index, row_origin in zip(indices, origins)
    ]
    noun = "row" if len(indices) == 1 else "rows"
    return f"{origin or origins[0]}: {cause} in {noun} {format_truncated_list(descriptions, MAX_REPORTED_ROWS)}"


def reject_rows(
    table: pa.Table, mask: BoolArray, cause: str, remedy: str, values: Column = None, *, origin: str | None = None
) -> None:
    """Raise an AsctoolError with the text of `describe_rows` and the `remedy` if `mask` is true for any row."""
    if mask.any():
        raise AsctoolError(f"{describe_rows(table, mask, cause, values, origin=origin)}; {remedy}")
