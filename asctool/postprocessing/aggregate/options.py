"""The options of an aggregation, and the values that they imply for a table's rows."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column, find_indices, get_column_or_nulls, to_string_array
from asctool.datasets.recordings import extract_pattern
from asctool.errors import UsageError, require_choice
from asctool.files.audio.time_patterns import validate_time_pattern
from asctool.files.weights import Weights, get_member_name
from asctool.postprocessing.aggregate.clock import parse_time_zone
from asctool.postprocessing.aggregate.row_clocks import ClockReader
from asctool.settings import POOL_METHODS

_MAX_CALIBRATION_DB = 250


@dataclass(frozen=True)
class AggregationOptions:
    """The pooling options that `predict` and `aggregate` share."""

    method: str | None = None
    keep_model: bool = False
    timeline: bool = False
    smooth_s: float = 10.0
    every_s: float | None = None
    timezone: str | None = None
    time_pattern: str | None = None
    calibration_db: float = 0.0
    """Added to the levels that have no calibration. With 0, they stay relative to full scale."""
    weights: Weights | None = None
    site: str | None = None
    """A regular expression that extracts the site from a file's name."""
    window_min_confidence: float | None = None
    """Replaces the models' thresholds for the windows of a survey."""
    tags: tuple[str, ...] = ()
    """The tags whose columns are written, or all if it is empty. A timeline has their segments instead of scenes."""

    def __post_init__(self) -> None:
        require_choice("--method", self.method or "mean", POOL_METHODS)
        parse_time_zone(self.timezone)
        validate_time_pattern(self.time_pattern)
        if self.timeline and self.every_s is not None:
            raise UsageError("--timeline and --every cannot be combined; pass only one of them")
        if not self.smooth_s >= 0:
            raise UsageError(f"--smooth must not be negative, but is {self.smooth_s:g}")
        if self.every_s is not None and not 0.1 <= self.every_s <= 1e9:
            raise UsageError(f"--every must be from 0.1 seconds to 30 years, but is {self.every_s:g} s")
        if not abs(self.calibration_db) <= _MAX_CALIBRATION_DB:
            raise UsageError(
                f"--calibration must be within {_MAX_CALIBRATION_DB} dB of 0, but is {self.calibration_db:g}"
            )

    @property
    def clock_reader(self) -> ClockReader:
        return ClockReader(self.timezone, self.time_pattern)

    @property
    def key_names(self) -> list[str]:
        """The columns that distinguish the files of the output."""
        return ["file", "fold", "model"] if self.keep_model else ["file", "fold"]

    def get_explicit_sites(self, keys: pa.Table) -> Column:
        """Return the sites that the pattern `site` extracts, or else the `site` column of `keys`."""
        if self.site and len(keys):
            return extract_pattern(keys["file"], self.site, "--site")
        return get_column_or_nulls(keys, "site")

    def get_model_weights(self, model_column: Column, models: Collection[str | None]) -> FloatArray:
        """Return the weight of each row of `model_column` in the mean over `models`, which are all of its table's."""
        if not self.weights or not len(model_column):
            return np.ones(len(model_column))
        weights = self.weights.get_model_weights([get_member_name(model or "") for model in models])
        return np.array(weights)[find_indices(model_column, to_string_array(list(models)))]
