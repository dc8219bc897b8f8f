"""Trains the small MLPs of a statistical member on its standardized statistics."""

import numpy as np
import torch
from torch import Tensor, nn

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.training.learners.task import TrainingTask
from asctool.training.loop import Batch, BatchSource, fit_network
from asctool.training.networks.layers import Dropout, call_with_seed
from asctool.training.window_dataset import Windows

_BATCH_SIZE = 1024


def fit_mlps(
    task: TrainingTask, statistics: FloatArray, windows: Windows, fold_masks: list[BoolArray], logits: FloatArray
) -> tuple[list[nn.Module], list[dict[str, float]]]:
    """Train one MLP without each of `fold_masks`, and write its held-out rows of `logits`, (windows, classes).

    Return the MLPs, and the history of the last one.
    """
    inputs = torch.from_numpy(statistics)
    targets = torch.from_numpy(task.build_targets(windows))
    mlps = []
    for fold_index, mask in enumerate(fold_masks):
        mlp, history = _fit_mlp(task, inputs, targets, np.flatnonzero(~mask), fold_index)
        for rows in torch.from_numpy(np.flatnonzero(mask)).split(_BATCH_SIZE):
            logits[rows.numpy()] = mlp(inputs[rows]).numpy()
        mlps.append(mlp)
    return mlps, history


def _fit_mlp(
    task: TrainingTask, statistics: Tensor, targets: Tensor, training_rows: IntArray, fold_index: int
) -> tuple[nn.Module, list[dict[str, float]]]:
    """Train an MLP with one hidden layer on `training_rows`, on the CPU. Return it, frozen, and its history."""
    seed = (*task.member_seed, fold_index)

    def load_batch(indices: IntArray, _: np.random.Generator) -> Batch:
        rows = torch.from_numpy(training_rows[indices])
        return statistics.index_select(0, rows), targets[rows]

    mlp = call_with_seed(
        lambda: nn.Sequential(
            Dropout(task.member.dropout),
            nn.Linear(statistics.shape[1], task.member.hidden),
            nn.GELU(),
            nn.Linear(task.member.hidden, targets.shape[1]),
        ),
        seed,
    )
    batches = BatchSource(targets[training_rows].argmax(1).numpy(), load_batch)
    history = fit_network(mlp, task.member, batches, seed, torch.device("cpu"), name=task.name)
    return mlp.requires_grad_(False), history
