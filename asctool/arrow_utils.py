"""Conversions between Arrow columns and NumPy arrays, and factorization of columns into integer codes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray

Column = Any
"""An Arrow array or chunked array."""


def to_contiguous_array(column: Column) -> Column:
    """Return `column` as one Arrow array. Unlike `combine_chunks`, this does not copy a single chunk."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def get_column_or_nulls(table: pa.Table, name: str, dtype: Any = None) -> Column:
    """Return the column `name` as one array, or nulls of type `dtype` (default: string) if `table` lacks it."""
    return (
        to_contiguous_array(table[name]) if name in table.column_names else pa.nulls(len(table), dtype or pa.string())
    )


def decode_dictionary(column: Column) -> Column:
    """Return a dictionary-encoded `column` as plain values, and any other column unchanged."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def to_float_array(column: Column) -> FloatArray:
    """Convert `column` to a float64 NumPy array, with NaN for null."""
    values = column if column.type == pa.float64() else column.cast(pa.float64())
    return np.asarray(to_contiguous_array(values).to_numpy(zero_copy_only=False))


def to_bool_array(column: Column) -> BoolArray:
    """Convert a boolean `column` to a NumPy array, with False for null."""
    return np.asarray((column.fill_null(False) if column.null_count else column).to_numpy(zero_copy_only=False))


def list_unique_values(column: Column) -> list[Any]:
    """Return the unique non-null values of `column`, in order of first appearance."""
    return list(column.unique().drop_null().to_pylist())


def find_indices(values: Column, value_set: Column) -> IntArray:
    """Return the index in `value_set` of each element of `values`, or -1 if it is absent."""
    return np.array(pc.index_in(values, value_set=value_set).fill_null(-1).to_numpy(zero_copy_only=False), np.int64)


def take_rows(values: Any, indices: IntArray) -> Any:
    """Return the rows `indices` of a column or table. If they are all of its rows in order, nothing is copied."""
    return values if len(indices) == len(values) and (np.diff(indices) > 0).all() else values.take(indices)


def _is_sorted(values: Column) -> bool:
    return len(values) > 1 and not values.null_count and pc.all(pc.less_equal(values[:-1], values[1:])).as_py()


def factorize_column(column: Column) -> tuple[IntArray, Column]:
    """Return each row's integer code, and the unique values (including null) in order of first appearance."""
    values = decode_dictionary(to_contiguous_array(column))
    # asctool writes sorted columns, and comparing adjacent rows is several times as fast as hashing.
    if _is_sorted(values):
        is_run_start = np.append(True, to_bool_array(pc.not_equal(values[:-1], values[1:])))
        return np.cumsum(is_run_start) - 1, take_rows(values, np.flatnonzero(is_run_start))
    encoded = values.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary


def factorize_sorted(column: Column) -> tuple[IntArray, Column]:
    """Return each row's integer code, and the sorted unique values. A value's code is independent of the row order."""
    codes, unique_values = factorize_column(column)
    if _is_sorted(unique_values):
        return codes, unique_values
    order = pc.sort_indices(unique_values).to_numpy()
    return np.argsort(order)[codes], unique_values.take(order)


def combine_codes(*code_arrays: IntArray) -> tuple[IntArray, IntArray]:
    """Factorize the row-wise combinations of `code_arrays`, in order of first appearance.

    Returns each row's combined code, and the index of the first row that has each combined code.
    """
    combined_codes: IntArray = np.zeros(len(code_arrays[0]), np.int64)
    for codes in code_arrays:
        if codes.any():
            combined_codes = factorize_column(pa.array(combined_codes * (int(codes.max()) + 1) + codes))[0]
    return combined_codes, np.flatnonzero(np.diff(np.maximum.accumulate(combined_codes), prepend=-1))


def find_run_starts(columns: list[Column], row_count: int) -> IntArray:
    """Return the indices of the first row, and of each row that differs from the previous row in any of `columns`.

    Dictionary-encoded columns are compared by index. A null starts a new run, unless its whole column is null.
    """
    is_run_start = np.zeros(row_count, bool)
    is_run_start[:1] = True
    for column in map(to_contiguous_array, columns):
        if pa.types.is_dictionary(column.type) and not column.null_count:
            codes = column.indices.to_numpy()
            is_run_start[1:] |= codes[1:] != codes[:-1]
        elif column.null_count < row_count:
            is_run_start[1:] |= to_bool_array(pc.not_equal(column[1:], column[:-1]).fill_null(True))
    return np.flatnonzero(is_run_start)


def to_nullable_array(values: FloatArray) -> Column:
    """Convert `values` to a float64 Arrow array, with null for NaN."""
    return pa.array(values, pa.float64(), mask=np.isnan(values))


def to_string_array(values: Any) -> Column:
    """Convert `values` to an Arrow array of type string, even if it is empty or contains only None."""
    return pa.array(values, pa.string())
