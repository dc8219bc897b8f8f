"""Short-time Fourier transform and log-mel spectrogram, in float32, with librosa's conventions."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asctool.arrays import FloatArray
from asctool.features.frontend import Frontend

MIN_POWER = 1e-10
_FRAMES_PER_BLOCK = 64  # a block's frames and spectra fit in the CPU cache
_BANDS_PER_BLOCK = 16


@cache
def build_analysis_window(name: str, length: int, n_fft: int) -> FloatArray:
    """Return a periodic `hann` or `hamming` window of `length` samples, zero-padded on both sides to `n_fft`."""
    alpha = {"hann": 0.5, "hamming": 0.54}[name]
    window = alpha - (1 - alpha) * np.cos(2 * np.pi * np.arange(length) / length)
    return np.pad(window, ((n_fft - length) // 2, (n_fft - length + 1) // 2)).astype(np.float32)


def compute_band_edges_hz(frontend: Frontend) -> FloatArray:
    """Return the `n_mels + 2` band edges. Band `i` starts at edge `i`, peaks at `i + 1` and ends at `i + 2`."""
    limits_hz = np.array([frontend.f_min, frontend.max_frequency_hz])
    if frontend.mel_scale == "htk":
        min_mel, max_mel = np.log1p(limits_hz / 700)
        return 700 * np.expm1(np.linspace(min_mel, max_mel, frontend.n_mels + 2))
    # Slaney's scale is linear up to 1 kHz (15 mel). Above, 27 mel correspond to a frequency ratio of 6.4.
    log_step = np.log(6.4) / 27
    min_mel, max_mel = np.where(
        limits_hz < 1000, limits_hz * 0.015, 15 + np.log(np.maximum(limits_hz, 1000) / 1000) / log_step
    )
    mels = np.linspace(min_mel, max_mel, frontend.n_mels + 2)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp(log_step * (mels - 15)))


def compute_band_gains(frontend: Frontend) -> FloatArray:
    """Return the peak weight of each band: 1, or the value that gives the band unit area if `mel_norm` is set."""
    edges = compute_band_edges_hz(frontend)
    return 2 / (edges[2:] - edges[:-2]) if frontend.mel_norm else np.ones(frontend.n_mels)


def build_filterbank(frontend: Frontend) -> FloatArray:
    """Return the triangular mel weights, (bins, bands)."""
    edges = compute_band_edges_hz(frontend)
    frequencies_hz = np.fft.rfftfreq(frontend.n_fft, 1 / frontend.sample_rate)[:, None]
    rising = (frequencies_hz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - frequencies_hz) / (edges[2:] - edges[1:-1])
    return np.asarray(np.maximum(0, np.minimum(rising, falling)) * compute_band_gains(frontend), np.float32)


@cache
def _split_filterbank(frontend: Frontend) -> list[tuple[slice, slice, FloatArray]]:
    """Return the non-zero blocks of the filterbank as (bins, bands, weights). They cover about an eighth of it."""
    weights = build_filterbank(frontend)
    blocks = []
    for start_band in range(0, frontend.n_mels, _BANDS_PER_BLOCK):
        bands = slice(start_band, start_band + _BANDS_PER_BLOCK)
        nonzero_bins = np.flatnonzero(weights[:, bands].any(axis=1))
        bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1) if len(nonzero_bins) else slice(0, 1)
        blocks.append((bins, bands, weights[bins, bands].copy()))
    return blocks


def frame_centered(signal: FloatArray, n_fft: int, hop_length: int) -> FloatArray:
    """Return frames, (frames, n_fft), centered on the multiples of `hop_length`. `signal` is padded by reflection."""
    left_padding, right_padding = n_fft // 2, (n_fft + 1) // 2
    if len(signal) > right_padding + 1:  # equivalent to `np.pad`, whose overhead is 10% of a short clip's log-mel
        padded = np.concatenate([signal[left_padding:0:-1], signal, signal[-2 : -right_padding - 2 : -1]])
    else:
        padded = np.pad(signal, (left_padding, right_padding), mode="reflect")
    return frame_signal(padded, n_fft, hop_length)


def frame_signal(signal: FloatArray, frame_length: int, hop_length: int) -> FloatArray:
    """Return a strided view, (frames, frame_length), of the contiguous array `signal`."""
    shape = ((len(signal) - frame_length) // hop_length + 1, frame_length)
    return np.ndarray(shape, signal.dtype, signal.data, strides=(hop_length * signal.itemsize, signal.itemsize))


def compute_spectra(frames: FloatArray, window: FloatArray) -> NDArray[Any]:
    """Return the complex spectra, (frames, bins), of `frames` multiplied by `window`."""
    # Without `norm`, NumPy computes in double precision, which is five times slower. The window undoes the scaling.
    return np.fft.rfft(frames * (window * np.float32(len(window))), norm="forward")


def compute_magnitudes(signal: FloatArray, frontend: Frontend) -> FloatArray:
    """Return the magnitude spectrogram, (frames, bins), of `signal`, (samples,)."""
    window = build_analysis_window(frontend.window, frontend.window_samples, frontend.n_fft)
    frames = frame_centered(signal, frontend.n_fft, frontend.hop_length)
    magnitudes = np.empty((len(frames), frontend.n_fft // 2 + 1), np.float32)
    for start_frame in range(0, len(frames), _FRAMES_PER_BLOCK):
        block = slice(start_frame, start_frame + _FRAMES_PER_BLOCK)
        np.abs(compute_spectra(frames[block], window), out=magnitudes[block])
    return magnitudes


def convert_magnitudes_to_logmel(magnitudes: list[FloatArray], frontend: Frontend) -> FloatArray:
    """Return the log-mel, (channels, frames, bands), of one (frames, bins) array per channel.

    `magnitudes` is overwritten. The `top_db` floor is relative to the maximum over all channels.
    """
    mel = np.empty((len(magnitudes), len(magnitudes[0]), frontend.n_mels), np.float32)
    for spectrogram, channel_mel in zip(magnitudes, mel):
        if frontend.power == 2:
            spectrogram *= spectrogram
        for bins, bands, weights in _split_filterbank(frontend):
            np.matmul(spectrogram[:, bins], weights, out=channel_mel[:, bands])
    min_value, scale, dynamic_range = get_log_scale(frontend)
    np.log(np.maximum(mel, np.float32(min_value), out=mel), out=mel)
    mel *= np.float32(scale)
    return mel if dynamic_range is None else np.maximum(mel, mel.max() - np.float32(dynamic_range), out=mel)


def get_log_scale(frontend: Frontend) -> tuple[float, float, float | None]:
    """Return `(min_value, scale, dynamic_range)`.

    The log-mel is `scale * ln(max(mel, min_value))`, floored at `dynamic_range` below its maximum unless that is None.
    """
    db_per_neper = 20 / frontend.power / float(np.log(10))
    scale = db_per_neper if frontend.log == "db" else 1.0
    dynamic_range = None if frontend.top_db is None else frontend.top_db * scale / db_per_neper
    return MIN_POWER ** (frontend.power / 2), scale, dynamic_range


def compute_logmel(signals: FloatArray, frontend: Frontend) -> FloatArray:
    """Return the log-mel, (channels, frames, bands), of `signals`, (channels, samples) at `frontend.sample_rate`."""
    return convert_magnitudes_to_logmel([compute_magnitudes(signal, frontend) for signal in signals], frontend)
