"""The column `sources` of a survey, which lists the audio in each period, so that none is counted twice.

A cell contains items such as `x3fa2c9d1@0-600`: the start of an `audio_id`, and seconds from the period's start.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    Column,
    factorize_sorted,
    get_column_or_nulls,
    to_bool_array,
    to_float_array,
    to_string_array,
)
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.row_errors import reject_rows
from asctool.postprocessing.intervals import cluster_intervals

UNKNOWN_ID = "?"
SILENT_SUFFIX = "*"
"""Follows the ID of a silent file, which other recorders can also have written."""
TOLERANCE_S = 0.002  # clock times are rounded to 1 ms
_ID_LENGTH = 9  # IDs are compared only between simultaneous files, so 32 bits are sufficient
_MAX_CELL_LENGTH = 32000  # a spreadsheet truncates a cell at 32,767 characters
_ITEM_PATTERN = r"^(?P<id>[^@]+)@(?P<start>\d+(?:\.\d+)?)-(?P<end>\d+(?:\.\d+)?)$"


def build_source_ids(audio_ids: Column, silent_mask: BoolArray) -> Column:
    """Return the ID that `sources` lists for each file, from its `audio_id` and whether it is entirely silent."""
    short_ids = pc.utf8_slice_codeunits(pc.replace_substring_regex(audio_ids, r"\W", "_"), 0, _ID_LENGTH)
    return pc.binary_join_element_wise(short_ids, pc.if_else(silent_mask, SILENT_SUFFIX, ""), "").fill_null(UNKNOWN_ID)


@dataclass(frozen=True)
class Sources:
    """Time ranges of audio files, as parallel arrays."""

    row_index: IntArray
    """The row that contains the range."""
    ids: Column
    start_s: FloatArray
    """Seconds since 1970, if the row has a clock."""
    end_s: FloatArray

    @classmethod
    def read(cls, periods: PeriodTable, period_starts_s: FloatArray) -> Self:
        """Parse the column `sources` of `periods`, which start at the times `period_starts_s`."""
        lists = pc.ascii_split_whitespace(get_column_or_nulls(periods.rows, "sources"))
        row_index = pc.list_parent_indices(lists).to_numpy()
        items = pc.extract_regex(lists.flatten(), _ITEM_PATTERN)
        is_malformed = np.bincount(row_index, to_bool_array(items.is_null()), len(lists)) > 0
        reject_rows(periods.rows, is_malformed, "sources is malformed", "leave it empty", origin=periods.name)
        start_s, end_s = (period_starts_s[row_index] + to_float_array(items.field(name)) for name in ("start", "end"))
        return cls(row_index, items.field("id"), start_s, end_s)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the ranges of `batches`."""
        return cls(
            np.concatenate([batch.row_index for batch in batches]),
            pa.concat_arrays([batch.ids for batch in batches]),
            np.concatenate([batch.start_s for batch in batches]),
            np.concatenate([batch.end_s for batch in batches]),
        )

    def move_to_rows(self, new_rows: IntArray) -> Self:
        """Assign the ranges to other rows. `new_rows` maps each row to its new one, or to -1 to drop its ranges."""
        indices = np.flatnonzero(new_rows[self.row_index] >= 0)
        row_index = new_rows[self.row_index[indices]]
        return type(self)(row_index, self.ids.take(indices), self.start_s[indices], self.end_s[indices])

    def format(self, period_starts_s: FloatArray) -> Column:
        """Return the column `sources` for periods that start at `period_starts_s`. It is null without any range."""
        id_codes, unique_ids = factorize_sorted(self.ids)
        ranges = cluster_intervals(self.row_index * len(unique_ids) + id_codes, self.start_s, self.end_s, -TOLERANCE_S)
        rows, id_codes = (ranges.reduce_min(values.astype(float)).astype(int) for values in (self.row_index, id_codes))
        start_s = (ranges.reduce_min(self.start_s) - period_starts_s[rows]).clip(0)
        end_s = ranges.reduce_max(self.end_s) - period_starts_s[rows]
        order = np.lexsort((start_s, rows))
        items = _format_items(unique_ids.take(id_codes), start_s, end_s).take(order)
        offsets = np.searchsorted(rows, np.arange(len(period_starts_s) + 1))
        cells = pc.binary_join(pa.ListArray.from_arrays(offsets, items, mask=pa.array(np.diff(offsets) == 0)), " ")
        texts = cells.to_pylist()
        for row in np.flatnonzero(to_bool_array(pc.greater(pc.binary_length(cells), _MAX_CELL_LENGTH))):
            # The ranges that do not fit become one range of unknown audio.
            text = texts[row][:_MAX_CELL_LENGTH].rpartition(" ")[0]
            omitted = order[offsets[row] + text.count(" ") + 1 : offsets[row + 1]]
            texts[row] = f"{text} {UNKNOWN_ID}@{start_s[omitted].min():.3f}-{end_s[omitted].max():.3f}"
        return to_string_array(texts)


def _format_items(ids: Column, start_s: FloatArray, end_s: FloatArray) -> Column:
    starts, ends = (pa.array(times_s.round(3) + 0.0).cast(pa.string()) for times_s in (start_s, end_s))
    return pc.binary_join_element_wise(ids, "@", starts, "-", ends, "")
