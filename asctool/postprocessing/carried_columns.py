"""The generic reducers, which carry registered columns from windows to clips, segments, periods and ensembles."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    Column,
    factorize_column,
    factorize_sorted,
    get_column_or_nulls,
    to_float_array,
    to_nullable_array,
)
from asctool.files.tables.columns import Reducer, get_column_spec, select_columns
from asctool.files.tables.schema import UNCERTAINTY_COLUMNS, Seen, build_seen_column, read_seen_column
from asctool.files.weights import Weights
from asctool.postprocessing.groups import Groups, group_rows

MEAN_DECIMALS = 9
"""Means are rounded to this precision, so that the mean of equal values is that value."""
_GENERIC_REDUCERS = set(Reducer) - {Reducer.KEY, Reducer.CUSTOM}
_REQUIRED_COLUMNS = ("seen", "leaked", "fingerprint", *UNCERTAINTY_COLUMNS)
"""The status and the leak checks need these columns, so they are filled with nulls if a table lacks them."""


def list_carried_columns(column_names: Iterable[str]) -> list[str]:
    """Return the required columns, and those of `column_names` that have a generic reducer."""
    return select_columns(dict.fromkeys([*_REQUIRED_COLUMNS, *column_names]), *_GENERIC_REDUCERS)


@dataclass(frozen=True)
class CarriedColumns:
    """The values of the columns that have a generic reducer."""

    arrays: dict[str, Any]
    """By name: `Seen` values for ANY, Arrow arrays for CONSTANT and UNION, and otherwise floats with NaN for null."""

    @classmethod
    def from_table(cls, table: pa.Table, names: Iterable[str]) -> Self:
        """Read the columns `names` of `table`. A missing column is null in every row."""
        return cls({name: _read_values(table, name) for name in names})

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of `batches`, which must have the same columns."""
        chunks_by_name = {name: [batch.arrays[name] for batch in batches] for name in batches[0].arrays}
        return cls(
            {
                name: np.concatenate(chunks) if isinstance(chunks[0], np.ndarray) else pa.concat_arrays(chunks)
                for name, chunks in chunks_by_name.items()
            }
        )

    def take(self, rows: IntArray) -> Self:
        """Return a copy of the rows with these indices."""
        return type(self)({name: values.take(rows) for name, values in self.arrays.items()})

    def reduce(self, groups: Groups, weights: FloatArray, time_weights: FloatArray | None = None) -> Self:
        """Reduce each group to one row. Means use the rows' `weights`, but TIME_MEAN uses `time_weights` if passed."""
        time_weights = weights if time_weights is None else time_weights
        return self.reduce_with_weights(
            groups,
            dict.fromkeys(select_columns(self.arrays, Reducer.NON_SILENT_MEAN), weights)
            | dict.fromkeys(select_columns(self.arrays, Reducer.TIME_MEAN), time_weights),
        )

    def sum_mean_weights(self, groups: Groups, weights: FloatArray) -> dict[str, FloatArray]:
        """Return, by column, each group's sum of the `weights` with which `reduce` computes a mean."""
        names = select_columns(self.arrays, Reducer.TIME_MEAN, Reducer.NON_SILENT_MEAN)
        return {name: groups.sum(np.where(np.isnan(self.arrays[name]), 0, weights)) for name in names}

    def reduce_with_weights(self, groups: Groups, mean_weights: Mapping[str, FloatArray]) -> Self:
        """Reduce each group to one row. `mean_weights` has the rows' weights for each column that is averaged."""
        return type(self)(
            {
                name: groups.average(values, mean_weights[name])
                if name in mean_weights
                else _reduce_unweighted(name, values, groups)
                for name, values in self.arrays.items()
            }
        )

    def mask_silent_rows(self, silent_mask: BoolArray) -> None:
        """Set the NON_SILENT_MEAN columns to null in the rows of `silent_mask`."""
        for name in select_columns(self.arrays, Reducer.NON_SILENT_MEAN):
            self.arrays[name] = np.where(silent_mask, np.nan, self.arrays[name])

    def mark_selection_clips_seen(self, weights: Weights, files: Column) -> None:
        """Set `seen` in the rows of the clips on which `weights` were selected. `files` has each row's clip."""
        clips = group_rows(pa.table({"file": files}), ["file"])[0]
        fingerprints = clips.reduce_min(self.arrays["fingerprint"])[clips.ids]
        self.arrays["seen"] = np.maximum(self.arrays["seen"], weights.compute_seen(files, fingerprints))

    def to_columns(self) -> dict[str, Column]:
        """Return Arrow columns with the registered types."""
        return {name: _build_column(name, values) for name, values in self.arrays.items()}


def _read_values(table: pa.Table, name: str) -> Any:
    spec = get_column_spec(name)
    if spec.reducer is Reducer.ANY:
        return read_seen_column(table, name)
    if spec.reducer in (Reducer.CONSTANT, Reducer.UNION):
        return get_column_or_nulls(table, name, spec.dtype).cast(spec.dtype, safe=False)
    return to_float_array(table[name]) if name in table.column_names else np.full(len(table), np.nan)


def _reduce_unweighted(name: str, values: Any, groups: Groups) -> Any:
    match get_column_spec(name).reducer:
        case Reducer.ANY:
            return groups.reduce(np.maximum, np.int8(Seen.NO), values)
        case Reducer.MIN:
            return groups.reduce_min(values)
        case Reducer.MAX:
            return groups.reduce_max(values)
        case Reducer.CONSTANT:
            codes, unique_values = factorize_column(values)
            min_codes = groups.reduce_min(codes.astype(float))
            differs = min_codes != groups.reduce_max(codes.astype(float))
            return unique_values.take(pa.array(min_codes.astype(int), mask=differs))
        case _:  # UNION
            codes, items = factorize_sorted(values.flatten())
            item_groups = groups.ids[pc.list_parent_indices(values).to_numpy()]
            item_groups, codes = np.divmod(np.unique(item_groups * len(items) + codes), len(items))
            offsets = np.searchsorted(item_groups, np.arange(groups.count + 1))
            return pa.ListArray.from_arrays(offsets, items.take(codes), mask=pa.array(np.diff(offsets) == 0))


def _build_column(name: str, values: Any) -> Column:
    spec = get_column_spec(name)
    if spec.reducer is Reducer.ANY:
        return build_seen_column(values)
    if isinstance(values, np.ndarray):
        is_mean = spec.reducer in (Reducer.TIME_MEAN, Reducer.NON_SILENT_MEAN)
        values = to_nullable_array(values.round(MEAN_DECIMALS) if is_mean else values)
    return values.cast(spec.dtype, safe=False)
