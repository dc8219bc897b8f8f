"""Converts a survey's periods back to slices, so that longer periods equal those computed from the windows."""

from datetime import datetime, timedelta, tzinfo

import numpy as np
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import get_column_or_nulls, take_rows, to_bool_array
from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.row_errors import reject_rows
from asctool.files.tables.schema import DROPPED_CLASS, SECONDS_PREFIX, is_silent
from asctool.postprocessing.aggregate.calibration import RowCalibration, reject_mixed_calibration
from asctool.postprocessing.aggregate.clock import Clock, compute_period_edges, parse_time_zone, read_row_zones
from asctool.postprocessing.aggregate.distinct_periods import compute_period_starts, find_distinct_periods
from asctool.postprocessing.aggregate.slices import SILENT, UNCERTAIN, SlicedFiles, Slices, SortKeys, concatenate_edges
from asctool.postprocessing.aggregate.sources import TOLERANCE_S, Sources
from asctool.postprocessing.carried_columns import CarriedColumns, list_carried_columns
from asctool.postprocessing.probabilities import get_probabilities_or_one_hot
from asctool.postprocessing.sound_levels import LevelCounts, convert_db_to_power


def select_distinct_periods(
    periods: PeriodTable, classes: list[str], timezone: str | None
) -> tuple[PeriodTable, list[Clock | None]]:
    """Validate `periods`, and omit those whose audio is in other periods. Also return each remaining period's clock."""
    _validate_periods(periods, classes)
    clocks = [
        Clock.from_period(site, start_time, start_s, zone) if start_time else None
        for site, start_time, start_s, zone in zip(
            periods.rows["file"].to_pylist(),
            get_column_or_nulls(periods.rows, "start_time").to_pylist(),
            periods.read_numbers("start_s").tolist(),
            read_row_zones(periods.rows, timezone),
        )
    ]
    periods = _clear_shifted_sources(periods, parse_time_zone(timezone))
    rows = find_distinct_periods(periods, clocks, classes)
    return PeriodTable(periods.name, take_rows(periods.rows, rows)), [clocks[row] for row in rows.tolist()]


def _clear_shifted_sources(periods: PeriodTable, zone: tzinfo | None) -> PeriodTable:
    """Clear `sources` in each period that has no zone, and within which the UTC offset of `zone` changes."""
    table = periods.rows
    if not zone or not {"sources", "start_time"} <= set(table.column_names):
        return periods
    durations_s = periods.read_numbers("end_s") - periods.read_numbers("start_s") - TOLERANCE_S
    is_shifted = [
        bool(start and not start.tzinfo and zone.utcoffset(start) != zone.utcoffset(start + timedelta(0, duration_s)))
        for start, duration_s in zip(
            (time and datetime.fromisoformat(time) for time in table["start_time"].to_pylist()), durations_s.tolist()
        )
    ]
    sources = pc.if_else(is_shifted, None, table["sources"])
    return PeriodTable(periods.name, table.set_column(table.column_names.index("sources"), "sources", sources))


def split_periods(
    periods: PeriodTable, clocks: list[Clock | None], classes: list[str], every_s: float, calibration_db: float
) -> tuple[SlicedFiles, SortKeys]:
    """Convert each period to a file that has one slice per class, one for uncertain time and one for silent time.

    Also return the edges of the period of length `every_s` that contains each of the `periods`. `calibration_db` is
    added to the levels that have no calibration.
    """
    table = periods.rows
    calibration = RowCalibration.from_table(table, calibration_db)
    reject_mixed_calibration(periods.name, table["file"], calibration.is_calibrated, calibration.is_uncalibrated)
    seconds = periods.read_seconds(classes)
    edges = _find_enclosing_periods(periods, clocks, every_s)
    period_index, column_index = np.nonzero(seconds)
    labels = np.append(np.arange(len(classes)), [UNCERTAIN, SILENT])[column_index]
    end_s = periods.read_numbers("start_s")[period_index] + np.cumsum(seconds, axis=1)[period_index, column_index]
    probabilities = get_probabilities_or_one_hot(table, classes)
    power, a_power = (
        convert_db_to_power(periods.read_numbers(name) + calibration.gain_db, is_silent(probabilities))
        for name in ("level_db", "laeq_db")
    )
    slices = Slices(
        file_index=period_index,
        start_s=end_s - seconds[period_index, column_index],
        end_s=end_s,
        probabilities=probabilities[period_index] * np.where(labels == SILENT, np.nan, 1)[:, None],
        power=power[period_index],
        a_power=a_power[period_index],
        carried=CarriedColumns.from_table(table, list_carried_columns(table.column_names)).take(period_index),
    )
    slices.carried.mask_silent_rows(labels == SILENT)
    slices.carried.arrays["calibration_db"] = calibration.calibration_db[period_index]
    level_counts = LevelCounts(*periods.read_level_counts()).apply_gain(calibration.gain_db)
    lacks_levels, lacks_sources = (
        to_bool_array(get_column_or_nulls(table, name).is_null())[period_index] for name in ("la_counts", "sources")
    )

    def group_periods(slice_groups: IntArray) -> IntArray:
        period_groups = np.full(len(table), -1)
        period_groups[period_index] = slice_groups
        return period_groups

    def count_levels(slice_groups: IntArray) -> LevelCounts:
        return level_counts.merge_groups(group_periods(slice_groups))

    def list_sources(slice_groups: IntArray) -> Sources:
        is_complete = np.bincount(slice_groups, lacks_sources)[slice_groups] == 0
        sources = Sources.read(periods, compute_period_starts(periods, clocks))
        return sources.move_to_rows(group_periods(np.where(is_complete, slice_groups, -1)))

    return SlicedFiles(clocks, slices, labels, count_levels, lacks_levels, list_sources), edges


def _validate_periods(periods: PeriodTable, classes: list[str]) -> None:
    """Reject missing columns, and empty periods. `uncertain_s` is optional: release 0.1.0 lacks it."""
    table = periods.rows
    seconds_columns = [SECONDS_PREFIX + name for name in classes if name != DROPPED_CLASS]
    required_columns = {*seconds_columns, "silent_s", "start_s", "end_s"}
    if missing_columns := sorted(required_columns - set(table.column_names)):
        raise AsctoolError(
            f"{periods.name}: contains periods without {format_truncated_list(missing_columns)}; "
            "pass the output of `predict --windows`"
        )
    is_empty = ~(periods.read_numbers("start_s") < periods.read_numbers("end_s"))
    reject_rows(table, is_empty, "a period has no duration", "write a start_s and a later end_s", origin=periods.name)


def _find_enclosing_periods(periods: PeriodTable, clocks: list[Clock | None], every_s: float) -> SortKeys:
    """Return the edges of the period of length `every_s` that contains each of `periods`."""
    starts_s = periods.read_numbers("start_s")
    edges = concatenate_edges(
        [compute_period_edges(clock, start_s, start_s, every_s)[:2] for clock, start_s in zip(clocks, starts_s)]
    )
    reject_rows(
        periods.rows,
        periods.read_numbers("end_s") > edges.imag[1::2] + TOLERANCE_S,
        f"the period does not fit into one of {every_s:g} s",
        "pass a multiple of its length to --every, or pass the output of `predict --windows`",
        origin=periods.name,
    )
    return edges
