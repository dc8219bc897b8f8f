"""The training data set: a store's entries joined with their labels, recordings and folds."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import factorize_sorted, to_string_array
from asctool.datasets.confounds import describe_confounds
from asctool.datasets.labels.folds import Fold
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.matching import ClipList
from asctool.datasets.labels.reader import LabelOptions
from asctool.datasets.labels.spans import find_main_labels
from asctool.datasets.splits import (
    assign_stratified_group_folds,
    find_leaking_clips,
    merge_identical_recordings,
    merge_paired_recordings,
)
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list, logger
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.fingerprint_index import find_matching_pairs
from asctool.files.store.index import Store
from asctool.files.store.shards import IndexEntry
from asctool.files.tables.row_errors import describe_rows

_MIN_EMBEDDING_COVERAGE = 0.55  # the fraction of an embedding's stretch that a segment must cover to label it


@dataclass(frozen=True)
class FrameSpans:
    """Parallel arrays with one element per labeled range of frames `[start_frame, stop_frame)` of a store entry."""

    entry: IntArray
    start_frame: IntArray
    stop_frame: IntArray
    label: IntArray
    clip: IntArray

    @property
    def frame_counts(self) -> IntArray:
        return self.stop_frame - self.start_frame

    def to_rows(self) -> list[list[int]]:
        """Return `[entry, start_frame, stop_frame, label, clip]` for each span."""
        return list(np.column_stack([self.entry, self.start_frame, self.stop_frame, self.label, self.clip]).tolist())


@dataclass(frozen=True)
class ClipFormats:
    """Parallel arrays with one element per clip. A value that the store does not contain is NaN."""

    sample_rate: FloatArray
    bandwidth_hz: FloatArray
    """The median over the clip's non-silent entries."""
    duration_s: FloatArray


@dataclass(frozen=True)
class Dataset:
    """The labeled clips of a store. A clip index refers to `files`, which is sorted."""

    files: list[str]
    classes: list[str]
    entries: list[IndexEntry]
    spans: FrameSpans
    recordings: IntArray
    """The recording ID of each clip. Clips that share a recording or audio have the same ID."""
    predefined_folds: dict[int, Fold]
    recording_names: list[str]
    """The recording of each clip, as named in the labels."""
    acoustic_fingerprints: dict[tuple[str, float], AcousticFingerprint]
    """By file and `start_s`, for each stretch that has one."""

    @cached_property
    def main_labels(self) -> IntArray:
        """The label of each clip's longest span."""
        return find_main_labels(self.spans.clip, self.spans.label, self.spans.frame_counts, len(self.files))

    @cached_property
    def formats(self) -> ClipFormats:
        """The sample rate, bandwidth and duration of each clip."""
        entries_by_file: dict[str, list[IndexEntry]] = {file: [] for file in self.files}
        for entry in self.entries:
            entries_by_file[entry.file].append(entry)
        rows = []
        for entries in entries_by_file.values():
            bandwidths_hz = sorted(entry.bandwidth_hz for entry in entries if entry.bandwidth_hz and entry.fingerprint)
            median_hz = bandwidths_hz[len(bandwidths_hz) // 2] if bandwidths_hz else np.nan
            rows.append((entries[0].sample_rate or np.nan, median_hz, entries[-1].end_s))
        return ClipFormats(*np.array(rows, float).T)

    @cached_property
    def confounds(self) -> list[str]:
        """One message for each of duration, sample rate and file type that alone predicts a class."""
        return describe_confounds(
            files=self.files,
            durations_s=self.formats.duration_s.tolist(),
            sample_rates=np.nan_to_num(self.formats.sample_rate).tolist(),
            labels=self.main_labels,
            recordings=self.recordings,
            classes=self.classes,
        )

    @cached_property
    def shared_audio_summary(self) -> str | None:
        """A sentence about the recordings that were merged because they share audio, or None if there are none."""
        name_counts = Counter(recording for recording, _ in set(zip(self.recordings.tolist(), self.recording_names)))
        if not (merged_ids := sorted(recording for recording, count in name_counts.items() if count > 1)):
            return None
        largest_id = merged_ids[np.bincount(self.recordings)[merged_ids].argmax()]
        files = [self.files[clip] for clip in np.flatnonzero(self.recordings == largest_id)]
        return (
            f"Shared audio (copies, overlapping cuts, or a common sound such as a jingle) merges "
            f"{sum(name_counts[recording] for recording in merged_ids)} recordings into {len(merged_ids)}. The largest "
            f"has {len(files)} of the {len(self.files)} clips ({format_truncated_list(files)})."
        )

    @property
    def shared_audio_hint(self) -> str:
        """The suffix of an error about too few recordings. It is empty unless recordings were merged."""
        summary = self.shared_audio_summary
        return f". {summary} Cut a common sound out of the files, or add other recordings." if summary else ""

    def get_acoustic_fingerprints(self, clips: IntArray) -> list[AcousticFingerprint]:
        """Return the acoustic fingerprint of each labeled stretch of `clips` that has one."""
        keys = dict.fromkeys((entry.file, entry.start_s) for entry in self.get_entries(clips))
        return [self.acoustic_fingerprints[key] for key in keys if key in self.acoustic_fingerprints]

    def get_fingerprints(self, clips: IntArray) -> IntArray:
        """Return the sorted, distinct fingerprints of the labeled entries of `clips`."""
        return np.unique(
            np.array([value for entry in self.get_entries(clips) for value in entry.fingerprints], np.int64)
        )

    def get_entries(self, clips: IntArray) -> list[IndexEntry]:
        """Return the entries that contain a labeled span of `clips`."""
        return [self.entries[index] for index in np.unique(self.spans.entry[np.isin(self.spans.clip, clips)])]

    def make_folds(self, fold_count: int | None, origin: object) -> dict[int, Fold]:
        """Return the predefined folds, or else create `fold_count` folds. `origin` names the labels in messages.

        The folds do not depend on `--seed`, so that different systems can be compared.
        """
        if self.predefined_folds:
            if fold_count not in (None, len(self.predefined_folds)):
                raise UsageError(
                    f"--folds {fold_count}: {origin} already defines "
                    f"{format_count(len(self.predefined_folds), 'fold')}; omit --folds"
                )
            return self.predefined_folds
        if fold_count is None:
            raise UsageError(f"{origin}: defines no folds; add --folds N")
        recording_count = len(np.unique(self.recordings))
        if not 2 <= fold_count <= recording_count:
            raise UsageError(
                f"--folds must be from 2 to the number of recordings, which is {recording_count}"
                + self.shared_audio_hint
            )
        fold_indices = assign_stratified_group_folds(self.recordings, self.main_labels, fold_count, seed=0)
        return {
            index + 1: Fold(np.flatnonzero(fold_indices != index), np.flatnonzero(fold_indices == index))
            for index in range(fold_count)
        }

    def select_training_clips(self, fold: Fold, keep_leaks: bool) -> IntArray:
        """Return the training clips of `fold`, without those of a test clip's recording unless `keep_leaks`."""
        return fold.train if keep_leaks else fold.train[~find_leaking_clips(fold.train, fold.test, self.recordings)]


def _read_store_labels(store: Store, label_options: LabelOptions) -> tuple[Labels, IntArray]:
    """Return the labels, and the index in `Labels.clips` of each of the store's files, or -1."""
    entry_by_file = {entry.file: entry for entry in store.entries}
    entries = [entry_by_file[file] for file in store.files]
    labels, matches = label_options.read_for_clips(
        ClipList(
            names=to_string_array(store.files),
            audio_ids=to_string_array([entry.audio_id for entry in entries]),
            paths=to_string_array([entry.path for entry in entries]),
        )
    )
    if (matches < 0).all():
        raise AsctoolError(
            f"{labels.origin}: names none of the clips in {store.path} (it has {labels.clips['file'][0]}, and the "
            f"store has {store.files[0]}); check that both refer to the same data set"
        )
    return labels, matches


def load_dataset(store: Store, view: str, label_options: LabelOptions, allow_one_class: bool = False) -> Dataset:
    """Join the entries of `view` in `store` with their labels. Warn about unlabeled clips and missing clips."""
    labels, matches = _read_store_labels(store, label_options)
    files = [file for file, match in zip(store.files, matches) if match >= 0]
    if unlabeled_files := [file for file, match in zip(store.files, matches) if match < 0]:
        logger.warning(
            f"Ignoring {format_count(len(unlabeled_files), 'clip')} without a label "
            f"({format_truncated_list(unlabeled_files)})."
        )
    if len(missing_clips := np.setdiff1d(np.arange(len(labels.clips)), matches)):
        logger.warning(
            f"Labelled, but not in {store.path}: {format_count(len(missing_clips), 'clip')} "
            f"({labels.format_clip_names(missing_clips)})."
        )
    logger.info(f"Clips are grouped into recordings by {labels.grouping}.")

    label_rows = matches[matches >= 0]  # the index in `labels.clips` of each of the `files`
    clip_by_file = {file: clip for clip, file in enumerate(files)}
    entries = [
        entry
        for stretch_entries in store.group_by_stretch()
        for entry in stretch_entries
        if entry.view == view and entry.file in clip_by_file
    ]
    entry_clips = [clip_by_file[entry.file] for entry in entries]
    if labels.has_segments:
        durations_s = np.full(len(labels.clips), np.nan)
        np.fmax.at(durations_s, label_rows[entry_clips], [entry.end_s for entry in entries])
        labels.validate_segment_ends(durations_s)
    spans = _build_frame_spans(entries, entry_clips, label_rows, labels)
    used_labels, span_labels = np.unique(spans.label, return_inverse=True)
    if len(used_labels) < (1 if allow_one_class else 2):
        raise AsctoolError(
            f"{labels.origin}: the store's clips have {format_count(len(used_labels), 'class')}; "
            f"label at least {'one' if allow_one_class else 'two'}"
        )
    for entry in entries:
        if (entry.channels, entry.bands) != (entries[0].channels, entries[0].bands):
            shapes = ", ".join(f"{item.file} has {item.channels} x {item.bands}" for item in (entries[0], entry))
            raise AsctoolError(
                f"{store.path}: channels x bands differ ({shapes}); compute all features with the same settings"
            )
    stretch_entries = {(entry.file, entry.start_s): entry for entry in entries}.values()
    acoustic_fingerprints = _read_acoustic_fingerprints(store, stretch_entries)
    recordings = merge_identical_recordings(
        factorize_sorted(labels.clips["recording"])[0][label_rows],
        clips=[clip_by_file[entry.file] for entry in stretch_entries for _ in entry.fingerprints],
        fingerprints=[fingerprint for entry in stretch_entries for fingerprint in entry.fingerprints],
    )
    fingerprint_clips = np.array([clip_by_file[file] for file, _ in acoustic_fingerprints], int)
    copy_pairs = fingerprint_clips[find_matching_pairs(list(acoustic_fingerprints.values()))]
    dataset = Dataset(
        files=files,
        classes=[labels.classes[label] for label in used_labels],
        entries=entries,
        spans=replace(spans, label=span_labels),
        recordings=merge_paired_recordings(recordings, copy_pairs),
        predefined_folds={
            fold_number: Fold(*(np.flatnonzero(np.isin(label_rows, rows)) for rows in (fold.train, fold.test)))
            for fold_number, fold in labels.folds.items()
        },
        recording_names=labels.clips["recording"].take(label_rows).to_pylist(),
        acoustic_fingerprints=acoustic_fingerprints,
    )
    if dataset.shared_audio_summary:
        logger.warning(dataset.shared_audio_summary)
    for confound in dataset.confounds:
        logger.warning(
            f"{confound}, so the model may learn this confound and its scores may be biased upwards; "
            "use similar durations and formats for all classes."
        )
    return dataset


def _read_acoustic_fingerprints(
    store: Store, entries: Collection[IndexEntry]
) -> dict[tuple[str, float], AcousticFingerprint]:
    """Return the acoustic fingerprints of `entries` by file and `start_s`. Warn about audio that has none."""
    if store.origin == "audio" and (files := {entry.file for entry in entries if entry.acoustic_key is None}):
        logger.warning(
            f"{store.path}: has no acoustic fingerprints for {format_count(len(files), 'clip')}, so re-encoded or "
            "trimmed copies of them are not detected; to add them, run `asctool extract` again with --force."
        )
    return {
        (entry.file, entry.start_s): fingerprint
        for entry in entries
        if (fingerprint := store.shards.read_acoustic_fingerprint(entry)) is not None
    }


def _build_frame_spans(
    entries: list[IndexEntry], entry_clips: list[int], label_rows: IntArray, labels: Labels
) -> FrameSpans:
    """Convert the spans of `labels` from seconds to frames of the `entries`, and warn about those that are too short.

    `entry_clips` has the clip index of each entry, and `label_rows` has each clip's index in `labels.clips`.
    """
    span_offsets = np.searchsorted(labels.spans.clip, np.arange(len(labels.clips) + 1)).tolist()
    starts_s, ends_s, span_labels = (
        values.tolist() for values in (labels.spans.start_s, labels.spans.end_s, labels.spans.label)
    )
    rows = []
    is_used: dict[int, bool] = {}  # for each span that overlaps an entry
    for entry_index, (entry, clip) in enumerate(zip(entries, entry_clips)):
        start_span, stop_span = span_offsets[label_rows[clip] : label_rows[clip] + 2]
        if stop_span - start_span > 1:
            start_span += np.searchsorted(labels.spans.end_s[start_span:stop_span], entry.start_s)
        frame_rate = entry.frames / (entry.end_s - entry.start_s)  # differs for a copy with a changed speed
        for span in range(start_span, stop_span):
            if starts_s[span] >= entry.end_s:
                break
            start_frame = round(max(0, starts_s[span] - entry.start_s) * frame_rate)
            stop_frame = round((min(ends_s[span], entry.end_s) - entry.start_s) * frame_rate)
            frame_count = stop_frame - start_frame
            overlap_s = min(ends_s[span], entry.end_s) - max(starts_s[span], entry.start_s)
            # A fragment is shorter than 0.5 s, and shorter than half of its segment.
            is_fragment = frame_count < min(1, ends_s[span] - starts_s[span]) * frame_rate / 2
            # An embedding has one frame per stretch.
            lacks_coverage = entry.frames == 1 and overlap_s < _MIN_EMBEDDING_COVERAGE * (entry.end_s - entry.start_s)
            is_used.setdefault(span, False)
            if frame_count > 0 and not lacks_coverage and (frame_count == entry.frames or not is_fragment):
                rows.append((entry_index, start_frame, stop_frame, span_labels[span], clip))
                is_used[span] = True
    if unused_spans := [span for span in is_used if not is_used[span] and ends_s[span] < np.inf]:
        mask = np.isin(np.arange(len(starts_s)), unused_spans)
        logger.warning(
            f"{describe_rows(labels.span_rows, mask, 'a segment is too short for the store')}, and is not used; "
            "for embeddings, extract with a --stretch as short as the segments."
        )
    return FrameSpans(*np.array(rows, int).reshape(-1, len(fields(FrameSpans))).T)
