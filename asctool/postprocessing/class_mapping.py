"""Applies a class map to probabilities and to prediction tables."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray
from asctool.arrow_utils import decode_dictionary, find_indices, to_bool_array, to_string_array
from asctool.files.class_map import ClassMap
from asctool.files.tables.schema import (
    PROBABILITY_PREFIX,
    append_dropped_class,
    build_prediction_table,
    get_classes,
    get_probabilities,
    is_silent,
)


def build_class_matrix(class_map: ClassMap, classes: Sequence[str]) -> FloatArray:
    """Return the matrix, (classes, new classes), that sums probabilities in the order of `ClassMap.map_classes`."""
    new_classes = class_map.map_classes(classes)
    return np.eye(len(new_classes))[list(map(new_classes.index, class_map.map_names(classes)))]


def map_table(table: pa.Table, class_map: ClassMap, label_classes: Sequence[str] = ()) -> pa.Table:
    """Return `table` with summed probabilities, and with the `label`, `confidence` and `status` that follow from them.

    A table without probabilities must have only the labels `label_classes`. A dropped one becomes `DROPPED_CLASS`.
    """
    classes = append_dropped_class(get_classes(table), table.column_names) if get_classes(table) else label_classes
    columns = dict(zip(table.column_names, table.columns))
    if "label" in columns:
        indices = find_indices(decode_dictionary(table["label"]), to_string_array(list(classes)))
        columns["label"] = to_string_array(class_map.map_names(classes)).take(pa.array(indices, mask=indices < 0))
    if not get_classes(table):
        return pa.table(columns)

    new_classes = class_map.map_classes(classes)
    probabilities = _sum_probabilities(get_probabilities(table, classes), build_class_matrix(class_map, classes))
    best_indices = probabilities.argmax(axis=1)
    if "label" in columns:  # the label decides ties, such as those of votes
        indices = find_indices(columns["label"], to_string_array(new_classes))
        is_best = (indices >= 0) & (probabilities[np.arange(len(table)), indices] == probabilities.max(axis=1))
        best_indices = np.where(is_best, indices, best_indices)
    columns = {name: column for name, column in columns.items() if not _depends_on_classes(name)}
    columns["label"] = to_string_array(new_classes).take(pa.array(best_indices, mask=is_silent(probabilities)))
    mapped = build_prediction_table(columns, new_classes, probabilities)
    if "status" in table.column_names and "min_confidence" not in columns:  # the threshold is unknown
        was_uncertain = to_bool_array(pc.equal(decode_dictionary(table["status"]), "uncertain"))
        status = pc.if_else(was_uncertain, "uncertain", mapped["status"])
        mapped = mapped.set_column(mapped.column_names.index("status"), "status", status)
    return mapped


def _sum_probabilities(probabilities: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return `probabilities @ matrix`, at most 1. Unlike that of BLAS, the rounding is independent of the row count."""
    sums = np.zeros((matrix.shape[1], len(probabilities)))
    for index, new_index in zip(*matrix.nonzero()):
        sums[new_index] += probabilities[:, index]
    return np.minimum(sums, 1).T


def _depends_on_classes(name: str) -> bool:
    """Return whether the column `name` contains a probability, a ranked class or the status."""
    family, _, rank = name.partition("_")
    is_ranked = family in ("label", "confidence") and (not rank or rank.isdigit())
    return is_ranked or name == "status" or name.startswith(PROBABILITY_PREFIX)
