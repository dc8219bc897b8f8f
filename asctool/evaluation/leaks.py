"""Detection of data leakage, from the `recording` and `leaked` columns of a table and the recordings in the labels."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import (
    factorize_column,
    factorize_sorted,
    find_indices,
    get_column_or_nulls,
    to_bool_array,
    to_string_array,
)
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.splits import find_leaking_clips, merge_identical_recordings
from asctool.files.tables.schema import Seen, read_seen_column
from asctool.postprocessing.system import NO_FOLD, System

_NAME_SEPARATOR = " = "
_MAX_JOINED_NAME_COUNT = 10  # each row repeats the joined names, and overlapping cuts can merge thousands
_TRUNCATION_MARK = "..."


def join_recording_names(names: Collection[str]) -> str:
    """Return the `recording` value for the recordings `names`, which were merged because they share audio."""
    marks = [_TRUNCATION_MARK] if len(names) > _MAX_JOINED_NAME_COUNT else []
    return _NAME_SEPARATOR.join([*sorted(names)[:_MAX_JOINED_NAME_COUNT], *marks])


def merge_known_recordings(labels: Labels, systems: Sequence[System]) -> Labels:
    """Merge the recordings in `labels` that share a `recording` value in the table of any of the `systems`."""
    clips: list[IntArray] = []
    recording_ids: list[IntArray] = []
    for system in systems:
        if "leaked" in system.table.column_names:
            column = get_column_or_nulls(system.table, "recording")
            rows = np.flatnonzero((system.clip_index >= 0) & to_bool_array(column.is_valid()))
            clips.append(system.clip_index[rows])
            recording_ids.append(factorize_column(column)[0][rows] + (len(recording_ids) << 32))  # unique per system
    if not clips:
        return labels
    codes, names = factorize_sorted(labels.clips["recording"])
    merged_codes = merge_identical_recordings(codes, np.concatenate(clips), np.concatenate(recording_ids))
    if merged_codes is codes:
        return labels
    column_index = labels.clips.column_names.index("recording")
    return replace(labels, clips=labels.clips.set_column(column_index, "recording", names.take(merged_codes)))


def find_leaked_rows(system: System, labels: Labels) -> IntArray:
    """Return a `Seen` value per row, for whether its model was trained on a clip of the same recording.

    The value is unknown if a fold splits the recording and the table does not state whether training excluded it.
    """
    reported = read_seen_column(system.table, "leaked")
    leaked = np.where(reported == Seen.YES, Seen.YES, Seen.NO).astype(np.int8)
    recordings = factorize_column(labels.clips["recording"])[0]
    if recordings.max() + 1 == len(recordings):  # each clip is a separate recording
        return leaked
    is_labeled = system.clip_index >= 0
    for fold in np.unique(system.fold[is_labeled & (system.fold != NO_FOLD)]).tolist():
        test_rows = np.flatnonzero(is_labeled & (system.fold == fold))
        test_clips = system.clip_index[test_rows]
        # If the labels do not define the fold, `train --folds` created it from all labelled clips.
        training_clips = (
            labels.folds[fold].train
            if fold in labels.folds
            else np.setdiff1d(system.clip_index[is_labeled], test_clips)
        )
        if len(leaking_clips := training_clips[find_leaking_clips(training_clips, test_clips, recordings)]):
            is_excluded = _find_excluded_clips(system, labels, test_rows[reported[test_rows] == Seen.NO], leaking_clips)
            leaked_rows = test_rows[find_leaking_clips(test_clips, leaking_clips[~is_excluded], recordings)]
            is_unknown = (reported[leaked_rows] == Seen.UNKNOWN) & (fold in labels.folds)
            leaked[leaked_rows] = np.where(is_unknown, Seen.UNKNOWN, Seen.YES)
    return leaked


def _find_excluded_clips(system: System, labels: Labels, unleaked_rows: IntArray, clips: IntArray) -> BoolArray:
    """Return a mask of the `clips` that `train` excluded because they share a recording with the `unleaked_rows`."""
    recordings = get_column_or_nulls(system.table, "recording").cast(pa.string())
    held_out_recordings = pc.unique(recordings.take(unleaked_rows)).drop_null()
    matches_by_table = np.isin(clips, system.clip_index[find_indices(recordings, held_out_recordings) >= 0])
    # A clip that no fold tests is not in the table, so its recording is looked up in the labels.
    is_truncated = to_bool_array(pc.ends_with(recordings.take(unleaked_rows), _NAME_SEPARATOR + _TRUNCATION_MARK))
    held_out_names = to_string_array(
        pc.list_flatten(pc.split_pattern(held_out_recordings, _NAME_SEPARATOR)).to_pylist()
        + labels.clips["recording"].take(system.clip_index[unleaked_rows[is_truncated]]).to_pylist()
    )
    matches_by_labels = find_indices(labels.clips["recording"].take(clips), held_out_names) >= 0
    return matches_by_table | (matches_by_labels & ~np.isin(clips, system.clip_index))
