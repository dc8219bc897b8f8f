"""Reads the windows of a `WindowDataset` as torch tensors."""

import threading
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from asctool.training.networks.layers import PeakNormalization, Standardization
from asctool.training.window_dataset import WindowDataset, Windows

_RESIDENT_BYTES = 256 << 20  # features up to this size stay in memory; larger ones are read through the page cache
_MAX_STANDARDIZATION_WINDOWS = 20_000
_load_lock = threading.Lock()


def read_windows(dataset: WindowDataset, windows: Windows, frame_count: int, device: torch.device) -> Tensor:
    """Return features of shape (windows, channels, frame_count, bands), in the channels-last memory format."""
    if (all_frames := _load_all_frames(dataset, device)) is not None:
        starts = dataset.frame_offsets[windows.entry] + windows.start
        rows = starts[:, None] + windows.compute_frame_offsets(frame_count)
        features = all_frames.index_select(0, to_device(rows.ravel(), device)).unflatten(0, rows.shape)
    else:
        features = to_device(dataset.read_array(windows, frame_count), device)
    return cast(Tensor, PeakNormalization(dataset.input_spec)(features.permute(0, 3, 1, 2)))


def _load_all_frames(dataset: WindowDataset, device: torch.device) -> Tensor | None:
    """Load and cache all frames, (frames, bands, channels). Return None if they do not fit on `device`."""
    with _load_lock:
        if device not in dataset.resident_frames:
            size = int(dataset.frame_offsets[-1]), dataset.input_spec.bands, dataset.input_spec.channels
            max_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _RESIDENT_BYTES
            frames = torch.empty(size, device=device) if 4 * np.prod(size) <= max_bytes else None
            if frames is not None:
                for entry, start in zip(dataset.entries, dataset.frame_offsets):
                    frames[start : start + entry.frames] = torch.from_numpy(dataset.read_frames(entry, 0, entry.frames))
            dataset.resident_frames[device] = frames
        return dataset.resident_frames[device]


def fit_standardization(dataset: WindowDataset, windows: Windows, frame_count: int) -> Standardization:
    """Estimate the mean and standard deviation of each variant, channel and band from a sample of `windows`."""
    sums = torch.zeros(
        3, dataset.input_spec.variants, dataset.input_spec.channels, 1, dataset.input_spec.bands, dtype=torch.float64
    )
    for batch in windows[:: len(windows) // _MAX_STANDARDIZATION_WINDOWS + 1].iter_batches(64):
        features = read_windows(dataset, batch, frame_count, torch.device("cpu")).double()
        mean = features.mean(2, keepdim=True)
        moments = torch.stack([torch.ones_like(mean), mean, features.square_().mean(2, keepdim=True)])
        sums.index_add_(1, torch.from_numpy(batch.variant), moments)
    mean, mean_square = sums[1:] / sums[0].clamp(min=1)
    return Standardization(mean, (mean_square - mean * mean).clamp(min=0).sqrt())


def to_device(array: Any, device: torch.device) -> Tensor:
    """Convert a NumPy `array` to a tensor on `device`, without blocking on a GPU. float64 becomes float32."""
    tensor = torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
