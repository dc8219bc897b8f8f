"""Applies `--calibration` to the rows whose levels do not already include a calibration."""

from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray
from asctool.arrow_utils import Column, decode_dictionary, get_column_or_nulls, to_bool_array, to_float_array
from asctool.errors import AsctoolError, format_truncated_list, logger

_TOLERANCE_DB = 1e-6
_MAX_FULL_SCALE_LEVEL_DB = 10.0  # integer samples reach 0 dB, and a sound pressure level is far higher


@dataclass(frozen=True)
class RowCalibration:
    """The calibration of each row of a table. A row without levels is neither calibrated nor uncalibrated."""

    gain_db: FloatArray
    """The offset that must still be added to the row's levels."""
    calibration_db: FloatArray
    """The offset that the levels include after adding `gain_db`, or NaN if there is none or it is unknown."""
    is_calibrated: BoolArray
    is_uncalibrated: BoolArray

    @classmethod
    def from_table(cls, table: pa.Table, default_db: float) -> Self:
        """Read the calibration of `table`. `default_db` applies to the rows that record none, unless it is 0."""
        recorded_db, level_db, laeq_db = (
            to_float_array(table[name]) if name in table.column_names else np.full(len(table), np.nan)
            for name in ("calibration_db", "level_db", "laeq_db")
        )
        level_db = np.fmax(level_db, laeq_db)
        has_level = ~np.isnan(level_db)
        is_recorded = ~np.isnan(recorded_db)
        is_included = is_recorded | _find_unrecorded_calibrations(table, level_db)
        is_calibrated = is_included | bool(default_db)
        return cls(
            gain_db=default_db * ~is_included,
            calibration_db=np.where(is_recorded, recorded_db, default_db) if default_db else recorded_db,
            is_calibrated=has_level & is_calibrated,
            is_uncalibrated=has_level & ~is_calibrated,
        )


def _find_unrecorded_calibrations(table: pa.Table, level_db: FloatArray) -> BoolArray:
    """Return the mask of the rows that release 0.2.0 calibrated: pooled rows above full scale, without audio IDs."""
    mask = level_db > _MAX_FULL_SCALE_LEVEL_DB
    if mask.any():
        mask &= to_bool_array(pc.not_equal(decode_dictionary(get_column_or_nulls(table, "level")), "window"))
        for name in "audio_id", "sources":
            mask &= to_bool_array(decode_dictionary(get_column_or_nulls(table, name)).is_null())
    return mask


def reject_mixed_calibration(
    table_name: str, files: Column, is_calibrated: BoolArray, is_uncalibrated: BoolArray
) -> None:
    """Raise if there are both calibrated rows and uncalibrated rows. `files` has each row's file."""
    if is_calibrated.any() and is_uncalibrated.any():
        calibrated, uncalibrated = (
            pc.unique(files.filter(mask))[:4].to_pylist() for mask in (is_calibrated, is_uncalibrated)
        )
        raise AsctoolError(
            f"{table_name}: has calibrated levels ({format_truncated_list(calibrated)}) and uncalibrated levels "
            f"({format_truncated_list(uncalibrated)}); pass --calibration for the latter, or process them separately"
        )


def validate_equal_calibrations(table_names: list[str], tables: list[pa.Table]) -> None:
    """Raise if `tables`, which have the same clips in the same order, have different calibrations for a clip."""
    calibrations = [RowCalibration.from_table(table, 0) for table in tables]
    if not any(calibration.is_calibrated.any() for calibration in calibrations):
        return
    for (first_name, first), (second_name, second) in combinations(zip(table_names, calibrations), 2):
        is_mixed = (first.is_calibrated & second.is_uncalibrated) | (first.is_uncalibrated & second.is_calibrated)
        if (is_mixed | (np.abs(first.calibration_db - second.calibration_db) > _TOLERANCE_DB)).any():
            raise AsctoolError(
                f"{second_name}: has another calibration than {first_name}; aggregate both with the same --calibration"
            )


def warn_other_calibrations(rows: pa.Table, default_db: float) -> None:
    """Log a warning if `default_db` is set, but some of the pooled `rows` have another calibration."""
    if default_db and (differs := np.abs(to_float_array(rows["calibration_db"]) - default_db) > _TOLERANCE_DB).any():
        files = format_truncated_list(pc.unique(rows["file"].filter(differs))[:4].to_pylist())
        logger.warning(f"--calibration {default_db:g} is not applied to levels that are already calibrated ({files}).")
