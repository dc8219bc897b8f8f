"""Conversion between the prediction table's columns and NumPy arrays. `columns.py` defines the columns."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    Column,
    find_indices,
    get_column_or_nulls,
    to_bool_array,
    to_float_array,
    to_nullable_array,
    to_string_array,
)
from asctool.errors import AsctoolError, format_set_difference
from asctool.files.names import match_classes
from asctool.files.tables.columns import sort_columns

TABLE_FORMAT = 1
PROBABILITY_PREFIX = "p_"
SECONDS_PREFIX = "seconds_"
PERCENTILE_COLUMNS = {"la10_db": 90, "la90_db": 10, "lamax_db": 100}
"""The percentile of the 125 ms levels in each column. LA10 is exceeded 10% of the time, so it is percentile 90."""
UNCERTAINTY_COLUMNS = ("unfamiliar", "min_confidence")
UNFAMILIAR_THRESHOLD = 0.5
DROPPED_CLASS = ""
"""In arrays, the last class is the sum of those that a class map dropped, so that it is pooled like any other class.

A table has its probability in `DROPPED_COLUMN` instead, and the other probabilities are scaled to a sum of 1.
"""
DROPPED_COLUMN = "dropped_probability"
_MIN_RETAINED_PROBABILITY = 1e-16  # preserves the ranking of the retained classes if `DROPPED_COLUMN` rounds to 1


class Seen(IntEnum):
    """Whether a row's audio, or its recording, was used to fit the model. Ordered so that `max` is a logical OR."""

    NO = 0
    UNKNOWN = 1
    YES = 2


def read_seen_column(table: pa.Table, name: str = "seen") -> IntArray:
    """Convert the nullable boolean column `name` to `Seen` values. A missing column is `Seen.UNKNOWN` in every row."""
    if name not in table.column_names:
        return np.full(len(table), Seen.UNKNOWN, np.int8)
    seen = np.zeros(len(table), np.int8)
    seen[to_bool_array(table[name].is_null())] = Seen.UNKNOWN
    seen[to_bool_array(table[name])] = Seen.YES
    return seen


def build_seen_column(seen: IntArray) -> Column:
    """Convert `Seen` values to a nullable boolean column."""
    return pa.array(seen == Seen.YES, mask=seen == Seen.UNKNOWN)


def get_classes(table: pa.Table) -> list[str]:
    """Return the classes for which `table` has a probability column, in column order."""
    return [name.removeprefix(PROBABILITY_PREFIX) for name in table.column_names if name.startswith(PROBABILITY_PREFIX)]


def append_dropped_class(classes: Sequence[str], column_names: Collection[str]) -> list[str]:
    """Return `classes`, followed by `DROPPED_CLASS` if a table with `column_names` has dropped classes."""
    return [*classes, DROPPED_CLASS] if DROPPED_COLUMN in column_names else list(classes)


def get_probabilities(table: pa.Table, classes: Sequence[str]) -> FloatArray:
    """Return the probabilities of `classes` with shape (rows, classes). Silent rows are NaN."""
    if DROPPED_CLASS in classes:
        retained = get_probabilities(table, classes[:-1])
        dropped = np.nan_to_num(to_float_array(get_column_or_nulls(table, DROPPED_COLUMN, pa.float64())))
        retained *= np.maximum(1 - dropped, _MIN_RETAINED_PROBABILITY)[:, None]
        return np.vstack([retained.T, np.where(is_silent(retained), np.nan, dropped)]).T
    columns = np.empty((len(classes), len(table)))
    for name, values in zip(classes, columns):
        values[:] = to_float_array(table[PROBABILITY_PREFIX + name])
    return columns.T


def is_silent(probabilities: FloatArray) -> BoolArray:
    """Return the mask of silent (NaN) rows, with shape (...), for `probabilities` of shape (..., classes)."""
    return np.isnan(probabilities[..., 0])


def split_dropped_class(probabilities: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the probabilities of the retained classes, scaled to a sum of 1, and that of `DROPPED_CLASS`.

    If all retained classes have the probability 0, as after a unanimous vote, they get equal probabilities.
    """
    retained = np.asfortranarray(probabilities[:, :-1])
    retained = retained + ~retained.any(axis=1, keepdims=True)
    return retained / retained.sum(axis=1, keepdims=True), probabilities[:, -1]


def is_dropped_most_probable(confidence: FloatArray, dropped_probability: FloatArray) -> BoolArray:
    """Return the mask of the rows in which the dropped classes together are more probable than the label."""
    return dropped_probability > confidence * (1 - dropped_probability)


def build_label_column(classes: Sequence[str], probabilities: FloatArray) -> Column:
    """Return each row's most probable retained class, or null if the row is silent. The first class wins a tie."""
    probabilities = probabilities[:, :-1] if DROPPED_CLASS in classes else probabilities
    return to_string_array(list(classes)).take(pa.array(probabilities.argmax(axis=1), mask=is_silent(probabilities)))


def build_status_column(columns: Mapping[str, Column]) -> Column:
    """Return the status of each row of `columns`, of which only `confidence` is required.

    It is `silent` if `confidence` is null, `uncertain` if `confidence` is below `min_confidence`, `unfamiliar` reaches
    `UNFAMILIAR_THRESHOLD` or the dropped classes are the most probable, and otherwise `ok`.
    """
    ok, uncertain, silent = range(3)
    confidences = to_float_array(columns["confidence"])
    status = np.full(len(confidences), ok, np.int8)
    if "unfamiliar" in columns:
        status[to_float_array(columns["unfamiliar"]) >= UNFAMILIAR_THRESHOLD] = uncertain
    if "min_confidence" in columns:
        status[confidences < to_float_array(columns["min_confidence"])] = uncertain
    if DROPPED_COLUMN in columns:
        status[is_dropped_most_probable(confidences, to_float_array(columns[DROPPED_COLUMN]))] = uncertain
    status[np.isnan(confidences)] = silent
    return to_string_array(["ok", "uncertain", "silent"]).take(status)


def build_prediction_table(columns: Mapping[str, Any], classes: Sequence[str], probabilities: FloatArray) -> pa.Table:
    """Build a table from `columns` and `probabilities` of shape (rows, classes), with the columns in registry order.

    `label`, `confidence` and `status` are derived unless `columns` contains them. Columns that are None are omitted.
    """
    if DROPPED_CLASS in classes:
        return _build_retained_table(columns, classes[:-1], *split_dropped_class(probabilities))
    columns = {
        "label": build_label_column(classes, probabilities),
        "confidence": to_nullable_array(probabilities.max(axis=1)),
    } | {name: column for name, column in columns.items() if column is not None}
    if "status" not in columns:
        columns["status"] = build_status_column(columns)
    probability_columns = {
        PROBABILITY_PREFIX + name: to_nullable_array(values)
        for name, values in zip(classes, np.ascontiguousarray(probabilities.T))
    }
    return pa.table({name: columns[name] for name in sort_columns(columns)} | probability_columns)


def _build_retained_table(
    columns: Mapping[str, Any], classes: Sequence[str], probabilities: FloatArray, dropped_probability: FloatArray
) -> pa.Table:
    """Build a table of the retained `classes`. A label that is `DROPPED_CLASS` becomes the most probable of them."""
    labels = build_label_column(classes, probabilities)
    if "label" in columns:
        labels = pc.if_else(pc.equal(columns["label"], DROPPED_CLASS), labels, columns["label"])
    label_indices = find_indices(labels, to_string_array(list(classes)))
    retained_columns = {
        "label": labels,
        "confidence": to_nullable_array(probabilities[np.arange(len(labels)), label_indices]),
        DROPPED_COLUMN: to_nullable_array(dropped_probability),
    }
    return build_prediction_table({**columns, **retained_columns}, classes, probabilities)


def align_class_columns(table: pa.Table, table_name: str, classes: list[str], reference_name: str) -> pa.Table:
    """Rename the probability columns of `table` to the spelling of `classes`, which come from `reference_name`.

    Raises `AsctoolError` if the two sets of classes differ.
    """
    if (table_classes := get_classes(table)) == classes:
        return table
    matched_classes = match_classes(table_classes, classes)
    if set(matched_classes) != set(classes):
        raise AsctoolError(
            f"{table_name}: has other classes than {reference_name} "
            f"({format_set_difference(matched_classes, classes)}); combine only tables with the same classes"
        )
    return table.rename_columns(
        {PROBABILITY_PREFIX + old: PROBABILITY_PREFIX + new for old, new in zip(table_classes, matched_classes)}
    )
