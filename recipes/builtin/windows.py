"""Generates the windows on which the heads are fitted."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import soxr
from augmentation import add_reverberation, draw_excerpt, draw_gain, normalize_spectrum, simulate_recorder
from corpus import CORPUS_SAMPLE_RATE, MIN_SCENE_DURATION_S, OTHER, SCENE_COMPONENTS, Clip
from scipy import fft
from signals import generate_quantized_noise, generate_signal, simulate_editing
from synthetic_events import generate_event

from asctool.arrays import FloatArray
from asctool.features import mel
from asctool.features.windows import compute_window_starts, take_windows
from asctool.training.networks.student import FRONTEND

WINDOW_S = 5.0
WINDOW_FRAMES = 250
SHORT_WINDOW_S = 1.0
SHORT_WINDOW_FRAMES = 50
SAMPLE_COUNT = 81920
"""The length of a generated signal. It exceeds a window, because FFT filtering is circular."""
_SYNTHETIC_EVENTS_WEIGHT = 60.0  # in recordings; about a tenth of the weight of all events


@dataclass(frozen=True)
class WindowMetadata:
    """The label and provenance of a window."""

    label: str | None
    """One of `CLASSES`, or None for a scene that self-training labels."""
    origin: Literal["original", "augmented", "mixed", "synthetic event", "synthetic signal"]
    recording_id: str
    recording_weight: float = 1.0
    """The total sample weight of the recording's windows, relative to a recording of `train`."""
    clip_indices: tuple[int, ...] = ()
    """The corpus indices of the clips that the window contains."""
    is_open: bool = True
    """Whether the terms of those clips allow training on the window."""


type WindowExample = tuple[WindowMetadata, FloatArray]
"""A window's metadata and its log-mel, (1, frames, bands)."""


def compute_clip_logmel(clip: Clip) -> FloatArray:
    """Return the log-mel of the entire `clip`, (1, frames, bands), as `predict` computes it."""
    signal = soxr.resample(clip.samples.astype(np.float32), CORPUS_SAMPLE_RATE, FRONTEND.sample_rate)
    return mel.compute_logmel(signal[None], FRONTEND)


def _compute_window_logmel(signal: FloatArray) -> FloatArray:
    """Return the log-mel of the last `WINDOW_S` seconds of `signal`."""
    return mel.compute_logmel(signal[None, -round(WINDOW_S * FRONTEND.sample_rate) :], FRONTEND)[:, :WINDOW_FRAMES]


def iter_clip_windows(clips: list[Clip], max_copy_count: int) -> Iterator[WindowExample]:
    """Yield each clip's windows, and up to `max_copy_count` excerpts with random speed, room and recorder."""
    for clip_index, clip in enumerate(clips):
        if not clip.label and clip.duration_s <= MIN_SCENE_DURATION_S:
            continue
        rng = np.random.default_rng((1, clip_index))
        logmel = compute_clip_logmel(clip)
        starts = compute_window_starts(logmel.shape[1], WINDOW_FRAMES)[: 2 if clip.label == OTHER else None]
        label = clip.weak_label or clip.label
        weight = _get_recording_weight(clip)
        metadata = WindowMetadata(label, "original", str(clip_index), weight, (clip_index,), clip.is_open)
        for window_logmel in take_windows(logmel, starts, WINDOW_FRAMES):
            yield metadata, window_logmel
        for _ in range(min(_get_copy_count(clip), max_copy_count)):
            spectrum = draw_excerpt(clip, SAMPLE_COUNT, rng)
            if rng.random() < 0.2:
                spectrum = add_reverberation(spectrum, rng)
            yield replace(metadata, origin="augmented"), _compute_window_logmel(simulate_recorder(spectrum, rng))


def _get_copy_count(clip: Clip) -> int:
    if clip.label == OTHER:  # the corpus has many of these
        return 2
    return 20 if clip.subset == "train" else 12


def _get_recording_weight(clip: Clip) -> float:
    if clip.weak_label:
        return 0.15
    if clip.label == OTHER:  # sustained events resemble scenes more than the many short effects do
        return min(clip.duration_s / WINDOW_S, 1) ** 0.5
    return 1.0 if clip.subset == "train" else 0.5


def iter_signal_windows(count: int) -> Iterator[WindowExample]:
    """Yield `count` synthetic signals. Few get a simulated recorder, because test signals are rarely recorded."""
    rng = np.random.default_rng(2)
    for _ in range(count):
        if rng.random() < 0.3:
            signal = generate_quantized_noise(SAMPLE_COUNT, FRONTEND.sample_rate, rng)
        else:
            signal = generate_signal(SAMPLE_COUNT, FRONTEND.sample_rate, rng)
            if rng.random() < 0.15:
                signal = simulate_recorder(normalize_spectrum(fft.rfft(signal)), rng, response_db=1.0)
            elif rng.random() < 0.5:
                signal = simulate_editing(signal, FRONTEND.sample_rate, rng)
        yield WindowMetadata(OTHER, "synthetic signal", "signals"), _compute_window_logmel(signal)


def iter_event_windows(count: int) -> Iterator[WindowExample]:
    """Yield `count` synthetic sound events, with a simulated recorder and often a room."""
    rng = np.random.default_rng(4)
    for _ in range(count):
        spectrum = normalize_spectrum(fft.rfft(generate_event(SAMPLE_COUNT, FRONTEND.sample_rate, rng)))
        if rng.random() < 0.5:
            spectrum = add_reverberation(spectrum, rng)
        metadata = WindowMetadata(OTHER, "synthetic event", "events", _SYNTHETIC_EVENTS_WEIGHT)
        yield metadata, _compute_window_logmel(simulate_recorder(spectrum, rng))


def iter_mixed_windows(clips: list[Clip], count_per_scene: int) -> Iterator[WindowExample]:
    """Yield mixtures of `clips` for the scenes that have few recordings. names.toml lists each scene's components."""
    rng = np.random.default_rng(3)
    bin_hz = fft.rfftfreq(SAMPLE_COUNT, 1 / FRONTEND.sample_rate)
    for scene, components in SCENE_COMPONENTS.items():
        candidates = [
            [index for index, clip in enumerate(clips) if clip.is_open and re.search(component["pattern"], clip.key)]
            for component in components
        ]
        for _ in range(count_per_scene):
            mixture = np.zeros(len(bin_hz), np.complex64)
            clip_indices = []
            for component, candidate_indices in zip(components, candidates):
                if rng.random() >= component.get("probability", 1):
                    continue
                clip_indices.append(int(rng.choice(candidate_indices)))
                spectrum = draw_excerpt(clips[clip_indices[-1]], SAMPLE_COUNT, rng, max_log_speed=0.25)
                if component.get("reverb"):
                    spectrum = add_reverberation(spectrum, rng)
                if "lowpass_hz" in component:
                    cutoff_hz = component["lowpass_hz"] * rng.uniform(0.5, 2)
                    spectrum = normalize_spectrum(spectrum / np.hypot(1, bin_hz / cutoff_hz))
                mixture += spectrum * draw_gain(*component["gain_db"], rng)
            metadata = WindowMetadata(scene, "mixed", scene, 2.0, tuple(clip_indices))
            yield metadata, _compute_window_logmel(simulate_recorder(mixture, rng))


def iter_short_windows(examples: Iterable[WindowExample]) -> Iterator[WindowExample]:
    """Yield two random crops of `SHORT_WINDOW_FRAMES` frames from each of the `examples`."""
    rng = np.random.default_rng(5)
    for metadata, logmel in examples:
        for start_frame in rng.integers(WINDOW_FRAMES - SHORT_WINDOW_FRAMES + 1, size=2):
            yield metadata, logmel[:, start_frame : start_frame + SHORT_WINDOW_FRAMES]
