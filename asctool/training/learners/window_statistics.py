"""Computes the texture statistics or the pretrained network's statistics of training windows."""

import threading

import numpy as np
import torch
from torch import nn

from asctool.arrays import FloatArray
from asctool.training.learners.augmentation import simulate_recorder
from asctool.training.learners.task import TrainingTask
from asctool.training.networks.pretrained import PretrainedStatistics
from asctool.training.networks.texture import TextureStatistics
from asctool.training.window_dataset import Windows
from asctool.training.window_tensors import read_windows

_cache_lock = threading.Lock()


def extract_statistics(
    task: TrainingTask, windows: Windows, repeat_count: int, rng: np.random.Generator
) -> tuple[nn.Module, FloatArray]:
    """Return the member's extractor, and its statistics of `windows`, which occur `repeat_count` times each."""
    member = task.member
    spec = task.input_spec
    extractor = (
        PretrainedStatistics(spec, spec.frontend)
        if member.network == "pretrained" and spec.frontend
        else TextureStatistics(spec, member.statistics)
    )
    depends_on_seed = member.simulates_recorders or repeat_count > 1 or len(windows) == member.most_windows
    compute = _compute_cached_statistics if task.cohort_ids.any() and not depends_on_seed else _compute_statistics
    statistics = compute(task, extractor.to(task.device), windows, rng)
    return extractor.cpu(), statistics


@torch.no_grad()
def _compute_statistics(
    task: TrainingTask, extractor: nn.Module, windows: Windows, rng: np.random.Generator
) -> FloatArray:
    """Apply `extractor` to the augmented `windows`, and return an array of shape (windows, statistics)."""
    batch_size = max(1, 4000 // max(task.input_spec.frames, 16))
    statistics = torch.empty(0)
    for index, batch in enumerate(windows.iter_batches(batch_size)):
        inputs = read_windows(task.dataset, batch, task.input_spec.frames, torch.device(task.device))
        outputs = extractor(simulate_recorder(inputs, task.member, rng))
        statistics = statistics if index else torch.empty(len(windows), outputs.shape[1])
        statistics[index * batch_size : (index + 1) * batch_size] = outputs
    return statistics.numpy()


def _compute_cached_statistics(
    task: TrainingTask, extractor: nn.Module, windows: Windows, rng: np.random.Generator
) -> FloatArray:
    """Call `_compute_statistics` once per cohort, and share the result with all folds and seeds that train on it."""
    statistics = np.empty((0, 0), np.float32)
    cohort_ids = task.cohort_ids[windows.clip]
    cache = task.dataset.statistics_cache
    for rows in (np.flatnonzero(cohort_ids == cohort_id) for cohort_id in np.unique(cohort_ids)):
        cohort = windows[rows]
        key = (
            task.member.network,
            task.member.statistics,
            task.input_spec,
            cohort.entry.tobytes(),
            cohort.start.tobytes(),
        )
        with _cache_lock:
            if key not in cache:
                cache[key] = _compute_statistics(task, extractor, cohort, rng)
        statistics = statistics if len(statistics) else np.empty((len(windows), cache[key].shape[1]), np.float32)
        statistics[rows] = cache[key]
    return statistics
