"""Stratified splits that keep all items (clips or windows) of a recording together."""

from collections.abc import Sequence

import numpy as np

from asctool.arrays import BoolArray, IntArray
from asctool.datasets.labels.spans import find_main_labels


def _summarize_recordings(recordings: IntArray, labels: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Return each item's 0-based recording index, and each recording's most frequent label and item count."""
    _, recording_indices, sizes = np.unique(recordings, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(np.column_stack([recording_indices, labels]), axis=0, return_counts=True)
    return recording_indices, find_main_labels(pairs[:, 0], pairs[:, 1], counts, len(sizes)), sizes


def assign_stratified_group_folds(recordings: IntArray, labels: IntArray, fold_count: int, seed: int) -> IntArray:
    """Return each item's 0-based fold index. `recordings` and `labels` have one element per item.

    The recordings of each class are assigned, largest first, to the fold that has the fewest items of that class.
    """
    recording_indices, main_labels, sizes = _summarize_recordings(recordings, labels)
    permutation = np.random.default_rng(seed).permutation(len(sizes))
    class_fold_sizes = np.zeros((labels.max() + 1, fold_count), int)
    fold_sizes = np.zeros(fold_count, int)
    fold_indices = np.zeros(len(sizes), int)
    for recording in permutation[np.lexsort((-sizes[permutation], main_labels[permutation]))]:
        fold_indices[recording] = fold_index = np.lexsort((fold_sizes, class_fold_sizes[main_labels[recording]]))[0]
        class_fold_sizes[main_labels[recording], fold_index] += sizes[recording]
        fold_sizes[fold_index] += sizes[recording]
    return fold_indices[recording_indices]


def restore_missing_classes(validation_mask: BoolArray, recordings: IntArray, labels: IntArray) -> BoolArray:
    """Return `validation_mask` without the recordings of any class that would have no training items."""
    missing_classes = np.setdiff1d(labels, labels[~validation_mask])
    return validation_mask & ~np.isin(recordings, recordings[np.isin(labels, missing_classes)])


def select_validation_set(recordings: IntArray, labels: IntArray, fraction: float, seed: int) -> BoolArray:
    """Return a mask that selects whole recordings with about `fraction` of each class's items."""
    recording_indices, main_labels, sizes = _summarize_recordings(recordings, labels)
    rng = np.random.default_rng(seed)
    permutation = rng.permutation(len(sizes))
    is_selected = np.zeros(len(sizes), bool)
    target_count = 0.0  # the rounding error of each class carries over to the next
    for label in rng.permutation(np.unique(main_labels)):
        candidates = permutation[main_labels[permutation] == label]
        target_count += fraction * sizes[candidates].sum()
        count = np.searchsorted(np.cumsum(sizes[candidates[:-1]]) - sizes[candidates[:-1]] / 2, target_count)
        is_selected[candidates[:count]] = True
        target_count -= sizes[candidates[:count]].sum()
    return restore_missing_classes(is_selected[recording_indices], recordings, labels)


def find_leaking_clips(training_clips: IntArray, test_clips: IntArray, recordings: IntArray) -> BoolArray:
    """Return a mask of the `training_clips` that share a recording with a test clip. `recordings` is per clip."""
    return np.isin(recordings[training_clips], recordings[test_clips])


def merge_paired_recordings(recordings: IntArray, clip_pairs: IntArray) -> IntArray:
    """Return each clip's recording ID after merging the `recordings` of each row of `clip_pairs`, (pairs, 2)."""
    return merge_identical_recordings(recordings, clip_pairs.ravel(), np.arange(clip_pairs.size) // 2)


def merge_identical_recordings(
    recordings: IntArray, clips: Sequence[int] | IntArray, fingerprints: Sequence[int] | IntArray
) -> IntArray:
    """Return each clip's recording ID after merging the `recordings` that share a fingerprint.

    Clip `clips[i]` contains audio with `fingerprints[i]`. If nothing is merged, `recordings` itself is returned.
    """
    owners = recordings[np.array(clips, int)]
    _, first_indices, inverse = np.unique(np.array(fingerprints, np.int64), return_index=True, return_inverse=True)
    first_owners = owners[first_indices][inverse]
    if not (is_duplicate := owners != first_owners).any():
        return recordings
    duplicates = owners[is_duplicate]
    originals = first_owners[is_duplicate]
    recording_count = recordings.max() + 1
    components = find_connected_components(recording_count, np.stack([duplicates, originals]))
    component_ids = np.arange(recording_count)
    component_ids[components[originals[::-1]]] = originals[::-1]  # merged recordings get the ID of the first original
    return np.asarray(component_ids[components[recordings]])


def find_connected_components(node_count: int, edges: IntArray) -> IntArray:
    """Return the lowest node index in each node's component. `edges` has the shape (2, edge count).

    SciPy has this function, but is not part of the prediction-only install.
    """
    roots = np.arange(node_count)
    while (roots[edges[0]] != roots[edges[1]]).any():
        np.minimum.at(roots, roots[edges].max(axis=0), roots[edges].min(axis=0))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots
