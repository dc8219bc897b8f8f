"""A traceable polyphase resampler with the frequency response of `features.resampling`, which is soxr's `HQ`."""

import math
from typing import Any

import torch
from torch import Tensor

from asctool.errors import UsageError

# A Kaiser-windowed sinc, fitted to soxr's impulse response.
_CUTOFF = 0.95687
"""The frequency at which the gain is 0.5, as a fraction of the lower of the two Nyquist frequencies."""
_HALF_WIDTH = 97.25
"""In samples at the lower of the two sample rates."""
_KAISER_BETA = 13.04
_BESSEL_TERM_COUNT = 24
_MIN_PHASE_COUNT = 32  # a convolution with fewer output channels is several times slower
_MAX_KERNEL_SIZE = 1 << 21


def _compute_kernel_layout(source_rate: int, target_rate: int) -> tuple[int, int, int]:
    """Return the numbers of output and input samples per step of the convolution, and its padding on each side."""
    divisor = math.gcd(source_rate, target_rate)
    factor = math.ceil(_MIN_PHASE_COUNT * divisor / target_rate)
    padding = math.ceil(_HALF_WIDTH * source_rate / min(source_rate, target_rate))
    return factor * target_rate // divisor, factor * source_rate // divisor, padding


def validate_rate_ratio(source_rate: int, target_rate: int) -> None:
    """Raise `UsageError` if the two rates have such a small common divisor that the kernel would be too large."""
    phase_count, stride, padding = _compute_kernel_layout(source_rate, target_rate)
    if phase_count * (stride + 2 * padding) > _MAX_KERNEL_SIZE:
        raise UsageError(
            f"--sample-rate {source_rate} is no simple fraction of the model's {target_rate} Hz; "
            "pass a standard rate, such as 16000, 44100 or 48000"
        )


def _compute_bessel_i0(squared_values: Tensor) -> Tensor:
    """Return the modified Bessel function of order 0 from its power series, because ONNX has no such operator."""
    exponents = torch.arange(_BESSEL_TERM_COUNT, dtype=torch.float64)
    coefficients = [1 / (4**order * math.factorial(order) ** 2) for order in range(_BESSEL_TERM_COUNT)]
    return squared_values[..., None].pow(exponents) @ torch.tensor(coefficients, dtype=torch.float64)


def resample_signals(signals: Tensor, sample_count: Any, source_rate: int, target_rate: int) -> tuple[Tensor, Any]:
    """Resample `signals`, (channels, sample_count). Also return the new sample count."""
    if source_rate == target_rate:
        return signals, sample_count
    phase_count, stride, padding = _compute_kernel_layout(source_rate, target_rate)
    scale = min(1, target_rate / source_rate)
    input_times = torch.arange(-padding, stride + padding, dtype=torch.float64)
    output_times = torch.arange(phase_count, dtype=torch.float64) * stride / phase_count
    offsets = ((input_times - output_times[:, None]).abs() * scale).clamp(min=1e-9)
    squared_arguments = _KAISER_BETA**2 * (1 - (offsets / _HALF_WIDTH).square())
    window = _compute_bessel_i0(squared_arguments.clamp(min=0)) * (squared_arguments > 0)
    gain = scale / math.pi / float(torch.special.i0(torch.tensor(_KAISER_BETA, dtype=torch.float64)))
    kernel = gain * window * torch.sin(math.pi * _CUTOFF * offsets) / offsets

    padded = torch.nn.functional.pad(signals[:, None], (padding, padding + stride))
    phases = torch.conv1d(padded, kernel.float().reshape(phase_count, 1, stride + 2 * padding), stride=stride)
    new_count = ((2 * sample_count * phase_count + stride) // (2 * stride)).clamp(min=1)
    return phases.transpose(1, 2).flatten(1)[:, :new_count], new_count
