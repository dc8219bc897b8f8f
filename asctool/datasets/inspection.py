"""The data set checks of `asctool info`: sizes, formats, and missing, duplicate or leaking clips."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import factorize_sorted
from asctool.datasets.confounds import describe_confounds
from asctool.datasets.labels.discovery import find_dataset_files
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.reader import LabelOptions
from asctool.datasets.labels.spans import find_main_labels
from asctool.datasets.splits import find_leaking_clips, merge_identical_recordings, merge_paired_recordings
from asctool.errors import AsctoolError, InvalidInputError, logger
from asctool.execution.executor import Executor, create_progress_bar
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.fingerprint_index import find_matching_pairs
from asctool.features.stretch import MAX_STRETCH_S
from asctool.files.audio.decoding import DecodeOptions, probe_audio, read_stretches
from asctool.files.sources import ARRAY_EXTENSIONS, AUDIO_EXTENSIONS, Source, find_sources


@dataclass
class _DecodedFile:
    """The properties of one file, up to the decoding error if there is one."""

    name: str
    duration_s: float = 0.0
    sample_rate: int | None = None
    channel_count: int | None = None
    fingerprints: list[int] = field(default_factory=list)
    """The hash of the audio of each non-silent stretch."""
    acoustic_fingerprints: list[AcousticFingerprint] = field(default_factory=list)
    is_clipped: bool = False
    error: str | None = None


def _decode_file(source: Source) -> _DecodedFile:
    file = _DecodedFile(source.name)
    if not source.name.lower().endswith(ARRAY_EXTENSIONS):
        try:
            audio_info = probe_audio(source.path)
            for stretch in read_stretches(source.path, DecodeOptions(MAX_STRETCH_S)):
                file.duration_s = stretch.end_s
                file.sample_rate = stretch.sample_rate
                file.channel_count = audio_info.channel_count
                file.is_clipped |= bool(stretch.clipped.any())
                if fingerprint := stretch.compute_fingerprint():
                    file.fingerprints.append(fingerprint)
                    file.acoustic_fingerprints.append(stretch.acoustic_fingerprint)
        except (InvalidInputError, OSError) as error:
            file.error = str(error.strerror if isinstance(error, OSError) else error)
    return file


def inspect_dataset(path: Path, label_options: LabelOptions, jobs: int | None) -> dict[str, Any]:
    """Decode every clip at `path`, compare the clips with the labels if any, and return the JSON object of `info`."""
    label_sources = label_error = None
    try:
        if label_options.paths or path.is_dir():
            label_sources = replace(label_options, paths=label_options.paths or (str(path),)).read_sources()
    except AsctoolError as error:
        if label_options != LabelOptions():  # without label options, the directory can be unlabelled audio
            raise
        label_error = str(error)
    try:
        sources = (
            find_dataset_files(path, logger.warning, log_ignored=True)
            if path.is_dir()
            else find_sources([str(path)], AUDIO_EXTENSIONS, logger.warning)
        )
    except AsctoolError:
        if label_sources is None:
            raise
        sources = []
    matched_labels = label_options.merge_for_files(label_sources, sources) if label_sources else None
    files = []
    names_by_content: dict[tuple[int, ...], list[str]] = {}
    with create_progress_bar(len(sources), "file") as progress_bar:
        for file in Executor(jobs).map(_decode_file, sources):
            files.append(file)
            names_by_content.setdefault(tuple(file.fingerprints), []).append(file.name)
            progress_bar.update()
    stretch_files = np.repeat(np.arange(len(files)), [len(file.acoustic_fingerprints) for file in files] or 0)
    copy_pairs = stretch_files[find_matching_pairs([words for file in files for words in file.acoustic_fingerprints])]
    return {
        "kind": "data set",
        "clips": len(files),
        "hours": sum(file.duration_s for file in files) / 3600,
        "rates": dict(sorted(Counter(file.sample_rate for file in files if file.sample_rate).items())),
        "channels": dict(sorted(Counter(file.channel_count for file in files if file.channel_count).items())),
        "unreadable": [f"{file.name}: {file.error}" for file in files if file.error],
        "silent": [file.name for file in files if file.duration_s and not file.fingerprints],
        "clipped": [file.name for file in files if file.is_clipped],
        "duplicates": [" = ".join(names) for content, names in names_by_content.items() if content and len(names) > 1],
        "copies": _list_copies(files, copy_pairs),
        **(_summarize_labels(*matched_labels, files, copy_pairs) if matched_labels else {"labels": label_error}),
    }


def _list_copies(files: list[_DecodedFile], copy_pairs: IntArray) -> list[str]:
    """Return the joined names of each group of `files` that `copy_pairs` connects, unless all are identical."""
    groups: dict[int, list[_DecodedFile]] = {}
    for group_id, file in zip(merge_paired_recordings(np.arange(len(files)), copy_pairs).tolist(), files):
        groups.setdefault(group_id, []).append(file)
    return [
        " ~ ".join(file.name for file in group)
        for group in groups.values()
        if any(file.fingerprints != group[0].fingerprints for file in group)
    ]


def describe_labels(labels: Labels) -> dict[str, Any]:
    """Return the JSON object of `info` for a label file without its audio."""
    summary = _summarize_labels(labels, np.zeros(0, int), [], np.zeros((0, 2), int))
    return {"kind": "labels"} | {key: summary[key] for key in ("grouping", "leaking_recordings", "classes", "folds")}


def _summarize_labels(
    labels: Labels, matches: IntArray, files: list[_DecodedFile], copy_pairs: IntArray
) -> dict[str, Any]:
    """Return the size of each class and fold, the leaks and confounds, and the mismatches with `files`.

    `matches` contains each file's index in `labels.clips`, or -1.
    `copy_pairs` contains the indices of `files` that share audio, as (pairs, 2).
    """
    spans = labels.spans
    clip_count = len(labels.clips)
    labeled_files = [file for file, clip in zip(files, matches) if clip >= 0]
    clip_indices = matches[matches >= 0]
    durations_s = np.zeros(clip_count)
    durations_s[clip_indices] = [file.duration_s for file in labeled_files]
    is_decoded = np.isin(np.arange(clip_count), [clip for file, clip in zip(files, matches) if not file.error])
    labels.validate_segment_ends(np.where(is_decoded & (durations_s > 0), durations_s, np.nan))
    span_hours = np.maximum(0, np.minimum(spans.end_s, durations_s[spans.clip]) - spans.start_s) / 3600
    recordings = merge_identical_recordings(
        factorize_sorted(labels.clips["recording"])[0],
        clips=[clip for file, clip in zip(labeled_files, clip_indices) for _ in file.fingerprints],
        fingerprints=[fingerprint for file in labeled_files for fingerprint in file.fingerprints],
    )
    recordings = merge_paired_recordings(recordings, matches[copy_pairs][(matches[copy_pairs] >= 0).all(axis=1)])

    def measure_spans(mask: BoolArray) -> dict[str, Any]:
        clips = np.unique(spans.clip[mask])
        return {
            "clips": len(clips),
            "recordings": len(np.unique(recordings[clips])),
            "hours": float(span_hours[mask].sum()),
        }

    folds = []
    leaking_recordings: list[int] = []
    for fold_number, fold in labels.folds.items():
        leaking_clips = fold.train[find_leaking_clips(fold.train, fold.test, recordings)]
        leaking_recordings += recordings[leaking_clips].tolist()
        folds.append(
            {
                "fold": fold_number,
                **measure_spans(np.isin(spans.clip, fold.test)),
                "training_clips": len(fold.train),
                "leaking_clips": len(leaking_clips),
            }
        )
    recording_ids, first_clips = np.unique(recordings, return_index=True)
    first_leaking_clips = first_clips[np.isin(recording_ids, leaking_recordings)]
    return {
        "labels": labels.origin,
        "grouping": labels.grouping,
        "unlabelled": [file.name for file, clip in zip(files, matches) if clip < 0],
        "labels_without_a_file": labels.clips["file"].take(np.setdiff1d(np.arange(clip_count), matches)).to_pylist(),
        "leaking_recordings": labels.clips["recording"].take(first_leaking_clips).to_pylist(),
        "shortcuts": describe_confounds(
            files=[file.name for file in labeled_files],
            durations_s=[file.duration_s for file in labeled_files],
            sample_rates=[file.sample_rate for file in labeled_files],
            labels=find_main_labels(spans.clip, spans.label, spans.end_s - spans.start_s, clip_count)[clip_indices],
            recordings=recordings[clip_indices],
            classes=labels.classes,
        ),
        "classes": [
            {"class": name, **measure_spans(spans.label == index)} for index, name in enumerate(labels.classes)
        ],
        "folds": folds,
    }
