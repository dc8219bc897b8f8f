"""The distinct files of a table, with the properties from which their clocks, sites and copies are determined."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from asctool.arrays import BoolArray, FloatArray
from asctool.arrow_utils import (
    Column,
    decode_dictionary,
    factorize_sorted,
    get_column_or_nulls,
    to_bool_array,
    to_float_array,
    to_string_array,
)
from asctool.files.tables.columns import COLUMN_SPECS
from asctool.postprocessing.aggregate.copies import find_copies, rename_copies
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.sites import TimedFile, infer_sites
from asctool.postprocessing.groups import group_rows

_EARLIEST_ROW_COLUMNS = ("file", "site", "start_s", "start_time", "timezone", "audio_id", "channel")


def summarize_files(rows: pa.Table, silent_mask: BoolArray) -> pa.Table:
    """Return one row per file of `rows`, sorted by name.

    It has the `_EARLIEST_ROW_COLUMNS` of the file's earliest row, its last `end_s`, its `max_level_db` relative to full
    scale, its `row_count`, and whether it `is_silent`.
    """

    def read_numbers(name: str) -> FloatArray:
        return to_float_array(get_column_or_nulls(rows, name, pa.float64()))

    columns = {name: get_column_or_nulls(rows, name, COLUMN_SPECS[name].dtype) for name in _EARLIEST_ROW_COLUMNS} | {
        "end_s": read_numbers("end_s"),
        "max_level_db": read_numbers("level_db") - np.nan_to_num(read_numbers("calibration_db")),
        "row_count": np.ones(len(rows)),
        "is_silent": silent_mask,
    }
    return merge_summaries(pa.table(columns))


def merge_summaries(rows: pa.Table) -> pa.Table:
    """Merge the `rows` of each file, which are concatenated results of `summarize_files`."""
    groups = group_rows(rows, ["file"])[0]
    start_s = np.nan_to_num(to_float_array(rows["start_s"]), nan=np.inf)
    candidates = np.flatnonzero(start_s == groups.reduce_min(start_s)[groups.ids])
    lacks_id = to_bool_array(decode_dictionary(rows["audio_id"].take(candidates)).is_null())
    candidates = candidates[np.argsort(lacks_id, kind="stable")]
    earliest_rows = candidates[np.unique(groups.ids[candidates], return_index=True)[1]]
    columns = {
        name: rows[name].take(earliest_rows).cast(COLUMN_SPECS[name].dtype) for name in _EARLIEST_ROW_COLUMNS
    } | {
        "end_s": groups.reduce_max(to_float_array(rows["end_s"])),
        "max_level_db": groups.reduce_max(to_float_array(rows["max_level_db"])),
        "row_count": groups.sum(to_float_array(rows["row_count"])),
        "is_silent": groups.reduce(np.logical_and, np.True_, to_bool_array(rows["is_silent"])),
    }
    return pa.table(columns).take(np.argsort(factorize_sorted(columns["file"])[0]))


@dataclass(frozen=True)
class TableFiles:
    """The files of a table, sorted by name."""

    summary: pa.Table
    """A result of `summarize_files`."""
    options: AggregationOptions

    @property
    def names(self) -> Column:
        return self.summary["file"]

    @cached_property
    def timed_files(self) -> list[TimedFile]:
        """Each file's clock and time range. An unknown start or end is 0."""
        clocks = self.options.clock_reader.read_clocks(self.summary)
        starts_s, ends_s = (np.nan_to_num(to_float_array(self.summary[name])).tolist() for name in ("start_s", "end_s"))
        return list(map(TimedFile, self.names.to_pylist(), clocks, starts_s, ends_s))

    @cached_property
    def sites(self) -> Column:
        """Each file's explicit site, or else the site that is inferred from its directory and name."""
        files = list(zip(self.timed_files, self.options.get_explicit_sites(self.summary).to_pylist()))
        inferred_sites = infer_sites([file for file, site in files if site is None], self.options.time_pattern)
        return to_string_array([site or inferred_sites[file.name] for file, site in files])

    def find_originals(self) -> dict[str, str]:
        """Return the name of the original of each file that is a copy."""
        site_index = self.summary.column_names.index("site")
        summary = self.summary.set_column(site_index, "site", self.options.get_explicit_sites(self.summary))
        return dict(sorted(find_copies(summary, self.options.clock_reader).items()))

    def merge_copies(self, originals: dict[str, str]) -> TableFiles:
        """Return the files that remain if the rows of each copy in `originals` count for its original."""
        summary, order = rename_copies(self.summary, originals)
        return TableFiles(merge_summaries(summary.take(order)), self.options)
