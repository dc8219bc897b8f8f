"""Vectorized operations on time intervals that belong to groups, such as the windows of files."""

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.postprocessing.groups import Groups


def _accumulate_latest_ends(group_ids: IntArray, end_s: FloatArray) -> FloatArray:
    """Return the running maximum of `end_s` within each group. `group_ids` must be sorted."""
    # NumPy orders complex numbers lexicographically, so the running maximum restarts in each group.
    keys = np.column_stack([group_ids, end_s]).view(complex)[:, 0]
    return np.asarray(np.maximum.accumulate(keys).imag)


def cluster_intervals(group_ids: IntArray, start_s: FloatArray, end_s: FloatArray, min_overlap_s: float) -> Groups:
    """Cluster the intervals of each group that overlap by more than `min_overlap_s`, in order of group and time."""
    order = np.lexsort((start_s, group_ids))
    latest_ends_s = _accumulate_latest_ends(group_ids[order], end_s[order])
    starts_cluster = np.ones(len(order), bool)
    starts_cluster[1:] = (np.diff(group_ids[order]) > 0) | (start_s[order[1:]] + min_overlap_s >= latest_ends_s[:-1])
    cluster_ids = np.empty(len(order), int)
    cluster_ids[order] = np.cumsum(starts_cluster) - 1
    return Groups(cluster_ids, int(starts_cluster.sum()))


def trim_overlaps(group_ids: IntArray, start_s: FloatArray, end_s: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the start and the end of the time after 0 s that no earlier interval of the same group covers.

    Two windows can overlap, as the last two of a stretch do, and their common time then belongs to the earlier one. The
    intervals must be sorted by group and start, and the results are sorted too.
    """
    latest_ends_s = _accumulate_latest_ends(group_ids, end_s)
    previous_ends_s = np.where(np.diff(group_ids, prepend=-1) == 0, np.roll(latest_ends_s, 1), 0)
    return np.maximum(start_s, previous_ends_s), latest_ends_s
