"""Fits the scene classifier and the gate to the features of windows."""

import numpy as np
import torch
from corpus import OTHER, SCENES
from feature_dataset import UNLABELLED, FeatureDataset
from model import TAG_SCORE_COLUMNS, Heads
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch import nn

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.training.loop import Batch, BatchSource, fit_network
from asctool.training.networks.layers import Dropout, call_with_seed
from asctool.training.recipe import MemberConfig

_CLASS_BALANCE_EXPONENT = 0.75  # 1 would give every scene the same total weight, regardless of its recording count
_L2_PENALTY = 0.1
_TAG_SCORE_WEIGHT = 1.2
_PSEUDO_LABEL_WEIGHT = 0.5  # the total weight of the unlabelled windows, relative to that of the labelled ones
_MIN_PSEUDO_LABEL_PROBABILITY = 0.02
_GATE_CLASS_PRIORS = 0.5, 0.35, 0.15  # scenes, sound events, synthetic signals
_GATE_HIDDEN_SIZE = 32
_GATE_STEPS_PER_EPOCH = 50


def fit_heads(dataset: FeatureDataset, gate_epochs: int, train_mask: BoolArray | bool = True) -> Heads:
    """Fit the scene classifier and the gate on the open windows of `dataset` that `train_mask` selects."""
    train_mask = train_mask & dataset.open_mask
    return Heads(_fit_scene_head(dataset, train_mask), _fit_gate(dataset, train_mask, gate_epochs)).eval()


def _fit_scene_head(dataset: FeatureDataset, train_mask: BoolArray) -> nn.Linear:
    """Fit a product of two linear experts, and sum their logits in one layer.

    The experts are the tag scores and a logistic regression on the student's last layer. Their product labels the
    unlabelled windows, and the regression is then fitted again with those.
    """
    is_scene = train_mask & np.isin(dataset.labels, range(len(SCENES)))
    features = dataset.scene_features[is_scene]
    labels = dataset.labels[is_scene]
    weights = dataset.sample_weights[is_scene]
    weights = weights / np.bincount(labels, weights)[labels] ** _CLASS_BALANCE_EXPONENT
    weights /= weights.sum()

    # Each expert is a matrix, (scenes, features + 1), whose last column is the bias.
    tag_expert = _TAG_SCORE_WEIGHT * np.eye(len(SCENES), features.shape[1] + 1)
    tag_expert[:, -1] = -_TAG_SCORE_WEIGHT * (weights @ features[:, TAG_SCORE_COLUMNS])
    axes = dataset.principal_axes
    initial_expert = tag_expert + _fit_logistic_regression(features @ axes.T, labels, weights, axes, _L2_PENALTY)

    is_unlabelled = train_mask & (dataset.labels == UNLABELLED)
    unlabelled_features = dataset.scene_features[is_unlabelled]
    probabilities = softmax(unlabelled_features @ initial_expert[:, :-1].T + initial_expert[:, -1], axis=1)
    # A soft label is one example per scene, weighted by its probability.
    rows, pseudo_labels = np.nonzero(probabilities > _MIN_PSEUDO_LABEL_PROBABILITY)
    pseudo_weights = dataset.sample_weights[is_unlabelled][rows] * probabilities[rows, pseudo_labels]
    expert = tag_expert + _fit_logistic_regression(
        np.concatenate([features @ axes.T, (unlabelled_features @ axes.T)[rows]]),
        np.concatenate([labels, pseudo_labels]),
        np.concatenate([weights, _PSEUDO_LABEL_WEIGHT * pseudo_weights / pseudo_weights.sum()]),
        axes,
        _L2_PENALTY,
    )
    layer = nn.Linear(features.shape[1], len(SCENES))
    layer.weight.data = torch.tensor(expert[:, :-1]).float().contiguous()
    layer.bias.data = torch.tensor(expert[:, -1]).float()
    return layer


def _fit_logistic_regression(
    components: FloatArray, labels: IntArray, weights: FloatArray, axes: FloatArray, l2_penalty: float
) -> FloatArray:
    """Fit on `components`, the features' projections onto `axes`. Return the features' coefficients and the bias."""
    regression = LogisticRegression(alpha=l2_penalty, tol=1e-3, max_iter=500)
    regression.fit(components, labels, (weights / weights.sum()).astype(np.float32))
    return np.column_stack([regression.coef_ @ axes, regression.intercept_])


def _fit_gate(dataset: FeatureDataset, train_mask: BoolArray, epochs: int) -> nn.Module:
    """Fit a classifier of scenes (class 0), sound events (1) and synthetic signals (2).

    It has a hidden layer, because noise, tones and sweeps are not linearly separable from the scenes.
    """
    gate_labels = np.array(
        [(window.label == OTHER) + (window.origin == "synthetic signal") for window in dataset.windows]
    )
    probabilities = dataset.sample_weights * (train_mask & (dataset.labels != UNLABELLED))
    probabilities *= np.divide(_GATE_CLASS_PRIORS, np.bincount(gate_labels, probabilities))[gate_labels]

    def load_batch(indices: IntArray, rng: np.random.Generator) -> Batch:
        indices = rng.choice(len(gate_labels), len(indices), p=probabilities)
        return dataset.features[indices], torch.eye(3)[gate_labels[indices]]

    def build_gate() -> nn.Module:
        hidden_layer = nn.Linear(dataset.features.shape[1], _GATE_HIDDEN_SIZE)
        return nn.Sequential(Dropout(0.3), hidden_layer, nn.GELU(), nn.Linear(_GATE_HIDDEN_SIZE, 3))

    gate = call_with_seed(build_gate, (1,))
    config = MemberConfig(epochs=epochs, batch=128, learning_rate=0.002, weight_decay=0.1)
    batches = BatchSource(np.zeros(_GATE_STEPS_PER_EPOCH * config.batch, int), load_batch)
    fit_network(gate, config, batches, (1,), torch.device("cpu"), name="gate")
    return gate
