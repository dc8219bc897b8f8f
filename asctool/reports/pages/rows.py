"""A prediction table prepared for a report: one row per clip, window, segment or period, with its site and time."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    Column,
    find_indices,
    get_column_or_nulls,
    list_unique_values,
    to_bool_array,
    to_float_array,
    to_string_array,
)
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.spill import SpilledTable
from asctool.files.tables.tags import FILE_DURATION_COLUMN
from asctool.postprocessing.aggregate.sites import TimedFile
from asctool.postprocessing.aggregate.table_files import TableFiles
from asctool.reports.pages.excerpts import MAX_EXCERPT_S, AudioLocator, ExcerptRequest, read_row_tags

FILE_INDEX_COLUMN = "#file"
"""Internal column with each row's index into `ReportRows.files`."""
CALIBRATED_LAEQ_COLUMN = "#laeq_db"
"""Internal column with each row's A-weighted level, including `--calibration`."""


@dataclass(frozen=True)
class RowBatch:
    """Consecutive rows of a report. Its arrays have one value per row of `table`."""

    table: pa.Table
    first_row: int

    def read_numbers(self, name: str) -> FloatArray:
        """Return the numeric column `name`. Empty cells and missing columns are NaN."""
        return to_float_array(get_column_or_nulls(self.table, name, pa.float64()))

    def find_class_indices(self, classes: list[str]) -> IntArray:
        """Return each row's index into `classes`, or -1 if it is silent."""
        return find_indices(self.table["label"], to_string_array(classes))

    @property
    def row_indices(self) -> IntArray:
        return np.arange(self.first_row, self.first_row + len(self.table))

    @property
    def file_index(self) -> IntArray:
        """Each row's index into `ReportRows.files`."""
        return np.asarray(self.table[FILE_INDEX_COLUMN].to_numpy())

    @cached_property
    def start_s(self) -> FloatArray:
        """Each row's start time in its file, or 0 if it is unknown."""
        return np.nan_to_num(self.read_numbers("start_s"))

    @property
    def end_s(self) -> FloatArray:
        """Each row's end time in its file, or NaN if it is unknown."""
        return self.read_numbers("end_s")

    @property
    def laeq_db(self) -> FloatArray:
        """Each row's A-weighted level, including `--calibration`, or NaN if it has none."""
        return self.read_numbers(CALIBRATED_LAEQ_COLUMN)

    @cached_property
    def is_uncertain(self) -> BoolArray:
        return to_bool_array(pc.equal(get_column_or_nulls(self.table, "status"), "uncertain"))


class ReportRows:
    """The rows of a report. They stay in a temporary file, apart from a few bytes per row."""

    def __init__(self, batches: list[SpilledTable], files: TableFiles, table_classes: list[str]) -> None:
        """`batches` have the same columns, including the internal ones. All rows of a file are in one batch."""
        self._batches = batches
        self._offsets = [0, *accumulate(batch.row_count for batch in batches)]
        self._files = files
        self._column_names = batches[0].read().column_names
        self._rows_by_index: dict[int, RowBatch] = {}
        labels = (label for batch in self.iter_batches() for label in list_unique_values(batch.table["label"]))
        self.classes = sorted({*table_classes, *labels})

    def __len__(self) -> int:
        return self._offsets[-1]

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield all rows in order."""
        return (RowBatch(batch.read(), offset) for batch, offset in zip(self._batches, self._offsets))

    def read_all(self) -> RowBatch:
        """Return all rows as one batch."""
        return RowBatch(pa.concat_tables(batch.table for batch in self.iter_batches()), 0)

    def read_row(self, row: int) -> RowBatch:
        """Return a batch that has only the row with index `row`."""
        if row not in self._rows_by_index:
            index = bisect_right(self._offsets, row) - 1
            self._rows_by_index[row] = RowBatch(self._batches[index].read().take([row - self._offsets[index]]), row)
        return self._rows_by_index[row]

    def collect(self, compute: Callable[[RowBatch], NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        """Return the concatenated results of `compute`, which returns one value per row of a batch."""
        values = np.empty(len(self), dtype)
        for batch in self.iter_batches():
            values[batch.first_row :][: len(batch.table)] = compute(batch)
        return values

    @property
    def index_type(self) -> DTypeLike:
        """The smallest signed integer type for the indices of the rows."""
        return np.min_scalar_type(-len(self) - 1)

    @cached_property
    def class_index(self) -> IntArray:
        """Each row's index into `classes`, or -1 if it is silent."""
        dtype = np.min_scalar_type(-len(self.classes) - 1)
        return self.collect(lambda batch: batch.find_class_indices(self.classes), dtype)

    @cached_property
    def is_uncertain(self) -> BoolArray:
        return self.collect(lambda batch: batch.is_uncertain, bool)

    @property
    def has_periods(self) -> bool:
        return PeriodTable.matches(self._column_names)

    @property
    def is_tag_timeline(self) -> bool:
        """Whether the rows are the segments of tags, which can overlap and do not cover the recorded time."""
        return FILE_DURATION_COLUMN in self._column_names

    @cached_property
    def has_segments(self) -> bool:
        """Whether the rows are windows or segments, rather than whole clips."""
        return self.has_durations and any(
            to_bool_array(pc.not_equal(batch.table["level"], "clip")).any()
            if "level" in self._column_names
            else batch.start_s.any()
            for batch in self.iter_batches()
        )

    @cached_property
    def has_durations(self) -> bool:
        return "start_s" in self._column_names and all(
            (batch.start_s < batch.end_s).all() for batch in self.iter_batches()
        )

    @property
    def files(self) -> list[TimedFile]:
        """The distinct files, sorted by name."""
        return self._files.timed_files

    @property
    def sites(self) -> Column:
        """The site of each of `files`. In a survey, the `file` column already contains the site."""
        return self._files.names if self.has_periods and not self._files.options.site else self._files.sites

    @cached_property
    def audio_ids(self) -> list[str | None]:
        """The `audio_id` of each of `files`, if the table has it."""
        return list(self._files.summary["audio_id"].to_pylist())

    @cached_property
    def audio_names(self) -> list[str]:
        """A string that identifies the audio of each of `files`: its `audio_id`, or else its name."""
        return [audio_id or file.name for audio_id, file in zip(self.audio_ids, self.files)]

    def get_file(self, row: int) -> TimedFile:
        """Return the file of the row with index `row`."""
        return self.files[int(self.read_row(row).file_index[0])]

    def build_excerpt_request(self, row: int, locator: AudioLocator, max_s: float = MAX_EXCERPT_S) -> ExcerptRequest:
        """Request all of `row`, or its middle if it is longer than `max_s`."""
        values = self.read_row(row)
        start_s, end_s = float(values.start_s[0]), float(values.end_s[0])
        if not start_s < end_s:
            end_s = start_s + MAX_EXCERPT_S
        margin_s = max(0, end_s - start_s - max_s) / 2
        source = locator.build_source(values.table, 0)
        return ExcerptRequest(source, start_s + margin_s, end_s - margin_s, read_row_tags(values.table, 0))

    def format_time(self, row: int) -> str:
        """Format the local time at the start of `row`. Return "" if it is unknown."""
        if not (clock := self.get_file(row).clock):
            return ""
        return clock.format_time(self.read_row(row).start_s[0])[:19].replace("T", " ")


def interleave_round_robin(rows: IntArray, group_ids: IntArray) -> IntArray:
    """Interleave `rows` round-robin: the first row of every group, then the second row of every group, and so on."""
    order = np.argsort(group_ids, kind="stable")
    rank_in_group = np.arange(len(rows)) - np.searchsorted(group_ids[order], group_ids[order])
    return rows[order[np.argsort(rank_in_group, kind="stable")]]
