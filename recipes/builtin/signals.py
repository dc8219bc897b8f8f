"""Synthetic signals for the class `other`: noise, tones, hum, sweeps and clicks."""

import numpy as np
import soxr
from scipy import fft

from asctool.arrays import FloatArray
from asctool.features.signal_quality import remove_dc_offset


def generate_signal(sample_count: int, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Return `sample_count` samples of a signal of a random type, sometimes with a noise floor."""
    generators = _generate_noise, _generate_noise, _generate_tones, _generate_hum, _generate_sweep, _generate_clicks
    times = np.arange(sample_count) / sample_rate
    signal = normalize_std(generators[rng.integers(len(generators))](times, sample_rate, rng))
    if rng.random() < 0.6:
        signal += normalize_std(_generate_noise(times, sample_rate, rng)) * 10 ** (rng.uniform(-90, -15) / 20)
    return signal.astype(np.float32)


def normalize_std(signal: FloatArray) -> FloatArray:
    return signal / (signal.std() + 1e-12)


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _generate_noise(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Generate noise with a spectral slope from brown to violet, sometimes band-limited as by a lower sample rate."""
    bin_hz = fft.rfftfreq(len(times), 1 / sample_rate)
    slope = rng.choice([0, 0, 0, -0.5, -0.5, -1, 0.5, 1, rng.uniform(-1, 1)])
    gains = np.maximum(bin_hz, draw_log_uniform(2, 40, rng)) ** slope
    if rng.random() < 0.25:
        gains *= bin_hz < rng.choice([1900, 2850, 3750, 5200, 5650])
    return fft.irfft(fft.rfft(rng.standard_normal(len(times), np.float32)) * gains, len(times))


def _generate_periodic_wave(phase_cycles: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Generate a sine or, less often, a square, sawtooth or triangle wave. These alias, as in simple generators."""
    phase = (phase_cycles % 1).astype(np.float32)
    match rng.integers(8):
        case 0:
            return np.sign(phase - 0.5)
        case 1:
            return phase - 0.5
        case 2:
            return np.abs(phase - 0.5) - 0.25
        case _:
            return np.sin(2 * np.pi * phase)


def _generate_tones(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    frequencies = [draw_log_uniform(10, sample_rate / 2, rng) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
    if rng.random() < 0.25:
        frequencies[0] = rng.uniform(2000, sample_rate / 2)  # the frequency range of crickets
    signal = sum(_generate_periodic_wave(frequency * times + rng.random(), rng) for frequency in frequencies)
    if rng.random() < 0.2:  # pulsed, with a random rate and duty cycle
        signal *= times * draw_log_uniform(0.5, 6, rng) % 1 < rng.uniform(0.2, 0.8)
    return signal


def _generate_hum(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    fundamental_hz = rng.choice([50, 60, 100, 120, rng.uniform(30, 200)])
    decay_exponent = rng.uniform(0, 2)
    harmonics = np.arange(1, draw_log_uniform(2, 40, rng), rng.choice([1, 2]))
    phase = (2 * np.pi * (fundamental_hz * times % 1)).astype(np.float32)
    amplitudes = harmonics**-decay_exponent * rng.uniform(rng.choice([0.2, 1]), 1, len(harmonics))
    return sum(
        float(amplitude) * np.sin(int(harmonic) * phase + rng.uniform(0, 6))
        for harmonic, amplitude in zip(harmonics, amplitudes)
    )


def _generate_sweep(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    progress = (times / draw_log_uniform(0.3, 60, rng) + rng.random()) % 1
    progress = progress if rng.random() < 0.7 else 1 - progress
    low_hz = draw_log_uniform(10, 1000, rng)
    high_hz = draw_log_uniform(1000, 22000, rng)
    is_logarithmic = rng.random() < 0.5
    frequencies = low_hz * (high_hz / low_hz) ** progress if is_logarithmic else low_hz + (high_hz - low_hz) * progress
    return _generate_periodic_wave(np.cumsum(frequencies) / sample_rate, rng) * (frequencies < sample_rate / 2)


def _generate_clicks(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    time_since_onset = (times + rng.random()) % draw_log_uniform(0.1, 1.2, rng)
    return np.exp(-time_since_onset / draw_log_uniform(0.0002, 0.02, rng)) * _generate_noise(times, sample_rate, rng)


def simulate_editing(signal: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Randomly apply fades with leading or trailing silence, and quantization to a low bit depth, to `signal`."""
    times = np.arange(len(signal), dtype=np.float32) / sample_rate
    if rng.random() < 0.6:
        start_s = rng.uniform(-4, 2)
        end_s = times[-1] - rng.uniform(-4, 2)
        envelope = np.minimum(times - start_s, end_s - times) / draw_log_uniform(0.01, 4, rng)
        signal = signal * envelope.clip(0, 1).astype(np.float32)
    if rng.random() < 0.5:
        signal = np.round(signal / (np.abs(signal).max() + 1e-12) * draw_log_uniform(2, 300, rng))
    return signal


def generate_quantized_noise(sample_count: int, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Return quiet noise, mostly brown, that was quantized to a few bits at a random rate and then resampled.

    Its sparse steps resemble rain or fire.
    """
    file_rate = int(rng.choice([16000, 22050, 32000, 44100, 48000, 96000]))
    file_length = fft.next_fast_len(sample_count * file_rate // sample_rate + 1, real=True)
    bin_hz = fft.rfftfreq(file_length, 1 / file_rate).astype(np.float32)
    gains = np.maximum(bin_hz, draw_log_uniform(0.05, 100, rng)) ** float(rng.choice([-1, -1, -1, -1, -0.5, 0]))
    signal = fft.irfft(fft.rfft(rng.standard_normal(file_length, np.float32)) * gains, file_length)
    signal *= draw_log_uniform(1, rng.choice([16, 500]), rng) / np.abs(signal).max()
    samples = (np.floor(signal + rng.choice([0, 0.5])) / 2**15).astype(np.float32)
    return soxr.resample(remove_dc_offset(samples, file_rate), file_rate, sample_rate)[:sample_count]
