"""Averages the models of each clip or window."""

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import to_nullable_array
from asctool.files.tables.schema import build_label_column, build_prediction_table
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator
from asctool.postprocessing.aggregate.calibration import reject_mixed_calibration
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.pooled_rows import PooledRows, build_key_columns, list_models
from asctool.postprocessing.aggregate.pooling import WINDOW_KEYS, pool_rows
from asctool.postprocessing.aggregate.window_tables import WindowTable, list_pooled_classes
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.probabilities import normalize_rows


def build_clip_rows(options: AggregationOptions, totals: PoolingAccumulator, source: WindowTable) -> PooledRows:
    """Return one row per clip. `totals` is the result of `pool_per_model` for `source`."""
    return _average_models(options, totals, options.key_names, source)


def pool_by_window(options: AggregationOptions, windows: WindowTable) -> pa.Table:
    """Return one row per file and `start_s`, pooled over variants and averaged over models."""
    totals = pool_rows(windows, options.method, WINDOW_KEYS)
    columns, probabilities = _average_models(options, totals, ["file", "start_s"], windows)
    columns = {name: column for name, column in columns.items() if name in windows.column_names and name != "level"}
    return build_prediction_table(columns, list_pooled_classes(windows), probabilities)


def _average_models(
    options: AggregationOptions, totals: PoolingAccumulator, key_names: list[str], source: WindowTable
) -> PooledRows:
    """Return one clip row per combination of `key_names`, with the weighted mean over the models."""
    groups = group_rows(totals.keys, key_names)[0]
    models = list_models(totals.keys)
    weights = options.get_model_weights(totals.keys["model"], models)
    probabilities, ranking = totals.compute_probabilities()
    if groups.count < len(totals):
        probabilities = normalize_rows(groups.sum(np.nan_to_num(probabilities) * weights[:, None]))
        ranking = normalize_rows(groups.sum(np.nan_to_num(ranking) * weights[:, None]))
    clips = totals.merge_by(key_names)
    is_mixed = clips.is_calibrated & clips.is_uncalibrated
    reject_mixed_calibration(source.name, clips.keys["file"], is_mixed, is_mixed)
    columns = {
        **build_key_columns(options, clips.keys, models),
        **totals.carried.reduce(groups, weights).to_columns(),
        "site": options.get_explicit_sites(clips.keys),
        "level": pa.repeat("clip", len(clips)),
        "start_s": to_nullable_array(clips.start_s),
        "end_s": to_nullable_array(clips.end_s),
        "label": build_label_column(list_pooled_classes(source), ranking),
        "level_db": clips.level_db,
        "laeq_db": clips.laeq_db,
        "start_time": options.clock_reader.format_start_times(clips.keys),
    }
    return columns, probabilities
