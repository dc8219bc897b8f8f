"""Linear discriminant analysis with equal priors, and a covariance shrunk towards a multiple of the identity."""

from collections.abc import Iterator

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.training.learners.cholesky import CholeskyFactor

_ROWS_PER_BLOCK = 1024
_MIN_FEATURES_PER_ROW = 3  # for a projection onto the span of the rows to save time


def _iter_groups(group_ids: IntArray) -> Iterator[tuple[int, IntArray]]:
    """Yield each distinct value of `group_ids` with its indices."""
    order = np.argsort(group_ids, kind="stable")
    values, offsets = np.unique(group_ids[order], return_index=True)
    yield from zip(values.tolist(), np.split(order, offsets[1:]))


def _sum_by_class(rows: FloatArray, labels: IntArray, class_count: int) -> FloatArray:
    sums = np.zeros((class_count, rows.shape[1]), np.float32)
    for label, indices in _iter_groups(labels):
        sums[label] = rows[indices].sum(0)
    return sums


def _project_onto_row_space(features: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the coordinates of `features` in an orthonormal basis of its rows, and that basis as rows."""
    rows = features.astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
    nonzero_mask = eigenvalues > 1e-10 * eigenvalues[-1]
    norms = np.sqrt(eigenvalues[nonzero_mask])
    directions = eigenvectors[:, nonzero_mask]
    return (directions * norms).astype(np.float32), ((directions / norms).T @ rows).astype(np.float32)


class LinearDiscriminant:
    """A discriminant fitted to float32 `features`, (windows, features), with one label and one recording ID per window.

    In the within-class covariance, the variation between recordings has `emphasis` times the weight of the variation
    within a recording. Averaging a clip's windows removes the latter, whereas every new recording has the former.

    Attributes:
        class_means: The mean features of each class, (classes, features).
        weights: With `bias`, maps features to logits. Its shape is (classes, features).
    """

    def __init__(
        self,
        features: FloatArray,
        labels: IntArray,
        recording_ids: IntArray,
        class_count: int,
        shrinkage: float,
        emphasis: float,
    ) -> None:
        element_count = features.size
        basis = None
        # The discriminant is invariant to rotations, and its weights lie in the span of the rows.
        if features.shape[1] >= _MIN_FEATURES_PER_ROW * len(features):
            features, basis = _project_onto_row_space(features)
        self._features = features
        self._labels = labels
        self._recording_ids = recording_ids
        self._emphasis = emphasis
        self._class_sizes = np.bincount(labels, minlength=class_count).astype(np.float32)[:, None]
        self.class_means = _sum_by_class(features, labels, class_count) / self._class_sizes.clip(min=1)
        covariance = np.zeros((features.shape[1], features.shape[1]), np.float32)
        block_ids = np.unique(recording_ids, return_inverse=True)[1] % (len(features) // _ROWS_PER_BLOCK + 1)
        for mask in (block_ids == block_id for block_id in np.unique(block_ids)):
            residuals = self._weight_residuals(features[mask] - self.class_means[labels[mask]], mask)
            covariance += residuals.T @ residuals
        ridge = shrinkage * max(float(covariance.trace()) / element_count, 0.01)
        self._row_weight = (1 - shrinkage) / len(features)
        covariance *= self._row_weight
        covariance[np.diag_indices_from(covariance)] += ridge
        self._cholesky = CholeskyFactor(covariance)
        self._whitened_means = self._cholesky.solve(self.class_means)
        self.weights = self._cholesky.solve_transposed(self._whitened_means)
        if basis is not None:
            self.class_means = self.class_means @ basis
            self.weights = self.weights @ basis
        self.bias: FloatArray = -0.5 * np.square(self._whitened_means).sum(1)

    def _weight_residuals(self, residuals: FloatArray, mask: BoolArray) -> FloatArray:
        """Scale the mean of each recording and class in `residuals` by the square root of `emphasis`, in place.

        `mask` selects the training rows that `residuals` belong to, and must select complete recordings.
        """
        if self._emphasis != 1:
            for _, indices in _iter_groups(self._recording_ids[mask] * len(self._class_sizes) + self._labels[mask]):
                group = residuals[indices]
                residuals[indices] = group + group.sum(0) * ((self._emphasis**0.5 - 1) / len(group))
        return residuals

    def compute_logit_projection(self) -> FloatArray:
        """Return the (classes, classes - 1) map from logits minus the bias to the whitened span of the class means."""
        centered = (self._whitened_means - self._whitened_means.mean(0)).astype(float)
        eigenvalues, eigenvectors = np.linalg.eigh(centered @ centered.T)
        min_eigenvalue = 1e-6 * eigenvalues[-1] + 1e-12
        return np.asarray(eigenvectors[:, 1:] / np.sqrt(eigenvalues[1:].clip(min=min_eigenvalue)), np.float32)

    def compute_held_out_logits(self, mask: BoolArray) -> FloatArray:
        """Return the logits of the rows in `mask`, which selects complete recordings, as if fitted without them.

        Removing rows is a low-rank update of the covariance, so the Woodbury identity avoids a refit.
        """
        rows = self._cholesky.solve(self._features[mask])
        labels = self._labels[mask]
        residuals = self._weight_residuals(rows - self._whitened_means[labels], mask)
        sums = _sum_by_class(residuals, labels, len(self._class_sizes))
        held_out_sizes = np.bincount(labels, minlength=len(sums)).astype(np.float32)[:, None]
        remaining_sizes = (self._class_sizes - held_out_sizes).clip(min=1)
        means = self._whitened_means - sums / remaining_sizes / self._emphasis**0.5
        mean_shifts = (sums / np.sqrt(remaining_sizes))[np.unique(labels)]
        update = (np.concatenate([residuals, mean_shifts]) * self._row_weight**0.5).astype(float)
        capacitance = np.eye(len(update)) - update @ update.T
        weights = means + (np.linalg.solve(capacitance, update @ means.T).T @ update).astype(np.float32)
        return np.asarray(rows @ weights.T - 0.5 * (means * weights).sum(1))
