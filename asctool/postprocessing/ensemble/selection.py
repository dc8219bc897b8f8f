"""Greedy selection of the weights of an ensemble's members on labeled clips."""

from dataclasses import dataclass

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import factorize_sorted, find_indices, list_unique_values, to_string_array
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.splits import assign_stratified_group_folds, find_leaking_clips
from asctool.errors import AsctoolError, format_count
from asctool.files.names import match_classes
from asctool.files.tables.schema import is_silent
from asctool.files.weights import Weights
from asctool.postprocessing.ensemble.combining import compute_weighted_mean
from asctool.postprocessing.ensemble.greedy import select_greedily
from asctool.postprocessing.ensemble.members import Members

_DEFAULT_FOLD_COUNT = 5
_INITIAL_VIEWS = ("lr", "ms", "hpss")


def _find_initial_members(names: list[str]) -> list[int] | None:
    """Return the indices of the paper's `_INITIAL_VIEWS` among the members' `names`, or None if one is missing."""
    views = [name.partition("+")[0] for name in names]
    return sorted(map(views.index, _INITIAL_VIEWS)) if set(_INITIAL_VIEWS) <= set(views) else None


@dataclass(frozen=True)
class Selection:
    """The result of `--method select`."""

    weights: Weights
    """The weights that were selected on all labeled rows."""
    probabilities: FloatArray
    """The combined probabilities, of shape (rows, classes)."""
    labeled_rows: IntArray


def select_weights(members: Members, labels: Labels, in_sample: bool) -> Selection:
    """Select weights on `labels`, and combine `members` with them.

    Unless `in_sample`, each fold's rows are combined with weights that are selected on the other folds' recordings.
    """
    labeled_rows = np.flatnonzero(members.clip_index >= 0)
    if labels.has_segments or not len(labeled_rows):
        raise AsctoolError(f"{labels.origin}: has no clip-level labels for these clips; pass the members' clip labels")
    class_indices = find_indices(
        to_string_array(match_classes(labels.classes, members.classes)), to_string_array(members.classes)
    )
    row_labels = labels.spans.label[members.clip_index]
    targets = class_indices[row_labels]
    recordings = factorize_sorted(labels.clips["recording"])[0][members.clip_index]
    if len(unknown_rows := labeled_rows[targets[labeled_rows] < 0]):
        raise AsctoolError(
            f"{labels.origin}: has the class {labels.classes[row_labels[unknown_rows[0]]]}, which the members do not "
            "predict; use the same class names in both"
        )
    probabilities = members.get_probabilities()
    initial_members = _find_initial_members(members.names)

    def select_on_rows(rows: IntArray) -> FloatArray:
        return select_greedily(probabilities[:, rows], targets[rows], members.fold[rows], initial_members)

    counts = select_on_rows(labeled_rows)
    combined = compute_weighted_mean(probabilities, counts)
    if not in_sample:
        folds = members.fold[labeled_rows]
        if len(np.unique(folds)) < 2:
            folds = assign_stratified_group_folds(
                recordings[labeled_rows], targets[labeled_rows], _DEFAULT_FOLD_COUNT, seed=0
            )
        for fold in np.unique(folds):
            test_rows = labeled_rows[folds == fold]
            if not len(training_rows := labeled_rows[~find_leaking_clips(labeled_rows, test_rows, recordings)]):
                raise AsctoolError(
                    f"{labels.origin}: no recordings remain on which to select the weights for "
                    f"{format_count(len(test_rows), 'clip')}; add recordings, or use --in-sample"
                )
            combined[test_rows] = compute_weighted_mean(probabilities[:, test_rows], select_on_rows(training_rows))
    by_member = {name: float(counts[np.array(members.names) == name].sum() / counts.sum()) for name in members.names}
    selected_on = tuple(list_unique_values(members.files.take(labeled_rows)))
    non_silent_rows = labeled_rows[~is_silent(combined[labeled_rows])]
    fingerprints = np.unique(members.reduce_carried_columns(counts).arrays["fingerprint"][non_silent_rows])
    known_fingerprints = () if np.isnan(fingerprints).any() else tuple(fingerprints.astype(int).tolist())
    return Selection(Weights(by_member, selected_on, fingerprints=known_fingerprints), combined, labeled_rows)
