"""The registry of the prediction table's columns. docs/formats.md describes them for users.

To add a column, add a `ColumnSpec` to `COLUMN_SPECS` and produce its values, usually in `ModelSet.build_window_table`.
The reader, the writers, pooling, ensembles and the terminal table derive their column lists from the registry.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import pyarrow as pa

LIST_SEPARATOR = ";"
"""Joins the items of a list column in TSV, CSV and the terminal table, so an item must not contain it."""
ALWAYS_DISPLAYED = math.inf
LEVEL_LIST_TYPE = pa.large_list(pa.int16())
LEVEL_COUNTS_TYPE = pa.large_list(pa.struct({"level": pa.int64(), "count": pa.int64()}))


class Reducer(Enum):
    """How a column's values are combined when rows are pooled or ensembled."""

    KEY = auto()
    """Identifies the source of a row. A pooled row takes the value of its earliest input row."""
    CUSTOM = auto()
    """A property of the audio for which pooling has dedicated code. An ensemble copies it from its first member."""
    CONSTANT = auto()
    """The value that all rows have in common, or null if they differ."""
    ANY = auto()
    """Three-valued OR of booleans: true if any row is true, else null if any row is null, else false."""
    MIN = auto()
    """The minimum of the non-null values."""
    MAX = auto()
    """The maximum of the non-null values."""
    TIME_MEAN = auto()
    """The mean weighted by duration, including silence. Models and members are averaged with their weights."""
    NON_SILENT_MEAN = auto()
    """The mean with the weights of the class probabilities. The producer must write null in silent rows."""
    UNION = auto()
    """The sorted distinct items of lists of strings, or null if there are none."""


@dataclass(frozen=True)
class ColumnSpec:
    """The definition of a column, or of a family of columns."""

    name: str
    """The column name. A name such as `p_*`, with one word before the underscore, defines a family."""
    dtype: pa.DataType
    reducer: Reducer | None = None
    """None if pooling computes the column from other columns, or drops it."""
    display_priority: float | None = None
    """A narrow terminal drops the columns with the lowest priority first. None hides the column."""
    display_decimals: int = 1
    is_keyword: bool = False
    """Whether the values are keywords, which the reader converts to lower case."""


COLUMN_SPECS = {
    spec.name: spec
    for spec in (
        ColumnSpec("file", pa.string(), Reducer.KEY, ALWAYS_DISPLAYED),
        ColumnSpec("site", pa.string(), Reducer.CUSTOM, ALWAYS_DISPLAYED),
        ColumnSpec("level", pa.string(), is_keyword=True),
        ColumnSpec("start_s", pa.float64(), Reducer.CUSTOM, 200),
        ColumnSpec("end_s", pa.float64(), Reducer.CUSTOM, 100),
        ColumnSpec("label", pa.string(), None, ALWAYS_DISPLAYED),
        ColumnSpec("confidence", pa.float64(), None, 160, display_decimals=3),
        ColumnSpec("similarity", pa.float64(), None, ALWAYS_DISPLAYED, display_decimals=3),
        ColumnSpec("status", pa.string(), None, ALWAYS_DISPLAYED, is_keyword=True),
        ColumnSpec("fold", pa.int64(), Reducer.KEY, 140),
        ColumnSpec("model", pa.string(), Reducer.KEY, 180),
        ColumnSpec("variant", pa.string(), Reducer.KEY, 170),
        ColumnSpec("pool", pa.string(), is_keyword=True),
        ColumnSpec("seen", pa.bool_(), Reducer.ANY, 60),
        ColumnSpec("level_db", pa.float64(), Reducer.CUSTOM, 30),
        ColumnSpec("laeq_db", pa.float64(), Reducer.CUSTOM, 150),
        ColumnSpec("la10_db", pa.float64(), None, 80),
        ColumnSpec("la90_db", pa.float64(), None, 110),
        ColumnSpec("lamax_db", pa.float64(), None, 70),
        ColumnSpec("start_time", pa.string(), Reducer.CUSTOM, 190),
        ColumnSpec("end_time", pa.string(), None, 20),
        ColumnSpec("unfamiliar", pa.float64(), Reducer.NON_SILENT_MEAN),
        ColumnSpec("min_confidence", pa.float64(), Reducer.NON_SILENT_MEAN),
        ColumnSpec("dropped_probability", pa.float64(), Reducer.NON_SILENT_MEAN),
        ColumnSpec("recording", pa.string(), Reducer.KEY),
        ColumnSpec("leaked", pa.bool_(), Reducer.ANY),
        ColumnSpec("caveats", pa.list_(pa.string()), Reducer.UNION),
        ColumnSpec("fingerprint", pa.int64(), Reducer.MIN),  # 49 bits, so float64 represents it exactly
        ColumnSpec("audio_id", pa.string(), Reducer.CONSTANT),
        ColumnSpec("recorded_s", pa.float64(), None, 90),
        ColumnSpec("silent_s", pa.float64(), None, 40),
        ColumnSpec("uncertain_s", pa.float64(), None, 50),
        ColumnSpec("seconds_*", pa.float64(), None, 10),
        ColumnSpec("tagseconds_*", pa.float64(), None, 105),
        ColumnSpec("tagenergy_*", pa.float64(), None, 15, display_decimals=3),
        ColumnSpec("file_duration_s", pa.float64()),
        ColumnSpec("clipped", pa.float64(), Reducer.TIME_MEAN, 25, display_decimals=3),
        ColumnSpec("calibration_db", pa.float64(), Reducer.TIME_MEAN),
        ColumnSpec("channel", pa.int64(), Reducer.CONSTANT),
        ColumnSpec("timezone", pa.string(), Reducer.CONSTANT),
        ColumnSpec("la_levels", LEVEL_LIST_TYPE),
        ColumnSpec("la_counts", LEVEL_COUNTS_TYPE),
        ColumnSpec("sources", pa.string()),
        ColumnSpec("tag_*", pa.float64(), Reducer.MAX, 155, display_decimals=3),
        ColumnSpec("tags", pa.list_(pa.string()), Reducer.UNION, 165),
        ColumnSpec("label_*", pa.string(), None, 130),
        ColumnSpec("confidence_*", pa.float64(), None, 120, display_decimals=3),
        ColumnSpec("p_*", pa.float64()),
    )
}
"""The specs by name, in the order of a table's columns."""


def get_column_spec(name: str) -> ColumnSpec:
    """Return the spec of the column `name` or of its family. An unregistered column is displayed and not pooled."""
    prefix, underscore, _ = name.partition("_")
    return (
        COLUMN_SPECS.get(name)
        or COLUMN_SPECS.get(f"{prefix}{underscore}*")
        or ColumnSpec(name, pa.string(), None, ALWAYS_DISPLAYED)
    )


def select_columns(names: Iterable[str], *reducers: Reducer) -> list[str]:
    """Return the `names` of the columns that have one of the `reducers`."""
    return [name for name in names if get_column_spec(name).reducer in reducers]


def sort_columns(names: Iterable[str]) -> list[str]:
    """Sort `names` into registry order. The sort is stable, and unregistered columns rank with the probabilities."""
    ranks = {name: rank for rank, name in enumerate(COLUMN_SPECS)}
    return sorted(names, key=lambda name: ranks.get(get_column_spec(name).name, ranks["p_*"]))
