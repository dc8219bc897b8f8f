"""Finds files that are copies of each other: the same audio with the same start time, under different names."""

import posixpath
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import (
    Column,
    factorize_column,
    find_indices,
    get_column_or_nulls,
    to_bool_array,
    to_float_array,
    to_nullable_array,
    to_string_array,
)
from asctool.postprocessing.aggregate.row_clocks import ClockReader
from asctool.postprocessing.aggregate.sites import get_recorder_key
from asctool.postprocessing.groups import group_rows

_SIGNATURE_DECIMALS = 9


@dataclass(frozen=True)
class _Candidate:
    """A file that has the same audio ID or level signature as another file, or that is silent."""

    name: str
    audio_id: str | None
    channel: float | None
    signature: float | None
    is_silent: bool

    def has_same_audio(self, other: _Candidate) -> bool:
        if self.audio_id and other.audio_id:
            return (self.audio_id, self.channel) == (other.audio_id, other.channel)
        return (self.is_silent and other.is_silent) or (
            self.signature is not None and self.signature == other.signature
        )


def find_copies(summary: pa.Table, clock_reader: ClockReader) -> dict[str, str]:
    """Return the name of the original of each file that is a copy. `summary` is a result of `summarize_files`.

    Files without an `audio_id` are compared by their level signature: the full-precision level of the loudest row.
    Different recorders write identical silent files, so these are copies only within one `site` or recorder.
    """
    signatures = to_float_array(summary["max_level_db"]).round(_SIGNATURE_DECIMALS)
    signatures[signatures == signatures.round(4)] = np.nan  # rounded levels can be equal by coincidence
    is_silent = to_bool_array(summary["is_silent"])
    audio_ids = get_column_or_nulls(summary, "audio_id")
    is_candidate = is_silent | _find_repeated_values(audio_ids) | _find_repeated_values(to_nullable_array(signatures))
    indices = np.flatnonzero(is_candidate)
    files = summary.take(indices)

    simultaneous_files = defaultdict(list)
    for index, name, site, channel, clock in zip(
        indices.tolist(),
        *(get_column_or_nulls(files, name).to_pylist() for name in ("file", "site", "channel")),
        clock_reader.read_clocks(files),
    ):
        if clock:
            recorder = (site or get_recorder_key(name, clock, clock_reader.time_pattern)) if is_silent[index] else None
            signature = None if np.isnan(signatures[index]) else float(signatures[index])
            candidate = _Candidate(name, audio_ids[index].as_py(), channel, signature, bool(is_silent[index]))
            simultaneous_files[round(clock.start_timestamp, 3), recorder].append(candidate)

    directory_sizes = Counter(map(posixpath.dirname, summary["file"].to_pylist() if len(files) else ()))
    originals: dict[str, str] = {}
    for candidates in simultaneous_files.values():
        # The largest directory has the originals, so that a stray copy does not take a file out of its site.
        candidates.sort(key=lambda file: (-directory_sizes[posixpath.dirname(file.name)], not file.audio_id, file.name))
        for index, file in enumerate(candidates):
            if original := next(filter(file.has_same_audio, candidates[:index]), None):
                originals[file.name] = originals.get(original.name, original.name)
    return originals


def _find_repeated_values(column: Column) -> BoolArray:
    """Return the mask of the non-null values that occur more than once in `column`."""
    codes = factorize_column(column)[0]
    return np.asarray((np.bincount(codes)[codes] > 1) & column.is_valid().to_numpy(zero_copy_only=False))


def rename_copies(rows: pa.Table, originals: dict[str, str]) -> tuple[pa.Table, IntArray]:
    """Rename each copy in `rows` to its original. Also return an order of the rows with the originals first."""
    copy_index = find_indices(rows["file"], to_string_array(list(originals)))
    original_names = to_string_array(list(originals.values())).take(pa.array(copy_index, mask=copy_index < 0))
    rows = rows.set_column(rows.column_names.index("file"), "file", pc.coalesce(original_names, rows["file"]))
    return rows, np.argsort(copy_index, kind="stable")


def merge_copies(rows: pa.Table, originals: dict[str, str]) -> tuple[pa.Table, IntArray]:
    """Rename each copy in `rows` to its original. Also return the indices of the rows that repeat no other's time.

    `rows` must have one row per window and model.
    """
    rows, order = rename_copies(rows, originals)
    first_rows = group_rows(rows.take(order), ("file", "fold", "model", "start_s"))[1]
    return rows, np.sort(order[first_rows])
