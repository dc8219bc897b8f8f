"""Layers that several networks share. Inputs have the shape (batch, channels, frames, bands)."""

import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from asctool.training.input_spec import InputSpec

_global_rng_lock = threading.Lock()
_DYNAMIC_RANGE_DB = 70.0  # less than the front end's, whose floor also depends on the excluded bands


class PeakNormalization(nn.Module):
    """Subtracts each window's maximum, and limits the dynamic range, if `spec.normalizes_peak` is set."""

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, windows: Tensor) -> Tensor:
        if not self.spec.normalizes_peak:
            return windows
        return (windows - windows.amax((1, 2, 3), keepdim=True)).clamp(min=-_DYNAMIC_RANGE_DB)


class Standardization(nn.Module):
    """Scales inputs to zero mean and unit variance, with separate statistics for each variant."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        """Store `mean` and `std`, both of shape (variants, ...). Constant features are centered but not scaled."""
        super().__init__()
        self.mean = nn.Buffer(mean.float())
        self.scale = nn.Buffer(torch.where(std > 1e-4, 1 / std, 1).float())

    def forward(self, inputs: Tensor, variant: Tensor) -> Tensor:
        if len(self.mean) == 1:
            return (inputs - self.mean) * self.scale
        return (inputs - self.mean[variant]) * self.scale[variant]


def call_with_seed[Result](
    function: Callable[[], Result], seed: tuple[int, ...], device: torch.device | None = None
) -> Result:
    """Call `function` with torch's global generators seeded by `seed`, and restore their state afterwards.

    All threads share those generators, so calls are serialized. Weight initialization is the typical use.
    """
    gpu_indices = [device.index or 0] if device and device.type == "cuda" else []
    with _global_rng_lock, torch.random.fork_rng(gpu_indices):
        for generator in torch.default_generator, *(torch.cuda.default_generators[index] for index in gpu_indices):
            generator.manual_seed(int(np.random.default_rng(seed).integers(2**62)))
        return function()


class StochasticLayer(nn.Module):
    """A layer with its own random generator, so that models that train in parallel threads are reproducible."""

    generator: torch.Generator | None = None
    """Set by the training loop for the duration of each epoch."""


class Dropout(StochasticLayer, nn.Dropout):
    """`nn.Dropout` that draws its mask from `generator` instead of the global generator."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or not self.p:
            return inputs
        keep_mask = torch.empty_like(inputs).uniform_(generator=self.generator).gt_(self.p)
        return inputs * keep_mask.mul_(1 / (1 - self.p))


def build_convolution_block(
    in_channels: int, out_channels: int, kernel_size: tuple[int, int], stride: tuple[int, int], padding: tuple[int, int]
) -> nn.Sequential:
    """Build a convolution without bias, followed by batch normalization and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class _FoldingBarrier(torch.autograd.Function):
    """The identity on non-negative values. It is exported as `Abs`, which prevents constant folding in the exporter."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def symbolic(graph: Any, values: Any) -> Any:
        return graph.op("Abs", values)


def build_arange(size: int, device: torch.device | None = None) -> Tensor:
    """Return 0 to `size - 1` in float32. Tensors derived from it are exported as operations, to keep graphs small."""
    return cast(Tensor, _FoldingBarrier.apply(torch.arange(size, dtype=torch.float32, device=device)))


def build_pooling_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (input_size, output_size) matrix that averages over equal bins, weighting inputs by their overlap."""
    input_width = output_size / input_size
    input_starts = build_arange(input_size, device)[:, None] * input_width
    bin_starts = build_arange(output_size, device)
    return (torch.minimum(input_starts + input_width, bin_starts + 1) - torch.maximum(input_starts, bin_starts)).relu()


def pool_bands(values: Tensor, band_count: int, max_band_count: int) -> Tensor:
    """Average-pool the last axis of `values` from `band_count` to at most `max_band_count` bands."""
    if band_count <= max_band_count:
        return values
    return values @ build_pooling_matrix(band_count, max_band_count, values.device)
