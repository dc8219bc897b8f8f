"""Reads each kind of table into `ReportRows`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from asctool.arrays import IntArray
from asctool.arrow_utils import (
    find_indices,
    get_column_or_nulls,
    list_unique_values,
    take_rows,
    to_bool_array,
    to_float_array,
)
from asctool.execution.executor import map_in_parallel
from asctool.execution.table_scan import concatenate_tables, read_table
from asctool.files.tables.columns import get_column_spec
from asctool.files.tables.levels import LEVEL_COLUMNS
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.reader import TableReader
from asctool.files.tables.schema import PROBABILITY_PREFIX, build_prediction_table, get_classes, get_probabilities
from asctool.files.tables.spill import SpilledTable, SpillFile
from asctool.postprocessing.aggregate.calibration import RowCalibration
from asctool.postprocessing.aggregate.clip_rows import pool_by_window
from asctool.postprocessing.aggregate.clock import Clock, read_row_zones
from asctool.postprocessing.aggregate.copies import merge_copies
from asctool.postprocessing.aggregate.file_groups import FileGroup, GroupedWindows
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.period_slices import select_distinct_periods
from asctool.postprocessing.aggregate.table_files import TableFiles, summarize_files
from asctool.postprocessing.aggregate.window_tables import WindowTable
from asctool.postprocessing.groups import group_rows
from asctool.reports.pages.rows import CALIBRATED_LAEQ_COLUMN, FILE_INDEX_COLUMN, ReportRows

_SHOWN_COLUMNS = (
    "file",
    "level",
    "start_s",
    "end_s",
    "label",
    "confidence",
    "similarity",
    "status",
    "audio_id",
    "channel",
    "tags",
)
"""A report uses only these columns of windows, segments and clips, apart from their levels and probabilities."""


def read_windows(windows: GroupedWindows, spill_file: SpillFile) -> ReportRows:
    """Return the rows of `windows` by file and time, without copies. A window's models and variants are averaged."""
    should_pool = any(map(_has_repeated_windows, windows.iter_groups()))
    read_group = partial(_read_group, windows.files.options, should_pool, spill_file)
    return ReportRows(list(map_in_parallel(read_group, windows.iter_groups())), windows.files, windows.source.classes)


def _has_repeated_windows(group: FileGroup) -> bool:
    key_names = ("file", "start_s")
    keys = group.read_columns(key_names.__contains__)
    return group_rows(keys, key_names)[0].count < len(keys)


def _read_group(
    options: AggregationOptions, should_pool: bool, spill_file: SpillFile, group: FileGroup
) -> SpilledTable:
    """Write the report's rows for `group` to `spill_file`. This runs in worker threads."""
    if should_pool:
        table = pool_by_window(options, group)
        if "level" in group.column_names:
            level = get_column_or_nulls(group.read_columns(("file", "level").__contains__), "level")[0]
            table = table.append_column("level", pa.repeat(level, len(table)))
    else:
        table = group.read_columns(lambda name: name not in LEVEL_COLUMNS)
    for name in set(_SHOWN_COLUMNS).intersection(group.column_names).difference(table.column_names):
        table = table.append_column(name, pa.nulls(len(table), get_column_spec(name).dtype))
    table = _add_derived_columns(table, group.classes)
    if group.originals:
        table, distinct_rows = merge_copies(table, group.originals)
        table = table.take(distinct_rows)
    file_index = group.find_file_indices(table["file"])
    order = np.lexsort((to_float_array(get_column_or_nulls(table, "start_s", pa.float64())), file_index))
    table = _add_internal_columns(table, file_index, options)
    prefixes = (PROBABILITY_PREFIX, FILE_INDEX_COLUMN, CALIBRATED_LAEQ_COLUMN)
    table = table.select([name for name in table.column_names if name in _SHOWN_COLUMNS or name.startswith(prefixes)])
    return spill_file.append(take_rows(table, order).combine_chunks())


def read_periods(source: WindowTable, options: AggregationOptions, spill_file: SpillFile) -> ReportRows:
    """Return the period rows of `source`, without those whose audio is in other periods."""
    table = source.read_all()
    if {"start_time", "start_s", "end_s"} <= set(source.column_names):
        classes = get_classes(table) or sorted(list_unique_values(table["label"]))
        periods = select_distinct_periods(PeriodTable(source.name, table), classes, options.timezone)[0]
        table = _convert_to_absolute_times(periods, options.timezone)
    return read_whole_table(_add_derived_columns(table, source.classes), source.classes, options, spill_file)


def read_matches(readers: Sequence[TableReader], options: AggregationOptions, spill_file: SpillFile) -> ReportRows:
    """Read the tables of `search` in their own order. The rows have no classes."""
    table = concatenate_tables(map(read_table, readers), readers[0].name)
    return read_whole_table(table.append_column("label", pa.nulls(len(table), pa.string())), [], options, spill_file)


def read_whole_table(
    table: pa.Table, classes: list[str], options: AggregationOptions, spill_file: SpillFile
) -> ReportRows:
    """Return all rows of `table` in their own order, as one batch."""
    files = TableFiles(summarize_files(table, to_bool_array(table["label"].is_null())), options)
    table = _add_internal_columns(table, find_indices(table["file"], files.names), options)
    return ReportRows([spill_file.append(table.combine_chunks())], files, classes)


def _add_derived_columns(table: pa.Table, classes: list[str]) -> pa.Table:
    """Add `label`, `confidence` and `status` to `table`, if it lacks them and has probabilities."""
    if not get_classes(table):
        return table
    return build_prediction_table(
        dict(zip(table.column_names, table.columns)), classes, get_probabilities(table, classes)
    )


def _add_internal_columns(table: pa.Table, file_index: IntArray, options: AggregationOptions) -> pa.Table:
    laeq_db = to_float_array(get_column_or_nulls(table, "laeq_db", pa.float64()))
    gain_db = RowCalibration.from_table(table, options.calibration_db).gain_db
    return table.append_column(FILE_INDEX_COLUMN, [file_index]).append_column(
        CALIBRATED_LAEQ_COLUMN, [laeq_db + gain_db]
    )


def _convert_to_absolute_times(periods: PeriodTable, timezone: str | None) -> pa.Table:
    """Convert `start_s` and `end_s` to seconds since 1970 in the rows that have a `start_time`.

    Each survey counts seconds from its own first period, and a table may contain several surveys of one site.
    """
    clocks = [
        Clock.from_period(periods.name, time, 0, zone) if time else None
        for time, zone in zip(periods.rows["start_time"].to_pylist(), read_row_zones(periods.rows, timezone))
    ]
    timestamps = np.array([clock.start_timestamp if clock else np.nan for clock in clocks])
    offsets_s = np.nan_to_num(timestamps - periods.read_numbers("start_s"))
    columns = dict(zip(periods.rows.column_names, periods.rows.columns))
    return pa.table(columns | {name: periods.read_numbers(name) + offsets_s for name in ("start_s", "end_s")})
