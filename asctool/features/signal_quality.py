"""Detect recording defects: DC offset, clipping, dead microphones, phase cancellation, low bandwidth, test tones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.features.mel import build_analysis_window, compute_spectra

BLOCKS_PER_SECOND = 100
MIN_OFFSET_DURATION_S = 0.05
"""The mean of a shorter signal is low-frequency sound, not a DC offset."""
MIN_OFFSET_RATIO = 0.25
"""A mean below this multiple of the standard deviation of the block means is insignificant, and is not removed."""
PHASE_STRIDE = 16
"""The subsampling step of the phase cancellation test."""
CANCELLATION_POWER_RATIO = 0.1
"""The channels cancel if the downmix's power relative to the first channel is below this ratio.

One dead channel results in 0.25, and real scenes in 0.5 or more.
"""

_FULL_SCALE = 1 - 2**-15  # the largest 16-bit value
_DEAD_SPAN_S = 0.5
_DEAD_PROBE_COUNT = 64
# The limits allow for one bit of noise on each of two channels, at a depth of 8 bits or more.
_DEAD_MAX_VALUE_COUNT = 5
_DEAD_MAX_RANGE = 2.01 / 128
_STEADY_SMOOTHING_BLOCKS = 25
_STEADY_MAX_DEVIATION_DB = 0.17  # white noise deviates by up to 0.13 dB, and heavy rain by 0.2 dB or more
_SPECTRUM_FRAME_COUNT = 8
_BINS_PER_BAND = 8
_BAND_WIDTH_HZ = 350
_PURE_TONE_POWER_FRACTION = 0.999
_MIN_CUTOFF_HZ = 2800
_MIN_CUTOFF_DROP_DB = 18.0


@lru_cache(maxsize=64)
def compute_block_edges(sample_count: int, sample_rate: int) -> IntArray:
    """Return the read-only sample indices that divide a signal into equal blocks of about 10 ms."""
    block_count = max(1, round(sample_count * BLOCKS_PER_SECOND / sample_rate))
    edges = np.arange(block_count + 1) * sample_count // block_count
    edges.flags.writeable = False
    return edges


def _compute_variance(values: FloatArray) -> float:
    """Return the variance of `values`. On a short clip, `np.var` spends most of its time in argument handling."""
    centered = values.copy()  # reads strided values only once
    centered -= centered.sum() / len(values)
    return float(centered @ centered) / len(values)


def has_phase_cancellation(mix: FloatArray, first_channel: FloatArray) -> bool:
    """Return whether two channels cancel in their downmix `mix`, as when one microphone has inverted polarity."""
    channel_variance = _compute_variance(first_channel[::PHASE_STRIDE])
    return _compute_variance(mix[::PHASE_STRIDE]) < CANCELLATION_POWER_RATIO * channel_variance


def find_clipped_samples(channels: FloatArray) -> FloatArray | None:
    """Return the fraction of `channels` that is at or above full scale in each sample, or None if it is always 0."""
    if -_FULL_SCALE < channels.min() <= channels.max() < _FULL_SCALE:
        return None
    fractions = np.zeros(channels.shape[1], np.float32)
    for channel in channels:
        fractions += np.abs(channel) >= _FULL_SCALE
    return fractions / len(channels)


def remove_dc_offset(signal: FloatArray, sample_rate: int) -> FloatArray:
    """Return `signal` minus its DC offset. Digital silence stays 0, and the noise of a dead microphone becomes 0."""
    if len(signal) < MIN_OFFSET_DURATION_S * sample_rate:
        return signal
    edges = compute_block_edges(len(signal), sample_rate)
    block_sizes = edges[1:] - edges[:-1]
    block_sums = np.add.reduceat(signal, edges[:-1])
    silent_mask = _detect_dead_blocks(signal, sample_rate, edges)
    if np.count_nonzero(block_sums) < len(block_sums):
        silent_mask |= ~np.logical_or.reduceat(signal != 0, edges[:-1])
    silent_count = np.count_nonzero(silent_mask)
    if silent_count == len(silent_mask):
        return np.zeros_like(signal)
    block_means = (block_sums / block_sizes)[~silent_mask]
    offset = block_means.sum() / len(block_means)
    if abs(offset) <= MIN_OFFSET_RATIO * math.sqrt(_compute_variance(block_means)):
        if not silent_count:
            return signal
        offset = 0
    centered: FloatArray = signal - np.float32(offset)
    if silent_count:
        centered[np.repeat(silent_mask, block_sizes)] = 0
    return centered


@lru_cache(maxsize=64)
def _plan_spans(sample_count: int, sample_rate: int) -> tuple[IntArray, IntArray]:
    """Return the block indices that delimit spans of about 0.5 s, and the sample indices to probe in each span."""
    edges = compute_block_edges(sample_count, sample_rate)
    span_count = max(1, round((len(edges) - 1) / (_DEAD_SPAN_S * BLOCKS_PER_SECOND)))
    span_edges = np.arange(span_count + 1) * (len(edges) - 1) // span_count
    probe_offsets = np.arange(_DEAD_PROBE_COUNT) * np.diff(edges[span_edges])[:, None] // _DEAD_PROBE_COUNT
    return span_edges, edges[span_edges[:-1], None] + probe_offsets


def _detect_dead_blocks(signal: FloatArray, sample_rate: int, edges: IntArray) -> BoolArray:
    """Return a mask of the blocks whose span is a non-zero constant, or varies only in its least significant bit."""
    span_edges, probe_indices = _plan_spans(len(signal), sample_rate)
    probes = np.sort(signal[probe_indices])
    dead_mask = np.zeros(len(edges) - 1, bool)
    for span in np.flatnonzero((probes[:, 1:] != probes[:, :-1]).sum(axis=1) < _DEAD_MAX_VALUE_COUNT):
        samples = signal[edges[span_edges[span]] : edges[span_edges[span + 1]]]
        if samples.any() and np.ptp(samples) <= _DEAD_MAX_RANGE and len(np.unique(samples)) <= _DEAD_MAX_VALUE_COUNT:
            dead_mask[span_edges[span] : span_edges[span + 1]] = True
    return dead_mask


@cache
def _build_smoothing_window(width: int) -> FloatArray:
    return np.hanning(width + 2)[1:-1]


def is_steady(power: FloatArray) -> bool:
    """Return whether `power`, per 10 ms block, is as constant as that of white noise, a tone, a hum or a sweep."""
    non_silent_power = power[power > 0]
    width = min(_STEADY_SMOOTHING_BLOCKS, len(non_silent_power) // 10)
    if width < 2:
        return False
    levels_db = np.sort(10 * np.log10(np.convolve(non_silent_power, _build_smoothing_window(width), "valid")))
    # The median absolute deviation is robust to fades and gaps.
    median_index = len(levels_db) // 2
    deviation_db = np.sort(np.abs(levels_db - levels_db[median_index]))[median_index]
    return bool(deviation_db < _STEADY_MAX_DEVIATION_DB * math.sqrt(_STEADY_SMOOTHING_BLOCKS / width))


@dataclass(frozen=True)
class SpectrumSummary:
    """Properties of a signal's spectrum."""

    bandwidth_hz: float
    """The cutoff of a steep low-pass, as from resampling or a codec. Without one, the Nyquist frequency."""
    is_pure_tone: bool = False


def measure_spectra(signals: Sequence[FloatArray], sample_rate: int) -> list[SpectrumSummary]:
    """Summarize each of `signals`, which have equal lengths, from a few evenly spaced frames."""
    n_fft = 2 ** round(math.log2(sample_rate * _BINS_PER_BAND / _BAND_WIDTH_HZ))
    if len(signals[0]) < n_fft or n_fft < 4 * _BINS_PER_BAND:
        return [SpectrumSummary(sample_rate / 2)] * len(signals)
    starts = np.arange(_SPECTRUM_FRAME_COUNT) * (len(signals[0]) - n_fft) // (_SPECTRUM_FRAME_COUNT - 1)
    frames = np.array([signal[start : start + n_fft] for signal in signals for start in starts.tolist()])
    power = np.square(np.abs(compute_spectra(frames, build_analysis_window("hann", n_fft, n_fft))))
    band_power = power[:, 1:].reshape(len(signals), _SPECTRUM_FRAME_COUNT, -1, _BINS_PER_BAND).sum(axis=3)
    cutoffs_hz = _estimate_cutoffs_hz(band_power.sum(axis=1), sample_rate / 2)
    return list(map(SpectrumSummary, cutoffs_hz.tolist(), _detect_pure_tones(band_power).tolist()))


def _estimate_cutoffs_hz(band_power: FloatArray, nyquist_hz: float) -> FloatArray:
    """Return the frequency above which every band is much weaker than every band below, or else `nyquist_hz`.

    `band_power` is (signals, bands).
    """
    signal_count, band_count = band_power.shape
    band_width_hz = nyquist_hz / band_count
    min_band = round(_MIN_CUTOFF_HZ / band_width_hz)
    if band_count < min_band + 4:
        return np.full(signal_count, nyquist_hz)
    levels_db = 10 * np.log10(band_power + 1e-30)
    passband_min_db = np.minimum.accumulate(levels_db, axis=1)[:, min_band - 1 : -3]
    # The stopband starts after two transition bands.
    stopband_max_db = np.maximum.accumulate(levels_db[:, ::-1], axis=1)[:, ::-1][:, min_band + 2 :]
    drops_db = passband_min_db - stopband_max_db
    cutoffs_hz = (min_band + 1 + drops_db.argmax(axis=1)) * band_width_hz
    return np.where(drops_db.max(axis=1) < _MIN_CUTOFF_DROP_DB, nyquist_hz, cutoffs_hz)


def _detect_pure_tones(band_power: FloatArray) -> BoolArray:
    """Return whether most non-silent frames of `band_power`, (signals, frames, bands), lie in two adjacent bands."""
    totals = band_power.sum(axis=2)
    is_narrowband = (band_power[..., 1:] + band_power[..., :-1]).max(axis=2) > _PURE_TONE_POWER_FRACTION * totals
    # A car's rumble can be confined to the lowest band. `is_steady` detects a tone in that band.
    is_rumble = band_power[..., 0] > _PURE_TONE_POWER_FRACTION * totals
    return np.asarray((is_narrowband & ~is_rumble).sum(axis=1) > (totals != 0).sum(axis=1) / 2)
