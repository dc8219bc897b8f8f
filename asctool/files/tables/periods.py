"""The in-memory type of a survey's period rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import get_column_or_nulls, to_float_array
from asctool.errors import AsctoolError
from asctool.files.tables.cells import parse_numbers
from asctool.files.tables.levels import parse_level_counts, translate_level_errors
from asctool.files.tables.schema import SECONDS_PREFIX
from asctool.files.tables.tags import TAG_ENERGY_PREFIX, TAG_SECONDS_PREFIX

TOTAL_PREFIXES = SECONDS_PREFIX, TAG_SECONDS_PREFIX, TAG_ENERGY_PREFIX
"""The prefixes of the columns that a survey has for each class or tag."""


@dataclass(frozen=True)
class PeriodTable:
    """Period rows, each of which summarizes several scenes and may be only partly recorded."""

    name: str
    """The table's name in error messages."""
    rows: pa.Table

    @staticmethod
    def matches(column_names: Collection[str]) -> bool:
        """Return whether a table with `column_names` contains periods. Periods and segments have the same `level`."""
        return "recorded_s" in column_names

    def read_numbers(self, column_name: str) -> FloatArray:
        """Parse a numeric column. Empty cells and missing columns are NaN."""
        try:
            return to_float_array(parse_numbers(get_column_or_nulls(self.rows, column_name)))
        except pa.ArrowInvalid as error:
            raise AsctoolError(
                f"{self.name}: column {column_name} contains a non-numeric value ({error}); correct it"
            ) from None

    @property
    def recorded_s(self) -> FloatArray:
        return self.read_numbers("recorded_s")

    @property
    def non_silent_s(self) -> FloatArray:
        return self.recorded_s - np.nan_to_num(self.read_numbers("silent_s"))

    def read_seconds(self, classes: Sequence[str]) -> FloatArray:
        """Return the seconds per class, then the uncertain and silent seconds, with shape (periods, classes + 2)."""
        names = [*(SECONDS_PREFIX + name for name in classes), "uncertain_s", "silent_s"]
        return np.nan_to_num(np.column_stack([self.read_numbers(name) for name in names]))

    def read_level_counts(self) -> tuple[IntArray, IntArray, IntArray]:
        """Return the period index, level and count of each entry of `la_counts`."""
        with translate_level_errors(self.name, "la_counts"):
            return parse_level_counts(get_column_or_nulls(self.rows, "la_counts"))
