"""Random augmentation of a batch of log-mels in dB, of shape (batch, channels, frames, bands)."""

import numpy as np
import torch
from torch import Tensor

from asctool.arrays import IntArray
from asctool.training.recipe import MemberConfig
from asctool.training.window_tensors import to_device

_COSINE_COUNT = 24  # enough to model the notches that an ear or an enclosure causes, which are a few bands wide
_MIN_CUTOFF_FRACTION = 0.5  # the lowest low-pass cutoff, as a fraction of the band count


def simulate_recorder(inputs: Tensor, member: MemberConfig, rng: np.random.Generator) -> Tensor:
    """Apply a random gain, frequency response and low-pass filter to each example, as `member` configures them."""
    if not member.simulates_recorders:
        return inputs
    batch_size = len(inputs)
    band_positions = np.linspace(0, 1, inputs.shape[3])
    orders = np.arange(1, _COSINE_COUNT + 1)[:, None]
    amplitudes_db = rng.normal(0, member.response_db, (batch_size, _COSINE_COUNT))
    response_db = amplitudes_db @ (np.cos(np.pi * orders * band_positions) / orders)
    response_db += rng.uniform(-member.gain_db, member.gain_db, (batch_size, 1))
    cutoffs = np.where(
        rng.random((batch_size, 1)) < member.lowpass, rng.uniform(_MIN_CUTOFF_FRACTION, 1, (batch_size, 1)), np.inf
    )
    inputs = inputs + to_device(response_db, inputs.device)[:, None, None]
    if not member.lowpass:
        return inputs
    attenuation_db = to_device(rng.uniform(30, 90, (batch_size, 1, 1, 1)), inputs.device)
    stopband_mask = to_device(band_positions > cutoffs, inputs.device)[:, None, None]
    return torch.where(stopband_mask, inputs.mean((1, 2, 3), keepdim=True) - attenuation_db, inputs)


def reverse_time(inputs: Tensor, probability: float, rng: np.random.Generator) -> Tensor:
    """Reverse each example in time with the given `probability`. Reversal changes a scene's texture little."""
    if not probability:
        return inputs
    return torch.where(
        to_device(rng.random((len(inputs), 1, 1, 1)) < probability, inputs.device), inputs.flip(2), inputs
    )


def mask_time(inputs: Tensor, max_fraction: float, rng: np.random.Generator) -> Tensor:
    """Zero one interval of up to `max_fraction` of each example's frames (Park et al., 2019).

    `inputs` must be standardized, so that zero is the mean.
    """
    if not max_fraction:
        return inputs
    frame_count = inputs.shape[2]
    lengths = rng.integers(0, round(max_fraction * frame_count) + 1, (len(inputs), 1))
    offsets = np.arange(frame_count) - rng.integers(0, frame_count - lengths + 1)
    return inputs * to_device((offsets < 0) | (offsets >= lengths), inputs.device)[:, None, :, None]


def apply_mixup(
    inputs: Tensor, targets: Tensor, variants: IntArray, alpha: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Interpolate each example and its target with the previous example of the same variant (Zhang et al., 2018).

    The interpolation weights follow Beta(`alpha`, `alpha`). An `alpha` of 0 disables mixup.
    """
    if not alpha:
        return inputs, targets
    weights = to_device(rng.beta(alpha, alpha, len(inputs)), inputs.device)
    permutation = np.arange(len(inputs))
    for variant in set(variants.tolist()):
        permutation[variants == variant] = np.roll(np.flatnonzero(variants == variant), 1)
    indices = to_device(permutation, inputs.device)
    return (
        torch.lerp(inputs, inputs[indices], weights.view(-1, *[1] * (inputs.ndim - 1))),
        torch.lerp(targets, targets[indices], weights[:, None]),
    )
