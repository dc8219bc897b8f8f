"""Random excerpts of clips, with simulated rooms and recorders. The functions operate on one-sided complex spectra."""

from functools import cache

import numpy as np
from corpus import CORPUS_SAMPLE_RATE, Clip
from responses import draw_frequency_responses
from scipy import fft

from asctool.arrays import FloatArray
from asctool.training.networks.student import FRONTEND

_ROOM_COUNT = 64


def draw_excerpt(clip: Clip, sample_count: int, rng: np.random.Generator, max_log_speed: float = 0.15) -> FloatArray:
    """Return the normalized spectrum of a random excerpt of `clip`, with `sample_count` samples at the model's rate.

    The speed is multiplied by a random factor between exp(-`max_log_speed`) and exp(`max_log_speed`).
    """
    speed = np.exp(rng.uniform(-max_log_speed, max_log_speed))
    source_length = sample_count * speed * CORPUS_SAMPLE_RATE / FRONTEND.sample_rate
    # Rounding leaves few distinct lengths, so the FFT plans stay cached.
    fft_length = 512 * fft.next_fast_len(round(source_length / 512), real=True)
    bin_count = sample_count // 2 + 1
    spectrum = fft.rfft(_crop_randomly(clip.samples, fft_length, rng).astype(np.float32))[:bin_count]
    return normalize_spectrum(np.pad(spectrum, (0, bin_count - len(spectrum))))


def _crop_randomly(signal: FloatArray, length: int, rng: np.random.Generator) -> FloatArray:
    """Return `length` samples from a random offset. A shorter `signal` gets random zero padding, and is looped."""
    if len(signal) < length:
        padding = rng.choice([0, rng.integers(length), length - len(signal)])
        signal = np.pad(signal, (0, padding))
        return np.resize(np.roll(signal, rng.integers(len(signal))), length)
    start = rng.integers(len(signal) - length + 1)
    return signal[start : start + length]


def normalize_spectrum(spectrum: FloatArray) -> FloatArray:
    """Scale `spectrum` to unit energy above 125 Hz, so that low-frequency noise does not affect mixing levels."""
    return spectrum / (np.linalg.norm(spectrum[len(spectrum) // 64 :]) + np.float32(1e-9))


def draw_gain(min_db: float, max_db: float, rng: np.random.Generator) -> float:
    """Return an amplitude factor whose level is uniformly distributed between `min_db` and `max_db`."""
    return 10 ** (rng.uniform(min_db, max_db) / 20)


def add_reverberation(spectrum: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Multiply `spectrum` by the transfer function of a random simulated room, and normalize it."""
    return normalize_spectrum(spectrum * _simulate_room(2 * len(spectrum) - 2, rng.integers(_ROOM_COUNT)))


@cache
def _simulate_room(sample_count: int, seed: int) -> FloatArray:
    """Return the transfer function of a direct path plus a low-pass filtered, exponentially decaying noise tail."""
    rng = np.random.default_rng(seed)
    times = np.arange(sample_count) / FRONTEND.sample_rate
    rt60_s = np.exp(rng.uniform(np.log(0.2), np.log(2.0)))
    tail = rng.standard_normal(sample_count) * 10 ** (-3 * times / rt60_s)
    damping = 1 / np.hypot(1, fft.rfftfreq(sample_count, 1 / FRONTEND.sample_rate) / rng.uniform(1500, 8000))
    return (1 + fft.rfft(tail / np.linalg.norm(tail)) * damping * draw_gain(-6, 12, rng)).astype(np.complex64)


def simulate_recorder(spectrum: FloatArray, rng: np.random.Generator, response_db: float = 3.0) -> FloatArray:
    """Apply a random frequency response of about `response_db` to `spectrum`, and return a waveform of RMS 0.1.

    A high-pass filter, a low-pass filter and a noise floor are each added at random.
    """
    bin_hz = np.linspace(0, FRONTEND.sample_rate / 2, len(spectrum), dtype=np.float32)
    knot_hz = 100 * np.expm1(np.linspace(0, np.log1p(bin_hz[-1] / 100), 96))
    gains = 10 ** (draw_frequency_responses(1, response_db, rng, len(knot_hz))[0] / 20)
    if rng.random() < 0.3:  # phones apply a high-pass filter to suppress wind noise
        gains /= np.hypot(1, (rng.uniform(40, 250) / (knot_hz + 1)) ** 2)
    if rng.random() < 0.08:
        gains /= np.hypot(1, (knot_hz / rng.uniform(3400, 7500)) ** rng.uniform(4, 40))
    signal = fft.irfft(spectrum * np.interp(bin_hz, knot_hz, gains).astype(np.float32))
    if rng.random() < 0.25:
        signal += rng.standard_normal(len(signal), np.float32) * float(signal.std() * draw_gain(-60, -25, rng))
    return signal * np.float32(0.1 / (signal.std() + 1e-12))
