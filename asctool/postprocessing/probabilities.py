"""Arithmetic on probabilities of shape (rows, classes), in which silent rows are NaN."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.arrow_utils import find_indices, get_column_or_nulls, to_string_array
from asctool.files.tables.schema import DROPPED_CLASS, get_classes, get_probabilities

_TIE_BREAK_WEIGHT = 1e-9
"""The weight with which a row's probabilities are added to its vote, so that the more confident class wins a tie."""
_LOG_FLOOR = 1e-300


def get_probabilities_or_one_hot(table: pa.Table, classes: Sequence[str]) -> FloatArray:
    """Return the probabilities of `table` or, if it has none, its one-hot encoded labels."""
    if get_classes(table):
        return get_probabilities(table, classes)
    encodings = np.vstack([np.eye(len(classes)), np.full(len(classes), np.nan)])  # index -1 is a silent row
    return encodings[find_indices(table["label"], to_string_array(classes))]


def compute_votes(table: pa.Table, probabilities: FloatArray, classes: Sequence[str]) -> FloatArray:
    """Return a one-hot vote, plus a tie-break term, for each row's label or, without one, its most probable class."""
    labels = find_indices(get_column_or_nulls(table, "label"), to_string_array(classes))
    if DROPPED_CLASS in classes:  # the label of such a row is the second most probable class
        labels = np.where(probabilities.argmax(axis=1) == len(classes) - 1, -1, labels)
    votes = probabilities * _TIE_BREAK_WEIGHT
    votes[np.arange(len(probabilities)), np.where(labels >= 0, labels, probabilities.argmax(axis=1))] += 1
    return votes


def compute_log(probabilities: FloatArray) -> FloatArray:
    """Return the natural logarithm, with a floor that keeps it finite for a probability of 0."""
    return np.log(np.maximum(probabilities, _LOG_FLOOR))


def normalize_rows(values: FloatArray) -> FloatArray:
    """Scale each row to sum to 1. A row of zeros becomes NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(values / values.sum(axis=1, keepdims=True))


def compute_softmax(logits: FloatArray) -> FloatArray:
    """Return the softmax of each row of `logits`."""
    return normalize_rows(np.exp(logits - logits.max(axis=1, keepdims=True)))


def remove_log_floor(values: FloatArray) -> FloatArray:
    """Set `values` below 1e-290 to 0, reversing the floor in `compute_log`."""
    return np.where(values < 1e10 * _LOG_FLOOR, 0, values)
