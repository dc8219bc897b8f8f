"""Divides a table of windows into groups of whole files, each of which is small enough to be processed in memory.

The rows of a file can be anywhere in the table. The table is therefore read once into a temporary file, with each batch
sorted by file name. A group has consecutive names, so its rows are a range of each batch that contains any.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from asctool.arrays import IntArray
from asctool.arrow_utils import (
    Column,
    decode_dictionary,
    factorize_sorted,
    find_indices,
    take_rows,
    to_bool_array,
    to_float_array,
)
from asctool.execution.table_scan import concatenate_tables
from asctool.files.tables.levels import parse_level_lists, translate_level_errors
from asctool.files.tables.reader import build_empty_table_error
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN
from asctool.files.tables.schema import PROBABILITY_PREFIX, get_classes, get_probabilities, is_silent
from asctool.files.tables.spill import SpilledTable, SpillFile
from asctool.postprocessing.aggregate.copies import rename_copies
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.table_files import TableFiles, merge_summaries, summarize_files
from asctool.postprocessing.aggregate.window_tables import WindowTable, group_variants, list_model_variants
from asctool.postprocessing.groups import group_rows

_GROUP_ROW_COUNT = 1 << 15
"""A group ends with the file in which the table's row count reaches a multiple of this."""


@dataclass(frozen=True)
class _SortedBatch:
    """A batch of the table, sorted by file name."""

    table: SpilledTable
    first_file: str
    last_file: str

    def read_files(self, name_ranges: list[tuple[str, str]], is_selected: Callable[[str], bool]) -> pa.Table:
        """Copy the rows whose file is within one of the inclusive `name_ranges`, with the selected columns."""
        table = self.table.read()
        files = table["file"]
        row_ranges = [
            np.arange(bisect_left(files, first, key=str), bisect_right(files, last, key=str))
            for first, last in name_ranges
        ]
        table = table.select(list(filter(is_selected, table.column_names))).take(np.concatenate(row_ranges))
        return pa.table(list(map(decode_dictionary, table.columns)), table.column_names)


class GroupedWindows:
    """A table that has been read once, and whose groups can be read repeatedly while `spill_file` is open."""

    def __init__(
        self, source: WindowTable, columns: Collection[str], options: AggregationOptions, spill_file: SpillFile
    ) -> None:
        """Read the probabilities and the `columns` of `source`."""
        self.source = source
        self.batches: list[_SortedBatch] = []
        summaries: list[pa.Table] = []
        model_variants = []
        for batch, summary, variants in source.scan(partial(_spill_batch, source.name, spill_file), columns):
            self.batches.append(batch)
            model_variants += variants
            summaries.append(summary)
            # If the rows are shuffled, every batch has most of the files.
            if sum(map(len, summaries)) > 2 * len(summaries[0]) + _GROUP_ROW_COUNT:
                summaries = [merge_summaries(pa.concat_tables(summaries))]
        if not summaries:
            raise build_empty_table_error(source.name)
        self.variants_by_model = group_variants(model_variants)
        all_files = TableFiles(merge_summaries(pa.concat_tables(summaries)), options)
        self.originals = all_files.find_originals()
        """The name of the original of each file that is a copy. A copy is in the group of its original."""
        self.files = all_files.merge_copies(self.originals)
        self._all_files = all_files

    def iter_groups(self) -> Iterator[FileGroup]:
        """Yield the groups, in the order of `files`."""
        row_counts = to_float_array(self.files.summary["row_count"])
        group_ids = np.unique((np.cumsum(row_counts) - row_counts) // _GROUP_ROW_COUNT, return_inverse=True)[1]
        file_offsets = np.searchsorted(group_ids, np.arange(group_ids[-1] + 2)).tolist()
        original_names = rename_copies(self._all_files.summary, self.originals)[0]["file"]
        all_group_ids = group_ids[find_indices(original_names, self.files.names)]
        members = np.split(np.argsort(all_group_ids, kind="stable"), np.cumsum(np.bincount(all_group_ids)))
        for start, stop, indices in zip(file_offsets, file_offsets[1:], members):
            names = self._all_files.names.take(indices).to_pylist()
            runs = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) > 1) + 1)
            name_ranges = [(names[run[0]], names[run[-1]]) for run in runs]
            originals = {name: self.originals[name] for name in names if name in self.originals}
            yield FileGroup(self, range(start, stop), name_ranges, originals)


def _spill_batch(
    table_name: str, spill_file: SpillFile, batch: pa.Table
) -> tuple[_SortedBatch, pa.Table, list[tuple[str | None, str | None]]]:
    """Write `batch` to `spill_file`. Also return its `summarize_files` and `list_model_variants`."""
    if "la_levels" in batch.column_names:  # the text is three times as large
        with translate_level_errors(table_name, "la_levels"):
            levels = parse_level_lists(batch["la_levels"])
        batch = batch.set_column(batch.column_names.index("la_levels"), "la_levels", levels)
    classes = get_classes(batch)
    silent_mask = (
        is_silent(get_probabilities(batch, classes[:1]))
        if classes
        else to_bool_array(decode_dictionary(batch["label"]).is_null())
    )
    summary = summarize_files(batch, silent_mask)
    groups, first_rows = group_rows(batch, ["file"])
    file_ranks = factorize_sorted(batch["file"].take(first_rows))[0][groups.ids]
    table = spill_file.append(take_rows(batch, np.argsort(file_ranks, kind="stable")))
    return _SortedBatch(table, str(summary["file"][0]), str(summary["file"][-1])), summary, list_model_variants(batch)


class FileGroup(WindowTable):
    """All rows of some files of a table, and of their copies. Its other attributes describe the whole table."""

    def __init__(
        self,
        windows: GroupedWindows,
        file_indices: range,
        name_ranges: list[tuple[str, str]],
        originals: dict[str, str],
    ) -> None:
        """`file_indices` refers to `windows.files`. The sorted, inclusive `name_ranges` also contain the copies."""
        self.name = windows.source.name
        self.classes = windows.source.classes
        self.column_names = windows.source.column_names
        self.variants_by_model = windows.variants_by_model
        self.originals = originals
        self._windows = windows
        self._file_indices = file_indices
        self._name_ranges = name_ranges

    def find_file_indices(self, names: Column) -> IntArray:
        """Return the index into `GroupedWindows.files` of each of `names`, which must be originals in this group."""
        start = self._file_indices.start
        return start + find_indices(names, self._windows.files.names[start : self._file_indices.stop])

    def scan[Result](self, function: Callable[[pa.Table], Result], columns: Collection[str]) -> Iterator[Result]:
        """Yield `function(batch)` for each run of rows from tables that have the same columns."""
        names = {*columns, ROW_NUMBER_COLUMN, "label"}
        return map(function, self._iter_tables(lambda name: name in names or name.startswith(PROBABILITY_PREFIX)))

    def read_all(self) -> pa.Table:
        """Read all rows and columns."""
        return self.read_columns(lambda _: True)

    def read_columns(self, is_selected: Callable[[str], bool]) -> pa.Table:
        """Read all rows, with the columns whose name `is_selected`."""
        return concatenate_tables(self._iter_tables(is_selected), self.name)

    def _iter_tables(self, is_selected: Callable[[str], bool]) -> Iterator[pa.Table]:
        for _, tables in groupby(self._iter_batches(is_selected), lambda table: table.schema):
            yield pa.concat_tables(tables).combine_chunks()

    def _iter_batches(self, is_selected: Callable[[str], bool]) -> Iterator[pa.Table]:
        first_names, last_names = zip(*self._name_ranges)
        for batch in self._windows.batches:
            start = bisect_left(last_names, batch.first_file)
            name_ranges = self._name_ranges[start : bisect_right(first_names, batch.last_file)]
            if name_ranges and len(table := batch.read_files(name_ranges, is_selected)):
                yield table
