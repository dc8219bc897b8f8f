"""Assigns the rows of a report to sites, and finds each site's recorded intervals and loudest events."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import Column, factorize_sorted
from asctool.postprocessing.groups import Groups
from asctool.postprocessing.intervals import cluster_intervals
from asctool.reports.pages.rows import ReportRows, RowBatch

MIN_EVENT_SEPARATION_S = 60
_MAX_EVENT_COUNT = 5
_MAX_MERGED_PAUSE_S = 1.0  # shorter than any pause of a `Schedule`
_ROW_TYPE = np.dtype([("index", int), ("site", int), ("start", float), ("end", float), ("laeq_db", float)])
"""A row that belongs to a site. Its times are seconds since 1970."""


@dataclass(frozen=True)
class SiteRows:
    """The rows of one site."""

    indices: IntArray
    """The site's indices into `ReportRows`, sorted by time."""
    file_indices: IntArray
    start_timestamps: FloatArray
    """The sorted starts of intervals, which may overlap, whose union is the recorded time. In seconds since 1970."""
    end_timestamps: FloatArray
    loudest_indices: list[int]
    """The indices of the loudest events, in descending order of LAeq. A survey has none."""


def split_by_site(rows: ReportRows) -> dict[str, SiteRows]:
    """Return the rows of each site, sorted by its name. Files without a clock belong to no site."""
    scanner = _SiteScanner(rows, *factorize_sorted(rows.sites))
    events = [] if rows.has_periods else scanner.find_loudest_events()
    site_ids, starts, ends = scanner.merge_recorded_intervals()
    interval_order = np.lexsort((starts, site_ids))
    file_order = np.argsort(scanner.file_site_ids, kind="stable")
    return {
        name: SiteRows(
            indices,
            file_indices,
            starts[intervals],
            ends[intervals],
            [int(index) for ranked in events if (index := ranked["index"][site_id]) >= 0],
        )
        for site_id, (name, indices, file_indices, intervals) in enumerate(
            zip(
                scanner.site_names.to_pylist(),
                scanner.sort_rows(),
                scanner.split_order(file_order, scanner.file_site_ids),
                scanner.split_order(interval_order, site_ids),
            )
        )
        if len(indices)
    }


@dataclass(frozen=True)
class _SiteScanner:
    """Computes results for all sites at once, one batch of rows at a time."""

    rows: ReportRows
    _name_ids: IntArray
    site_names: Column

    @cached_property
    def _file_timestamps(self) -> FloatArray:
        return np.array([file.clock.start_timestamp if file.clock else np.nan for file in self.rows.files])

    @cached_property
    def file_site_ids(self) -> IntArray:
        """Each file's index into `site_names`, or -1 if it has no clock."""
        site_ids = np.where(np.isnan(self._file_timestamps), -1, self._name_ids)
        return site_ids.astype(np.min_scalar_type(-len(self.site_names) - 1))

    def _compute_starts(self, batch: RowBatch) -> FloatArray:
        return np.asarray(self._file_timestamps[batch.file_index] + batch.start_s)

    def _read_site_rows(self, batch: RowBatch) -> np.ndarray:
        """Return the rows of `batch` that belong to a site, as an array of `_ROW_TYPE`."""
        rows = np.empty(len(batch.table), _ROW_TYPE)
        rows["index"] = batch.row_indices
        rows["site"] = self.file_site_ids[batch.file_index]
        rows["start"] = self._compute_starts(batch)
        rows["end"] = rows["start"] + (batch.end_s - batch.start_s)
        rows["laeq_db"] = batch.laeq_db
        return rows.compress(rows["site"] >= 0)

    def split_order(self, order: IntArray, site_ids: IntArray) -> list[IntArray]:
        """Split `order`, which sorts `site_ids`, into the indices of each site."""
        offsets = np.searchsorted(site_ids[order], np.arange(len(self.site_names) + 1, dtype=site_ids.dtype))
        return [order[start:stop] for start, stop in pairwise(offsets)]

    def sort_rows(self) -> list[IntArray]:
        """Return the row indices of each site, sorted by time."""
        site_ids = self.rows.collect(lambda batch: self.file_site_ids[batch.file_index], self.file_site_ids.dtype)
        order = np.lexsort((self.rows.collect(self._compute_starts, float), site_ids))
        return self.split_order(order.astype(self.rows.index_type), site_ids)

    def merge_recorded_intervals(self) -> tuple[IntArray, FloatArray, FloatArray]:
        """Return the sites, starts and ends of intervals that are equivalent to the rows for `Schedule.infer`.

        A run of adjacent rows becomes two intervals that end with it, and start with its first and its last row.
        """
        intervals = []
        for rows in map(self._read_site_rows, self.rows.iter_batches()):
            runs = cluster_intervals(rows["site"], rows["start"], rows["end"], -_MAX_MERGED_PAUSE_S)
            site_ids = runs.reduce(np.maximum, np.int64(0), rows["site"])
            ends = runs.reduce_max(rows["end"])
            intervals += [(site_ids, reduce(rows["start"]), ends) for reduce in (runs.reduce_min, runs.reduce_max)]
        site_ids, starts, ends = map(np.concatenate, zip(*intervals))
        return site_ids, starts, ends

    def find_loudest_events(self) -> list[np.ndarray]:
        """Return each site's loudest row, then its loudest row that is separate from that one, and so on."""
        events: list[np.ndarray] = []
        candidates: dict[int, np.ndarray] = {}  # the loudest remaining rows of each batch
        for _ in range(_MAX_EVENT_COUNT):
            for index, batch in enumerate(self.rows.iter_batches()):
                if index not in candidates or _find_rows_near_events(candidates[index], events).any():
                    rows = self._read_site_rows(batch)
                    candidates[index] = self._select_loudest(rows.compress(~_find_rows_near_events(rows, events)))
            loudest = self._select_loudest(np.concatenate(list(candidates.values())))
            events.append(np.full(len(self.site_names), np.array((-1, -1, np.nan, np.nan, np.nan), _ROW_TYPE)))
            events[-1][loudest["site"]] = loudest
        return events

    def _select_loudest(self, rows: np.ndarray) -> np.ndarray:
        """Return the loudest of the `rows` of each site that has levels. The earliest one wins a tie."""
        max_levels_db = Groups(rows["site"], len(self.site_names)).reduce_max(rows["laeq_db"])
        loudest = rows.compress(rows["laeq_db"] == max_levels_db[rows["site"]])
        loudest = loudest[np.argsort(loudest["start"], kind="stable")]
        return loudest[np.unique(loudest["site"], return_index=True)[1]]


def _find_rows_near_events(rows: np.ndarray, events: list[np.ndarray]) -> BoolArray:
    """Return the mask of the `rows` within `MIN_EVENT_SEPARATION_S` of any `events`, which have one row per site."""
    mask = np.zeros(len(rows), bool)
    for site_events in events:
        starts, ends = (site_events[name][rows["site"]] for name in ("start", "end"))
        mask |= np.maximum(rows["start"] - ends, starts - rows["end"]) < MIN_EVENT_SEPARATION_S
    return mask
