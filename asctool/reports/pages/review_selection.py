"""Selects the rows of a report's review."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import factorize_column, to_string_array
from asctool.postprocessing.groups import group_rows
from asctool.reports.pages.rows import ReportRows, RowBatch

_INITIAL_CANDIDATE_COUNT = 4096
_CANDIDATE_TYPE = np.dtype(
    [("index", int), ("audio", int), ("start_s", float), ("end_s", float), ("key", float), ("second_key", float)]
)

type _SortKeys = tuple[BoolArray, ArrayLike, ArrayLike]
"""The mask of a batch's rows that can be selected, and the two keys by which they are sorted."""
type _Ranking = Callable[[RowBatch], _SortKeys]


def select_review_rows(rows: ReportRows, max_count: int) -> dict[str, list[int]]:
    """Select up to `max_count` non-silent rows: the least certain ones, then a class-balanced random sample.

    The least certain rows are those with the status `uncertain`, or the third with the lowest confidence if that is
    more. They are limited to half of `max_count`, unless all rows fit. No two rows contain the same audio, so the
    saved labels cannot conflict. The result has the row indices by heading.
    """

    def rank_by_certainty(batch: RowBatch) -> _SortKeys:
        confidence = batch.read_numbers("confidence")
        is_rankable = (rows.class_index[batch.row_indices] >= 0) & (batch.is_uncertain | ~np.isnan(confidence))
        return is_rankable, ~batch.is_uncertain, confidence

    def rank_round_robin(batch: RowBatch) -> _SortKeys:
        class_index = rows.class_index[batch.row_indices]
        return class_index >= 0, random_ranks[batch.row_indices], class_index

    rankable_count = sum(int(rank_by_certainty(batch)[0].sum()) for batch in rows.iter_batches())
    least_certain_count = max(int(rows.is_uncertain.sum()), math.ceil(rankable_count / 3))
    if np.count_nonzero(rows.class_index >= 0) > max_count:
        least_certain_count = min(least_certain_count, math.ceil(max_count / 2))
    selector = _DisjointSelector(rows)
    least_certain = list(islice(selector.iter_rows(rank_by_certainty), least_certain_count))
    random_ranks = _rank_randomly_within_classes(rows)
    class_sample = islice(selector.iter_rows(rank_round_robin), max_count - len(least_certain))
    sorted_sample = sorted(class_sample, key=lambda index: (rows.class_index[index], index))
    return {"Least certain rows": least_certain, "Random sample of each class": sorted_sample}


def _rank_randomly_within_classes(rows: ReportRows) -> IntArray:
    """Return each non-silent row's index in a random order of the rows of its class."""
    shuffled = np.arange(len(rows), dtype=rows.index_type)[rows.class_index >= 0]
    np.random.default_rng(0).shuffle(shuffled)
    shuffled_classes = rows.class_index[shuffled]
    ranks = np.zeros(len(rows), rows.index_type)
    for class_index in range(len(rows.classes)):
        class_rows = shuffled[shuffled_classes == class_index]
        ranks[class_rows] = np.arange(len(class_rows), dtype=ranks.dtype)
    return ranks


class _DisjointSelector:
    """Selects rows that share no audio with those that it has selected before."""

    def __init__(self, rows: ReportRows) -> None:
        self._rows = rows
        self._file_audio_ids = factorize_column(to_string_array(rows.audio_names))[0]
        self._ranges_by_audio: dict[int, list[tuple[float, float]]] = {}

    def iter_rows(self, ranking: _Ranking) -> Iterator[int]:
        """Select and yield row indices in the order of `ranking`. Only its first rows are held in memory."""
        visited_count = 0
        max_count = _INITIAL_CANDIDATE_COUNT
        while True:
            candidates = self._find_first_rows(ranking, max_count)
            for index, audio_id, start_s, end_s, *_ in candidates[visited_count:].tolist():
                ranges = self._ranges_by_audio.setdefault(audio_id, [])
                if all(other_end_s <= start_s or end_s <= other_start_s for other_start_s, other_end_s in ranges):
                    ranges.append((start_s, end_s))
                    yield index
            if len(candidates) < max_count:
                return
            visited_count = max_count
            max_count *= 8

    def _find_first_rows(self, ranking: _Ranking, max_count: int) -> np.ndarray:
        """Return the first `max_count` rows of `ranking` that differ in their audio or time, as `_CANDIDATE_TYPE`."""
        first_rows = np.empty(0, _CANDIDATE_TYPE)
        for batch in self._rows.iter_batches():
            rows = np.empty(len(batch.table), _CANDIDATE_TYPE)
            rows["index"] = batch.row_indices
            rows["audio"] = self._file_audio_ids[batch.file_index]
            rows["start_s"] = batch.start_s
            rows["end_s"] = batch.end_s
            mask, rows["key"], rows["second_key"] = ranking(batch)
            rows = np.concatenate([first_rows, rows.compress(mask)])
            rows = rows.take(np.lexsort((rows["second_key"], rows["key"])))
            ranges = pa.table({name: rows[name] for name in ("audio", "start_s", "end_s")})
            first_rows = rows.take(group_rows(ranges, ranges.column_names)[1][:max_count])
        return first_rows
