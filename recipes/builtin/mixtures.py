"""Generates the distillation data: random mixtures of clips and the teacher's logits for them, cached on disk."""

import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from augmentation import add_reverberation, draw_excerpt, draw_gain, normalize_spectrum, simulate_recorder
from corpus import MIN_SCENE_DURATION_S, OTHER, Clip
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from signals import generate_signal
from sources import group_oversampled_clips
from synthetic_events import generate_event

from asctool.arrays import FloatArray
from asctool.device import open_session
from asctool.errors import logger
from asctool.features import mel
from asctool.features.views.embeddings import yamnet_weights as yamnet
from asctool.files.atomic import write_atomically
from asctool.training.networks.student import FRONTEND, compute_loudness_db

PATCH_COUNT = 2
PATCH_FRAMES = 48  # the teacher's input of 0.96 s, in the student's frames
MIXTURE_FRAMES = PATCH_COUNT * PATCH_FRAMES
_SAMPLE_COUNT = 32768
_MARGIN_SAMPLES = 1024  # FFT filtering is circular, so the ends are discarded
_TEACHER_LEVEL_DB = -15.0  # about -33 dBFS; at higher and lower levels, the tags discriminated the scenes less well
_LOGIT_RANGE = -16, 6  # without clipping, outliers would dominate the loss


class Teacher:
    """YAMNet, loaded from the TFLite file at `path`. `tags` are the names of its logits."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        self.tags = yamnet.read_tag_names(content)
        self._weights = yamnet.parse_yamnet(content)
        self._session = open_session(self._weights.build_tagger_graph())

    def compute_logits(self, signal: FloatArray) -> FloatArray:
        """Return the logits, (patches, tags), for each complete 0.96 s of `signal`, which is sampled at 16 kHz."""
        weights = self._weights
        frames = sliding_window_view(signal, len(weights.window))[:: yamnet.HOP_LENGTH]
        frames = frames[: len(frames) - len(frames) % yamnet.PATCH_FRAMES]
        magnitudes = np.abs(fft.rfft(frames * weights.window, yamnet.N_FFT))
        logmel = np.log(magnitudes @ weights.mel_weights + weights.mel_offset)
        patches = logmel.reshape(-1, 1, yamnet.PATCH_FRAMES, logmel.shape[1])
        return self._session.run(None, {"patches": patches})[0].clip(*_LOGIT_RANGE)


def split_clips(clips: list[Clip]) -> tuple[list[Clip], list[Clip]]:
    """Split the open `clips` into those for distillation and those for fitting the sources' thresholds.

    A tenth of the clips outside `train` are held out, except for the oversampled clips of sources.toml.
    """
    open_clips = [clip for clip in clips if clip.is_open]
    held_out_keys = {
        clip.key for clip in open_clips if clip.subset != "train" and zlib.crc32(clip.key.encode()) % 10 == 0
    }
    held_out_keys -= {clip.key for group in group_oversampled_clips(open_clips) for clip in group}
    return (
        [clip for clip in open_clips if clip.key not in held_out_keys],
        [clip for clip in open_clips if clip.key in held_out_keys],
    )


class MixtureSampler:
    """Mixes random excerpts of `clips`. A clip of more than 8 s that is not `other` is a scene; the rest are events.

    A fifth of the events are synthetic, and another fifth are speech or the oversampled clips of sources.toml.
    """

    def __init__(self, clips: list[Clip], sample_count: int = _SAMPLE_COUNT) -> None:
        self._clips = clips
        self._sample_count = sample_count
        speech_clips = [clip for clip in clips if clip.subset == "speech"]
        self._oversampled_groups = [group for group in (speech_clips, *group_oversampled_clips(clips)) if group]
        durations = np.array([clip.duration_s for clip in clips])
        is_scene = np.array([clip.label != OTHER and clip.duration_s > MIN_SCENE_DURATION_S for clip in clips])
        label_counts = Counter(clip.label for clip in clips)
        class_sizes = np.array([label_counts[clip.label] if clip.label else 16 for clip in clips])
        scene_weights = is_scene * (durations / class_sizes) ** 0.5
        event_weights = ~is_scene * durations**0.7 * [0.6 if clip.subset == "music" else 1 for clip in clips]
        self._scene_cdf = np.cumsum(scene_weights) / scene_weights.sum()
        self._event_cdf = np.cumsum(event_weights) / event_weights.sum()

    def _draw_component(self, rng: np.random.Generator, *, is_event: bool) -> FloatArray:
        """Return the spectrum of an excerpt of a random event or scene, sometimes with reverberation."""
        selector = rng.random() if is_event else 1
        if selector < 0.2:
            spectrum = normalize_spectrum(fft.rfft(generate_event(self._sample_count, FRONTEND.sample_rate, rng)))
        else:
            if selector < 0.4 and self._oversampled_groups:
                group = self._oversampled_groups[rng.integers(len(self._oversampled_groups))]
                clip = group[rng.integers(len(group))]
            else:
                cdf = self._event_cdf if is_event else self._scene_cdf
                clip = self._clips[np.searchsorted(cdf, rng.random() * cdf[-1])]
            spectrum = draw_excerpt(clip, self._sample_count, rng, max_log_speed=rng.choice([0.1, 0.2, 0.45]))
        reverb_probability = 0.4 if is_event else 0.1
        return add_reverberation(spectrum, rng) if rng.random() < reverb_probability else spectrum

    def draw_waveform(self, rng: np.random.Generator) -> FloatArray:
        """Return a synthetic signal (3%), or an event (25%) or scene (72%) that is often mixed with further clips."""
        selector = rng.random()
        if selector < 0.03:
            spectrum = normalize_spectrum(fft.rfft(generate_signal(self._sample_count, FRONTEND.sample_rate, rng)))
        else:
            is_event = selector < 0.28
            spectrum = self._draw_component(rng, is_event=is_event)
            if rng.random() < (0.5 if is_event else 0.35):
                spectrum += self._draw_component(rng, is_event=False) * draw_gain(-25 if is_event else -15, 0, rng)
            if rng.random() < 0.25:
                spectrum += self._draw_component(rng, is_event=True) * draw_gain(-18, 3, rng)
        return simulate_recorder(spectrum, rng)[_MARGIN_SAMPLES:]


def prepare_distillation_data(
    teacher: Teacher, clips: list[Clip], seeds: range, shard_size: int, cache_directory: Path
) -> tuple[FloatArray, FloatArray]:
    """Return log-mels of mixtures of `clips`, (mixtures, 1, frames, bands), and logits, (mixtures, patches, tags).

    Each of the `seeds` generates a shard of `shard_size` mixtures, which is cached in `cache_directory`.
    """
    sampler = MixtureSampler(clips)
    shard_paths = [cache_directory / f"{seed}.npz" for seed in seeds]
    cache_directory.mkdir(parents=True, exist_ok=True)
    for seed, path in zip(seeds, shard_paths):
        if not path.exists():
            rng = np.random.default_rng(seed)
            logmels, logits = zip(*(build_example(teacher, sampler.draw_waveform(rng)) for _ in range(shard_size)))
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, logmels=logmels, logits=logits)
            logger.info(f"{path}: wrote {shard_size} mixtures")
    logmels, logits = (np.concatenate([np.load(path)[key] for path in shard_paths]) for key in ("logmels", "logits"))
    is_finite = np.isfinite(logits).all((1, 2))  # an excerpt that contains only a DC offset overflows
    return logmels[is_finite], logits[is_finite]


def build_example(
    teacher: Teacher, signal: FloatArray, frame_count: int = MIXTURE_FRAMES
) -> tuple[FloatArray, FloatArray]:
    """Return the student's input and the teacher's logits for `signal`, in float16."""
    logmel = mel.compute_logmel(signal[None], FRONTEND)[:, :frame_count]
    # The student is invariant to gain, so the teacher's input must have a constant level.
    gain = 10 ** ((_TEACHER_LEVEL_DB - compute_loudness_db(torch.from_numpy(logmel)[None]).item()) / 20)
    return logmel.astype(np.float16), teacher.compute_logits(signal * gain).astype(np.float16)
