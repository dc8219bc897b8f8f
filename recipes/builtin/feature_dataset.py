"""Computes the features of windows, on which the heads are fitted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from corpus import CLASSES, SCENES
from model import LAST_LAYER_COLUMNS, Standardizer, StudentFeatures, select_scene_features
from sklearn.utils.extmath import randomized_svd
from torch import Tensor
from windows import WindowExample, WindowMetadata

from asctool.arrays import BoolArray, FloatArray, IntArray

UNLABELLED = -1
_BATCH_SIZE = 16
_AXIS_COUNT = 200


@dataclass
class FeatureDataset:
    """Windows and their standardized features, (windows, features)."""

    windows: list[WindowMetadata]
    features: Tensor

    @cached_property
    def labels(self) -> IntArray:
        """Each window's index in `CLASSES`, or `UNLABELLED`."""
        return np.array([CLASSES.index(window.label) if window.label else UNLABELLED for window in self.windows])

    @cached_property
    def open_mask(self) -> BoolArray:
        """Whether each window may be trained on."""
        return np.array([window.is_open for window in self.windows])

    @cached_property
    def sample_weights(self) -> FloatArray:
        """Each recording's weight, divided equally among its windows, so that its duration has no effect."""
        window_counts = Counter(window.recording_id for window in self.windows)
        return np.array([window.recording_weight / window_counts[window.recording_id] for window in self.windows])

    @cached_property
    def scene_features(self) -> FloatArray:
        """The input of the scene classifier, (windows, features)."""
        return select_scene_features(self.features).numpy()

    @cached_property
    def principal_axes(self) -> FloatArray:
        """The principal axes of the last layer in `scene_features`, (axes, features), with zeros in the other columns.

        They are estimated from every second open window that is not synthetic.
        """
        is_recorded = np.array([not window.origin.startswith("synthetic") for window in self.windows])
        features = self.scene_features[np.flatnonzero(self.open_mask & is_recorded)[::2]]
        components = randomized_svd(features[:, LAST_LAYER_COLUMNS], _AXIS_COUNT, n_iter=2, random_state=0)[2]
        axes = np.zeros((len(components), features.shape[1]), np.float32)
        axes[:, LAST_LAYER_COLUMNS] = components
        return axes


def iter_logmel_batches(logmels: Iterable[FloatArray]) -> Iterator[Tensor]:
    for batch in batched(logmels, _BATCH_SIZE, strict=False):
        yield torch.from_numpy(np.stack(batch))


@torch.no_grad()
def fit_features(student: StudentFeatures, examples: list[WindowExample]) -> tuple[Standardizer, FeatureDataset]:
    """Fit the tag weights of `student` and a standardizer on the open scenes, and return the features of `examples`."""
    windows, logmels = zip(*examples)
    is_open_scene = [window.is_open and window.label in SCENES for window in windows]
    tag_probabilities, embeddings, _ = map(torch.cat, zip(*map(student.compute_outputs, iter_logmel_batches(logmels))))
    student.fit_tag_weights(tag_probabilities[is_open_scene])
    features = student.build_features(tag_probabilities, embeddings)
    standardizer = Standardizer(features[is_open_scene])
    return standardizer, FeatureDataset(list(windows), standardizer(features))


@torch.no_grad()
def build_dataset(
    student: StudentFeatures, standardizer: Standardizer, examples: Iterable[WindowExample]
) -> FeatureDataset:
    """Return the standardized features of `examples`."""
    windows, logmels = zip(*examples)
    features = torch.cat([student(batch)[0] for batch in iter_logmel_batches(logmels)])
    return FeatureDataset(list(windows), standardizer(features))
