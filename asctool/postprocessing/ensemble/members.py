"""Aligns the members of an ensemble to the same rows and the same classes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    Column,
    factorize_column,
    factorize_sorted,
    find_indices,
    get_column_or_nulls,
    list_unique_values,
    take_rows,
    to_string_array,
)
from asctool.datasets.splits import merge_identical_recordings
from asctool.errors import AsctoolError
from asctool.files.member_names import ENSEMBLE_NAME, disambiguate_member_names
from asctool.files.names import match_classes, match_names, normalize_class_name
from asctool.files.tables.columns import Reducer, select_columns
from asctool.files.tables.schema import align_class_columns
from asctool.files.weights import get_member_name
from asctool.postprocessing.carried_columns import CarriedColumns, list_carried_columns
from asctool.postprocessing.groups import Groups
from asctool.postprocessing.probabilities import get_probabilities_or_one_hot, normalize_rows
from asctool.postprocessing.system import System


@dataclass(frozen=True)
class Members:
    """The members of an ensemble. A row index denotes the same clip and fold in every table and array."""

    sources: list[str]
    """The path or description of each member's table."""
    classes: list[str]
    tables: list[pa.Table]
    files: Column
    fold: IntArray
    clip_index: IntArray

    @cached_property
    def names(self) -> list[str]:
        """The names by which the members are weighted. Only members with equal tables share a name."""
        sources = [
            source if self.sources.count(source) == 1 else f"{source} {index + 1}"
            for index, source in enumerate(self.sources)
        ]
        first_equal_indices = [self.tables.index(table) for table in self.tables]
        return disambiguate_member_names(
            list(map(_infer_member_name, self.tables, self.sources)), [sources[index] for index in first_equal_indices]
        )

    def get_probabilities(self, rows: slice = slice(None)) -> FloatArray:
        """Return the probabilities of `rows` as (members, rows, classes). Each class is contiguous, as in Arrow."""
        matrices = [normalize_rows(get_probabilities_or_one_hot(table[rows], self.classes)).T for table in self.tables]
        return np.array(matrices).transpose(0, 2, 1)

    def has_column(self, name: str) -> bool:
        """Return whether any member has the column `name`."""
        return any(name in table.column_names for table in self.tables)

    def reduce_carried_columns(self, weights: FloatArray) -> CarriedColumns:
        """Reduce the carried columns over the members, whose `weights` apply to means."""
        columns = [dict(zip(table.column_names, table.columns)) for table in self.tables]
        names = list_carried_columns(name for member_columns in columns for name in member_columns)
        # A member that lacks a constant column must not count as disagreeing with the others.
        constants = {name: member[name] for member in columns for name in select_columns(member, Reducer.CONSTANT)}
        carried = [CarriedColumns.from_table(pa.table(constants | member), names) for member in columns]
        row_count = len(self.files)
        groups = Groups(np.tile(np.arange(row_count), len(self.tables)), row_count, is_tiled=True)
        return CarriedColumns.concatenate(carried).reduce(groups, np.repeat(weights, row_count))

    def merge_recordings(self) -> tuple[Column, BoolArray]:
        """Merge the members' groupings of clips into recordings. Return each row's recording, and a mask of leaks.

        A row is leaked if a member grouped the clips more finely, and so trained on the same merged recording.
        """
        columns = [
            pc.coalesce(get_column_or_nulls(table, "recording").cast(pa.string()), self.files)
            for table in self.tables
            if "leaked" in table.column_names
        ]
        member_ids = [factorize_column(column)[0] for column in columns]
        rows = np.tile(np.arange(len(self.files)), len(columns))
        global_ids = np.concatenate([ids + (member_index << 32) for member_index, ids in enumerate(member_ids)])
        merged_ids = merge_identical_recordings(member_ids[0], rows, global_ids)
        leak_mask = np.zeros(len(self.files), bool)
        for ids in (ids for ids in member_ids if len(np.unique(ids)) > len(np.unique(merged_ids))):
            for fold in np.unique(self.fold):
                test_mask = self.fold == fold
                training_mask = ~test_mask & ~np.isin(ids, ids[test_mask])
                leak_mask |= test_mask & np.isin(merged_ids, merged_ids[training_mask])
        return factorize_column(columns[0])[1].take(merged_ids), leak_mask


def align_members(systems: list[System]) -> Members:
    """Align `systems`, sorted by file and fold. Raise `AsctoolError` if their clips, folds or classes differ."""
    row_reference = next((system for system in systems if system.has_folds), systems[0])
    class_reference = next((system for system in systems if system.classes), row_reference)
    labels = [label for system in systems if not system.classes for label in list_unique_values(system.table["label"])]
    classes = class_reference.classes or sorted(
        {normalize_class_name(label): label for label in sorted(labels, reverse=True)}.values()
    )
    if not classes:
        raise AsctoolError(
            f"{row_reference.name}: has neither labels nor probabilities; check the command that wrote it"
        )
    if timed_names := [system.name for system in systems if system.is_timed]:
        raise AsctoolError(f"{timed_names[0]}: contains windows or segments; pool them with `asctool aggregate` first")
    file_ids, file_names = factorize_sorted(row_reference.table["file"])
    order = _sort_unique_rows(row_reference, file_ids)
    tables = [
        _align_classes(
            system, _match_rows(system, row_reference, file_ids, file_names)[order], classes, class_reference
        )
        for system in systems
    ]
    return Members(
        sources=[system.name for system in systems],
        classes=classes,
        tables=tables,
        files=take_rows(row_reference.table["file"], order),
        fold=row_reference.fold[order],
        clip_index=row_reference.clip_index[order],
    )


def _infer_member_name(table: pa.Table, source: str) -> str:
    """Return the member to which all models in `table` belong, or else the stem of its path `source`."""
    names = set(map(get_member_name, list_unique_values(get_column_or_nulls(table, "model"))))
    return names.pop() if len(names) == 1 and names != {ENSEMBLE_NAME} else Path(source).stem


def _sort_unique_rows(system: System, file_ids: IntArray) -> IntArray:
    """Return the row order by file and fold. Raise `AsctoolError` if two rows have the same file and fold."""
    order = np.lexsort((system.fold, file_ids))
    if (is_duplicate := (np.diff(file_ids[order]) == 0) & (np.diff(system.fold[order]) == 0)).any():
        clips = system.describe_clips(order[1:][is_duplicate])
        raise AsctoolError(f"{system.name}: has duplicated rows for {clips}; aggregate it, or keep one row for each")
    return order


def _match_rows(system: System, reference: System, reference_file_ids: IntArray, file_names: Column) -> IntArray:
    """Return, for each row of `reference`, the row of `system` with the same clip and, if it has folds, fold."""
    if system.table["file"].equals(reference.table["file"]) and np.array_equal(system.fold, reference.fold):
        return np.arange(len(reference_file_ids))
    codes, files = factorize_column(system.table["file"])
    keys = match_names(files, file_names, system.name)[codes]
    if (keys < 0).any():
        raise AsctoolError(
            f"{system.name}: has {system.describe_clips(keys < 0)} that {reference.name} lacks; predict the same clips"
        )
    _sort_unique_rows(system, keys)
    expected_keys = reference_file_ids
    if system.has_folds:
        keys = keys + ((system.fold + 1) << 32)
        expected_keys = expected_keys + ((reference.fold + 1) << 32)
    rows = find_indices(pa.array(expected_keys), pa.array(keys))
    if (rows < 0).any() or len(keys) > len(expected_keys):
        clips = (
            reference.describe_clips(rows < 0)
            if (rows < 0).any()
            else system.describe_clips(~np.isin(keys, expected_keys))
        )
        raise AsctoolError(
            f"{system.name}: is missing {clips} of {reference.name}, or has other folds; predict the same clips"
        )
    return rows


def _align_classes(system: System, rows: IntArray, classes: list[str], reference: System) -> pa.Table:
    """Return the `rows` of `system`, with its labels and probability columns spelled as in `classes`."""
    table = take_rows(system.table, rows)
    if system.classes:
        table = align_class_columns(table, system.name, classes, reference.name)
    if "label" not in table.column_names:
        return table
    labels = pc.unique(table["label"]).drop_null()
    matched_labels = match_classes(labels.to_pylist(), classes)
    if unknown_labels := [label for label in matched_labels if label not in classes]:
        raise AsctoolError(
            f"{system.name}: has the label {unknown_labels[0]}, which is not a class of {reference.name}; "
            "use the same class names in both"
        )
    if matched_labels == labels.to_pylist():
        return table
    column = to_string_array(matched_labels).take(pc.index_in(table["label"], value_set=labels))
    return table.set_column(table.column_names.index("label"), "label", column)
