"""Per-window model outputs as NumPy record arrays. Tasks return them, and journals store their bytes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import NDArray

from asctool.errors import AsctoolError, require_version
from asctool.files.audio.metadata import FileMetadata
from asctool.files.tables.levels import NO_LEVEL
from asctool.files.tables.schema import Seen

ROWS_VERSION = 4
"""The version of the layout of `build_row_dtype`. Release 0.1.0 wrote version 1, and release 0.2.0 version 3."""
_FIELDS_SINCE_VERSION_4 = ("clipped", "channel")

WindowRows = NDArray[np.void]
RowDtype = np.dtype[np.void]


class Familiarity(IntEnum):
    """How a window compares with the model's training data."""

    UNKNOWN = 0
    """The window is silent, or the model has no `UncertaintyConfig`."""
    FAMILIAR = 1
    UNFAMILIAR = 2
    LOW_BANDWIDTH = 3
    """The audio's bandwidth is lower than the model requires."""


@cache
def build_row_dtype(class_count: int, max_level_count: int, tag_count: int = 0, tag_column_count: int = 0) -> RowDtype:
    """Return the record dtype of a window row. Journals store this layout, so a change needs a new `ROWS_VERSION`.

    `model` is an index into the model set, and `variant` into the model's variants. `fingerprint` is 0 if unknown.
    The probabilities and levels of a silent row are NaN. `clipped` is NaN if unknown, and `channel` is 0 for a mix.
    With a tagger, `tag_bits` is the packed mask of the present tags, and `tag_scores` has the scores that get a column.
    """
    tag_fields = [("tag_scores", "<f8", (tag_column_count,)), ("tag_bits", "u1", (math.ceil(tag_count / 8),))]
    return np.dtype(
        [
            ("start_s", "<f8"),
            ("end_s", "<f8"),
            ("model", "<i4"),
            ("variant", "<i2"),
            ("seen", "i1"),
            ("familiarity", "i1"),
            ("level_db", "<f8"),
            ("fingerprint", "<i8"),
            ("probabilities", "<f8", (class_count,)),
            ("laeq_db", "<f8"),
            ("la_levels", "<i2", (max_level_count,)),
            ("channel", "i1"),
            ("clipped", "<f8"),
            *(tag_fields if tag_count else []),
        ],
        align=True,
    )


def concatenate_rows(arrays: Iterable[WindowRows], dtype: RowDtype) -> WindowRows:
    """Concatenate `arrays` as bytes. `np.concatenate` is slower, because it compares record dtypes field by field."""
    return np.frombuffer(b"".join(array.tobytes() for array in arrays), dtype)


def allocate_rows(shape: int | tuple[int, ...], dtype: RowDtype) -> WindowRows:
    """Allocate rows with the values of a silent window: NaN probabilities and no sound levels."""
    rows = np.zeros(shape, dtype)
    rows["level_db"] = rows["laeq_db"] = rows["probabilities"] = rows["clipped"] = np.nan
    rows["la_levels"] = NO_LEVEL
    return rows


def deserialize_rows(payload: bytes, version: int, dtype: RowDtype) -> WindowRows:
    """Deserialize a journal `payload` of any released `version` to rows of `dtype`."""
    require_version("the output's journal", version, ROWS_VERSION)
    if version == ROWS_VERSION:
        return np.frombuffer(payload, dtype)
    if version == 3:
        names = [name for name in dtype.names or () if name not in _FIELDS_SINCE_VERSION_4]
        version3_rows = np.frombuffer(payload, np.dtype([(name, dtype[name]) for name in names], align=True))
        rows = allocate_rows(len(version3_rows), dtype)
        rows[names] = version3_rows
        return rows
    if version != 1:
        raise AsctoolError(f"the output's journal: row version {version} is not supported; replace it with --force")
    float_fields = [(name, "<f8") for name in ("start_s", "end_s", "model", "variant", "level_db", "seen")]
    version1_rows = np.frombuffer(payload, [*float_fields, ("probabilities", dtype["probabilities"])])
    rows = allocate_rows(len(version1_rows), dtype)
    for name in "start_s", "end_s", "model", "variant", "level_db", "probabilities":
        rows[name] = version1_rows[name]
    rows["seen"] = np.select(
        [version1_rows["seen"] == 1, version1_rows["seen"] == 0], [Seen.YES, Seen.NO], Seen.UNKNOWN
    )
    return rows


@dataclass(frozen=True)
class FileRows:
    """Consecutive window rows of one file."""

    name: str
    metadata: FileMetadata
    rows: WindowRows
    is_last: bool = True
    """Whether no further rows of this file follow."""
    input_name: str | None = None
    """The file's name in its store, which may differ from `name`."""

    def format_start_times(self) -> list[str | None]:
        """Return the clock time at which each window starts, or None for each if the file has no start time."""
        if self.metadata.start_time is None:
            return [None] * len(self.rows)
        file_start = datetime.fromisoformat(self.metadata.start_time)
        times = (file_start + timedelta(seconds=round(start_s, 3)) for start_s in self.rows["start_s"].tolist())
        return [time.isoformat(timespec="milliseconds") for time in times]
