"""Bootstrap confidence intervals and a paired permutation test.

Both resample whole recordings, because the errors on clips of one recording are correlated.
"""

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.evaluation.scores import Interval, Intervals
from asctool.evaluation.trials import Trials
from asctool.postprocessing.system import NO_FOLD

_RESAMPLE_COUNT = 2000
_RESAMPLE_BATCH_SIZE = 100


def _sum_by_recording(
    recordings: IntArray, sum_indices: IntArray, values: FloatArray, sum_count: int
) -> tuple[FloatArray, IntArray]:
    """Reduce each recording to `sum_count` sums. Return the distinct vectors of sums and their recording counts.

    `values[i, j]` is added to sum `sum_indices[i, j]` of recording `recordings[j]`. Sampling the distinct vectors by
    their counts is equivalent to sampling recordings, and its cost does not grow with the number of recordings.
    """
    hash_keys = np.random.default_rng(0).integers(1, 2**63, sum_count, np.uint64)
    recording_ids = np.flatnonzero(np.bincount(recordings))
    hashes = np.zeros(recording_ids[-1] + 1, np.uint64)
    for row_indices, row_values in zip(sum_indices, values):
        np.add.at(hashes, recordings, hash_keys[row_indices] * np.rint(row_values * 1e6).astype(np.uint64))
    _, first_indices, counts = np.unique(hashes[recording_ids], return_index=True, return_counts=True)
    vector_indices = np.full(len(hashes), -1)  # only the first recording with each hash is summed
    vector_indices[recording_ids[first_indices]] = np.arange(len(counts))
    selected_trials = np.flatnonzero(vector_indices[recordings] >= 0)
    flat_indices = vector_indices[recordings[selected_trials]] * sum_count + sum_indices[:, selected_trials]
    sums = np.bincount(flat_indices.ravel(), values[:, selected_trials].ravel(), len(counts) * sum_count)
    return sums.reshape(-1, sum_count).astype(float), counts


def _bootstrap_sums(vectors: FloatArray, counts: IntArray) -> FloatArray:
    """Return the sum of the `vectors` in each bootstrap resample, with shape (resamples, sums)."""
    rng = np.random.default_rng(0)
    return np.concatenate(
        [
            rng.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLE_BATCH_SIZE) @ vectors
            for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE)
        ]
    )


def _compute_percentile_interval(values: FloatArray) -> Interval:
    return list(map(float, np.quantile(values, (0.025, 0.975), method="nearest")))


def compute_intervals(trials: Trials, recording_count: int) -> Intervals:
    """Return the 95% percentile intervals of the three accuracies. They require at least two recordings."""
    if recording_count < 2:
        return Intervals(None, None, None)
    return Intervals(
        accuracy=_bootstrap_mean_accuracy(trials, np.zeros_like(trials.truth)),
        macro_accuracy=_bootstrap_mean_accuracy(trials, trials.truth),
        fold_mean_accuracy=None if (trials.fold == NO_FOLD).any() else _bootstrap_mean_accuracy(trials, trials.fold),
    )


def _bootstrap_mean_accuracy(trials: Trials, group_ids: IntArray) -> Interval:
    """Return the interval of the mean of the groups' accuracies. `group_ids` has one element per trial."""
    group_ids = np.unique(group_ids, return_inverse=True)[1] if group_ids.max() > len(trials.classes) else group_ids
    sum_indices = np.array([2 * group_ids, 2 * group_ids + 1])
    values = np.array([trials.weight * trials.correct, trials.weight])
    sums = _bootstrap_sums(*_sum_by_recording(trials.recording, sum_indices, values, int(sum_indices.max()) + 1))
    support = sums[:, 1::2]
    accuracies = sums[:, ::2] / np.maximum(support, 1e-12)
    return _compute_percentile_interval(accuracies.sum(axis=1) / (support > 0).sum(axis=1))


def compare_paired_accuracy(trials: Trials, baseline_trials: Trials) -> tuple[float, Interval | None, float]:
    """Return the accuracy of `trials` minus that of `baseline_trials`, its 95% interval, and a two-sided p-value.

    Both must cover the same clips. The p-value is from a permutation test that swaps the systems per recording.
    """
    # The four sums are the correct weight and the total weight of the system, and then those of the baseline.
    sum_indices = np.repeat([[0, 2], [1, 3]], [len(trials), len(baseline_trials)], axis=1)
    values = np.concatenate([[side.weight * side.correct, side.weight] for side in (trials, baseline_trials)], axis=1)
    recordings = np.concatenate([trials.recording, baseline_trials.recording])
    vectors, counts = _sum_by_recording(recordings, sum_indices, values, 4)
    correct, support, baseline_correct, baseline_support = counts @ vectors
    resampled = _bootstrap_sums(vectors, counts)
    resampled_differences = resampled[:, 0] / resampled[:, 1] - resampled[:, 2] / resampled[:, 3]
    contributions = vectors[:, 0] / support - vectors[:, 2] / baseline_support
    sign_sums = 2 * np.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLE_COUNT, len(counts))) - counts
    extreme_count = (abs(sign_sums @ contributions) >= abs(counts @ contributions) - 1e-12).sum()
    return (
        float(correct / support - baseline_correct / baseline_support),
        _compute_percentile_interval(resampled_differences) if counts.sum() > 1 else None,
        float((1 + extreme_count) / (1 + _RESAMPLE_COUNT)),
    )
