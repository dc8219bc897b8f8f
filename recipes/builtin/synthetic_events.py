"""Synthetic sirens, machines, jets and animal calls, of which the corpus has few recordings.

They have no source label: in distillation, the teacher's logits say what each one sounds like.
"""

import numpy as np
from scipy import fft
from signals import draw_log_uniform, normalize_std

from asctool.arrays import FloatArray

_TABLE_SIZE = 1024


def generate_event(sample_count: int, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Return `sample_count` samples of an event of a random type."""
    generators = _generate_siren, _generate_machine, _generate_machine, _generate_whine, _generate_calls
    times = np.arange(sample_count) / sample_rate
    return normalize_std(generators[rng.integers(len(generators))](times, sample_rate, rng)).astype(np.float32)


def _draw_smooth_noise(times: FloatArray, rate_hz: float, rng: np.random.Generator) -> FloatArray:
    """Interpolate between `rate_hz` standard normal values per second."""
    knots = rng.standard_normal(int(times[-1] * rate_hz) + 2)
    return np.interp(times * rate_hz, np.arange(len(knots)), knots)


def _generate_harmonics(pitch_hz: FloatArray, sample_rate: int, decay: float, rng: np.random.Generator) -> FloatArray:
    """Generate a tone that follows `pitch_hz`, whose k-th harmonic has an amplitude of about k ** -`decay`."""
    orders = np.arange(1, np.clip(sample_rate / 2 / pitch_hz.max(), 2, _TABLE_SIZE // 8))
    amplitudes = orders**-decay * rng.lognormal(0, 0.6, len(orders)) * np.exp(2j * np.pi * rng.random(len(orders)))
    table = fft.irfft(np.append(0, amplitudes), _TABLE_SIZE)
    return normalize_std(table[(np.cumsum(pitch_hz) * (_TABLE_SIZE / sample_rate)).astype(int) % _TABLE_SIZE])


def _apply_resonances(
    signal: FloatArray, sample_rate: int, low_hz: float, high_hz: float, rng: np.random.Generator
) -> FloatArray:
    """Filter `signal` with three resonances between `low_hz` and `high_hz`."""
    bin_hz = fft.rfftfreq(len(signal), 1 / sample_rate).astype(np.float32) + 1
    ratios = [bin_hz / draw_log_uniform(low_hz, high_hz, rng) for _ in range(3)]
    gains = sum(
        rng.uniform(0.3, 1) / (1 + 1j * draw_log_uniform(0.5, 6, rng) * (ratio - 1 / ratio)) for ratio in ratios
    )
    return normalize_std(fft.irfft(fft.rfft(signal.astype(np.float32)) * gains, len(signal)))


def _generate_siren(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Generate a slow wail, a fast yelp or two alternating tones."""
    siren_type = rng.choice(3, p=[0.55, 0.25, 0.2])
    period_s = rng.uniform(*[(2.5, 9), (0.15, 0.5), (0.8, 2)][siren_type])
    phase = (times / period_s + rng.random()) % 1
    if siren_type == 2:
        pitch_hz = rng.uniform(380, 900) * np.where(phase < 0.5, 1, rng.uniform(1.15, 1.5))
    else:
        contour = np.interp(phase, [0, rng.uniform(0.3, 0.6), 1], [0, 1, 0])
        pitch_hz = rng.uniform(450, 800) * (1 + rng.uniform(0.6, 1.4) * (1 - (1 - contour) ** rng.uniform(1, 2.5)))
    tone = _generate_harmonics(pitch_hz, sample_rate, rng.uniform(0.7, 3), rng)
    return _apply_resonances(tone * np.exp(0.3 * _draw_smooth_noise(times, 8, rng)), sample_rate, 700, 2500, rng)


def _generate_machine(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Generate periodic bursts of noise and their harmonics, as from a rotor, a jackhammer or an engine."""
    drift = _draw_smooth_noise(times, draw_log_uniform(0.5, 4, rng), rng) * draw_log_uniform(0.003, 0.15, rng)
    rate_hz = draw_log_uniform(8, rng.choice([35, 200]), rng) * np.exp(drift)
    envelope = np.exp(-(np.cumsum(rate_hz) / sample_rate % 1) * rng.uniform(2, 14))
    bursts = envelope * (rng.standard_normal(len(times)) + rng.uniform(0, 3))
    low_hz = draw_log_uniform(50, 1500, rng)
    signal = _apply_resonances(bursts, sample_rate, low_hz, 6 * low_hz, rng)
    return signal + draw_log_uniform(0.05, 0.7, rng) * _generate_whine(times, sample_rate, rng)


def _generate_whine(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Generate a drifting tone in coloured noise, as from a drill, a propeller or a jet engine."""
    drift = _draw_smooth_noise(times, draw_log_uniform(0.3, 5, rng), rng) * draw_log_uniform(0.005, 0.15, rng)
    tone = _generate_harmonics(draw_log_uniform(60, 3500, rng) * np.exp(drift), sample_rate, rng.uniform(0, 1), rng)
    signal = rng.standard_normal(len(times)) + draw_log_uniform(0.1, 2, rng) * tone
    low_hz = draw_log_uniform(60, 2500, rng)
    return _apply_resonances(signal * np.exp(3 * drift), sample_rate, low_hz, 5 * low_hz, rng)


def _generate_calls(times: FloatArray, sample_rate: int, rng: np.random.Generator) -> FloatArray:
    """Generate short, rough calls whose pitch rises and falls, like barks."""
    duration_s = rng.uniform(0.1, 0.3)
    warped_times = times + 0.08 * _draw_smooth_noise(times, 1.5, rng) + rng.random()
    progress = np.minimum(warped_times % (duration_s + draw_log_uniform(0.12, 1, rng)) / duration_s, 1)
    contour = np.sin(np.pi * progress ** rng.uniform(0.4, 0.8)).clip(0)
    jitter = rng.uniform(0.01, 0.08) * _draw_smooth_noise(times, 300, rng)
    pitch_hz = draw_log_uniform(220, 750, rng) * np.exp(rng.uniform(0.2, 0.7) * (contour - 1) + jitter)
    voice = _generate_harmonics(pitch_hz, sample_rate, rng.uniform(0.3, 1.5), rng)
    voice += draw_log_uniform(0.1, 1, rng) * rng.standard_normal(len(times))
    return _apply_resonances(voice * contour**2, sample_rate, 450, 1900, rng)
