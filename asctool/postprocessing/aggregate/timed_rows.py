"""Slices pooled windows, and builds the rows of a timeline from them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import Column, to_nullable_array, to_string_array
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator, select_key_columns
from asctool.postprocessing.aggregate.clock import compute_period_edges
from asctool.postprocessing.aggregate.live_timeline import FixedLagDecoder, iter_live_segments
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.pooled_rows import (
    PooledRows,
    build_key_columns,
    build_pooled_table,
    list_labels,
    list_models,
    pool_per_model,
)
from asctool.postprocessing.aggregate.slices import (
    SILENT,
    SlicedFiles,
    SortKeys,
    TimedRows,
    concatenate_edges,
    split_windows,
)
from asctool.postprocessing.aggregate.table_tags import list_timed_tags
from asctool.postprocessing.aggregate.tag_timeline import LiveTagDecoder, build_tag_timeline
from asctool.postprocessing.aggregate.timeline import build_segment_rows, build_timeline
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory, WindowTable
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.sound_levels import convert_power_to_db


@dataclass(frozen=True)
class SlicedWindows:
    """The slices of a table of windows, and the properties of their files."""

    slices: SlicedFiles
    edges: SortKeys
    """The edges of each file's periods."""
    file_keys: pa.Table
    """The keys of each file's earliest window."""


def slice_windows(
    options: AggregationOptions, totals: PoolingAccumulator, models: Collection[str | None]
) -> SlicedWindows:
    """Split the windows in `totals` at each other's edges and at those of periods, and average the table's `models`."""
    groups, first_rows = group_rows(totals.keys, options.key_names)
    file_keys = totals.keys.take(first_rows).select(list(select_key_columns(totals.keys)))
    zones = totals.carried.arrays.get("timezone", pa.nulls(len(totals), pa.string()))
    clocks = options.clock_reader.read_clocks(file_keys.append_column("timezone", zones.take(first_rows)))
    ranges_s = zip(totals.start_s[first_rows].tolist(), groups.reduce_max(totals.end_s).tolist())
    edges = concatenate_edges(
        [
            compute_period_edges(clock, *range_s, options.every_s) if options.every_s else np.zeros(0)
            for clock, range_s in zip(clocks, ranges_s)
        ]
    )
    sliced_files = split_windows(
        totals,
        file_index=groups.ids,
        model_weights=options.get_model_weights(totals.keys["model"], models),
        clocks=clocks,
        extra_edges=edges,
        min_confidence=options.window_min_confidence,
    )
    return SlicedWindows(sliced_files, edges, file_keys)


def build_timeline_rows(options: AggregationOptions, totals: PoolingAccumulator, source: WindowTable) -> PooledRows:
    """Return one row per segment. `totals` is the result of `pool_per_model` for `source`."""
    tags = list_timed_tags(source, totals, options.tags)
    models = list_models(totals.keys)
    sliced = slice_windows(options, totals, models)
    segments = (
        build_tag_timeline(sliced.slices, tags, options.smooth_s)
        if options.tags
        else build_timeline(sliced.slices, options.smooth_s)
    )
    return _build_segment_columns(options, segments, sliced.file_keys, models, source)


def iter_live_timeline_rows(options: AggregationOptions, stretches: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the segments of one stream as they are completed. Each of `stretches` has one stretch's window rows."""
    first_stretch = next(stretches)
    windows = WindowsInMemory(first_stretch)
    models = list(windows.variants_by_model)

    def slice_stretch(rows: pa.Table) -> SlicedWindows:
        return slice_windows(options, pool_per_model(options, WindowsInMemory(rows), is_timed=True), models)

    first = slice_stretch(first_stretch)
    decoder = LiveTagDecoder(options.tags, options.smooth_s) if options.tags else FixedLagDecoder(options.smooth_s)
    all_stretches = chain([first_stretch], stretches)
    for slices, states in iter_live_segments(all_stretches, lambda rows: slice_stretch(rows).slices.slices, decoder):
        segments = build_segment_rows(slices, states, first.slices.clocks)
        pooled_rows = _build_segment_columns(options, segments, first.file_keys, models, windows)
        yield build_pooled_table(options, *pooled_rows, windows)


def _build_segment_columns(
    options: AggregationOptions,
    segments: TimedRows,
    file_keys: pa.Table,
    models: Collection[str | None],
    source: WindowTable,
) -> PooledRows:
    file_index = segments.slices.file_index
    key_columns = build_key_columns(options, file_keys.take(file_index), models)
    key_columns["site"] = options.get_explicit_sites(file_keys).take(file_index)
    return build_timed_columns(segments, key_columns, list_labels(options, source))


def build_timed_columns(timed_rows: TimedRows, key_columns: dict[str, Column], classes: list[str]) -> PooledRows:
    """Return the output columns of `timed_rows`, whose labels are indices into `classes`."""
    slices = timed_rows.slices
    labels = timed_rows.labels
    columns = {
        **key_columns,
        **slices.carried.to_columns(),
        "level": pa.repeat("segment", len(labels)),
        "start_s": slices.start_s,
        "end_s": slices.end_s,
        "label": to_string_array(classes).take(pa.array(labels, mask=labels == SILENT)),
        "confidence": to_nullable_array(slices.probabilities[np.arange(len(labels)), labels]),
        "level_db": convert_power_to_db(slices.power),
        "laeq_db": convert_power_to_db(slices.a_power),
    }
    return columns | timed_rows.columns, slices.probabilities
