"""Temperature scaling: fit one factor on the logits so that confidence matches accuracy."""

import numpy as np

from asctool.arrays import FloatArray, IntArray

_MAX_LOGIT_COUNT = 1 << 20  # enough to fit a few parameters


class ClipSample:
    """A random sample of whole clips with at most about a million logits. `clip_ids` has one item per window."""

    def __init__(self, clip_ids: IntArray, class_count: int) -> None:
        stride = len(clip_ids) * class_count // _MAX_LOGIT_COUNT + 1
        rows = np.flatnonzero(np.isin(clip_ids, np.random.default_rng(0).permutation(np.unique(clip_ids))[::stride]))
        self.rows = rows[np.argsort(clip_ids[rows], kind="stable")]
        """The indices of the sampled windows, sorted by clip."""
        _, self._offsets, self._window_counts = np.unique(clip_ids[self.rows], return_index=True, return_counts=True)
        self.first_rows = self.rows[self._offsets]
        """The index of each sampled clip's first window."""

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        """Return each clip's mean probabilities, (clips, classes), from the `logits` of the windows in `rows`."""
        probabilities = np.exp(logits - logits.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        return np.asarray(np.add.reduceat(probabilities, self._offsets) / self._window_counts[:, None])


def fit_scale(logits: FloatArray, labels: IntArray, clip_ids: IntArray, recording_count: int) -> float:
    """Return the factor on `logits`, (windows, classes), that minimizes the Brier score of the clips' confidences.

    A clip's probabilities are the mean over its windows. Log loss is not used, because a few confidently misclassified
    recordings would lower every confidence. As in Platt scaling, the targets assume one additional misclassified
    recording, so that a few correct predictions do not produce a confidence of 1.
    """
    sample = ClipSample(clip_ids, logits.shape[1])
    sampled_logits = logits[sample.rows].astype(float)

    def compute_brier_score(log_scale: float) -> float:
        probabilities = sample.compute_probabilities(sampled_logits * np.exp(log_scale))
        is_correct = probabilities.argmax(1) == labels[sample.first_rows]
        return float(np.square(probabilities.max(1) - (1 - 1 / (recording_count + 2)) * is_correct).mean())

    log_scale = -float(np.log(sampled_logits.std(1, ddof=1).mean() + 1e-9))
    for radius in 5.0, 0.5, 0.05:  # coarse-to-fine grid search
        log_scale = min(np.linspace(log_scale - radius, log_scale + radius, 21).tolist(), key=compute_brier_score)
    return float(np.exp(log_scale))
