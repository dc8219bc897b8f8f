"""Harmonic-percussive separation by constrained non-negative matrix factorization (Park, Shin and Lee, 2017)."""

import numpy as np
import torch
from torch import Tensor

from asctool.arrays import FloatArray
from asctool.device import resolve_device

_N_FFT, _HOP_LENGTH = 4096, 1024
_BASIS_COUNT = 100  # per component; the harmonic bases precede the percussive bases
_ITERATION_COUNT, _CONSTRAINED_ITERATION_COUNT = 100, 70
_EPSILON = 1e-18  # a product of two factors is never a denormal float, which would be a hundred times slower
_BINS_PER_BLOCK = 256  # a block's ratio matrix fits in the CPU cache


def _apply_continuity_constraint(values: Tensor, weight: float, floor: float) -> None:
    """Mix each row of `values` with the next, in place. A `weight` below 1 smooths, and one above 1 sharpens."""
    values[:-1] = torch.lerp(values[1:], values[:-1], weight)
    values.clamp_(min=floor)


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. NumPy's OpenBLAS uses the full instruction set of AMD CPUs, and torch's MKL does not."""
    return torch.from_numpy(left.numpy() @ right.numpy()) if left.is_cpu else left @ right


def _compute_ratio(target: Tensor, bases: Tensor, activations: Tensor) -> Tensor:
    """Return `target / (bases @ activations)`."""
    estimate = _multiply_matrices(bases, activations)
    return torch.div(target, estimate, out=estimate)


def factorize_magnitudes(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Factorize `magnitudes`, (bins, frames), into bases, (bins, bases), and activations, (bases, frames).

    The multiplicative updates start from random factors with a fixed seed.
    """
    bin_count, frame_count = magnitudes.shape
    rng = np.random.default_rng(0)
    bases = magnitudes.new_tensor(
        np.hstack([rng.random((bin_count, _BASIS_COUNT)), np.ones((bin_count, _BASIS_COUNT))])
    )
    activations = magnitudes.new_tensor(rng.random((2 * _BASIS_COUNT, frame_count)))
    block_count = max(1, len(bases) // _BINS_PER_BLOCK) if magnitudes.is_cpu else 1
    blocks = list(zip(magnitudes.tensor_split(block_count), bases.tensor_split(block_count)))
    for iteration in range(_ITERATION_COUNT):
        update = torch.zeros_like(activations)
        for target, block_bases in blocks:
            update += _multiply_matrices(block_bases.T, _compute_ratio(target, block_bases, activations))
        activations.mul_(update).div_(bases.sum(0)[:, None]).clamp_(min=_EPSILON)
        if iteration < _CONSTRAINED_ITERATION_COUNT:
            _apply_continuity_constraint(activations[:_BASIS_COUNT].T, 0.7, _EPSILON)
            _apply_continuity_constraint(activations[_BASIS_COUNT:].T, 1.05, 1e-8)
        normalized_activations = (activations / activations.sum(1, keepdim=True)).T.contiguous()
        for target, block_bases in blocks:
            block_bases.mul_(
                _multiply_matrices(_compute_ratio(target, block_bases, activations), normalized_activations)
            ).clamp_(min=_EPSILON)
        if iteration < _CONSTRAINED_ITERATION_COUNT:
            _apply_continuity_constraint(bases[:, :_BASIS_COUNT], 1.05, 1e-8)
            _apply_continuity_constraint(bases[:, _BASIS_COUNT:], 0.95, _EPSILON)
    return bases, activations


@torch.inference_mode()
def separate_by_nmf(signal: FloatArray, device: str = "cpu") -> FloatArray:
    """Return the harmonic and the percussive component, (2, samples), of `signal`, (samples,)."""
    if not signal.any():
        return np.zeros((2, len(signal)), np.float32)
    torch.set_num_threads(1)  # clips are processed in parallel, and the result must not depend on the job count
    # torch's reflect padding fails on a clip that is shorter than half a frame.
    padded = torch.from_numpy(np.pad(signal, _N_FFT // 2, mode="reflect")).to(resolve_device(device))
    window = torch.hamming_window(_N_FFT, device=padded.device)
    stft = torch.stft(padded, _N_FFT, _HOP_LENGTH, window=window, center=False, return_complex=True)
    bases, activations = factorize_magnitudes((stft.abs() + 1e-10).contiguous())
    components = torch.stack(list(map(torch.matmul, bases.chunk(2, dim=1), activations.chunk(2))))
    phase = torch.polar(torch.ones_like(components[0]), stft.angle())
    return torch.istft(components * phase, _N_FFT, _HOP_LENGTH, window=window, length=len(signal)).cpu().numpy()
