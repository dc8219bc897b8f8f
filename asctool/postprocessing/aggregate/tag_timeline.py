"""Merges slices into the segments in which a tag is present. Segments of different tags can overlap."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from asctool.arrays import IntArray
from asctool.files.tables.columns import Reducer, select_columns, sort_columns
from asctool.files.tables.tags import FILE_DURATION_COLUMN, TAG_PREFIX
from asctool.postprocessing.aggregate.slices import SlicedFiles, Slices, TimedRows
from asctool.postprocessing.aggregate.table_tags import compute_presence
from asctool.postprocessing.aggregate.timeline import build_segment_rows
from asctool.postprocessing.groups import Groups

_TIME_TOLERANCE_S = 1e-6  # the times of slices are rounded to this precision


def build_tag_timeline(files: SlicedFiles, tags: Sequence[str], smooth_s: float) -> TimedRows:
    """Return one row per segment, labelled with an index into `tags`. Pauses shorter than `smooth_s` are bridged."""
    slices = files.slices
    segments, states = _sort_segments([_merge_present_slices(slices, tag, smooth_s) for tag in tags], tags)
    rows = build_segment_rows(segments, states, files.clocks)
    file_ends_s = Groups(slices.file_index, len(files.clocks)).reduce_max(slices.end_s)
    rows.columns[FILE_DURATION_COLUMN] = file_ends_s[segments.file_index]
    return rows


def build_tag_segment_table(columns: Mapping[str, Any]) -> pa.Table:
    """Return the table of the segments' `columns`, without those that describe the uncertainty of a scene."""
    row_count = len(columns["label"])
    columns = {FILE_DURATION_COLUMN: pa.nulls(row_count, pa.float64()), **columns, "status": pa.repeat("ok", row_count)}
    scene_columns = select_columns(columns, Reducer.NON_SILENT_MEAN)
    return pa.table({name: columns[name] for name in sort_columns(columns) if name not in scene_columns})


class LiveTagDecoder:
    """The `SegmentDecoder` of `tags`. A segment is complete when its tag has been absent for `smooth_s` seconds."""

    def __init__(self, tags: Sequence[str], smooth_s: float) -> None:
        self._tags = tags
        self._smooth_s = smooth_s
        self._pending: dict[str, list[Slices]] = {tag: [] for tag in tags}
        """By tag: its incomplete segment, if any, merged into one row, and the slices after it."""

    def append(self, slices: Slices) -> None:
        """Add `slices`, which no later stretch changes."""
        for pending in self._pending.values():
            pending.append(slices)

    def decode(self, lookahead: Slices) -> Iterator[tuple[Slices, IntArray]]:
        """Yield the segments that are now complete, if any. `lookahead` follows the appended slices."""
        completed = [self._pop_completed(tag, lookahead) for tag in self._tags]
        if any(completed):
            yield _sort_segments(completed, self._tags)

    def finish(self, last_slices: Slices | None) -> Iterator[tuple[Slices, IntArray]]:
        """Yield all remaining segments. `last_slices` follows the appended slices, or is None for an empty stream."""
        if last_slices:
            remaining = [
                _merge_present_slices(Slices.concatenate([*pending, last_slices]), tag, self._smooth_s)
                for tag, pending in self._pending.items()
            ]
            yield _sort_segments(remaining, self._tags)

    def _pop_completed(self, tag: str, lookahead: Slices) -> Slices:
        slices = Slices.concatenate([*self._pending[tag], lookahead[:0]])
        segments = _merge_present_slices(slices, tag, self._smooth_s)
        self._pending[tag] = []
        if segments and lookahead.start_s[0] - segments.end_s[-1] < self._smooth_s + _TIME_TOLERANCE_S:
            self._pending[tag] = [segments[-1:], slices[np.flatnonzero(slices.start_s >= segments.end_s[-1])]]
            return segments[:-1]
        return segments


def _merge_present_slices(slices: Slices, tag: str, smooth_s: float) -> Slices:
    """Return the segments of `tag`. They include pauses shorter than `smooth_s`, but no time without slices."""
    present_rows = np.flatnonzero(compute_presence(slices, tag) == 1)
    if not len(present_rows):
        return slices[:0]
    is_gap = (np.diff(slices.file_index) != 0) | (slices.start_s[1:] > slices.end_s[:-1])
    gap_counts = np.cumsum(np.append(False, is_gap))[present_rows]
    pause_s = slices.start_s[present_rows[1:]] - slices.end_s[present_rows[:-1]]
    is_break = (np.diff(gap_counts) > 0) | ((pause_s > 0) & (pause_s > smooth_s - _TIME_TOLERANCE_S))
    first_rows = present_rows[np.append(True, is_break)]
    last_rows = present_rows[np.append(is_break, True)]
    rows = np.arange(first_rows[0], last_rows[-1] + 1)
    segment_ids = np.searchsorted(first_rows, rows, "right") - 1
    segment_mask = rows <= last_rows[segment_ids]
    return slices[rows[segment_mask]].merge(Groups(segment_ids[segment_mask], len(first_rows)))


def _sort_segments(segments_by_tag: list[Slices], tags: Sequence[str]) -> tuple[Slices, IntArray]:
    """Return the segments by file and start, with the scores of `tags` as `probabilities`, and their tag indices."""
    segments = Slices.concatenate(segments_by_tag)
    tag_indices = np.repeat(np.arange(len(tags)), list(map(len, segments_by_tag)))
    unknown_scores = np.full(len(segments), np.nan)
    scores = np.column_stack([segments.carried.arrays.get(TAG_PREFIX + tag, unknown_scores) for tag in tags])
    order = np.lexsort([segments.start_s, segments.file_index])
    return replace(segments, probabilities=scores)[order], tag_indices[order, None]
