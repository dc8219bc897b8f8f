"""The pruned greedy selection, against a direct implementation of its specification."""

from fractions import Fraction

import numpy as np
import pytest

from asctool.postprocessing.ensemble.greedy import select_greedily


def select_directly(probabilities, targets, folds, initial_members):
    """Score every candidate on every row in every round, with exact accuracies."""
    probabilities = np.nan_to_num(probabilities)
    fold_masks = [folds == fold for fold in np.unique(folds)]

    def rank_members(chosen_sum, chosen_count):
        def compute_key(member):
            sums = chosen_sum + probabilities[member]
            is_correct = sums.argmax(axis=1) == targets
            accuracy = sum(Fraction(int(is_correct[mask].sum()), int(mask.sum())) for mask in fold_masks)
            true_probabilities = sums[np.arange(len(targets)), targets] / (chosen_count + 1)
            return -accuracy, -np.log(np.maximum(true_probabilities, 1e-15)).mean().round(12)

        return sorted(range(len(probabilities)), key=compute_key)

    chosen = list(initial_members or rank_members(0, 0)[:3])
    total = probabilities[chosen].sum(axis=0)
    for _ in range(200):
        chosen.append(rank_members(total, len(chosen))[0])
        total += probabilities[chosen[-1]]
    return np.bincount(chosen, minlength=len(probabilities))


@pytest.mark.parametrize("initial_members", [None, [0, 2, 4]])
@pytest.mark.parametrize("kind", ["soft", "flat", "tied", "silent", "identical"])
def test_selection_equals_direct_implementation(kind, initial_members):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 4, 90)
    folds = rng.integers(1, 4, 90)
    probabilities = rng.dirichlet(np.full(4, 50 if kind == "flat" else 0.5), (5, 90))
    if kind == "soft":
        probabilities = (probabilities + 0.25 * np.eye(4)[targets]) / 1.25
    elif kind == "tied":
        probabilities = rng.multinomial(4, probabilities) / 4
    elif kind == "silent":
        probabilities[rng.random((5, 90)) < 0.3] = np.nan
    elif kind == "identical":
        probabilities[:] = probabilities[0]
    expected = select_directly(probabilities, targets, folds, initial_members)
    assert select_greedily(probabilities, targets, folds, initial_members).tolist() == expected.tolist()
