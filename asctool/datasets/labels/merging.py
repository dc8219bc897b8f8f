"""Merging of the labels from several paths. A later path overrides an earlier one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import (
    factorize_sorted,
    find_indices,
    get_column_or_nulls,
    to_bool_array,
    to_string_array,
)
from asctool.datasets.labels.class_names import validate_class_spelling
from asctool.datasets.labels.directories import split_common_directory
from asctool.datasets.labels.folds import Fold
from asctool.datasets.labels.label_set import REVIEW_COLUMN, Labels
from asctool.datasets.labels.matching import ClipList, locate_clips, match_clips, verify_overrides
from asctool.datasets.labels.spans import Spans
from asctool.datasets.labels.table import AUDIO_ID_COLUMN, set_column
from asctool.errors import format_count, logger

RELATIVE_PATH_COLUMN = "#name"
"""A clip's path relative to its data set's directory. It is present if `file` was prefixed with that directory."""
_PATH_COLUMN = "#path"
"""The absolute path of a clip that exists relative to its label file."""
_MATCH_COLUMN = "#match"
"""The name of the input clip that a clip matches."""


@dataclass(frozen=True)
class LabelSource:
    """The labels from one path."""

    labels: Labels
    directory: str
    """The directory to which the clips' names can be relative."""


def merge_labels(sources: Sequence[LabelSource], input_clips: ClipList) -> Labels:
    """Merge `sources`. A later one overrides a clip's label or segments, and any fold or column that it has.

    Each source is first matched with the command's `input_clips`, so that rows are merged if they label the same input.
    """
    if len(sources) == 1:
        return sources[0].labels
    label_sets = [
        _match_inputs(labels, source.directory, input_clips)
        for labels, source in zip(_locate_sources(sources), sources)
    ]
    merged = label_sets[0]
    for update, source in zip(label_sets[1:], sources[1:]):
        merged = _merge_pair(merged, *_find_overridden_clips(merged, update, source.directory, input_clips))
    validate_class_spelling(merged.classes, merged.origin)
    clips = merged.clips.drop_columns([_PATH_COLUMN, _MATCH_COLUMN])
    return replace(merged, clips=clips, matched_names=get_column_or_nulls(merged.clips, _MATCH_COLUMN))


def _locate_sources(sources: Sequence[LabelSource]) -> list[Labels]:
    """Add `_PATH_COLUMN`. With several data sets, prefix each clip with its directory, as each can have `bus/1.wav`."""
    directories = [os.path.realpath(source.directory) for source in sources]
    tables = []
    for source in sources:
        clips = source.labels.clips
        has_audio_id = get_column_or_nulls(clips, AUDIO_ID_COLUMN).is_valid()  # then the name can denote other audio
        paths = pc.if_else(has_audio_id, None, locate_clips(clips["file"], source.directory))
        tables.append(clips.append_column(_PATH_COLUMN, paths))
    is_inside_masks = [
        to_bool_array(clips[_PATH_COLUMN].is_valid())
        & ~to_bool_array(pc.match_substring_regex(clips["file"], r"^(/|\.\.|[A-Za-z]:)"))
        for clips in tables
    ]
    roots = sorted({directory for directory, is_inside in zip(directories, is_inside_masks) if is_inside.any()})
    if len(roots) > 1:
        prefixes = dict(zip(roots, split_common_directory(roots)[1]))
        for index, (clips, directory, is_inside) in enumerate(zip(tables, directories, is_inside_masks)):
            names = clips["file"]
            files = pc.if_else(is_inside, pc.binary_join_element_wise(prefixes.get(directory, ""), names, "/"), names)
            tables[index] = set_column(clips, "file", files).append_column(RELATIVE_PATH_COLUMN, names)
    return [replace(source.labels, clips=clips) for source, clips in zip(sources, tables)]


def _list_clips(labels: Labels) -> ClipList:
    return ClipList(*(get_column_or_nulls(labels.clips, name) for name in ("file", AUDIO_ID_COLUMN, _PATH_COLUMN)))


def _match_inputs(labels: Labels, directory: str, input_clips: ClipList) -> Labels:
    """Add `_MATCH_COLUMN`. Input clips below `directory` match first. A clip with an audio ID gets its input's name."""
    clips = _list_clips(labels)
    is_inside = input_clips.is_below(directory)
    input_indices = np.full(len(clips), -1)
    for candidates in np.flatnonzero(is_inside), np.flatnonzero(~is_inside):
        rows = np.flatnonzero(input_indices < 0)
        matches = match_clips(input_clips[candidates], clips[rows], labels.origin, by_stem=False)
        input_indices[rows[matches[matches >= 0]]] = candidates[matches >= 0]
    matched_names = input_clips.names.take(pa.array(input_indices, mask=input_indices < 0))
    is_renamed = pc.and_(clips.audio_ids.is_valid(), matched_names.is_valid())
    table = set_column(labels.clips, "file", pc.if_else(is_renamed, matched_names, clips.names))
    return replace(labels, clips=table.append_column(_MATCH_COLUMN, matched_names))


def _find_overridden_clips(
    base: Labels, update: Labels, directory: str, input_clips: ClipList
) -> tuple[Labels, IntArray]:
    """Return `update` without false matches, and the index in `base` that each of its clips overrides, or -1."""
    base_clips, update_clips = map(_list_clips, (base, update))
    base_names, update_names = (get_column_or_nulls(labels.clips, _MATCH_COLUMN) for labels in (base, update))
    is_matched = to_bool_array(update_names.is_valid())
    base_indices = np.where(is_matched, find_indices(update_names, base_names), -1)
    # Clips that are not among the inputs are compared with each other.
    update_rows = np.flatnonzero(~is_matched)
    base_rows = np.flatnonzero(to_bool_array(base_names.is_null()))
    origin = f"{update.origin} and {base.origin}"
    matches = match_clips(base_clips[base_rows], update_clips[update_rows], origin, by_stem=False)
    base_indices[update_rows[matches[matches >= 0]]] = base_rows[matches >= 0]

    rows = np.flatnonzero((base_indices >= 0) & to_bool_array(update_clips.audio_ids.is_null()))
    input_indices = find_indices(update_names.take(rows), input_clips.names)
    known_paths = [
        {
            path
            for path in (base_clips.find_file(base_index), input_index >= 0 and input_clips.find_file(input_index))
            if path
        }
        for base_index, input_index in zip(base_indices[rows].tolist(), input_indices.tolist())
    ]
    names = pc.coalesce(get_column_or_nulls(update.clips, RELATIVE_PATH_COLUMN), update_clips.names).take(rows)
    is_other_audio = np.zeros(len(update_clips), bool)
    is_other_audio[rows] = np.logical_not(verify_overrides(names.to_pylist(), known_paths, directory, update.origin))
    clips = set_column(update.clips, _MATCH_COLUMN, pc.if_else(is_other_audio, None, update_names))
    return replace(update, clips=clips), np.where(is_other_audio, -1, base_indices)


def _merge_pair(base: Labels, update: Labels, base_indices: IntArray) -> Labels:
    """Override the clips `base_indices` of `base` with `update`. New clips, whose index is -1, are appended."""
    merged_indices = base_indices.copy()
    is_new = merged_indices < 0
    if override_count := int((~is_new).sum()):
        logger.info(f"{update.origin} overrides the labels of {format_count(override_count, 'clip')} in {base.origin}.")
    clip_count = len(base.clips) + int(is_new.sum())
    merged_indices[is_new] = np.arange(len(base.clips), clip_count)

    update_spans = replace(update.spans, clip=merged_indices[update.spans.clip])
    if update.has_segments and REVIEW_COLUMN in update.clips.column_names:  # a review covers only excerpts of a clip
        base_spans, retained_indices = base.spans.subtract(update_spans)
    else:
        retained_indices = np.flatnonzero(~np.isin(base.spans.clip, merged_indices))
        base_spans = base.spans[retained_indices]
    class_names = [
        to_string_array(base.classes).take(base_spans.label),
        to_string_array(update.classes).take(update_spans.label),
    ]
    class_indices, classes = factorize_sorted(pa.concat_arrays(class_names))
    spans = Spans(
        clip=np.concatenate([base_spans.clip, update_spans.clip]),
        start_s=np.concatenate([base_spans.start_s, update_spans.start_s]),
        end_s=np.concatenate([base_spans.end_s, update_spans.end_s]),
        label=class_indices,
    )
    order = np.lexsort((spans.start_s, spans.clip))
    return Labels(
        origin=f"{base.origin}, {update.origin}",
        clips=_merge_clips(base.clips, update.clips, merged_indices, clip_count),
        classes=classes.to_pylist(),
        spans=spans[order],
        span_rows=pa.concat_tables([base.span_rows.take(retained_indices), update.span_rows]).take(order),
        grouping=base.grouping or update.grouping,
        folds=_merge_folds(base, update, merged_indices, clip_count),
    )


def _merge_clips(base: pa.Table, update: pa.Table, merged_indices: IntArray, clip_count: int) -> pa.Table:
    """Merge two clip tables. `merged_indices` has the result row of each `update` row. The longer path is kept."""
    update_rows = np.full(clip_count, -1)
    update_rows[merged_indices] = np.arange(len(merged_indices))
    base = base.take(pa.array(np.arange(clip_count), mask=np.arange(clip_count) >= len(base)))
    update = update.take(pa.array(update_rows, mask=update_rows < 0))
    columns = {
        name: pc.coalesce(get_column_or_nulls(update, name), get_column_or_nulls(base, name))
        for name in dict.fromkeys([*base.column_names, *update.column_names])
    }
    is_base_longer = pc.greater(pc.utf8_length(base["file"]), pc.utf8_length(update["file"])).fill_null(False)
    columns["file"] = pc.if_else(is_base_longer, base["file"], columns["file"])
    # A clip that was labelled by name still matches by name, for example a converted copy in another table.
    columns[AUDIO_ID_COLUMN] = pc.if_else(
        base["file"].is_valid(),
        get_column_or_nulls(base, AUDIO_ID_COLUMN),
        get_column_or_nulls(update, AUDIO_ID_COLUMN),
    )
    return pa.table(columns)


def _merge_folds(base: Labels, update: Labels, merged_indices: IntArray, clip_count: int) -> dict[int, Fold]:
    """Merge the folds. A clip is a training clip of every fold that its label set does not define."""
    folds = {}
    for fold_number in sorted({*base.folds, *update.folds}):
        is_train = np.ones(clip_count, bool)
        is_test = np.zeros(clip_count, bool)
        for labels, clip_indices in (base, np.arange(len(base.clips))), (update, merged_indices):
            if labels.folds:
                fold = labels.folds.get(fold_number, Fold(np.arange(len(clip_indices)), np.zeros(0, int)))
                is_train[clip_indices] = is_test[clip_indices] = False
                is_train[clip_indices[fold.train]] = is_test[clip_indices[fold.test]] = True
        if is_test.any():
            folds[fold_number] = Fold(np.flatnonzero(is_train), np.flatnonzero(is_test))
    return folds
