"""Selects periods from overlapping surveys, such that they contain each time range of each audio file exactly once.

A period has only totals, from which no file can be subtracted. It is therefore either retained or omitted as a whole.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import combine_codes, factorize_column, get_column_or_nulls, to_bool_array
from asctool.errors import AsctoolError
from asctool.files.tables.periods import PeriodTable
from asctool.postprocessing.aggregate.clock import Clock
from asctool.postprocessing.aggregate.sources import SILENT_SUFFIX, TOLERANCE_S, UNKNOWN_ID, Sources
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.intervals import cluster_intervals

_VALUE_TOLERANCE = 1e-5  # in seconds or dB
_REMEDY = "aggregate their tables of windows together, or remove one of the two rows"


class _Range(NamedTuple):
    """A time range of audio in the period `row`."""

    start_s: float
    end_s: float
    row: int
    is_silent: bool = False
    is_unknown: bool = False


def compute_period_starts(periods: PeriodTable, clocks: list[Clock | None]) -> FloatArray:
    """Return the start of each period in seconds since 1970 or, if it has no clock, from the start of its file."""
    offsets_s: FloatArray = np.array([clock.start_timestamp if clock else 0 for clock in clocks], float)
    return periods.read_numbers("start_s") + offsets_s


def find_distinct_periods(periods: PeriodTable, clocks: list[Clock | None], classes: list[str]) -> IntArray:
    """Return the indices of the `periods` to count. Raise `AsctoolError` if no selection is known to be exact."""
    selection = _Selection(periods, clocks, classes)
    selection.omit_identical_periods()
    selection.omit_covered_periods()
    selection.reject_unidentified_overlaps()
    return np.flatnonzero(selection.is_retained)


class _Selection:
    """The state of `find_distinct_periods`. Periods of different folds or models are independent of each other."""

    def __init__(self, periods: PeriodTable, clocks: list[Clock | None], classes: list[str]) -> None:
        self._periods = periods
        self._start_s = compute_period_starts(periods, clocks)
        self._end_s = self._start_s + periods.read_numbers("end_s") - periods.read_numbers("start_s")
        self._sources = Sources.read(periods, self._start_s)
        self._model_ids = group_rows(periods.rows, ("fold", "model"))[0].ids
        self._site_ids = group_rows(periods.rows, ("fold", "model", "file"))[0].ids
        self._channels = periods.read_numbers("channel")
        self._recorded_s = periods.recorded_s
        levels_db = [periods.read_numbers(name) for name in ("level_db", "laeq_db")]
        self._values = np.nan_to_num(np.column_stack([periods.read_seconds(classes), *levels_db]))
        self._time_clusters = cluster_intervals(self._site_ids, self._start_s, self._end_s, TOLERANCE_S).ids
        self.is_retained: BoolArray = np.ones(len(periods.rows), bool)

    def _has_same_values(self, rows: IntArray | int, other_rows: IntArray | int) -> BoolArray:
        return np.asarray(np.abs(self._values[rows] - self._values[other_rows]).max(axis=-1) < _VALUE_TOLERANCE)

    def _build_error(self, row: int, other_row: int, cause: str, remedy: str = _REMEDY) -> AsctoolError:
        table = self._periods.rows
        descriptions = dict.fromkeys(
            f"{table['file'][index]} at "
            + (get_column_or_nulls(table, "start_time")[index].as_py() or f"{self._start_s[index]:g} s")
            for index in (int(other_row), int(row))
        )
        return AsctoolError(f"{self._periods.name}: two periods ({', '.join(descriptions)}) {cause}; {remedy}")

    def omit_identical_periods(self) -> None:
        """Omit each period that has the same site, time, sources and values as an earlier row."""
        times = (factorize_column(pa.array(times_s.round(3)))[0] for times_s in (self._start_s, self._end_s))
        cells = factorize_column(get_column_or_nulls(self._periods.rows, "sources"))[0]
        codes, first_rows = combine_codes(self._site_ids, *times, cells)
        rows = np.arange(len(codes))
        self.is_retained &= (first_rows[codes] == rows) | ~self._has_same_values(rows, first_rows[codes])

    def omit_covered_periods(self) -> None:
        """Omit each period whose audio is entirely in longer periods. Raise if only a part of it is."""
        sources = self._sources.move_to_rows(np.where(self.is_retained, np.arange(len(self.is_retained)), -1))
        id_codes = factorize_column(pc.utf8_rtrim(sources.ids, SILENT_SUFFIX))[0]
        is_unknown = to_bool_array(pc.equal(sources.ids, UNKNOWN_ID))
        id_codes[is_unknown] = len(id_codes) + np.arange(is_unknown.sum())
        audio_ids = id_codes * len(self._model_ids) + self._model_ids[sources.row_index]
        clusters = cluster_intervals(audio_ids, sources.start_s, sources.end_s, TOLERANCE_S).ids
        is_silent = to_bool_array(pc.ends_with(sources.ids, SILENT_SUFFIX))
        shared_rows = sources.row_index[np.bincount(clusters)[clusters] > 1]
        ranges_by_row = defaultdict(list)
        for index in np.flatnonzero(np.isin(sources.row_index, shared_rows)).tolist():
            row = int(sources.row_index[index])
            time_range = _Range(sources.start_s[index], sources.end_s[index], row, is_silent[index])
            ranges_by_row[row].append((clusters[index], time_range))

        site_sizes = np.bincount(self._site_ids)[self._site_ids]
        retained_ranges: dict[int, list[_Range]] = defaultdict(list)
        for row in sorted(ranges_by_row, key=lambda row: (-self._recorded_s[row], -site_sizes[row], row)):
            if self._is_covered(row, [(item, retained_ranges[cluster]) for cluster, item in ranges_by_row[row]]):
                self.is_retained[row] = False
            else:
                for cluster, time_range in ranges_by_row[row]:
                    retained_ranges[cluster].append(time_range)

    def _is_covered(self, row: int, ranges: list[tuple[_Range, list[_Range]]]) -> bool:
        """Return whether the period `row` is redundant. `ranges` pairs its ranges with retained ones of their audio."""
        other_rows = set()
        is_covered = True
        for time_range, retained_ranges in ranges:
            uncovered_s = time_range.end_s - time_range.start_s
            for other in retained_ranges:
                overlap_s = min(time_range.end_s, other.end_s) - max(time_range.start_s, other.start_s)
                is_same_site = self._site_ids[row] == self._site_ids[other.row]
                if overlap_s > TOLERANCE_S and (is_same_site or not (time_range.is_silent and other.is_silent)):
                    other_rows.add(other.row)
                    uncovered_s -= overlap_s
            is_covered &= uncovered_s <= TOLERANCE_S
        for other_row in other_rows:
            if not is_covered:
                raise self._build_error(row, other_row, "share a part of their audio, which cannot be subtracted")
            is_same_audio = len(other_rows) == 1 and self._recorded_s[other_row] - self._recorded_s[row] <= TOLERANCE_S
            has_other_channel = abs(self._channels[row] - self._channels[other_row]) > 0  # false if either is unknown
            if has_other_channel or (is_same_audio and not self._has_same_values(row, other_row)):
                raise self._build_error(row, other_row, "have different results for the same audio", "pass only one")
        return bool(other_rows)

    def reject_unidentified_overlaps(self) -> None:
        """Raise if audio without an ID is simultaneous with audio of another retained period of its site."""
        period_counts = np.bincount(self._time_clusters, self.is_retained)[self._time_clusters]
        is_checked = self.is_retained & (period_counts > 1)
        sources = self._sources.move_to_rows(np.where(is_checked, np.arange(len(is_checked)), -1))
        ranges = [
            _Range(start_s, end_s, row, is_unknown=source_id == UNKNOWN_ID)
            for row, source_id, start_s, end_s in zip(
                sources.row_index, sources.ids.to_pylist(), sources.start_s, sources.end_s
            )
        ]
        ranges += [
            _Range(self._start_s[row], self._end_s[row], row, is_unknown=True)
            for row in np.setdiff1d(np.flatnonzero(is_checked), sources.row_index).tolist()
        ]
        open_ranges: list[_Range] = []
        for current in sorted(ranges, key=lambda item: (self._site_ids[item.row], item.start_s)):
            open_ranges = [
                other
                for other in open_ranges
                if self._site_ids[other.row] == self._site_ids[current.row]
                and other.end_s > current.start_s + TOLERANCE_S
            ]
            for other in open_ranges:
                if other.row != current.row and (other.is_unknown or current.is_unknown):
                    cause = "overlap, and do not record whether they share audio"
                    raise self._build_error(current.row, other.row, cause)
            open_ranges.append(current)
