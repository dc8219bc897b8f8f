"""An acoustic fingerprint that survives lossy encoding, resampling, gain and trimming.

Each frame is one 32-bit word: the signs of the log energy's differences across neighbouring bands and across time
(Haitsma and Kalker, 2002). Only the band from 100 Hz to 1 kHz is used. Codecs preserve it best, it is cheap to analyze,
and it excludes most of the formants and consonants that make speech intelligible.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from asctool.arrays import BoolArray, FloatArray

type AcousticFingerprint = NDArray[np.uint32]
"""One word per 32 ms. `EMPTY_WORD` marks a frame that cannot identify a recording."""

EMPTY_WORD = 0
_HOP_S = 0.032
_WINDOW_S = 0.096
_BAND_COUNT = 33
_BAND_CENTERS_HZ = 100 + 28 * np.arange(_BAND_COUNT)
_ANALYSIS_RATE = 3000  # the actual rate is the lowest integer fraction of the input's that is not below this
_FILTER_LENGTH = 6  # of the anti-aliasing filter, in output samples
_OUTPUTS_PER_BLOCK = 8  # the filter is applied to blocks, as a matrix product
_SMOOTHING = np.hanning(9)[1:-1].astype(np.float32)  # over frames, so that a cut between two frames flips few bits
_DIFFERENCE_FRAMES = 6
_FRAME_FLOOR = 1e-5  # relative to the strongest band of the frame
_SIGNAL_FLOOR = 1e-6  # relative to the strongest band of any frame
_BAND_GROUPS = (np.abs(np.arange(_BAND_COUNT)[:, None] - np.arange(2, _BAND_COUNT, 4)) <= 2).astype(np.float32)
"""(bands, groups). A group is wide enough to contain a harmonic of mains hum, which masks the gaps next to it."""
_GROUP_FLOOR = 1e-4  # relative to the power of a band that contains the whole signal
_MIN_GROUP_CHANGE = 0.15  # as a fraction of the power; noise varies by about 0.4, and a steady tone or hum by nearly 0
_MIN_VARYING_GROUP_COUNT = 3.5  # of 8, averaged over the neighbouring frames


def compute_acoustic_fingerprint(signal: FloatArray, sample_rate: int) -> AcousticFingerprint:
    """Return the fingerprint of the mono `signal`. It is empty if `signal` is shorter than about 0.5 s.

    Frames of silence, steady tones and hum are `EMPTY_WORD`, because unrelated recordings of them are alike.
    """
    return compute_acoustic_fingerprints([signal], sample_rate)[0]


def compute_acoustic_fingerprints(signals: Sequence[FloatArray], sample_rate: int) -> list[AcousticFingerprint]:
    """Return `compute_acoustic_fingerprint` of each of `signals`, which have equal lengths.

    Each signal has its own matrix products, and so its own rounding.
    """
    factor = max(1, sample_rate // _ANALYSIS_RATE)
    basis = _build_fourier_basis(sample_rate / factor)
    decimated = np.array([_decimate(signal, factor) for signal in signals])
    starts = np.arange(0.5, decimated.shape[1] - len(basis), _HOP_S * sample_rate / factor).astype(int)
    if len(starts) < len(_SMOOTHING) + _DIFFERENCE_FRAMES:
        return [np.zeros(0, np.uint32) for _ in signals]
    squares = np.square([windows[starts] @ basis for windows in _view_windows(decimated, len(basis))])
    power = _SMOOTHING @ _view_windows(squares[..., :_BAND_COUNT] + squares[..., _BAND_COUNT:], len(_SMOOTHING))
    peaks = power.max(axis=2, keepdims=True)
    floored_power = power + (_FRAME_FLOOR * peaks + (_SIGNAL_FLOOR * peaks.max(axis=1, keepdims=True) + 1e-30))
    ratios = floored_power[:, _DIFFERENCE_FRAMES:] / floored_power[:, :-_DIFFERENCE_FRAMES]
    words = np.packbits(ratios[..., 1:] > ratios[..., :-1]).view(">u4").astype(np.uint32).reshape(len(signals), -1)
    words[_find_steady_frames(power, np.vecdot(decimated, decimated) / decimated.shape[1])] = EMPTY_WORD
    return list(words)


def _find_steady_frames(power: FloatArray, mean_squares: FloatArray) -> BoolArray:
    """Return whether `power`, (signals, frames, bands), hardly changes in `_DIFFERENCE_FRAMES` in most band groups."""
    group_power = power @ _BAND_GROUPS + _GROUP_FLOOR * mean_squares[:, None, None]
    earlier = group_power[:, :-_DIFFERENCE_FRAMES]
    is_varying = np.abs(group_power[:, _DIFFERENCE_FRAMES:] - earlier) > _MIN_GROUP_CHANGE * earlier
    counts = np.bitwise_count(np.packbits(is_varying)).reshape(len(power), -1)
    margin = len(_SMOOTHING) // 2
    excess_counts = np.zeros((len(power), counts.shape[1] + 2 * margin))
    excess_counts[:, margin:-margin] = counts - _MIN_VARYING_GROUP_COUNT
    return np.asarray(_view_windows(excess_counts, len(_SMOOTHING)) @ _SMOOTHING < 0)


def _view_windows(values: FloatArray, length: int) -> FloatArray:
    """Return each run of `length` along axis 1 of the contiguous `values`, faster than `sliding_window_view`."""
    shape = (len(values), values.shape[1] - length + 1, length, *values.shape[2:])
    return np.ndarray(shape, values.dtype, values, strides=(*values.strides[:2], *values.strides[1:]))


def _decimate(signal: FloatArray, factor: int) -> FloatArray:
    """Low-pass filter `signal`, and return one sample in `factor`. The last few milliseconds are dropped."""
    block_taps, overlap_taps = _build_decimation_filter(factor)
    blocks = signal[: len(signal) - len(signal) % len(block_taps)].reshape(-1, len(block_taps))
    outputs = blocks[:-1] @ block_taps
    outputs += blocks[1:, : len(overlap_taps)] @ overlap_taps
    return np.asarray(outputs.ravel(), np.float32)


@cache
def _build_decimation_filter(factor: int) -> tuple[FloatArray, FloatArray]:
    """Return a low-pass filter as two (samples, outputs) matrices: for a block, and for the start of the next one."""
    times = (np.arange(_FILTER_LENGTH * factor) + 0.5) / factor - _FILTER_LENGTH / 2
    taps = np.sinc(0.8 * times) * np.kaiser(len(times), 5.5)
    matrix = np.zeros(((_OUTPUTS_PER_BLOCK - 1) * factor + len(taps), _OUTPUTS_PER_BLOCK), np.float32)
    for output_index in range(_OUTPUTS_PER_BLOCK):
        matrix[output_index * factor :][: len(taps), output_index] = taps / taps.sum()
    return matrix[: _OUTPUTS_PER_BLOCK * factor], matrix[_OUTPUTS_PER_BLOCK * factor :]


@cache
def _build_fourier_basis(sample_rate: float) -> FloatArray:
    """Return the Hann-windowed cosines and then sines of the bands, as (samples, 2 * bands)."""
    length = round(_WINDOW_S * sample_rate)
    angles = 2 * np.pi / sample_rate * np.outer(np.arange(length), _BAND_CENTERS_HZ)
    window = np.hanning(length + 2)[1:-1, None]
    return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * window / window.sum(), np.float32)
