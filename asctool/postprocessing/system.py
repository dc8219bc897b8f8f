"""Reads the tables of one system, and matches each row with its fold and its labeled clip."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import factorize_column, get_column_or_nulls, take_rows, to_bool_array
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.matching import ClipList
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import format_count, format_truncated_list, logger
from asctool.execution.table_scan import concatenate_tables, read_table
from asctool.files.tables.reader import TableLike, TableReader, open_tables
from asctool.files.tables.schema import align_class_columns

NO_FOLD = -1
_MIN_SINGLE_FOLD_FRACTION = 0.9  # a table belongs to one fold if that fold has this fraction of its test rows


@dataclass(frozen=True)
class System:
    """The predictions of one system."""

    name: str
    table: pa.Table
    classes: list[str]
    """Empty if the table has no probabilities."""
    fold: IntArray
    """Each row's fold, or `NO_FOLD`."""
    clip_index: IntArray
    """Each row's index into the labels' clips, or -1."""
    table_count: int = 1
    """The number of tables that were concatenated."""

    @cached_property
    def has_folds(self) -> bool:
        return bool((self.fold != NO_FOLD).any())

    @property
    def is_timed(self) -> bool:
        """Whether the rows are windows or segments, rather than clips."""
        if "level" in self.table.column_names:
            return bool(to_bool_array(pc.not_equal(self.table["level"], "clip")).any())
        return bool(to_bool_array(pc.greater(get_column_or_nulls(self.table, "start_s", pa.float64()), 0)).any())

    def describe_clips(self, rows: BoolArray | IntArray) -> str:
        """Return the number of clips in `rows` (a mask or indices) and some of their names, for a message."""
        names = pc.unique(self.table["file"].filter(rows) if rows.dtype == bool else self.table["file"].take(rows))
        return f"{format_count(len(names), 'clip')} ({format_truncated_list(names.sort()[:4].to_pylist())})"


def read_system(sources: Sequence[TableLike], labels: Labels | None) -> System:
    """Read `sources` as one system."""
    return _build_system(sources, _read_tables(sources), labels)


def read_labeled_system(sources: Sequence[TableLike], label_options: LabelOptions) -> tuple[System, Labels]:
    """Read `sources` as one system, and the labels for its clips."""
    with ThreadPoolExecutor(1) as executor:  # Arrow releases the GIL, so labels and tables are read in parallel
        future = executor.submit(label_options.read_sources)
        tables = _read_tables(sources)
    label_sources = future.result()
    clips = _list_clips([table for _, table in tables])[1] if len(label_sources) > 1 else None
    labels = label_options.merge(label_sources, clips)
    return _build_system(sources, tables, labels), labels


def _read_tables(sources: Sequence[TableLike]) -> list[tuple[TableReader, pa.Table]]:
    return [(reader, read_table(reader)) for reader in open_tables(sources)]


def _list_clips(tables: Sequence[pa.Table]) -> tuple[IntArray, ClipList]:
    """Return the index of each row's clip, and the distinct clips of `tables`."""
    files, audio_ids = (
        pa.chunked_array([get_column_or_nulls(table, name).cast(pa.string()) for table in tables])
        for name in ("file", "audio_id")
    )
    codes, names = factorize_column(files)
    rows = np.zeros(len(names), int)
    rows[codes] = np.arange(len(codes))
    return codes, ClipList.from_columns(names, take_rows(audio_ids, rows))


def read_systems(sources: Sequence[TableLike], labels: Labels) -> list[System]:
    """Read a system from each source. Consecutive sources with different clips, such as fold files, form one system."""
    tables = [_read_tables([source]) for source in sources]
    systems = [_build_system([source], source_tables, labels) for source, source_tables in zip(sources, tables)]
    groups: list[list[int]] = []
    for source_index, system in enumerate(systems):
        previous_clips = [systems[index].clip_index for index in groups[-1]] if groups else []
        clips = system.clip_index[system.clip_index >= 0]
        # Some overlap is allowed, because two folds of TUT 2017 test the same recording.
        if previous_clips and np.isin(clips, np.concatenate(previous_clips)).sum() < len(clips) / 2:
            groups[-1].append(source_index)
        else:
            groups.append([source_index])
    return [
        _build_system([sources[i] for i in group], [table for i in group for table in tables[i]], labels)
        if len(group) > 1
        else systems[group[0]]
        for group in groups
    ]


def _build_system(
    sources: Sequence[TableLike], source_tables: list[tuple[TableReader, pa.Table]], labels: Labels | None
) -> System:
    """Concatenate `source_tables`. Without a `fold` column, infer folds from `labels` or from file names."""
    results = []
    readers = [reader for reader, _ in source_tables]
    for reader, source_table in source_tables:
        table = align_class_columns(source_table, reader.name, readers[0].classes, readers[0].name)
        fold = get_column_or_nulls(table, "fold", pa.int64()).fill_null(NO_FOLD).to_numpy()
        match = re.search(r"fold[_-]?(\d{1,9})", Path(reader.name).name, re.IGNORECASE)
        clip = np.full(len(table), -1)
        if labels is not None:
            codes, table_clips = _list_clips([table])
            clip = labels.find_clips(table_clips.names, table_clips.audio_ids)[codes]
        if (fold == NO_FOLD).all() and labels is not None and labels.folds:
            rows, fold = _infer_folds(reader.name, clip, labels, int(match[1]) if match else None)
            table = take_rows(table, rows)
            clip = clip[rows]
        elif (fold == NO_FOLD).all() and match and len(readers) > 1:
            fold = np.full(len(table), int(match[1]))
        results.append((table, fold, clip))
    tables, folds, clips = zip(*results)
    is_directory = len(sources) == 1 and len(readers) > 1
    name = str(sources[0]) if is_directory else format_truncated_list(reader.name for reader in readers)
    return System(
        name,
        concatenate_tables(tables, name),
        readers[0].classes,
        np.concatenate(folds),
        np.concatenate(clips),
        len(readers),
    )


def _infer_folds(
    table_name: str, clip: IntArray, labels: Labels, filename_fold: int | None
) -> tuple[IntArray, IntArray]:
    """Return the indices of the rows to use, and the fold of each.

    A table belongs to the fold whose test set it covers, and `filename_fold` breaks ties. If it spans several folds,
    each row is repeated for every fold that tests its clip.
    """
    test_masks = {fold: np.isin(clip, split.test, kind="table") for fold, split in labels.folds.items()}
    is_tested = np.any(list(test_masks.values()), axis=0)
    if untested_count := int(((clip >= 0) & ~is_tested).sum()):
        logger.warning(f"{table_name}: ignored {format_count(untested_count, 'row')} for clips that no fold tests.")
    best_fold = max(
        test_masks, key=lambda fold: (test_masks[fold].sum(), fold == filename_fold, -len(labels.folds[fold].test))
    )
    covers_other_fold = any(
        test_masks[fold].sum() >= len(split.test) and (test_masks[fold] & ~test_masks[best_fold]).any()
        for fold, split in labels.folds.items()
    )
    if test_masks[best_fold].sum() >= _MIN_SINGLE_FOLD_FRACTION * is_tested.sum() and not covers_other_fold:
        rows = np.flatnonzero(is_tested | (clip < 0))
        return rows, np.full(len(rows), best_fold)
    rows_by_fold = {fold: np.flatnonzero(mask) for fold, mask in (test_masks | {NO_FOLD: clip < 0}).items()}
    rows = np.concatenate(list(rows_by_fold.values()))
    folds = np.repeat(list(rows_by_fold), list(map(len, rows_by_fold.values())))
    order = np.argsort(rows, kind="stable")
    return rows[order], folds[order]
