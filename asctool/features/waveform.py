"""Waveform augmentation with torchaudio. `samples` is (rows, samples), and every row gets the same transformation."""

from fractions import Fraction

import numpy as np
import torch
from numpy.typing import NDArray

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError

try:
    from torchaudio import functional
except ImportError, OSError, RuntimeError:
    raise AsctoolError(
        f"torchaudio cannot be imported with torch {torch.__version__}; install both from the same index, as in "
        "`pip install --force-reinstall torch torchaudio` (PyPI's torchaudio is incompatible with a +cpu torch)"
    ) from None

_N_FFT, _HOP_LENGTH = 2048, 512
_MIN_MAGNITUDE = np.float32(1e-30)


def _to_tensor(samples: FloatArray) -> torch.Tensor:
    torch.set_num_threads(1)  # clips are processed in parallel
    return torch.from_numpy(np.ascontiguousarray(samples))


def _to_fraction(factor: float) -> Fraction:
    """Return a fraction close to `factor`, with small terms because torchaudio's resampling kernel grows with them."""
    return Fraction(factor).limit_denominator(200)


def apply_speed_change(samples: FloatArray, factor: float) -> FloatArray:
    """Multiply both tempo and pitch by `factor`, by resampling."""
    ratio = _to_fraction(factor)
    return np.asarray(functional.resample(_to_tensor(samples), ratio.numerator, ratio.denominator))


def apply_time_stretch(spectra: NDArray[np.complex64], rate: float) -> NDArray[np.complex64]:
    """Multiply the tempo of `spectra`, (rows, frames, bins), by `rate`.

    This equals `functional.phase_vocoder`, but multiplies unit phasors, which avoids trigonometric functions.
    """
    positions = np.arange(0, spectra.shape[1], rate)
    indices = positions.astype(int)
    fractions = (positions % 1).astype(np.float32)[:, None]
    spectra = np.pad(spectra, [(0, 0), (0, 2), (0, 0)])
    magnitudes = np.abs(spectra)
    phasors = np.where(magnitudes > _MIN_MAGNITUDE, spectra * (1 / np.maximum(magnitudes, _MIN_MAGNITUDE)), 1)
    phase_advances = np.concatenate([phasors[:, :1], phasors[:, 1:] * phasors[:, :-1].conj()], axis=1)
    stretched = torch.from_numpy(phase_advances.take(np.append(0, indices[:-1] + 1), axis=1)).cumprod_(1).numpy()
    stretched *= magnitudes.take(indices, axis=1) * (1 - fractions) + magnitudes.take(indices + 1, axis=1) * fractions
    return stretched


def _sum_overlapping_frames(frames: torch.Tensor) -> torch.Tensor:
    """Overlap-add `frames`, (..., frames, _N_FFT), into (..., samples). `torch.istft` is several times slower."""
    segments = frames.unflatten(-1, (-1, _HOP_LENGTH)).unbind(-2)
    output = frames.new_zeros((*frames.shape[:-2], frames.shape[-2] + len(segments) - 1, _HOP_LENGTH))
    for offset, segment in enumerate(segments):
        output[..., offset : offset + frames.shape[-2], :] += segment
    return output.flatten(-2)[..., _N_FFT // 2 :]


def shift_pitch(samples: FloatArray, semitones: float) -> FloatArray:
    """Shift the pitch by `semitones` without changing the length.

    This equals `functional.pitch_shift` except for the rounded ratio. With the exact ratio, a clip takes seconds.
    """
    ratio = _to_fraction(2 ** (semitones / 12))
    length = samples.shape[1]
    window = torch.hann_window(_N_FFT)
    stft = torch.stft(_to_tensor(samples), _N_FFT, _HOP_LENGTH, window=window, pad_mode="constant", return_complex=True)
    frames = torch.fft.irfft(torch.from_numpy(apply_time_stretch(stft.mT.numpy(), float(1 / ratio)))).mul_(window)
    stretched = _sum_overlapping_frames(frames) / _sum_overlapping_frames(window.square().expand(frames.shape[1:]))
    return apply_speed_change(stretched[:, : int(length * ratio) + 1].numpy(), float(ratio))[:, :length]


def add_noise(samples: FloatArray, noise: FloatArray, snr_db: float, rng: np.random.Generator) -> FloatArray:
    """Add a random excerpt of `noise`, looped if necessary. `snr_db` is measured on the first row."""
    excerpt = noise.take(np.arange(samples.shape[1]) + rng.choice(np.flatnonzero(noise)), mode="wrap")
    noisy = functional.add_noise(_to_tensor(samples[0]), _to_tensor(excerpt), torch.tensor(snr_db))
    return np.asarray(samples + (noisy.numpy() - samples[0]))


def convolve(samples: FloatArray, impulse_response: FloatArray) -> FloatArray:
    """Convolve with `impulse_response`, preserving the length, the level and the timing of the direct sound."""
    delay = int(np.abs(impulse_response).argmax())
    padding = -(samples.shape[1] + len(impulse_response) - 1) % 4096  # the FFT is slow for large prime factors
    kernel = _to_tensor(np.pad(impulse_response, (0, padding))[None])
    wet: FloatArray = functional.fftconvolve(_to_tensor(samples), kernel).numpy()[:, delay : delay + samples.shape[1]]
    return wet * np.float32(np.linalg.norm(samples[0]) / max(float(np.linalg.norm(wet[0])), 1e-20))
