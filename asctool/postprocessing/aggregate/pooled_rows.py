"""The first and the last step of every aggregation: pooling each model's rows, and building the output table."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column, factorize_sorted, to_nullable_array
from asctool.errors import AsctoolError
from asctool.files.tables.columns import COLUMN_SPECS, Reducer, select_columns
from asctool.files.tables.levels import LEVEL_COLUMNS
from asctool.files.tables.schema import PERCENTILE_COLUMNS, build_prediction_table
from asctool.files.tables.tags import TAG_PREFIX, get_scored_tags
from asctool.files.weights import get_member_name
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator
from asctool.postprocessing.aggregate.copies import merge_copies
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.pooling import WINDOW_KEYS, pool_rows
from asctool.postprocessing.aggregate.tag_timeline import build_tag_segment_table
from asctool.postprocessing.aggregate.window_tables import WindowTable, list_pooled_classes

type PooledRows = tuple[dict[str, Any], FloatArray]
"""The output columns by name, and the probabilities of shape (rows, classes)."""


def pool_per_model(
    options: AggregationOptions, windows: WindowTable, is_timed: bool, originals: dict[str, str] | None = None
) -> PoolingAccumulator:
    """Pool each model's rows by clip or, if `is_timed`, by window. Sort them by file, fold, model and time.

    `originals` maps each file that is a copy to the file with whose windows its own are merged.
    """
    key_names = WINDOW_KEYS if is_timed else ("file", "fold", "model")
    totals = pool_rows(windows, options.method, key_names, options.calibration_db, is_timed)
    if is_timed and not (totals.start_s < totals.end_s).all():
        raise AsctoolError(
            f"{windows.name}: some rows lack a start_s and a later end_s; pass the output of `predict --windows`"
        )
    if originals:
        keys, distinct_rows = merge_copies(totals.keys, originals)
        totals = replace(totals, keys=keys).take(distinct_rows)
    order = np.lexsort([totals.start_s, *(factorize_sorted(totals.keys[key])[0] for key in ("model", "fold", "file"))])
    if (np.diff(order) < 0).any():
        totals = totals.take(order)
    if options.weights:
        totals.carried.mark_selection_clips_seen(options.weights, totals.keys["file"])
    return totals


def list_models(keys: pa.Table) -> list[str | None]:
    """Return the distinct values of the column `model` of `keys`."""
    return list(pc.unique(keys["model"]).to_pylist())


def build_key_columns(options: AggregationOptions, keys: pa.Table, models: Collection[str | None]) -> dict[str, Column]:
    """Return the KEY columns of pooled rows, given the `keys` of each one's earliest input row.

    If the table's `models` are averaged, they are named after their common member, or `ensemble`.
    """
    columns = {name: keys[name] for name in select_columns(COLUMN_SPECS, Reducer.KEY) if name != "variant"}
    if not options.keep_model:
        members = {model and get_member_name(model) for model in models}
        name = members.pop() if len(members) == 1 else "ensemble"
        columns["model"] = pa.repeat(pa.scalar(name, pa.string()), len(keys))
    return columns


def list_labels(options: AggregationOptions, windows: WindowTable) -> list[str]:
    """Return the values that the `label` column can have."""
    return list(options.tags) if options.timeline and options.tags else list_pooled_classes(windows)


def build_pooled_table(
    options: AggregationOptions, columns: dict[str, Any], probabilities: FloatArray, windows: WindowTable
) -> pa.Table:
    """Return the table of the rows that were pooled from `windows`, without the columns that do not apply."""
    for name in "level_db", "laeq_db":
        columns[name] = to_nullable_array(columns[name])
    if options.timezone:
        columns["timezone"] = options.clock_reader.build_timezone_column(columns["start_time"])

    # A column that has a reducer is written only if the input has it.
    omitted = set(select_columns(COLUMN_SPECS, *Reducer)) - set(windows.column_names)
    if columns["start_time"].null_count < len(probabilities):  # the time may have come from a file name
        omitted.discard("start_time")
    if options.timezone and "start_time" not in omitted:
        omitted.discard("timezone")
    if options.calibration_db:
        omitted.discard("calibration_db")
    if "start_time" in omitted:
        omitted.update(("end_time", "sources"))
    if "laeq_db" in omitted:
        omitted.update(PERCENTILE_COLUMNS, LEVEL_COLUMNS)
    if options.site or options.every_s:
        omitted.discard("site")
    if options.tags:
        omitted.update(TAG_PREFIX + tag for tag in get_scored_tags(columns) if tag not in options.tags)
    columns = {name: column for name, column in columns.items() if name not in omitted}
    if options.timeline and options.tags:
        return build_tag_segment_table(columns)
    return build_prediction_table(columns, list_pooled_classes(windows), probabilities)
