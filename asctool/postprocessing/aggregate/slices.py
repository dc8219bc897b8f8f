"""Splits overlapping windows into slices: disjoint time intervals, from which timelines and surveys are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import factorize_column, to_bool_array, to_contiguous_array, to_float_array
from asctool.files.tables.schema import DROPPED_COLUMN, UNFAMILIAR_THRESHOLD, is_silent, split_dropped_class
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator
from asctool.postprocessing.aggregate.clock import Clock
from asctool.postprocessing.aggregate.sources import Sources, build_source_ids
from asctool.postprocessing.carried_columns import MEAN_DECIMALS, CarriedColumns
from asctool.postprocessing.groups import Groups
from asctool.postprocessing.probabilities import normalize_rows
from asctool.postprocessing.sound_levels import LevelCounts, WindowSpans, convert_db_to_power

# Sentinel class indices. They also index the last two columns of an array of shape (rows, classes + 2).
SILENT = -1
UNCERTAIN = -2

SortKeys = NDArray[Any]
"""Complex numbers with a file index as the real part and seconds as the imaginary part."""


def make_sort_keys(file_indices: IntArray, times_s: FloatArray) -> SortKeys:
    """Return keys that sort by file and then by time. NumPy orders complex numbers lexicographically."""
    return file_indices + 1j * times_s.round(6)


def concatenate_edges(edges_by_file: list[FloatArray]) -> SortKeys:
    """Return the sort keys of all files' period edges, which are in seconds from the start of each file."""
    file_indices = np.repeat(np.arange(len(edges_by_file)), list(map(len, edges_by_file)))
    return make_sort_keys(file_indices, np.concatenate(edges_by_file))


def compute_labels(probabilities: FloatArray) -> IntArray:
    """Return the index of each row's most probable class, or `SILENT`."""
    return np.where(is_silent(probabilities), SILENT, probabilities.argmax(axis=1))


@dataclass(frozen=True)
class Slices:
    """Parallel arrays with one row per time interval."""

    file_index: IntArray
    """An index into the files of `SlicedFiles`."""
    start_s: FloatArray
    end_s: FloatArray
    probabilities: FloatArray
    power: FloatArray
    """NaN if the level is unknown."""
    a_power: FloatArray
    """The A-weighted power, or NaN if it is unknown."""
    carried: CarriedColumns

    @property
    def duration_s(self) -> FloatArray:
        return self.end_s - self.start_s

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of `batches`."""
        arrays = {name: np.concatenate([getattr(batch, name) for batch in batches]) for name in _ARRAY_FIELDS}
        return cls(**arrays, carried=CarriedColumns.concatenate([batch.carried for batch in batches]))

    def __len__(self) -> int:
        return len(self.start_s)

    def __getitem__(self, rows: slice | IntArray) -> Self:
        arrays = {name: getattr(self, name)[rows] for name in _ARRAY_FIELDS}
        return type(self)(**arrays, carried=self.carried.take(np.arange(len(self))[rows]))

    def merge(self, groups: Groups) -> Self:
        """Return one row per group, with means weighted by duration."""
        duration_s = self.duration_s
        return type(self)(
            file_index=groups.reduce_min(self.file_index.astype(float)).astype(int),
            start_s=groups.reduce_min(self.start_s),
            end_s=groups.reduce_max(self.end_s),
            probabilities=normalize_rows(groups.sum(np.nan_to_num(self.probabilities) * duration_s[:, None])),
            power=groups.sum(self.power * duration_s) / groups.sum(duration_s),
            a_power=groups.sum(self.a_power * duration_s) / groups.sum(duration_s),
            carried=self.carried.reduce(groups, duration_s),
        )


_ARRAY_FIELDS = [field.name for field in fields(Slices) if field.name != "carried"]


@dataclass(frozen=True)
class SlicedFiles:
    """Slices sorted by file and time. A file occurs once per fold and, with `--keep model`, once per model."""

    clocks: list[Clock | None]
    """Each file's clock."""
    slices: Slices
    labels: IntArray
    """The class index, `UNCERTAIN` or `SILENT`, to which each slice's duration is attributed."""
    count_levels: Callable[[IntArray], LevelCounts]
    """Maps the group of each slice to the level histogram of each group."""
    lacks_levels: BoolArray
    """The mask of the slices whose 125 ms levels are unknown."""
    list_sources: Callable[[IntArray], Sources]
    """Maps the group of each slice to the audio in each group. A group whose audio is not fully known has none."""


@dataclass(frozen=True)
class TimedRows:
    """The rows of a timeline or a survey."""

    slices: Slices
    labels: IntArray
    columns: dict[str, Any]
    """Columns that are added to, or that replace, those derived from `slices`."""


def split_windows(
    totals: PoolingAccumulator,
    file_index: IntArray,
    model_weights: FloatArray,
    clocks: list[Clock | None],
    extra_edges: SortKeys,
    min_confidence: float | None,
) -> SlicedFiles:
    """Split the files at all window edges and at `extra_edges`, and average the windows that cover each slice.

    `totals` has the pooled windows, sorted by file, model and time. `file_index` and `model_weights` have each window's
    index into `clocks` and its model's weight. `min_confidence` replaces the models' thresholds.
    """
    spans, groups, starts, ends = _compute_spans(totals, file_index, extra_edges)
    window_index = spans.window_index
    weights = model_weights[window_index]
    level_lists = to_contiguous_array(totals.keys["la_levels"])
    window_s = (totals.end_s - totals.start_s)[window_index]
    a_energy, a_measured_s = (
        groups.sum(values * window_s)
        for values in spans.compute_energy(
            to_float_array(totals.keys["a_power"]), level_lists, to_bool_array(totals.keys["overlaps"])
        )
    )
    probabilities = totals.compute_probabilities()[0]
    power = convert_db_to_power(totals.level_db, is_silent(probabilities))
    slices = Slices(
        file_index=starts.real.astype(int),
        start_s=starts.imag,
        end_s=ends.imag,
        probabilities=normalize_rows(groups.sum(np.nan_to_num(probabilities[window_index]) * weights[:, None])),
        power=groups.sum(power[window_index]) / np.bincount(groups.ids),
        a_power=a_energy / np.where(a_measured_s > 0, a_measured_s, 1),
        carried=totals.carried.take(window_index).reduce(groups, weights),
    )
    labels = compute_labels(slices.probabilities)
    carried = slices.carried.arrays
    if min_confidence is not None:
        carried["min_confidence"][labels != SILENT] = min_confidence
    labels[_find_uncertain_slices(slices) & (labels != SILENT)] = UNCERTAIN
    lacks_levels = groups.sum(to_bool_array(level_lists.is_valid())[window_index].astype(float)) == 0

    def count_levels(slice_groups: IntArray) -> LevelCounts:
        # Every model lists the same levels, so only the first model of each file is counted.
        models = factorize_column(totals.keys["model"])[0]
        is_first_model = models == models[np.searchsorted(file_index, file_index)]
        counted_spans = np.flatnonzero(is_first_model[window_index])
        return spans.take(counted_spans).count_levels(level_lists, slice_groups[groups.ids[counted_spans]])

    list_sources = partial(_list_file_sources, clocks, slices, labels)
    return SlicedFiles(clocks, slices, labels, count_levels, lacks_levels, list_sources)


def _find_uncertain_slices(slices: Slices) -> BoolArray:
    """Return the mask of the slices to which `build_status_column` would give the status `uncertain`."""
    carried = slices.carried.arrays
    probabilities = slices.probabilities
    is_uncertain: BoolArray = carried["unfamiliar"].round(MEAN_DECIMALS) >= UNFAMILIAR_THRESHOLD
    if DROPPED_COLUMN in carried:
        is_uncertain |= compute_labels(probabilities) == probabilities.shape[1] - 1
        probabilities = split_dropped_class(probabilities)[0]
    is_uncertain |= probabilities.max(axis=1) < carried["min_confidence"].round(MEAN_DECIMALS)
    return is_uncertain


def _list_file_sources(clocks: list[Clock | None], slices: Slices, labels: IntArray, slice_groups: IntArray) -> Sources:
    """Return a range for each run of adjacent `slices` that have the same group, and the same file with a clock."""
    file_index = slices.file_index
    is_break = (np.diff(file_index) != 0) | (np.diff(slice_groups) != 0) | (slices.start_s[1:] > slices.end_s[:-1])
    first_slices = np.flatnonzero(np.append(True, is_break))
    last_slices = np.flatnonzero(np.append(is_break, True))
    files = file_index[first_slices]
    timestamps = np.array([clock.start_timestamp if clock else np.nan for clock in clocks])[files]
    is_silent_file = np.bincount(file_index, labels != SILENT, len(clocks)) == 0
    audio_ids = slices.carried.arrays.get("audio_id", pa.nulls(len(labels), pa.string())).take(first_slices)
    sources = Sources(
        row_index=np.arange(len(files)),
        ids=build_source_ids(audio_ids, is_silent_file[files]),
        start_s=timestamps + slices.start_s[first_slices],
        end_s=timestamps + slices.end_s[last_slices],
    )
    return sources.move_to_rows(np.where(np.isnan(timestamps), -1, slice_groups[first_slices]))


def _compute_spans(
    totals: PoolingAccumulator, file_index: IntArray, extra_edges: SortKeys
) -> tuple[WindowSpans, Groups, SortKeys, SortKeys]:
    """Return a span for each slice of each window, the spans' slice groups, and the slices' starts and ends."""
    starts, ends = (make_sort_keys(file_index, times) for times in (totals.start_s, totals.end_s))
    edges = np.sort(np.concatenate([starts, ends, extra_edges]), kind="stable")  # merges sorted runs quickly
    edges = edges[np.append(True, edges[1:] != edges[:-1])]
    stop_edges = np.searchsorted(edges, ends)
    span_counts = stop_edges - np.searchsorted(edges, starts)
    window_index = np.repeat(np.arange(len(starts)), span_counts)
    span_edges = np.arange(len(window_index)) - np.repeat(np.cumsum(span_counts) - stop_edges, span_counts)
    slice_edges, slice_ids = np.unique(span_edges, return_inverse=True)
    fractions = (
        (edges[edge] - starts[window_index]).imag / (ends - starts).imag[window_index]
        for edge in (span_edges, span_edges + 1)
    )
    groups = Groups(slice_ids, len(slice_edges))
    return WindowSpans(window_index, *fractions), groups, edges[slice_edges], edges[slice_edges + 1]
