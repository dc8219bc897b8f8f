"""Reads the clips of `places/train`, `places/extra` and `places/unlabelled`, with their labels and licences."""

import csv
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
import soundfile
import soxr

from asctool.arrays import FloatArray
from asctool.files.atomic import write_atomically

CORPUS_SAMPLE_RATE = 20_000  # at a speed of 0.8, a clip still covers the model's bandwidth of 8 kHz
MIN_SCENE_DURATION_S = 8.0  # a shorter clip is treated as a sound event
_NAME_PATTERNS = tomllib.loads(Path(__file__).with_name("names.toml").read_text())
SCENES = tuple(_NAME_PATTERNS["scenes"])
SCENE_COMPONENTS = _NAME_PATTERNS["components"]
OTHER = "other"
CLASSES = (*SCENES, OTHER)
_OPEN_LICENCE_PATTERN = re.compile(
    r"CC ?0|CC[- ]BY|Creative Commons 0|Attribution$|Public domain|MIT|Apache|GPL|Pixabay"
    r"|https?://creativecommons.org/(publicdomain|licenses/by)/",
    re.IGNORECASE,
)
# FSDKaggle2018 has a Creative Commons variant for each clip, which the repository that copied it does not state.
_RESTRICTED_LICENCE_PATTERN = re.compile(r"\bN[CD]\b|commercial|research|variant not stated|FSDKaggle", re.IGNORECASE)


@dataclass(frozen=True)
class Clip:
    """One decoded audio file of the corpus."""

    subset: str
    """`train`, `extra`, or a subdirectory of `unlabelled`, such as `music`."""
    source: str
    """The repository that published the clip."""
    name: str
    """The file's stem in that repository."""
    label: str | None
    """One of `CLASSES`, or None if the name is ambiguous."""
    original_label: str | None
    """The label in the corpus's table, before the corrections in names.toml."""
    is_open: bool
    """Whether the stated terms allow commercial use. Nothing is trained or fitted on the other clips."""
    samples: FloatArray
    """Mono, peak-normalized, at `CORPUS_SAMPLE_RATE`."""

    @property
    def key(self) -> str:
        """The string that the patterns in names.toml are matched against."""
        return f"{self.subset}:{self.source}:{self.name}"

    @property
    def weak_label(self) -> str | None:
        """The scene of which the clip is only a weak example, if any."""
        return _match_table("weak_scenes", self.key)

    @property
    def duration_s(self) -> float:
        return len(self.samples) / CORPUS_SAMPLE_RATE


def is_open_licence(licence: str) -> bool:
    """Return whether the stated terms `licence` are known to allow commercial use."""
    return bool(_OPEN_LICENCE_PATTERN.match(licence)) and not _RESTRICTED_LICENCE_PATTERN.search(licence)


def read_corpus(places_directory: Path, cache_directory: Path) -> list[Clip]:
    """Return the non-silent clips with open terms, and the other clips of `train`, which are only for testing.

    The decoded samples are cached in `cache_directory`.
    """
    clips = []
    for table_name in "train/labels.csv", "extra/labels.csv", "unlabelled/sources.csv":
        table_path = places_directory / table_name
        directory_name = table_path.parent.name
        with table_path.open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if directory_name == "train" or is_open_licence(row["licence"])]
        audio_paths = [table_path.parent / row["file"] for row in rows]
        for row, samples in zip(rows, _decode_cached(audio_paths, cache_directory / f"{directory_name}.npz")):
            clip = Clip(
                subset=str(PurePosixPath(row["file"]).parent) if directory_name == "unlabelled" else directory_name,
                source=row["source"].removeprefix("github.com/"),
                name=PurePosixPath(row["path"]).stem,
                label=row.get("label") or None,
                original_label=row.get("label") or None,
                is_open=is_open_licence(row["licence"]),
                samples=samples,
            )
            clips.append(replace(clip, label=_infer_label(clip)))
    return [clip for clip in clips if clip.samples.any()]


def _infer_label(clip: Clip) -> str | None:
    """Return the label of `clip` from the patterns in names.toml and its `original_label`."""
    if clip.original_label:
        return _match_table("corrections", clip.key) or clip.original_label
    return _match_table("scenes", clip.key) or (None if _match_table("ambiguous", clip.key) else OTHER)


def _match_table(table_name: str, clip_key: str) -> str | None:
    """Return the first key in a table of names.toml that has a pattern that matches `clip_key`."""
    for key, patterns in _NAME_PATTERNS[table_name].items():
        if any(re.search(pattern, clip_key) for pattern in patterns):
            return key
    return None


def _decode_cached(audio_paths: list[Path], cache_path: Path) -> list[FloatArray]:
    if not cache_path.exists():
        with write_atomically(cache_path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, *map(_decode_audio, audio_paths))
    with np.load(cache_path) as arrays:
        return [arrays[f"arr_{index}"] for index in range(len(audio_paths))]


def _decode_audio(path: Path) -> FloatArray:
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    samples = soxr.resample(samples.mean(1), sample_rate, CORPUS_SAMPLE_RATE)
    samples -= samples.mean()
    return (samples / max(np.abs(samples).max(), 1e-9)).astype(np.float16)
