"""The labels of a data set."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import Column, find_indices, get_column_or_nulls
from asctool.datasets.labels.folds import Fold
from asctool.datasets.labels.matching import ClipList, match_clips
from asctool.datasets.labels.spans import Spans
from asctool.datasets.labels.table import AUDIO_ID_COLUMN
from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.tables.row_errors import MAX_REPORTED_ROWS, describe_rows

REVIEW_COLUMN = "review"
"""Marks the segments that a report saved. They override earlier labels only within their own time intervals."""
_END_TOLERANCE_S = 1.0  # annotators round a file's duration up to a whole second


@dataclass(frozen=True)
class Labels:
    """The labelled clips of a data set, with their classes, recordings and folds."""

    origin: str
    """The label file or directory, for messages."""
    clips: pa.Table
    """One row per clip, with `file`, `recording` and the other columns of the label file."""
    classes: list[str]
    spans: Spans
    span_rows: pa.Table
    """The `ROW_NUMBER_COLUMN` and `ORIGIN_COLUMN` of each span, for messages."""
    grouping: str
    """A description of the source of the `recording` column, for messages."""
    folds: dict[int, Fold] = field(default_factory=dict)
    has_recording_ids: bool = False
    """False if no recording IDs were found, in which case each clip counts as a separate recording."""
    matched_names: Column = None
    """If label files were merged: the name of the input clip that each clip was matched with, or null."""

    @property
    def has_segments(self) -> bool:
        """Whether any label applies to a time interval instead of a whole clip."""
        return bool(np.isfinite(self.spans.end_s).any())

    def find_clips(self, names: Column, audio_ids: Column = None, paths: Column = None) -> IntArray:
        """Return the clip index of each of the distinct file `names`, or -1. See `ClipList` for the other columns."""
        clips = ClipList.from_columns(names, audio_ids, paths)
        labeled_clips = ClipList.from_columns(
            get_column_or_nulls(self.clips, "file"), get_column_or_nulls(self.clips, AUDIO_ID_COLUMN)
        )
        if self.matched_names is None or not ((matches := find_indices(names, self.matched_names)) >= 0).any():
            return match_clips(clips, labeled_clips, self.origin)
        if len(indices := np.flatnonzero(matches < 0)) and len(
            rows := np.setdiff1d(np.arange(len(self.clips)), matches)
        ):
            matches[indices] = np.append(rows, -1)[
                match_clips(clips[indices], labeled_clips[rows], self.origin, by_stem=False)
            ]
        return matches

    def format_clip_names(self, clip_indices: IntArray) -> str:
        """Return the file names of the first few `clip_indices`, for a message."""
        return format_truncated_list(self.clips["file"][int(index)] for index in clip_indices)

    def describe_overruns(self, durations_s: FloatArray, limit_name: str = "its file") -> str | None:
        """Describe the segments that end after their clips, if any. `durations_s` is per clip, and NaN if unknown."""
        ends_s = self.spans.end_s
        limits_s = durations_s[self.spans.clip]
        if not (is_overrun := np.isfinite(ends_s) & (ends_s > limits_s + _END_TOLERANCE_S)).any():
            return None
        details = {
            span: f"{self.clips['file'][int(self.spans.clip[span])]}: {ends_s[span]:g} s of {limits_s[span]:g} s"
            for span in np.flatnonzero(is_overrun)[: MAX_REPORTED_ROWS + 1].tolist()
        }
        return describe_rows(self.span_rows, is_overrun, f"the segment extends past the end of {limit_name}", details)

    def validate_segment_ends(self, durations_s: FloatArray) -> None:
        """Raise an error if a segment ends after its clip. `durations_s` is per clip, and NaN if unknown."""
        if cause := self.describe_overruns(durations_s):
            raise AsctoolError(f"{cause}; use seconds from the start of each file, and end each segment within it")

    def clip_to_durations(self, durations_s: FloatArray) -> Self:
        """Return a copy in which whole-clip labels, and segments that overrun by up to 1 s, end with their clips."""
        spans = self.spans
        limits_s = durations_s[spans.clip]
        is_clipped = (spans.end_s > limits_s) & (np.isinf(spans.end_s) | (spans.end_s <= limits_s + _END_TOLERANCE_S))
        return replace(
            self, spans=replace(spans, end_s=np.where(is_clipped, np.maximum(limits_s, spans.start_s), spans.end_s))
        )
