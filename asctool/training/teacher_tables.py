"""Reads prediction tables as teachers: matches their rows to a store's stretches, and pools them into soft targets."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    combine_codes,
    factorize_column,
    factorize_sorted,
    get_column_or_nulls,
    list_unique_values,
    to_bool_array,
    to_float_array,
    to_string_array,
)
from asctool.errors import AsctoolError, format_count, format_set_difference, format_truncated_list
from asctool.execution.table_scan import concatenate_tables, read_table
from asctool.files.audio.audio_id import AUDIO_ID_PATTERN
from asctool.files.names import match_classes, match_names
from asctool.files.parts import find_complete_partitions
from asctool.files.store.index import Store
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.reader import TableLike, TableReader, open_tables
from asctool.files.tables.row_errors import reject_rows
from asctool.files.tables.schema import PROBABILITY_PREFIX, Seen, get_probabilities, is_silent, read_seen_column
from asctool.postprocessing.probabilities import normalize_rows

_TEMPERATURE = 3.0  # softens a teacher's probabilities, which are nearly one-hot on its own training clips
_MAX_OVERRUN_S = 10.0  # a row may start this long after its clip's end, because some models pad clips to 10 s
_MIN_OVERLAP_S = 1e-3  # a shorter overlap of a row and a stretch is a rounding error
_COLUMNS = ("file", "level", "start_s", "end_s", "fold", "model", "variant", "seen", "leaked", "audio_id", "caveats")
_TABLE_INDEX_COLUMN = "#table"


def soften_probabilities(probabilities: FloatArray) -> FloatArray:
    """Apply the distillation temperature to `probabilities` of shape (rows, classes)."""
    return normalize_rows(probabilities ** (1 / _TEMPERATURE))


def require_same_classes(teacher_name: str, teacher_classes: list[str], classes: list[str]) -> None:
    """Raise AsctoolError unless `teacher_classes` is a permutation of `classes`, the classes of the labels."""
    if sorted(teacher_classes) != sorted(classes):
        raise AsctoolError(
            f"{teacher_name}: has other classes than the labels ({format_set_difference(teacher_classes, classes)}); "
            "to merge, rename or drop classes, pass a table from `predict` or `aggregate` with --class-map"
        )


@dataclass(frozen=True)
class Stretches:
    """Parallel arrays with one element per stretch of a store, in the order of `Store.group_by_stretch`."""

    file_index: IntArray
    """The index in `Store.files`."""
    start_s: FloatArray
    end_s: FloatArray


@dataclass(frozen=True)
class TableTeacher:
    """The rows of one model in a prediction table. A file index refers to `Store.files`."""

    name: str
    """The name of the table, for messages."""
    file_indices: IntArray
    """The files that have rows, sorted."""
    seen: IntArray
    """The `Seen` value of each of those files."""
    stretch_indices: IntArray
    """The stretches that overlap a non-silent row, sorted."""
    targets: FloatArray
    """The softened probabilities of those stretches, as (stretches, classes)."""
    caveats: tuple[str, ...]
    is_timed: bool
    """Whether the rows are windows or segments, rather than clips."""

    def list_files(self, seen: Seen) -> IntArray:
        """Return the indices of the files whose rows have the value `seen`."""
        return self.file_indices[np.flatnonzero(self.seen == seen)]

    def compute_digest(self) -> str:
        """Return the SHA-256 of the values that training uses. It is independent of the table's format and order."""
        digest = hashlib.sha256(repr(self.caveats).encode())
        for indices in self.file_indices, self.seen, self.stretch_indices:
            digest.update(len(indices).to_bytes(8) + indices.astype("<i8").tobytes())
        digest.update(self.targets.astype("<f4").tobytes())
        return digest.hexdigest()


def read_table_teachers(
    source: TableLike, store: Store, stretches: Stretches, classes: list[str]
) -> list[TableTeacher]:
    """Return one teacher for each combination of `model` and `fold` in each table of `source`.

    Rows for clips that are not in `store` are ignored. The columns of the targets are in the order of `classes`.
    """
    readers = open_tables([source])
    name = str(source) if len(readers) > 1 else readers[0].name
    tables = [_read_columns(reader, classes) for reader in readers]
    # The partitions of a job array are one table. Other tables in a directory may come from different models.
    if len(readers) > 1 and not (os.path.isdir(name) and find_complete_partitions(Path(name), ".*")):
        tables = [
            table.append_column(_TABLE_INDEX_COLUMN, pa.repeat(index, len(table))) for index, table in enumerate(tables)
        ]
    table = concatenate_tables(tables, name)
    file_indices = _match_files(table, name, store)
    table = table.filter(file_indices >= 0)
    file_indices = file_indices[file_indices >= 0]
    teacher_ids = np.unique(
        np.column_stack([_encode_column(table, key) for key in (_TABLE_INDEX_COLUMN, "model", "fold")]),
        axis=0,
        return_inverse=True,
    )[1].ravel()
    starts_s = to_float_array(get_column_or_nulls(table, "start_s", pa.float64()))
    order = np.lexsort((_encode_column(table, "variant"), starts_s, file_indices, teacher_ids))
    return [
        _build_teacher(name, table.take(rows), file_indices[rows], stretches, classes)
        for rows in np.split(order, np.flatnonzero(np.diff(teacher_ids[order])) + 1)
    ]


def _encode_column(table: pa.Table, name: str) -> IntArray:
    """Return a code per row for the optional column `name`. The codes do not depend on the order of the rows."""
    if name not in table.column_names:
        return np.zeros(len(table), int)
    return factorize_sorted(table[name])[0]


def _read_columns(reader: TableReader, classes: list[str]) -> pa.Table:
    """Read the columns that distillation uses, with the probability columns spelled like `classes`."""
    if PeriodTable.matches(reader.column_names):
        raise AsctoolError(f"{reader.name}: contains the periods of a survey; pass clip or window rows to --teacher")
    if not reader.classes:
        raise AsctoolError(f"{reader.name}: has no probabilities; --teacher needs a column p_<class> for each class")
    matched_classes = match_classes(reader.classes, classes)
    require_same_classes(reader.name, matched_classes, classes)
    table = read_table(reader, [name for name in reader.column_names if name not in _COLUMNS])
    starts_s, ends_s = (to_float_array(get_column_or_nulls(table, name, pa.float64())) for name in ("start_s", "end_s"))
    is_clip = to_bool_array(pc.equal(get_column_or_nulls(table, "level"), "clip"))
    is_timed = ~is_clip & (to_bool_array(get_column_or_nulls(table, "level").is_valid()) | (starts_s > 0).any())
    cause = "a window needs a start_s, and a greater end_s"
    reject_rows(table, is_timed & ~(starts_s < ends_s), cause, "write both in seconds", origin=reader.name)
    columns = {name: table[name] for name in _COLUMNS if name in table.column_names}
    columns |= {"start_s": np.where(is_timed, starts_s, 0), "end_s": np.where(is_timed, ends_s, np.inf)}
    for old_name, new_name in zip(reader.classes, matched_classes):
        columns[PROBABILITY_PREFIX + new_name] = table[PROBABILITY_PREFIX + old_name]
    return pa.table(columns)


def _match_files(table: pa.Table, name: str, store: Store) -> IntArray:
    """Return each row's index in `store.files`, or -1. Reject rows that were predicted from other audio."""
    codes, files = factorize_column(table["file"])
    file_indices = match_names(files, to_string_array(store.files), name)[codes]
    if (file_indices < 0).all():
        raise AsctoolError(
            f"{name}: names none of the clips in {store.path} (it has {files[0]}, and the store has "
            f"{store.files[0]}); check that both refer to the same data set"
        )
    audio_id_by_file = {entry.file: entry.audio_id for entry in store.entries}
    stored_ids = to_string_array([audio_id_by_file[file] for file in store.files])
    audio_ids = get_column_or_nulls(table, "audio_id")
    is_other_audio = to_bool_array(pc.match_substring_regex(audio_ids, AUDIO_ID_PATTERN))
    is_other_audio &= to_bool_array(
        pc.not_equal(audio_ids, stored_ids.take(pa.array(file_indices, mask=file_indices < 0)))
    )
    if is_other_audio.any():
        raise AsctoolError(
            f"{name}: was predicted from other audio than {store.path} contains for "
            f"{_describe_clips(table, is_other_audio)}; predict them again, or remove the column audio_id if the "
            "files are converted copies"
        )
    return file_indices


def _describe_clips(table: pa.Table, mask: BoolArray) -> str:
    names = list_unique_values(table["file"].filter(mask))
    return f"{format_count(len(names), 'clip')} ({format_truncated_list(names)})"


def _build_teacher(
    name: str, table: pa.Table, file_indices: IntArray, stretches: Stretches, classes: list[str]
) -> TableTeacher:
    """Pool the rows of one model, which are sorted by `file_indices` and start time."""
    probabilities = get_probabilities(table, classes)
    starts_s = to_float_array(table["start_s"])
    ends_s = to_float_array(table["end_s"])
    key_ids, unique_rows = combine_codes(file_indices, *(_encode_column(table, key) for key in ("start_s", "variant")))
    is_conflict = ~np.isclose(probabilities, probabilities[unique_rows[key_ids]], equal_nan=True).all(axis=1)
    if is_conflict.any():
        raise AsctoolError(
            f"{name}: has conflicting rows for {_describe_clips(table, is_conflict)}; "
            "add start_s and end_s to windows, and a column `model` if there are several models"
        )
    file_ends_s = stretches.end_s[np.searchsorted(stretches.file_index, file_indices, "right") - 1]
    if (is_late := starts_s > file_ends_s + _MAX_OVERRUN_S).any():
        raise AsctoolError(
            f"{name}: has rows after the end of {_describe_clips(table, is_late)}; "
            "write start_s and end_s in seconds from the start of each file"
        )
    rows = unique_rows[~is_silent(probabilities[unique_rows])]
    soft_probabilities = soften_probabilities(probabilities[rows])
    target_by_stretch = {
        stretch_index: weights @ soft_probabilities[row_range]
        for stretch_index, row_range, weights in _iter_overlaps(
            file_indices[rows], starts_s[rows], ends_s[rows], stretches
        )
    }
    row_seen = np.where(read_seen_column(table, "leaked") == Seen.YES, Seen.YES, read_seen_column(table))
    unique_file_indices, first_rows = np.unique(file_indices, return_index=True)
    caveats = get_column_or_nulls(table, "caveats", pa.list_(pa.string()))
    return TableTeacher(
        name=name,
        file_indices=unique_file_indices,
        seen=np.maximum.reduceat(row_seen, first_rows),
        stretch_indices=np.array(list(target_by_stretch), int),
        targets=np.array(list(target_by_stretch.values()), np.float32).reshape(-1, len(classes)),
        caveats=tuple(sorted(list_unique_values(pc.list_flatten(caveats)))),
        is_timed=bool(np.isfinite(ends_s).all()),
    )


def _iter_overlaps(
    file_indices: IntArray, starts_s: FloatArray, ends_s: FloatArray, stretches: Stretches
) -> Iterator[tuple[int, slice, FloatArray]]:
    """Yield the index of each stretch that overlaps a row, a range of rows, and their fractions of the total overlap.

    The rows must be sorted by `file_indices` and `starts_s`.
    """
    for file_index in np.unique(file_indices):
        start_row, stop_row = np.searchsorted(file_indices, [file_index, file_index + 1])
        max_ends_s = np.maximum.accumulate(ends_s[start_row:stop_row])
        for stretch_index in range(*np.searchsorted(stretches.file_index, [file_index, file_index + 1])):
            start_s = stretches.start_s[stretch_index]
            end_s = stretches.end_s[stretch_index]
            rows = slice(
                start_row + np.searchsorted(max_ends_s, start_s),
                start_row + np.searchsorted(starts_s[start_row:stop_row], end_s),
            )
            overlaps_s = np.maximum(np.minimum(ends_s[rows], end_s) - np.maximum(starts_s[rows], start_s), 0)
            if overlaps_s.sum() >= _MIN_OVERLAP_S:
                yield stretch_index, rows, overlaps_s / overlaps_s.sum()
