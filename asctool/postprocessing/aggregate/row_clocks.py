"""Reads the clocks of a table's rows from their columns, their file names and the user's options."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, get_column_or_nulls, to_float_array, to_string_array
from asctool.files.tables.columns import sort_columns
from asctool.postprocessing.aggregate.clock import Clock, read_row_zones


@dataclass(frozen=True)
class ClockReader:
    """The values of `--timezone` and `--time-pattern`."""

    timezone: str | None
    time_pattern: str | None

    def read_clocks(self, rows: pa.Table) -> list[Clock | None]:
        """Return the clock of each row's file, or None if it has no start time."""
        return [
            Clock.from_row(file, start_time, start_s, zone, self.time_pattern)
            for file, start_time, start_s, zone in zip(
                rows["file"].to_pylist(),
                get_column_or_nulls(rows, "start_time").to_pylist(),
                _read_start_seconds(rows),
                read_row_zones(rows, self.timezone),
            )
        ]

    def format_start_times(self, rows: pa.Table) -> Column:
        """Return the column `start_time` of `rows`, with the options applied."""
        if not self.timezone and not self.time_pattern:
            return rows["start_time"]
        times = zip(self.read_clocks(rows), _read_start_seconds(rows))
        return to_string_array([clock.format_time(start_s) if clock else None for clock, start_s in times])

    def build_timezone_column(self, start_times: Column) -> Column:
        """Return `timezone` for each row that has a value in `start_times`, and null for the others."""
        return pc.if_else(start_times.is_valid(), self.timezone, pa.scalar(None, pa.string()))

    def convert_time_zone(self, windows: pa.Table) -> pa.Table:
        """Return `windows` with `start_time` converted to `timezone`, which is also recorded in a column."""
        if not self.timezone or "start_time" not in windows.column_names:
            return windows
        columns = dict(zip(windows.column_names, windows.columns), start_time=self.format_start_times(windows))
        columns["timezone"] = self.build_timezone_column(columns["start_time"])
        return pa.table({name: columns[name] for name in sort_columns(columns)})


def _read_start_seconds(rows: pa.Table) -> list[float]:
    return list(np.nan_to_num(to_float_array(get_column_or_nulls(rows, "start_s", pa.float64()))).tolist())
