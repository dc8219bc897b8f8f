"""Fits a kernel logistic regression on the base model's embedding.

With the base model's probabilities `p`, the Gaussian kernel `k` between its unit-length embedding and each prototype,
and the gate `g = max(k)`, the logits are

    log(p ** (1 - g * DISCOUNT) + g * floors) + k @ weights

The kernel decays with the distance from the corrections, so the probabilities of dissimilar audio barely change. The
constants were chosen on `places/train` and TUT 2016.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.datasets.splits import assign_stratified_group_folds
from asctool.postprocessing.probabilities import compute_softmax
from asctool.training.adaptation.examples import Examples

DISCOUNT = 0.4
"""The reduction of the base model's log-probabilities near the corrections. It is overconfident in a new domain."""
MIN_PROBABILITY = 1e-30
"""Keeps the logarithm finite in float32."""
FAMILIAR_SIMILARITY = 0.85
"""The cosine similarity to a prototype above which a window counts as the same kind of audio."""

# The parameters of the narrowest and of the widest kernel.
_DECAY_RATES = 24.0, 3.0
_PLATEAU_SIMILARITIES = FAMILIAR_SIMILARITY, 1.0
# The kernel's width, from 0 to 1, is the product of two factors that are interpolated between these points.
_WIDTH_BY_CLASS_COUNT = (3, 8), (0.0, 1.0)
_WIDTH_BY_BETWEEN_CLASS_SIMILARITY = (0.025, 0.06), (0.7, 1.0)

_KNOWN_CLASS_FLOOR = 0.002  # lets the head select a corrected class that the base model excludes
_NEW_CLASS_FLOOR = 0.1
_MAX_PROTOTYPE_COUNT = 512
_MAX_CANDIDATE_COUNT = 4096
_MIN_EIGENVALUE = 1e-3  # of the prototypes' kernel matrix; smaller ones would amplify float32 rounding errors
_DEFAULT_PENALTY = 0.01
_PENALTIES = 0.006, 0.025, 0.1
_ITERATION_COUNT = 80
_FOLD_COUNT = 4
_MIN_RECORDINGS_PER_CLASS = 3  # for cross-validation, in the median class
_MIN_RECORDING_COUNT = 12


@dataclass(frozen=True)
class Head:
    """The parameters of the formula in the module's docstring."""

    prototypes: FloatArray
    """The unit-length embeddings of corrected windows, (prototypes, features)."""
    decay_rate: float
    """The kernel is `exp(decay_rate * (cosine similarity - reference))`."""
    plateau_similarity: float
    """The reference is the larger of this value and the window's highest similarity, so the kernel is at most 1."""
    floors: FloatArray
    """One value per class, which is 0 for a class without corrections."""
    weights: FloatArray
    """The linear layer on the kernel values, (prototypes, classes)."""
    penalty: float
    """The L2 penalty with which `weights` were fitted."""

    def compute_kernel(self, embeddings: FloatArray) -> FloatArray:
        """Return the kernel between the unit-length `embeddings` and the prototypes, (windows, prototypes)."""
        similarities = embeddings @ self.prototypes.T
        references = similarities.max(axis=1, keepdims=True).clip(self.plateau_similarity)
        return np.asarray(np.exp(self.decay_rate * (similarities - references), dtype=np.float64))

    def compute_logits(self, examples: Examples) -> FloatArray:
        """Return the adapted logits, (windows, classes). `graph.py` restates this method as ONNX operations."""
        kernel = self.compute_kernel(examples.embeddings)
        gates = kernel.max(axis=1, keepdims=True)
        priors = examples.probabilities ** (1 - gates * DISCOUNT) + gates * self.floors + MIN_PROBABILITY
        return np.asarray(np.log(priors) + kernel @ self.weights)


def fit_head(examples: Examples, recordings: IntArray, base_class_count: int, seed: int) -> Head:
    """Fit the head. `recordings` has each clip's recording ID, and `seed` determines the cross-validation folds."""
    penalty = _select_penalty(examples, recordings[examples.clip], base_class_count, seed)
    return next(_fit_heads(examples, base_class_count, (penalty,)))


def _select_penalty(examples: Examples, recording_ids: IntArray, base_class_count: int, seed: int) -> float:
    """Return the penalty with the lowest Brier score on held-out recordings, or the default if there are too few."""
    recording_counts = [len(np.unique(recording_ids[examples.label == label])) for label in np.unique(examples.label)]
    if len(np.unique(recording_ids)) < _MIN_RECORDING_COUNT or np.median(recording_counts) < _MIN_RECORDINGS_PER_CLASS:
        return _DEFAULT_PENALTY
    fold_ids = assign_stratified_group_folds(recording_ids, examples.label, _FOLD_COUNT, seed)
    scores = np.zeros(len(_PENALTIES))
    for test_mask in (fold_ids == fold_id for fold_id in np.unique(fold_ids)):
        test_examples = examples[test_mask]
        for index, head in enumerate(_fit_heads(examples[~test_mask], base_class_count, _PENALTIES)):
            errors = compute_softmax(head.compute_logits(test_examples)) - _encode_labels(test_examples)
            scores[index] += _compute_sample_weights(test_examples) @ np.square(errors).sum(axis=1)
    return _PENALTIES[scores.argmin()]


def _fit_heads(examples: Examples, base_class_count: int, penalties: tuple[float, ...]) -> Iterator[Head]:
    """Yield one head per value in `penalties`, each of which minimizes the penalized cross-entropy."""
    initial_head = _initialize_head(examples, base_class_count)
    initial_logits = initial_head.compute_logits(examples)
    # In this basis (the Nystroem method), the kernel's penalty is the squared norm of the parameters.
    eigenvalues, eigenvectors = np.linalg.eigh(initial_head.compute_kernel(initial_head.prototypes))
    is_stable = eigenvalues > _MIN_EIGENVALUE
    basis = eigenvectors[:, is_stable] / np.sqrt(eigenvalues[is_stable])
    inputs = initial_head.compute_kernel(examples.embeddings) @ basis
    targets = _encode_labels(examples)
    sample_weights = _compute_sample_weights(examples)[:, None]
    for penalty in penalties:
        parameters = _fit_logistic_regression(inputs, initial_logits, targets, sample_weights, penalty)
        yield replace(initial_head, weights=basis @ parameters, penalty=penalty)


def _fit_logistic_regression(
    inputs: FloatArray, offsets: FloatArray, targets: FloatArray, sample_weights: FloatArray, penalty: float
) -> FloatArray:
    """Return the weights that minimize the L2-penalized cross-entropy of the logits `offsets + inputs @ weights`.

    The method is Nesterov's accelerated gradient, preconditioned with Boehning's upper bound of the Hessian. It needs
    no line search, and unlike SciPy's optimizers it is available in the prediction-only install.
    """
    preconditioner = np.linalg.inv(inputs.T @ (sample_weights * inputs) / 2 + penalty * np.eye(inputs.shape[1]))
    weights = lookahead = np.zeros((inputs.shape[1], targets.shape[1]))
    for iteration in range(_ITERATION_COUNT):
        residuals = sample_weights * (compute_softmax(offsets + inputs @ lookahead) - targets)
        next_weights = lookahead - preconditioner @ (inputs.T @ residuals + penalty * lookahead)
        lookahead = next_weights + iteration / (iteration + 3) * (next_weights - weights)
        weights = next_weights
    return weights


def _initialize_head(examples: Examples, base_class_count: int) -> Head:
    """Return a head with the kernel and the floors for `examples`, and with weights of 0."""
    class_indices = np.arange(examples.probabilities.shape[1])
    corrected_mask = np.isin(class_indices, examples.label)
    width = 1.0 if corrected_mask.all() else _choose_kernel_width(examples)
    floors = np.where(class_indices < base_class_count, _KNOWN_CLASS_FLOOR, _NEW_CLASS_FLOOR)
    prototypes = _select_prototypes(examples)
    return Head(
        prototypes=prototypes,
        decay_rate=float(np.interp(width, (0, 1), _DECAY_RATES)),
        plateau_similarity=float(np.interp(width, (0, 1), _PLATEAU_SIMILARITIES)),
        floors=np.where(corrected_mask, floors, 0.0),
        weights=np.zeros((len(prototypes), len(class_indices))),
        penalty=np.inf,
    )


def _choose_kernel_width(examples: Examples) -> float:
    """Return how far from the corrections the head may act, from 0 to 1.

    With few corrected classes, the head cannot distinguish a class from the recorder or the city, and would assign
    other scenes to those classes. If different classes are not similar, they share no domain that it could learn.
    """
    labels = np.unique(examples.label)
    class_means = np.array([examples.embeddings[examples.label == label].mean(axis=0) for label in labels])
    similarities = (class_means @ class_means.T)[np.triu_indices(len(labels), 1)]
    width = float(np.interp(len(labels), *_WIDTH_BY_CLASS_COUNT))
    return width and width * float(np.interp(similarities.mean(), *_WIDTH_BY_BETWEEN_CLASS_SIMILARITY))


def _select_prototypes(examples: Examples) -> FloatArray:
    """Return the embeddings of `examples`. If there are too many, select them by farthest-point sampling."""
    if len(examples) <= _MAX_PROTOTYPE_COUNT:
        return examples.embeddings
    spaced_rows = np.linspace(0, len(examples) - 1, _MAX_CANDIDATE_COUNT, dtype=int)
    candidates = examples.embeddings[np.union1d(spaced_rows, np.unique(examples.label, return_index=True)[1])]
    candidate_similarities = candidates @ candidates.T
    indices = []
    max_similarities = np.full(len(candidates), -1.0)
    for _ in range(_MAX_PROTOTYPE_COUNT):
        indices.append(max_similarities.argmin())
        max_similarities = np.maximum(max_similarities, candidate_similarities[indices[-1]])
    return np.asarray(candidates[indices])


def _encode_labels(examples: Examples) -> FloatArray:
    return np.eye(examples.probabilities.shape[1])[examples.label]


def _compute_sample_weights(examples: Examples) -> FloatArray:
    """Return each window's weight. The n excerpts that share a clip and a label have a total weight of sqrt(n)."""
    _, first_rows, excerpt_indices, window_counts = np.unique_all(examples.excerpt)
    groups = np.unique_all((examples.clip * examples.probabilities.shape[1] + examples.label)[first_rows])
    return np.asarray(1 / (window_counts * np.sqrt(groups.counts[groups.inverse_indices])))[excerpt_indices]
