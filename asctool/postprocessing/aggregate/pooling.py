"""Streaming pooling of window rows. Memory use grows with the number of groups, not with the number of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import decode_dictionary, factorize_column, find_run_starts, get_column_or_nulls
from asctool.errors import AsctoolError, format_count, format_truncated_list
from asctool.files.tables.columns import Reducer, select_columns
from asctool.files.tables.levels import translate_level_errors
from asctool.files.tables.reader import build_empty_table_error
from asctool.files.tables.schema import get_classes
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator
from asctool.postprocessing.aggregate.row_levels import compute_row_weights, read_row_levels
from asctool.postprocessing.aggregate.window_tables import WindowTable, drop_repeated_rows, list_pooled_classes
from asctool.postprocessing.carried_columns import list_carried_columns
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.probabilities import (
    compute_log,
    compute_votes,
    get_probabilities_or_one_hot,
    remove_log_floor,
)
from asctool.settings import POOL_METHODS

WINDOW_KEYS = ("file", "fold", "model", "start_s")
_AUXILIARY_COLUMNS = ("level", "pool", "recorded_s", "silent_s", "la_levels", "sources")
"""Pooling reads these columns to weight and calibrate the rows, in addition to the columns that it reduces."""
_COLUMN_BY_METHOD = {"folded": "variant", "vote": "label"}
"""These columns are slow to read, so they are read only for the method that needs them."""
_MAX_UNMERGED_ROWS = 1 << 18


def pool_rows(
    windows: WindowTable,
    method: str | None,
    key_names: Sequence[str],
    calibration_db: float = 0.0,
    for_slicing: bool = False,
) -> PoolingAccumulator:
    """Pool `windows` to one row per combination of `key_names`. `method` defaults to each row's `pool` column.

    `calibration_db` is added to the levels that have no calibration. With `for_slicing`, the result can be passed to
    `split_windows`. A row that repeats another, as when two tables share a file, counts once.
    """
    try:
        return _pool_all_rows(windows, method, key_names, calibration_db, for_slicing)
    except _DuplicateRowsError:  # finding repeated rows needs all of `windows` in memory, so it is done only now
        return _pool_all_rows(drop_repeated_rows(windows), method, key_names, calibration_db, for_slicing)


def list_pooled_columns(windows: WindowTable, for_slicing: bool) -> set[str]:
    """Return the columns that `pool_rows` may read, apart from the probabilities."""
    columns = {*select_columns(windows.column_names, *Reducer), *_AUXILIARY_COLUMNS, *_COLUMN_BY_METHOD.values()}
    if for_slicing and "min_confidence" not in windows.column_names:  # then only the status identifies uncertain rows
        columns.add("status")
    return columns


def _pool_all_rows(
    windows: WindowTable, method: str | None, key_names: Sequence[str], calibration_db: float, for_slicing: bool
) -> PoolingAccumulator:
    columns = list_pooled_columns(windows, for_slicing) - {*_COLUMN_BY_METHOD.values()}
    if method in _COLUMN_BY_METHOD:
        columns.add(_COLUMN_BY_METHOD[method])
    key_names = (*key_names, "pool")
    while True:
        pool_batch = partial(_pool_batch, windows, method, key_names, frozenset(columns), calibration_db, for_slicing)
        try:
            return _merge_batches(windows, chain.from_iterable(windows.scan(pool_batch, frozenset(columns))), key_names)
        except _ColumnRequiredError as error:  # usually raised in the first batch, so restarting is cheap
            columns.add(error.args[0])


class _DuplicateRowsError(AsctoolError):
    """Several rows have the same file, model, variant and time."""


class _ColumnRequiredError(Exception):
    """A row's `pool` method needs a column that is not being read. The argument is the column's name."""


def _merge_batches(
    windows: WindowTable, pooled_batches: Iterable[tuple[str, PoolingAccumulator]], key_names: Sequence[str]
) -> PoolingAccumulator:
    """Merge the results of `_pool_batch` into one row per combination of `key_names`."""
    multiplier = _VariantMultiplier(windows)
    batches: list[PoolingAccumulator] = []
    for method, totals in pooled_batches:
        if method == "folded" and len(totals):
            totals = multiplier.multiply(totals).merge_by(key_names)
        batches.append(totals)
        if len(batches) > 8 and sum(map(len, batches[1:])) > max(_MAX_UNMERGED_ROWS, 4 * len(batches[0])):
            batches = [PoolingAccumulator.concatenate(batches).merge_by(key_names)]
    multiplier.validate_complete()
    if not batches:
        raise build_empty_table_error(windows.name)
    pooled = PoolingAccumulator.concatenate(batches).merge_by(key_names)
    multiplier.reject_duplicates(pooled)
    return pooled


def _pool_batch(
    windows: WindowTable,
    requested_method: str | None,
    key_names: Sequence[str],
    columns: frozenset[str],
    calibration_db: float,
    for_slicing: bool,
    batch: pa.Table,
) -> list[tuple[str, PoolingAccumulator]]:
    """Return each pooling method of `batch`, which has `columns`, with its totals. This runs in worker threads.

    Rows for `folded` stay unmerged, because other variants of their windows may be in other batches.
    """
    carried_names = list_carried_columns(windows.column_names)
    classes = list_pooled_classes(windows)
    results: list[tuple[str, PoolingAccumulator]] = []
    for method, rows in _split_by_method(batch, requested_method).items():
        if method not in POOL_METHODS or (method != "vote" and not get_classes(batch)):
            choices = ", ".join(POOL_METHODS) if get_classes(batch) else "vote, as it has no probabilities"
            raise AsctoolError(f"{windows.name}: cannot be pooled by {method}; use --method {choices}")
        if method in _COLUMN_BY_METHOD and _COLUMN_BY_METHOD[method] not in columns:
            raise _ColumnRequiredError(_COLUMN_BY_METHOD[method])
        levels = read_row_levels(rows)
        weights = compute_row_weights(windows.name, rows, levels, method)
        scores = get_probabilities_or_one_hot(rows, classes)
        if method != "mean":
            scores = compute_votes(rows, scores, classes) if method == "vote" else compute_log(scores)
        with translate_level_errors(windows.name, "la_levels"):
            totals = PoolingAccumulator.from_rows(
                rows, carried_names, scores, weights, levels, calibration_db, for_slicing
            )
        if method != "folded":
            totals = totals.merge_by(key_names)
        results.append((method, totals.set_pool_method(method)))
    return results


def _split_by_method(batch: pa.Table, requested_method: str | None) -> dict[str, pa.Table]:
    """Return the rows of `batch` by pooling method: `requested_method`, or else each row's `pool` column."""
    default = "mean" if get_classes(batch) else "vote"
    if requested_method or not len(batch):
        return {requested_method or default: batch}
    column = get_column_or_nulls(batch, "pool")
    values = factorize_column(column.take(find_run_starts([column], len(batch))))[1].to_pylist()
    methods = list(dict.fromkeys(value or default for value in values))
    if len(methods) == 1:
        return {methods[0]: batch}
    return {method: batch.filter(pc.equal(decode_dictionary(column).fill_null(default), method)) for method in methods}


@dataclass
class _VariantMultiplier:
    """Multiplies each window's variants for `folded`, and buffers a window until all its variants have been read."""

    _windows: WindowTable
    _pending: PoolingAccumulator | None = None

    def _count_variants(self, totals: PoolingAccumulator) -> IntArray:
        """Return the number of variants of each row's model."""
        codes, models = factorize_column(totals.keys["model"])
        return np.array([len(self._windows.variants_by_model[model]) for model in models.to_pylist()])[codes]

    def multiply(self, totals: PoolingAccumulator) -> PoolingAccumulator:
        """Consume rows of log-probabilities, and return the product of each window that is now complete."""
        if self._count_variants(totals).max() > 1:
            totals = self._merge_complete_windows(totals)
        non_silent_mask = totals.non_silent_weight == totals.total_weight
        log_scale = np.where(non_silent_mask, totals.scores.max(axis=1, initial=-np.inf), -1e300)
        products = np.exp(totals.scores - np.where(non_silent_mask, log_scale, np.inf)[:, None])
        return replace(totals, scores=remove_log_floor(products), log_scale=log_scale)

    def _merge_complete_windows(self, totals: PoolingAccumulator) -> PoolingAccumulator:
        if totals.keys["start_s"].null_count:
            raise AsctoolError(
                f"{self._windows.name}: has no start_s, so a window's variants cannot be paired; use --method mean"
            )
        rows = totals if self._pending is None else PoolingAccumulator.concatenate([self._pending, totals])
        if group_rows(rows.keys, [*WINDOW_KEYS, "variant"])[0].count < len(rows):
            raise _DuplicateRowsError(
                f"{self._windows.name}: contains a window's variant twice; remove the duplicate rows"
            )
        window_ids = group_rows(rows.keys, WINDOW_KEYS)[0].ids
        is_complete = np.bincount(window_ids)[window_ids] == self._count_variants(rows)
        self._pending = rows.take(np.flatnonzero(~is_complete))
        return rows.take(np.flatnonzero(is_complete)).merge_by(WINDOW_KEYS)

    def reject_duplicates(self, pooled: PoolingAccumulator) -> None:
        """Raise if more rows have the same `start_s` than there are variants, as with two recordings or systems."""
        if (pooled.start_row_count <= 1).all():
            return
        if (is_duplicate := pooled.start_row_count > self._count_variants(pooled)).any():
            files = pc.unique(pooled.keys["file"].filter(is_duplicate)).to_pylist()
            raise _DuplicateRowsError(
                f"{self._windows.name}: has more than one row for the same time of {format_count(len(files), 'file')} "
                f"({format_truncated_list(files)}); aggregate each memory card separately or keep its directory in "
                "the file names, and combine systems with `asctool ensemble`"
            )

    def validate_complete(self) -> None:
        """Raise if a window still lacks a variant. Call this after the last batch."""
        if self._pending:
            keys = self._pending.keys
            window = keys.take([0]).to_pylist()[0]
            present = keys["variant"].filter(group_rows(keys, WINDOW_KEYS)[0].ids == 0).to_pylist()
            missing = [
                variant for variant in self._windows.variants_by_model[window["model"]] if variant not in present
            ]
            raise AsctoolError(
                f"{self._windows.name}: the window of {window['file']} at {window['start_s']:g} s lacks the variant "
                f"{format_truncated_list(missing)}, which `folded` needs; keep all variants, or use --method mean"
            )
