"""Combines probabilities of shape (members, rows, classes), in which a member's silent rows are NaN."""

import numpy as np

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column
from asctool.files.tables.schema import build_label_column, is_silent
from asctool.postprocessing.ensemble.members import Members
from asctool.postprocessing.probabilities import compute_log, compute_softmax, compute_votes, normalize_rows


def _compute_weighted_sum(values: FloatArray, weights: FloatArray) -> FloatArray:
    silent_mask = is_silent(values)[..., None]
    return np.asarray(
        np.einsum("m,mrc->rc", weights, np.where(silent_mask, 0, values) if silent_mask.any() else values)
    )


def compute_weighted_mean(probabilities: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted mean over the members that are not silent, with shape (rows, classes)."""
    return normalize_rows(_compute_weighted_sum(probabilities, weights))


def combine_members(
    members: Members, rows: slice, method: str, weights: FloatArray
) -> tuple[FloatArray, Column | None]:
    """Return the combined probabilities of `rows` and, for `vote`, the labels, since vote fractions can be tied."""
    probabilities = members.get_probabilities(rows)
    if method == "mean":
        return compute_weighted_mean(probabilities, weights), None
    if method == "product":  # the weights are exponents, scaled to a mean of 1
        product = compute_softmax(_compute_weighted_sum(compute_log(probabilities), weights / weights.mean()))
        return np.where(np.isnan(compute_weighted_mean(probabilities, weights)), np.nan, product), None
    votes = np.array(
        [compute_votes(table[rows], values, members.classes) for table, values in zip(members.tables, probabilities)]
    )
    labels = build_label_column(members.classes, compute_weighted_mean(votes, weights).round(13))
    return compute_weighted_mean(np.rint(votes), weights), labels
