"""The novelty score: how far a window's statistics are from the training distribution.

A sound that belongs to no class lies between or outside the classes. It can be close to a class by chance in one block
of statistics, but rarely in all blocks, so the distance is measured separately in each block.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.training.learners.discriminant import LinearDiscriminant

_MAX_BLOCK_COUNT = 6
_MIN_STATISTICS_PER_BLOCK = 128
_SHRINKAGE = 0.3
_THRESHOLD_MARGIN = 3.0  # divided by the recording count, because few recordings underestimate the range of scores


@dataclass(frozen=True)
class NoveltyBlock:
    """The discriminant subspace of the statistics in `columns`."""

    columns: slice
    projection: FloatArray
    """Maps these statistics to the subspace, (columns, dimensions)."""
    class_means: FloatArray
    """The means in the subspace, (classes, dimensions)."""


@dataclass(frozen=True)
class NoveltyScorer:
    """The parameters of a score that is positive for out-of-distribution windows: `score_distances` - `threshold`."""

    blocks: list[NoveltyBlock]
    mean_distances: FloatArray
    """The mean distance of each class's held-out windows to its mean, (blocks, classes)."""
    threshold: float


def score_distances(squared_distances: FloatArray, mean_distances: FloatArray) -> FloatArray:
    """Convert `squared_distances`, (windows, blocks, classes), to one score per window, for its nearest class."""
    nearest_classes = squared_distances.sum(1).argmin(1)
    nearest_distances = squared_distances[np.arange(len(nearest_classes)), :, nearest_classes]
    return np.asarray((nearest_distances / np.square(mean_distances.T[nearest_classes])).mean(1))


def _compute_squared_distances(points: FloatArray, centers: FloatArray) -> FloatArray:
    """Use a matrix product, because explicit differences would need windows x classes x classes of memory."""
    points = points.astype(float)
    centers = centers.astype(float)
    squared_norms = np.square(points).sum(1)[:, None] + np.square(centers).sum(1)
    return np.asarray(squared_norms - 2 * points @ centers.T).clip(min=0)


def fit_novelty(
    statistics: FloatArray,
    labels: IntArray,
    recording_ids: IntArray,
    fold_masks: list[BoolArray],
    held_out_mask: BoolArray,
    unfamiliar_fraction: float,
) -> NoveltyScorer:
    """Fit the novelty score to the standardized `statistics`, (windows, statistics).

    The rows of each mask in `fold_masks` are scored as if they had been excluded from the fit. The threshold is set so
    that, before a margin is added, `unfamiliar_fraction` of the rows in `held_out_mask` have a positive score.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    block_count = int(np.clip(statistics.shape[1] // _MIN_STATISTICS_PER_BLOCK, 1, _MAX_BLOCK_COUNT))
    edges = np.arange(block_count + 1) * statistics.shape[1] // block_count
    blocks = []
    squared_distances = np.zeros((len(labels), block_count, len(classes)), np.float32)
    for block_index, (start, stop) in enumerate(pairwise(edges.tolist())):
        discriminant = LinearDiscriminant(
            statistics[:, start:stop], labels, recording_ids, len(classes), _SHRINKAGE, emphasis=1
        )
        logit_projection = discriminant.compute_logit_projection()
        projection = discriminant.weights.T @ logit_projection
        blocks.append(NoveltyBlock(slice(start, stop), projection, discriminant.class_means @ projection))
        for mask in fold_masks:
            points = (discriminant.compute_held_out_logits(mask) - discriminant.bias) @ logit_projection
            squared_distances[mask, block_index] = _compute_squared_distances(points, blocks[-1].class_means)

    held_out_labels = labels[held_out_mask]
    distances = np.sqrt(squared_distances[np.flatnonzero(held_out_mask), :, held_out_labels])
    # A class with a single recording has no held-out windows, so it gets the mean over all classes.
    class_distances = [
        (distances[held_out_labels == label] if label in held_out_labels else distances).mean(0)
        for label in range(len(classes))
    ]
    mean_distances = np.stack(class_distances, 1).clip(min=1e-3)
    scores = score_distances(squared_distances, mean_distances)
    quantile = float(np.quantile(scores[held_out_mask], 1 - unfamiliar_fraction, method="higher"))
    margin = _THRESHOLD_MARGIN / len(np.unique(recording_ids[held_out_mask]))
    return NoveltyScorer(blocks, mean_distances, quantile * (1 + margin))
