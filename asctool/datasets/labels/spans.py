"""The labelled time intervals of clips."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import to_float_array
from asctool.files.tables.row_errors import reject_rows

_MAX_OVERLAP_S = 0.5  # segments of different classes may overlap this long, because manual annotation is imprecise


@dataclass(frozen=True)
class Spans:
    """Parallel arrays with one element per labelled interval, sorted by clip index and start time.

    A span is either a segment, or a whole clip with an infinite `end_s`. `label` is the class index.
    """

    clip: IntArray
    start_s: FloatArray
    end_s: FloatArray
    label: IntArray

    def __getitem__(self, indices: IntArray) -> Spans:
        return Spans(self.clip[indices], self.start_s[indices], self.end_s[indices], self.label[indices])

    def subtract(self, other: Spans) -> tuple[Spans, IntArray]:
        """Remove the intervals of `other`. Return the remaining spans, and the original index of each."""
        removed_intervals: dict[int, list[tuple[float, float]]] = {}
        for clip, start_s, end_s in zip(other.clip.tolist(), other.start_s.tolist(), other.end_s.tolist()):
            removed_intervals.setdefault(clip, []).append((start_s, end_s))
        remainders = []
        for span_index, (clip, start_s, end_s) in enumerate(zip(self.clip.tolist(), self.start_s, self.end_s)):
            for removed_start_s, removed_end_s in [*removed_intervals.get(clip, ()), (np.inf, np.inf)]:
                if start_s < min(end_s, removed_start_s):
                    remainders.append((span_index, start_s, min(end_s, removed_start_s)))
                start_s = max(start_s, removed_end_s)
        indices, starts_s, ends_s = np.array(remainders, float).reshape(-1, 3).T
        return replace(self[indices.astype(int)], start_s=starts_s, end_s=ends_s), indices.astype(int)


def build_spans(table: pa.Table, clip_indices: IntArray, class_indices: IntArray) -> tuple[Spans, IntArray]:
    """Return the spans of the label rows in `table`, and the row index of each span.

    `clip_indices` and `class_indices` have one element per row. Duplicate rows are dropped, overlapping segments are
    trimmed so that no time counts twice, and conflicting labels raise an error.
    """
    has_segments = "start_s" in table.column_names
    starts_s = to_float_array(table["start_s"]).copy() if has_segments else np.zeros(len(table))
    ends_s = to_float_array(table["end_s"]) if has_segments else np.full(len(table), np.inf)
    order = np.lexsort((starts_s, clip_indices))

    def reject_conflict(*rows: int) -> None:
        cause = f"{table['file'][int(rows[0])]} has two labels" + (" at the same time" if has_segments else "")
        reject_rows(table, np.isin(np.arange(len(table)), rows), cause, "remove one of them", table["label"])

    if has_segments:
        retained_rows: list[int] = []
        for row in order.tolist():
            previous = retained_rows[-1] if retained_rows else None
            if (
                previous is not None
                and clip_indices[previous] == clip_indices[row]
                and starts_s[row] < ends_s[previous]
            ):
                overlap_s = min(ends_s[previous], ends_s[row]) - starts_s[row]
                if class_indices[row] != class_indices[previous] and overlap_s > _MAX_OVERLAP_S:
                    reject_conflict(previous, row)
                starts_s[row] = ends_s[previous]
            if starts_s[row] < ends_s[row]:
                retained_rows.append(row)
        span_rows = np.array(retained_rows)
    else:
        duplicates = np.flatnonzero(np.diff(clip_indices[order]) == 0)
        if len(conflicts := duplicates[class_indices[order[duplicates]] != class_indices[order[duplicates + 1]]]):
            reject_conflict(order[conflicts[0]], order[conflicts[0] + 1])
        span_rows = np.delete(order, duplicates + 1)
    return Spans(clip_indices, starts_s, ends_s, class_indices)[span_rows], span_rows


def find_main_labels(
    clip_indices: IntArray, class_indices: IntArray, lengths: FloatArray | IntArray, clip_count: int
) -> IntArray:
    """Return the class index of each clip's longest span. The three arrays have one element per span."""
    main_labels = np.zeros(clip_count, int)
    order = np.argsort(lengths, kind="stable")  # for a repeated index, NumPy assigns the last value
    main_labels[clip_indices[order]] = class_indices[order]
    return main_labels
