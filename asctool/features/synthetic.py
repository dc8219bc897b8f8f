"""Synthetic binaural scenes, for the demo and for verifying exported graphs."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from asctool.arrays import FloatArray

SYNTHETIC_SAMPLE_RATE = 22050


def _generate_noise(rng: Generator, times: FloatArray, low_hz: float, high_hz: float) -> FloatArray:
    """Return band-pass filtered noise with unit variance."""
    frequencies_hz = np.fft.rfftfreq(len(times), 1 / SYNTHETIC_SAMPLE_RATE) + 1
    attenuation = 1 + (low_hz / frequencies_hz) ** 2 + (frequencies_hz / high_hz) ** 2
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=len(times))) / attenuation, len(times))
    return np.asarray(noise / noise.std())


def _generate_bursts(rng: Generator, times: FloatArray, events_per_second: float, decay_s: float) -> FloatArray:
    """Return the envelope of exponentially decaying events with random onsets."""
    elapsed_s = times - rng.uniform(-decay_s, times[-1], (1 + rng.poisson(events_per_second * times[-1]), 1))
    return np.asarray((np.exp(-np.abs(elapsed_s) / decay_s) * (elapsed_s > 0)).sum(axis=0))


def _generate_tone(frequencies_hz: FloatArray) -> FloatArray:
    """Return a sinusoid with the instantaneous frequency `frequencies_hz`, (samples,)."""
    return np.sin(2 * np.pi * np.cumsum(frequencies_hz) / SYNTHETIC_SAMPLE_RATE)


def _synthesize_beach(rng: Generator, times: FloatArray, pitch: float) -> list[FloatArray]:
    swell = 1.2 + np.sin(2 * np.pi * 0.3 * pitch * times + rng.uniform(0, 7))
    return [swell * _generate_noise(rng, times, 150, 2500 * pitch), 0.5 * _generate_noise(rng, times, 20, 200)]


def _synthesize_bus(rng: Generator, times: FloatArray, pitch: float) -> list[FloatArray]:
    engine_hz = 55 * pitch * (1 + 0.1 * np.sin(times + rng.uniform(0, 7)))
    engine = np.sum([_generate_tone(engine_hz * harmonic) / harmonic for harmonic in range(1, 9)], axis=0)
    rattle = _generate_bursts(rng, times, 1, 0.05) * _generate_noise(rng, times, 800, 3000)
    return [engine + _generate_noise(rng, times, 20, 300), 0.4 * rattle]


def _synthesize_office(rng: Generator, times: FloatArray, pitch: float) -> list[FloatArray]:
    keyboard = _generate_bursts(rng, times, 6, 0.008) * _generate_noise(rng, times, 1500 * pitch, 7000)
    return [3 * keyboard, 0.2 * _generate_noise(rng, times, 60, 600) + 0.1 * _generate_tone(np.full_like(times, 100))]


def _synthesize_park(rng: Generator, times: FloatArray, pitch: float) -> list[FloatArray]:
    birds = [
        _generate_bursts(rng, times, 1.5, 0.1) * _generate_tone(center_hz * pitch + 500 * np.sin(60 * times))
        for center_hz in (2800, 4200)
    ]
    return [*birds, 0.2 * _generate_noise(rng, times, 80, 900)]


def _synthesize_street(rng: Generator, times: FloatArray, pitch: float) -> list[FloatArray]:
    car_envelope = 0.3 + 2 / (1 + (times - rng.uniform(0, times[-1])) ** 2)
    horn = _generate_bursts(rng, times, 0.3, 0.3) * (
        _generate_tone(np.full_like(times, 420 * pitch)) + _generate_tone(np.full_like(times, 530 * pitch))
    )
    return [car_envelope * _generate_noise(rng, times, 60, 900 * pitch), 0.5 * horn]


SCENES: dict[str, Callable[[Generator, FloatArray, float], list[FloatArray]]] = {
    "beach": _synthesize_beach,
    "bus": _synthesize_bus,
    "office": _synthesize_office,
    "park": _synthesize_park,
    "street": _synthesize_street,
}
"""Each function takes a generator, the sample times in seconds and a pitch factor, and returns mono sound sources."""


def synthesize_scene(scene: str, seconds: float, recording: int, clip: int = 0) -> FloatArray:
    """Return stereo audio, (samples, 2), at `SYNTHETIC_SAMPLE_RATE`.

    `seconds` is the duration. `recording` seeds the pitch, the level and the source directions.
    `recording` and `clip` together seed the noise and the events.
    """
    recording_rng = np.random.default_rng(recording)
    clip_rng = np.random.default_rng((recording, clip + 1))
    times = np.arange(round(seconds * SYNTHETIC_SAMPLE_RATE)) / SYNTHETIC_SAMPLE_RATE
    stereo_signal = 0.03 * clip_rng.normal(size=(2, len(times)))
    for source in SCENES[scene](clip_rng, times, recording_rng.uniform(0.8, 1.25)):
        pan = recording_rng.uniform(-1, 1)
        delay = round(0.0006 * SYNTHETIC_SAMPLE_RATE * pan)
        stereo_signal += [
            (1 - 0.5 * pan) * np.roll(source, max(delay, 0)),
            (1 + 0.5 * pan) * np.roll(source, max(-delay, 0)),
        ]
    return np.asarray(stereo_signal.T * (recording_rng.uniform(0.2, 0.8) / np.abs(stereo_signal).max()))
