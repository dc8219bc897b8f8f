"""The columns `la_levels` and `la_counts`, which contain the A-weighted levels of 125 ms blocks.

Computed columns are Arrow lists, with levels in hundredths of a dB. `format_level_columns` converts them to the text
that files and the Python API contain (see docs/formats.md). Columns that were read from a file stay text until they are
needed, because most aggregations use only a few cells. The parsers therefore accept both representations.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import Column, to_bool_array, to_contiguous_array, to_float_array, to_nullable_array
from asctool.errors import AsctoolError
from asctool.features.a_weighting import SILENCE_LEVEL, ALevels
from asctool.files.tables.columns import sort_columns

LEVEL_COLUMNS = ("la_levels", "la_counts")
LISTED_BY_PREVIOUS_WINDOW = SILENCE_LEVEL - 1
"""Marks a block whose level the previous, overlapping window already lists."""
NO_LEVEL = -SILENCE_LEVEL
"""Pads the rows of a level array after their last level."""

_MAX_LEVEL_DB = 320
_MAX_LEVEL = 100 * _MAX_LEVEL_DB
_MAX_TENTHS_DB = 3277  # the int16 range of levels
_PARSE_BATCH_SIZE = 2048  # in cells, whose tokens need ten times as much memory as the parsed levels


def build_level_lists(levels: ALevels) -> Column:
    """Build `la_levels` from `levels` of shape (windows, blocks), padded with `NO_LEVEL`.

    Levels are rounded to 0.1 dB, the precision of the text, so that pooling gives the same result in memory and from a
    file. A window without levels is null.
    """
    is_present = levels != NO_LEVEL
    values = levels[is_present]
    rounded = np.where(values <= SILENCE_LEVEL, values, (values + 5) // 10 * 10)
    offsets = np.append(0, np.cumsum(is_present.sum(axis=1)))
    return pa.LargeListArray.from_arrays(offsets, rounded, mask=pa.array(~is_present[:, 0]))


def shift_level_lists(level_lists: Column, gains_db: FloatArray) -> Column:
    """Add each row's gain in `gains_db` to its parsed `la_levels`, except to silence and to the other markers."""
    level_lists = to_contiguous_array(level_lists)
    if not gains_db.any():
        return level_lists
    lengths = pc.list_value_length(level_lists).fill_null(0).to_numpy()
    levels = level_lists.flatten().to_numpy()
    shifted = np.clip(levels + np.repeat(np.rint(100 * gains_db).astype(np.int32), lengths), -_MAX_LEVEL, _MAX_LEVEL)
    values = np.where(levels <= SILENCE_LEVEL, levels, shifted.astype(np.int16))
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), values, mask=level_lists.is_null())


def calibrate_windows(windows: pa.Table, calibration_db: FloatArray) -> pa.Table:
    """Add each row's `calibration_db` to its levels, and record it. A row with NaN stays relative to full scale."""
    gains_db = np.nan_to_num(calibration_db)
    columns = dict(zip(windows.column_names, windows.columns), calibration_db=to_nullable_array(calibration_db))
    for name in columns.keys() & {"level_db", "laeq_db"}:
        columns[name] = pc.add(columns[name], gains_db)
    if "la_levels" in columns:
        columns["la_levels"] = shift_level_lists(columns["la_levels"], gains_db.round(1))  # the precision of the text
    return pa.table({name: columns[name] for name in sort_columns(columns)})


def build_level_counts(row_count: int, rows: IntArray, levels: IntArray, counts: IntArray) -> Column:
    """Build `la_counts` from parallel arrays that are sorted by `rows`. A row without entries is null."""
    offsets = np.searchsorted(rows, np.arange(row_count + 1))
    entries = pa.StructArray.from_arrays([levels, counts], ["level", "count"])
    return pa.LargeListArray.from_arrays(offsets, entries, mask=pa.array(np.diff(offsets) == 0))


def format_level_columns(table: pa.Table) -> pa.Table:
    """Convert the `la_levels` and `la_counts` lists of `table` to space-separated text."""
    for name, format_items in zip(LEVEL_COLUMNS, (_format_levels, _format_counts)):
        if name in table.column_names and pa.types.is_large_list(table[name].type):
            lists = to_contiguous_array(table[name])
            offsets = np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy()))
            tokens = pa.ListArray.from_arrays(offsets, format_items(lists.flatten()), mask=lists.is_null())
            table = table.set_column(table.column_names.index(name), name, pc.binary_join(tokens, " "))
    return table


@cache
def _build_level_tokens() -> Column:
    """Return the text of each multiple of 0.1 dB in ascending order, followed by `-inf` and `nan`."""
    levels_db = np.arange(-_MAX_TENTHS_DB, _MAX_TENTHS_DB + 1) / 10
    return pa.array(np.append(levels_db, [-np.inf, np.nan])).cast(pa.string())


def _format_levels(levels: Column) -> Column:
    tokens = _build_level_tokens()
    values = levels.to_numpy()
    indices = values // 10 + _MAX_TENTHS_DB
    indices[values == SILENCE_LEVEL] = len(tokens) - 2
    indices[values == LISTED_BY_PREVIOUS_WINDOW] = len(tokens) - 1
    return tokens.take(indices)


def _format_counts(entries: Column) -> Column:
    levels = entries.field("level").to_numpy()
    levels_db = pa.array(np.where(levels == SILENCE_LEVEL, -np.inf, levels / 100))
    return pc.binary_join_element_wise(levels_db.cast(pa.string()), entries.field("count").cast(pa.string()), ":")


def find_overlapping_windows(column: Column) -> BoolArray:
    """Return the mask of the `la_levels` cells that start with `LISTED_BY_PREVIOUS_WINDOW`."""
    if pa.types.is_large_list(column.type):
        return to_bool_array(pc.equal(pc.list_element(column, 0), LISTED_BY_PREVIOUS_WINDOW))
    return to_bool_array(pc.starts_with(column, "nan"))


def parse_level_lists(column: Column) -> Column:
    """Return `la_levels` as lists of int16. Raise `ArrowInvalid` for malformed text."""
    cells = to_contiguous_array(column)
    if pa.types.is_large_list(cells.type):
        return cells
    batches = []
    for start in range(0, max(1, len(cells)), _PARSE_BATCH_SIZE):
        tokens = pc.ascii_split_whitespace(cells[start : start + _PARSE_BATCH_SIZE])
        levels = _convert_to_hundredths(to_float_array(tokens.values)).astype(np.int16)
        batches.append(pa.LargeListArray.from_arrays(tokens.offsets, levels, mask=tokens.is_null()))
    return pa.concat_arrays(batches)


def parse_level_counts(column: Column) -> tuple[IntArray, IntArray, IntArray]:
    """Return the row index, level and count of each entry of `la_counts`. Raise `ArrowInvalid` for malformed text."""
    lists = to_contiguous_array(column)
    if pa.types.is_large_list(lists.type):
        levels, counts = (field.to_numpy() for field in lists.flatten().flatten())
    else:
        lists = pc.ascii_split_whitespace(lists)
        entries = pc.extract_regex(lists.flatten(), r"^(?P<level>[-+]?(?:inf|[\d.]+)):(?P<count>\d{1,12})$")
        if entries.null_count:
            raise pa.ArrowInvalid("expected LEVEL:COUNT pairs")
        levels = _convert_to_hundredths(to_float_array(entries.field("level")))
        counts = to_float_array(entries.field("count")).astype(np.int64)
    return pc.list_parent_indices(lists).to_numpy(), levels, counts


@contextmanager
def translate_level_errors(table_name: str, column_name: str) -> Iterator[None]:
    """Convert an `ArrowInvalid` of the level parsers to an `AsctoolError` that names the table and the column."""
    try:
        yield
    except pa.ArrowInvalid as error:
        raise AsctoolError(
            f"{table_name}: column {column_name} is malformed ({error}); remove the column, or create the table again"
        ) from None


def _convert_to_hundredths(levels_db: FloatArray) -> IntArray:
    if np.abs(levels_db).max(initial=0) <= _MAX_LEVEL_DB:  # then there are no markers, whose conversion is slow
        return np.rint(100 * levels_db).astype(np.int64)
    if (np.abs(levels_db[levels_db != -np.inf]) > _MAX_LEVEL_DB).any():
        raise pa.ArrowInvalid(f"a level is not between -{_MAX_LEVEL_DB} and {_MAX_LEVEL_DB} dB")
    return np.nan_to_num(np.rint(100 * levels_db), nan=LISTED_BY_PREVIOUS_WINDOW, neginf=SILENCE_LEVEL).astype(np.int64)
