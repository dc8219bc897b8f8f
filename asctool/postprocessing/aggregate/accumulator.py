"""Running totals of window rows. They can be merged in any order, so that a table is pooled one batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import Column, decode_dictionary, get_column_or_nulls, to_bool_array, to_float_array
from asctool.files.tables.columns import COLUMN_SPECS, Reducer, select_columns
from asctool.files.tables.levels import find_overlapping_windows, parse_level_lists, shift_level_lists
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.schema import is_silent
from asctool.postprocessing.aggregate.calibration import RowCalibration
from asctool.postprocessing.aggregate.row_levels import RowLevel
from asctool.postprocessing.carried_columns import CarriedColumns
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.probabilities import compute_softmax, normalize_rows, remove_log_floor
from asctool.postprocessing.sound_levels import WindowSpans, convert_db_to_power, convert_power_to_db

_UNREACHABLE_CONFIDENCE = 2.0


def select_key_columns(table: pa.Table) -> dict[str, Column]:
    """Return the KEY columns of `table`, and its `site`, `start_s` and `start_time`. Missing columns are null."""
    names = [*select_columns(COLUMN_SPECS, Reducer.KEY), "site", "start_s", "start_time"]
    return {name: get_column_or_nulls(table, name, COLUMN_SPECS[name].dtype) for name in names}


@dataclass(frozen=True)
class PoolingAccumulator:
    """Parallel arrays with one row per group of windows."""

    keys: pa.Table
    """The `select_key_columns` of each group's earliest window and, after `set_pool_method`, its `pool`."""
    carried: CarriedColumns
    scores: FloatArray
    """The summed probabilities, log-probabilities or votes, times exp(-log_scale), of shape (rows, classes)."""
    log_scale: FloatArray
    total_weight: FloatArray
    """The summed weights of the input rows. A window has weight 1."""
    non_silent_weight: FloatArray
    duration_s: FloatArray
    """The summed durations of the input rows."""
    energy: FloatArray
    measured_s: FloatArray
    """The duration over which `energy` was measured."""
    a_energy: FloatArray
    """The A-weighted energy, measured over `a_measured_s`."""
    a_measured_s: FloatArray
    is_calibrated: BoolArray
    """Whether any input row has calibrated levels."""
    is_uncalibrated: BoolArray
    """Whether any input row has levels that are relative to full scale."""
    start_s: FloatArray
    end_s: FloatArray
    start_row_count: FloatArray
    """The number of input rows that begin at `start_s`: one per variant, unless two recordings have the same name."""

    @classmethod
    def from_rows(
        cls,
        table: pa.Table,
        carried_names: Sequence[str],
        scores: FloatArray,
        weights: FloatArray | None,
        row_levels: IntArray,
        default_calibration_db: float,
        for_slicing: bool,
    ) -> Self:
        """Create one accumulator row per row of `table`. `scores` is modified in place, and `weights` defaults to 1.

        With `for_slicing`, `keys` also has the columns that are needed to split a window's A-weighted energy in time,
        and `is_pooled`, which is true for a segment or a clip.
        """
        start_s, end_s, level_db = (
            to_float_array(get_column_or_nulls(table, name, pa.float64())) for name in ("start_s", "end_s", "level_db")
        )
        silent_mask = is_silent(scores)
        scores[np.flatnonzero(silent_mask)] = 0
        if weights is None:
            weights = np.ones(len(table))
        else:
            scores *= weights[:, None]
        duration_s = (
            to_float_array(table["recorded_s"]).copy() if PeriodTable.matches(table.column_names) else end_s - start_s
        )
        duration_s[np.isnan(duration_s)] = 1
        lacks_level = np.isnan(level_db)
        measured_s = np.where(lacks_level & ~silent_mask, 0, duration_s)
        calibration = RowCalibration.from_table(table, default_calibration_db)
        level_keys, a_energy, a_fraction = _read_a_weighted_energy(table, silent_mask, calibration.gain_db, for_slicing)
        if for_slicing:
            level_keys["is_pooled"] = pa.array(row_levels >= RowLevel.SEGMENT)
        carried = CarriedColumns.from_table(table, carried_names)
        if default_calibration_db:
            carried.arrays["calibration_db"] = calibration.calibration_db
        if for_slicing and "status" in table.column_names and "min_confidence" not in table.column_names:
            # Only the status identifies uncertain rows, so choose thresholds that reproduce it.
            is_uncertain = to_bool_array(pc.equal(decode_dictionary(table["status"]), "uncertain"))
            carried.arrays["min_confidence"] = np.where(is_uncertain, _UNREACHABLE_CONFIDENCE, 0.0)
        return cls(
            keys=pa.table(select_key_columns(table) | level_keys),
            carried=carried,
            scores=scores,
            log_scale=np.zeros(len(table)),
            total_weight=weights,
            non_silent_weight=weights * ~silent_mask,
            duration_s=duration_s,
            energy=convert_db_to_power(level_db + calibration.gain_db, lacks_level) * measured_s,
            measured_s=measured_s,
            a_energy=a_energy * duration_s,
            a_measured_s=a_fraction * duration_s,
            is_calibrated=calibration.is_calibrated,
            is_uncalibrated=calibration.is_uncalibrated,
            start_s=start_s,
            end_s=end_s,
            start_row_count=np.where(np.isnan(start_s) & (row_levels != RowLevel.CLIP), 0.0, 1.0),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the rows of `batches`."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            pa.concat_tables([batch.keys for batch in batches]),
            CarriedColumns.concatenate([batch.carried for batch in batches]),
            # The transposes keep each class's scores contiguous in memory.
            *(np.concatenate([getattr(batch, name).T for batch in batches], axis=-1).T for name in _ARRAY_FIELDS),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: IntArray) -> Self:
        """Return the rows with these indices."""
        return type(self)(
            self.keys.take(rows), self.carried.take(rows), *(getattr(self, name)[rows] for name in _ARRAY_FIELDS)
        )

    def set_pool_method(self, method: str) -> Self:
        """Return a copy with the key `pool`, and with decoded keys, so that it can be concatenated with others."""
        keys = {name: decode_dictionary(self.keys[name]) for name in self.keys.column_names}
        return replace(self, keys=pa.table(keys | {"pool": pa.repeat(method, len(self))}))

    def merge_by(self, key_names: Sequence[str]) -> Self:
        """Return one row for each distinct combination of the keys `key_names`."""
        groups, first_rows = group_rows(self.keys, key_names)
        if groups.count == len(self):
            return self
        start_s = groups.reduce_min(self.start_s)
        # Reversed, so that the first of a group's earliest rows is assigned last.
        earliest_rows = np.flatnonzero(self.start_s == start_s[groups.ids])[::-1]
        first_rows[groups.ids[earliest_rows]] = earliest_rows
        log_scale: FloatArray = np.zeros(groups.count)
        scores = self.scores
        if self.log_scale.any():
            log_scale = groups.reduce_max(self.log_scale)
            scores = scores * np.exp(self.log_scale - log_scale[groups.ids])[:, None]
        return type(self)(
            keys=self.keys.take(first_rows),
            carried=self.carried.reduce(groups, self.non_silent_weight, self.duration_s),
            scores=groups.sum(scores),
            log_scale=log_scale,
            total_weight=groups.sum(self.total_weight),
            non_silent_weight=groups.sum(self.non_silent_weight),
            duration_s=groups.sum(self.duration_s),
            energy=groups.sum(self.energy),
            measured_s=groups.sum(self.measured_s),
            a_energy=groups.sum(self.a_energy),
            a_measured_s=groups.sum(self.a_measured_s),
            is_calibrated=groups.reduce(np.logical_or, np.False_, self.is_calibrated),
            is_uncalibrated=groups.reduce(np.logical_or, np.False_, self.is_uncalibrated),
            start_s=start_s,
            end_s=groups.reduce_max(self.end_s),
            start_row_count=groups.sum(self.start_row_count * ~(self.start_s > start_s[groups.ids])),
        )

    def compute_probabilities(self) -> tuple[FloatArray, FloatArray]:
        """Return the pooled probabilities, and ranking scores that also include the tie-break term of votes."""
        is_product, is_vote = (to_bool_array(pc.equal(self.keys["pool"], method)) for method in ("product", "vote"))
        scores = self.scores
        if is_product.any():
            scores = scores.copy()
            is_non_silent = self.non_silent_weight[is_product, None] > 0
            scores[is_product] = remove_log_floor(compute_softmax(scores[is_product])) * is_non_silent
        ranking = normalize_rows(scores)
        if not is_vote.any():
            return ranking, ranking
        return normalize_rows(np.where(is_vote[:, None], np.rint(scores), scores)), ranking

    @property
    def level_db(self) -> FloatArray:
        with np.errstate(invalid="ignore"):
            return convert_power_to_db(self.energy / self.measured_s)

    @property
    def laeq_db(self) -> FloatArray:
        with np.errstate(invalid="ignore"):
            return convert_power_to_db(self.a_energy / self.a_measured_s)


_ARRAY_FIELDS = [field.name for field in fields(PoolingAccumulator) if field.name not in ("keys", "carried")]


def _read_a_weighted_energy(
    table: pa.Table, silent_mask: BoolArray, gain_db: FloatArray, for_slicing: bool
) -> tuple[dict[str, Column], FloatArray, FloatArray]:
    """Return extra key columns, and each row's A-weighted energy and measured time, both divided by its duration.

    `gain_db` is added to each row's levels. With `for_slicing`, the energy is 0, because it is computed per slice
    from the extra key columns.
    """
    zeros = np.zeros(len(table))
    if "laeq_db" not in table.column_names and not for_slicing:
        return {}, zeros, zeros
    level_lists = get_column_or_nulls(table, "la_levels")
    overlap_mask = find_overlapping_windows(level_lists)
    laeq_db = to_float_array(get_column_or_nulls(table, "laeq_db", pa.float64()))
    energy = power = convert_db_to_power(laeq_db + gain_db, silent_mask & np.isnan(laeq_db))
    if for_slicing:
        level_lists = shift_level_lists(parse_level_lists(level_lists), gain_db)
        return {"a_power": power, "overlaps": overlap_mask, "la_levels": level_lists}, zeros, zeros
    fraction = np.ones(len(table))
    if len(rows := np.flatnonzero(overlap_mask | np.isnan(power))):
        spans = WindowSpans(np.arange(len(rows)), np.zeros(len(rows)), np.ones(len(rows)))
        level_lists = shift_level_lists(parse_level_lists(level_lists.take(rows)), gain_db[rows])
        energy[rows], fraction[rows] = spans.compute_energy(power[rows], level_lists, overlap_mask[rows])
    return {}, np.nan_to_num(energy), np.where(np.isnan(energy), 0, fraction)
