"""Trains a neural network on windows of features."""

import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from asctool.arrays import IntArray
from asctool.datasets.splits import select_validation_set
from asctool.training.input_spec import InputSpec
from asctool.training.learners.augmentation import mask_time, reverse_time, simulate_recorder
from asctool.training.learners.task import HeldOutLogits, TrainedMember, TrainingTask
from asctool.training.loop import Batch, BatchSource, fit_network
from asctool.training.networks.custom import CustomNetwork
from asctool.training.networks.layers import Standardization, call_with_seed
from asctool.training.recipe import NEURAL_NETWORKS, MemberConfig
from asctool.training.window_dataset import Windows
from asctool.training.window_tensors import fit_standardization, read_windows, to_device

_MAX_EARLY_STOPPING_FRAMES = 4_000_000
_MAX_VALIDATION_FRAMES = 300_000  # without early stopping
_VALIDATION_BATCH_FRAMES = 2048  # on the CPU


class StandardizedNetwork(nn.Module):
    """Standardizes the input, and applies a network. The attribute names are serialized in model files."""

    def __init__(self, standardization: Standardization, network: nn.Module) -> None:
        super().__init__()
        self.standardise = standardization
        self.network = network

    def forward(self, inputs: Tensor, variant: Tensor) -> Tensor:
        return cast(Tensor, self.network(self.standardise(inputs, variant)))


def build_network(member: MemberConfig, spec: InputSpec, seed: tuple[int, ...]) -> nn.Module:
    """Construct the built-in or custom network `member.network`, with initial weights that `seed` determines."""
    constructor = (
        CustomNetwork
        if member.is_custom
        else pkgutil.resolve_name(f"asctool.training.networks.{NEURAL_NETWORKS[member.network]}")
    )
    return call_with_seed(lambda: constructor(spec, member), seed)


def _split_windows(task: TrainingTask, crop_frames: int) -> tuple[Windows, Windows]:
    """Split the task's clips by recording into training windows of `crop_frames` and full-length validation windows."""
    # Only the original spans are split, so that the result does not depend on the variants.
    spans = task.dataset.select_original_spans(task.training_clips)
    validation_clips = spans.clip[
        select_validation_set(task.recording_ids[spans.clip], spans.label, task.recipe.validation, task.split_seed)
    ]
    training_windows = task.dataset.cut_windows(np.setdiff1d(task.training_clips, validation_clips), crop_frames)
    if not len(training_windows):
        return task.dataset.cut_windows(task.training_clips, crop_frames), spans[:0]
    max_frames = _MAX_EARLY_STOPPING_FRAMES if task.member.patience else _MAX_VALIDATION_FRAMES
    return training_windows, task.dataset.cut_windows(
        validation_clips, task.input_spec.frames, include_copies=False
    ).sample_balanced(max(1, max_frames // task.input_spec.frames), np.random.default_rng(task.member_seed))


def fit_neural_member(task: TrainingTask) -> TrainedMember:
    """Hold out validation recordings, and train the network on the windows of the other recordings."""
    dataset = task.dataset
    member = task.member
    device = torch.device(task.device)
    window_frames = crop_frames = dataset.input_spec.frames
    if member.crop_s and member.network == "compact":  # the other networks have a fixed input length
        crop_frames = min(window_frames, max(1, round(member.crop_s * dataset.frame_rate)))
    training_windows, validation_windows = _split_windows(task, crop_frames)
    standardization = fit_standardization(dataset, training_windows[~training_windows.is_copy], crop_frames).to(device)
    network = build_network(member, replace(task.input_spec, frames=crop_frames), task.member_seed)

    def load_batch(indices: IntArray, rng: np.random.Generator) -> Batch:
        windows = training_windows[indices]
        if member.crop_s:
            windows = dataset.jitter_windows(windows, crop_frames, rng)
        inputs = reverse_time(read_windows(dataset, windows, crop_frames, device), member.reverse, rng)
        inputs = standardization(simulate_recorder(inputs, member, rng), to_device(windows.variant, device))
        return mask_time(inputs, member.time_mask, rng), to_device(task.build_targets(windows), device)

    def iter_validation_batches() -> Iterator[Batch]:
        batch_size = max(1, _VALIDATION_BATCH_FRAMES // window_frames) * (1 if device.type == "cpu" else 16)
        for batch in validation_windows.iter_batches(batch_size):
            yield (
                standardization(read_windows(dataset, batch, window_frames, device), to_device(batch.variant, device)),
                to_device(task.build_targets(batch, use_teacher=False), device),
            )

    # The layers of mlp2017 are too small to get faster, and a custom network may lose accuracy.
    benefits_from_bfloat16 = not member.is_custom and member.network != "mlp2017"
    batches = BatchSource(
        training_windows.label,
        load_batch,
        iter_validation_batches if len(validation_windows) else None,
        use_bfloat16=member.precision == "bfloat16" or (member.precision == "auto" and benefits_from_bfloat16),
        variants=training_windows.variant,
    )
    history = fit_network(network, member, batches, task.member_seed, device, task.checkpoint_path, task.name)
    held_out = None
    if len(validation_windows) and (task.recipe.calibrate or task.recipe.fit_weights):
        with torch.no_grad():
            logits = torch.cat([network(inputs) for inputs, _ in iter_validation_batches()])
        held_out = HeldOutLogits(validation_windows, logits.cpu().numpy())
    return TrainedMember(StandardizedNetwork(standardization, network).cpu(), held_out, history)
