"""Fits a shrinkage discriminant, and optionally small MLPs, to fixed statistics of each window.

torch is imported only for extractors and MLPs, so a discriminant on an embedding trains without it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.datasets.splits import assign_stratified_group_folds, restore_missing_classes
from asctool.training.calibration import fit_scale
from asctool.training.input_spec import InputSpec
from asctool.training.learners.discriminant import LinearDiscriminant
from asctool.training.learners.novelty import fit_novelty
from asctool.training.learners.task import (
    MAX_Z_SCORE,
    HeldOutLogits,
    StatisticalClassifier,
    TrainedMember,
    TrainingTask,
)
from asctool.training.recipe import MemberConfig
from asctool.training.window_dataset import Windows

_MLP_COUNT = 4
_BATCH_SIZE = 256  # rows per operation, because a copy of all statistics would take hundreds of MB
_DISCRIMINANT_FOLD_COUNT = 32  # high, so that each fold's logits have the scale of the final discriminant's
_UNCALIBRATED_LOGIT_STD = 2.0


def requires_torch(member: MemberConfig, spec: InputSpec) -> bool:
    """Return False if `member` is a discriminant on the unmodified values of single frames, such as embeddings."""
    is_plain_discriminant = member.network == "statistics" and member.statistics == ("mean",) and not member.hidden
    return not is_plain_discriminant or spec.frames > 1 or spec.normalizes_peak or member.simulates_recorders


def _sample_windows(task: TrainingTask, rng: np.random.Generator) -> tuple[Windows, int]:
    """Sample the training windows and append time-shifted copies. Return them and the repeat count per window."""
    originals = task.dataset.cut_windows(task.training_clips, task.input_spec.frames).sample_balanced(
        task.member.most_windows, rng
    )
    repeat_count = max(1, min(task.member.copies, task.member.most_windows // len(originals)))
    windows = originals[np.tile(np.arange(len(originals)), repeat_count)]
    is_copy = np.arange(len(windows)) >= len(originals)
    starts = np.where(is_copy, task.dataset.jitter_windows(windows, task.input_spec.frames, rng).start, windows.start)
    return replace(windows, start=starts, is_copy=windows.is_copy | is_copy), repeat_count


def _standardize_inplace(
    statistics: FloatArray, variants: IntArray, variant_count: int
) -> tuple[FloatArray, FloatArray]:
    """Standardize and clip `statistics` separately for each variant. Return the means and the scales of the variants.

    Constant statistics are centered but not scaled. A variant without rows gets the values of all rows.
    """
    batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(statistics), _BATCH_SIZE)]
    selection = variants == np.arange(variant_count)[:, None]
    selection[~selection.any(1)] = True
    row_weights = selection / selection.sum(1, keepdims=True)
    moments = np.zeros((2, variant_count, statistics.shape[1]))
    for rows in batches:
        values = statistics[rows].astype(float)
        moments += [row_weights[:, rows] @ values, row_weights[:, rows] @ np.square(values)]
    stds = np.sqrt((moments[1] - np.square(moments[0])).clip(min=0))
    means = moments[0].astype(np.float32)
    scales = (1 / np.where(stds > 1e-3, stds, 1)).astype(np.float32)
    for rows in batches:
        z_scores = (statistics[rows] - means[variants[rows]]) * scales[variants[rows]]
        statistics[rows] = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    return means, scales


def _make_fold_masks(task: TrainingTask, windows: Windows, fold_count: int) -> list[BoolArray]:
    """Split `windows` by recording, and return the held-out mask of each inner fold. A mask can be empty."""
    recording_ids = task.recording_ids[windows.clip]
    fold_ids = assign_stratified_group_folds(recording_ids, windows.label, fold_count, task.split_seed)
    return [restore_missing_classes(fold_ids == index, recording_ids, windows.label) for index in range(fold_count)]


def fit_statistical_member(task: TrainingTask) -> TrainedMember:
    """Fit the discriminant, the MLPs and the novelty score.

    Inner cross-validation provides the held-out logits for calibration. Each MLP is trained without one inner fold.
    """
    member = task.member
    spec = task.input_spec
    rng = np.random.default_rng(task.member_seed)
    windows, repeat_count = _sample_windows(task, rng)
    if requires_torch(member, spec):
        from asctool.training.learners.window_statistics import extract_statistics

        extractor, statistics = extract_statistics(task, windows, repeat_count, rng)
    else:
        extractor = None
        statistics = task.dataset.read_array(windows, 1).transpose(0, 3, 1, 2).reshape(len(windows), -1)
    means, scales = _standardize_inplace(statistics, windows.variant, spec.variants)
    recording_ids = task.recording_ids[windows.clip]

    # Index 0 is for the discriminant, and index 1 for the MLPs. Windows that are never held out remain NaN.
    logits = np.full((2 if member.hidden else 1, len(windows), spec.classes), np.nan, np.float32)
    discriminant = LinearDiscriminant(
        statistics, windows.label, recording_ids, spec.classes, member.shrinkage, member.emphasis
    )
    fold_masks = [mask for mask in _make_fold_masks(task, windows, _DISCRIMINANT_FOLD_COUNT) if mask.any()]
    for mask in fold_masks:
        logits[0, mask] = discriminant.compute_held_out_logits(mask)
    mlps: list[Any] = []
    history: list[dict[str, float]] = []
    if member.hidden:
        from asctool.training.learners.mlp import fit_mlps

        mlps, history = fit_mlps(task, statistics, windows, _make_fold_masks(task, windows, _MLP_COUNT), logits[1])

    held_out_mask = ~np.isnan(logits).any(axis=(0, 2)) & ~windows.is_copy
    held_out = novelty = None
    if held_out_mask.any():
        held_out_windows = windows[held_out_mask]
        window_ids = np.arange(len(held_out_windows))  # each window is calibrated as a separate clip
        recording_count = len(np.unique(recording_ids[held_out_mask]))
        factors = [
            fit_scale(head_logits[held_out_mask], held_out_windows.label, window_ids, recording_count) / len(logits)
            for head_logits in logits
        ]
        mean_logits = sum(factor * head_logits[held_out_mask] for factor, head_logits in zip(factors, logits))
        held_out = HeldOutLogits(held_out_windows, np.asarray(mean_logits))
        if (fraction := task.recipe.unfamiliar_share) and member.network == "statistics":
            novelty = fit_novelty(statistics, windows.label, recording_ids, fold_masks, held_out_mask, fraction)
    else:
        logit_std = float((statistics @ discriminant.weights.T + discriminant.bias).std(1, ddof=1).mean())
        factors = [_UNCALIBRATED_LOGIT_STD / (logit_std + 1e-6) / len(logits), 1 / len(logits)]
    for parameter in (parameter for mlp in mlps for parameter in mlp[-1].parameters()):
        parameter.data *= factors[1] / _MLP_COUNT
    weights = factors[0] * discriminant.weights
    classifier = StatisticalClassifier(extractor, means, scales, weights, factors[0] * discriminant.bias, mlps, novelty)
    return TrainedMember(classifier, held_out, history)
