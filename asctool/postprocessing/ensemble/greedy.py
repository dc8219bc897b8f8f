"""Forward selection of ensemble members with replacement (Caruana et al., 2004), on arrays."""

import numpy as np

from asctool.arrays import FloatArray, IntArray

_ROUND_COUNT = 200
_INITIAL_MEMBER_COUNT = 3
_MARGIN_TOLERANCE = 1e-9  # exceeds the rounding error of a sum over all rounds


class _Ensemble:
    """The summed probabilities of the members that were added, and the accuracy that one more member would give.

    The target class of each row is stored separately from the others, and is -inf in their arrays. Rows are the last
    axis, because NumPy reduces over a short last axis many times more slowly.
    """

    def __init__(self, probabilities: FloatArray, targets: IntArray, row_weights: FloatArray) -> None:
        """`probabilities` has the shape (members, rows, classes). `targets` and `row_weights` are per row."""
        rows = np.arange(len(targets))
        self._targets = targets
        self._row_weights = row_weights
        self._target_values = np.ascontiguousarray(probabilities[:, rows, targets])
        self._other_values = probabilities.transpose(0, 2, 1).copy()
        self._other_values[:, targets, rows] = 0
        self._max_gain = self._target_values.max(axis=0) + _MARGIN_TOLERANCE
        self._max_loss = (self._other_values.max(axis=1) - self._target_values).max(axis=0) + _MARGIN_TOLERANCE
        self._target_sums = np.zeros(len(targets))
        self._other_sums = np.zeros(self._other_values.shape[1:])
        self._other_sums[targets, rows] = -np.inf

    def add_member(self, member_index: int) -> None:
        """Add the probabilities of one member to the sums."""
        self._target_sums += self._target_values[member_index]
        self._other_sums += self._other_values[member_index]

    def score_candidates(self) -> FloatArray:
        """Return, for each member, the weight of the rows that are correct if it is added, minus a common constant.

        A row is omitted if no member can change the sign of its margin. The margins grow with each round, so that
        applies to most rows.
        """
        margins = self._target_sums - self._other_sums.max(axis=0)
        rows = np.flatnonzero((margins >= -self._max_gain) & (margins <= self._max_loss))
        other_sums = self._other_sums.take(rows, axis=1)
        target_sums = self._target_sums[rows] + self._target_values.take(rows, axis=1)
        is_correct = np.empty(target_sums.shape, bool)
        for member_index, other_values in enumerate(self._other_values):
            sums = other_values.take(rows, axis=1)
            sums += other_sums
            max_sums = sums.max(axis=0)
            is_correct[member_index] = target_sums[member_index] > max_sums
            if len(ties := np.flatnonzero(target_sums[member_index] == max_sums)):  # the first class wins a tie
                is_correct[member_index, ties] = self._targets[rows[ties]] < sums[:, ties].argmax(axis=0)
        return np.asarray(is_correct @ self._row_weights[rows]).round(10)


def select_greedily(
    probabilities: FloatArray, targets: IntArray, folds: IntArray, initial_members: list[int] | None
) -> FloatArray:
    """Return how often each member is chosen. `probabilities` has the shape (members, rows, classes).

    Each round adds the member that maximizes the mean accuracy over `folds`; log loss breaks ties. The selection starts
    from `initial_members`, or else from the three best members.
    """
    probabilities = np.nan_to_num(probabilities)
    _, fold_indices, fold_sizes = np.unique(folds, return_inverse=True, return_counts=True)
    target_probabilities = np.ascontiguousarray(probabilities[:, np.arange(len(targets)), targets])
    predictions = probabilities.argmax(axis=2)
    # If all members agree on a row, no weights can change its label.
    rows = np.flatnonzero((predictions != predictions[0]).any(axis=0))
    ensemble = _Ensemble(probabilities[:, rows], targets[rows], 1 / fold_sizes[fold_indices[rows]])
    counts = np.zeros(len(probabilities))

    def compute_log_loss(candidates: IntArray) -> FloatArray:
        sums = counts @ target_probabilities
        means = ((sums + target_probabilities[candidate]) / (counts.sum() + 1) for candidate in candidates)
        return np.round([-np.log(np.maximum(values, 1e-15)).mean() for values in means], 12)

    if initial_members is None:
        ranking = np.lexsort((compute_log_loss(np.arange(len(counts))), -ensemble.score_candidates()))
        initial_members = sorted(ranking[:_INITIAL_MEMBER_COUNT].tolist())
    for member_index in initial_members:
        counts[member_index] += 1
        ensemble.add_member(member_index)
    for _ in range(_ROUND_COUNT):
        scores = ensemble.score_candidates()
        candidates = np.flatnonzero(scores == scores.max())
        best_member = candidates[compute_log_loss(candidates).argmin() if len(candidates) > 1 else 0]
        counts[best_member] += 1
        ensemble.add_member(best_member)
    return counts
