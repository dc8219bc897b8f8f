"""Resolves the header of a prediction table: the standard column or the class that each of its columns contains."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, list_unique_values, to_bool_array
from asctool.errors import AsctoolError, format_truncated_list, require_version
from asctool.files.names import match_classes
from asctool.files.tables.cells import clean_text_cells, parse_numbers
from asctool.files.tables.columns import COLUMN_SPECS, Reducer, select_columns
from asctool.files.tables.layout import FILE_COLUMNS, LABEL_COLUMNS, TIME_COLUMN, find_column, normalize_column_name
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN
from asctool.files.tables.schema import PROBABILITY_PREFIX, SECONDS_PREFIX, TABLE_FORMAT
from asctool.files.tables.tags import TAG_PREFIX, TAGS_COLUMN

_ALIASES = {
    "file": FILE_COLUMNS,
    "label": ("prediction", "predicted", "predicted_label", "predicted_class", "pred", "y_pred", *LABEL_COLUMNS),
    "start_s": ("start_s", "start", "onset"),
    "end_s": ("end_s", "end", "offset"),
}
_HEADERLESS_LAYOUTS = {2: ("file", "label"), 4: ("file", "start_s", "end_s", "label")}
MAX_PROBABILITY = 1.001  # allows for rounding


class TableHeader:
    """The meaning of each header of a prediction table, including tables from other tools."""

    def __init__(self, raw_reader: RawTableReader, head: pa.Table) -> None:
        """`head` is the result of `raw_reader.read_head`."""
        self._raw_reader = raw_reader
        metadata = json.loads((head.schema.metadata or {}).get(b"asctool", "{}"))
        require_version(self._raw_reader.name, metadata.get("format", TABLE_FORMAT), TABLE_FORMAT)
        self.header_by_class = {
            header[2:].strip(): header
            for header in head.column_names
            if header[:2].lower() in (PROBABILITY_PREFIX, "p ")
        }
        headers = [
            name for name in head.column_names if name not in (ROW_NUMBER_COLUMN, *self.header_by_class.values())
        ]
        if self._raw_reader.has_header:
            self.header_by_column = self._match_headers(headers)
        else:
            headers = [header for header in headers if clean_text_cells(head[header]).null_count < len(head)]
            self.header_by_column = dict(zip(_HEADERLESS_LAYOUTS.get(len(headers), ()), headers))
        self.extra_headers = [
            header for header in headers if header not in self.header_by_column.values() and not header.startswith("#")
        ]
        self.constants = self._read_recorded_settings(metadata.get("settings") or {})
        if not self.has_column("level"):
            self._ignore_foreign_columns(head)
        self.file_offset_header = (
            find_column(headers, ("file_offset_s", "file_offset")) if self.has_column("end_s") else None
        )
        self.classes = self._resolve_classes(head)
        self.seconds_renames = self._find_seconds_renames()
        if not self.has_column("file") or not (self.has_column("label") or self.classes or self.has_matches):
            cause = f"its columns are {format_truncated_list(headers, 8)}"
            raise AsctoolError(
                f"{raw_reader.name}: {cause if raw_reader.has_header else 'it has no recognized header'}; "
                "a table needs `file`, and `label` or a `p_<class>` for each class"
            )

    @property
    def column_names(self) -> Collection[str]:
        """The standard names of the table's registered columns, without the per-class columns."""
        return [*self.header_by_column, *self.constants]

    @property
    def has_matches(self) -> bool:
        """Whether the table is an output of `search`, which has a `similarity` instead of labels or classes."""
        return self.has_column("similarity") and not (self.has_column("label") or self.classes)

    def has_column(self, name: str) -> bool:
        """Return whether `name` is in `column_names`."""
        return name in self.header_by_column or name in self.constants

    def _ignore_foreign_columns(self, head: pa.Table) -> None:
        """Ignore the columns to which another tool gives a different meaning, such as a `channel` that is `left`."""
        self.header_by_column = {
            name: header
            for name, header in self.header_by_column.items()
            if name != TAGS_COLUMN and not name.startswith(TAG_PREFIX)
        }
        for name in self.header_by_column.keys() & {"channel", "clipped"}:
            column = head[self.header_by_column[name]]
            if pa.types.is_boolean(column.type) or _read_number_range(column, self.header_by_column[name]) is None:
                del self.header_by_column[name]

    def _read_recorded_settings(self, settings: dict[str, Any]) -> dict[str, pa.Scalar]:
        """Return the value of each column that release 0.2.0 recorded only in the `settings` of a Parquet file."""
        return {
            name: pa.scalar(settings[name], COLUMN_SPECS[name].dtype)
            for name in ("calibration_db", "channel", "timezone")
            if settings.get(name) and name not in self.header_by_column
        }

    def _match_headers(self, headers: list[str]) -> dict[str, str]:
        """Return the header of each registered column among `headers`, by standard name."""
        matches = {
            name: header for name in COLUMN_SPECS if (header := find_column(headers, _ALIASES.get(name, [name])))
        }
        # The columns of a family (see `ColumnSpec.name`) have no aliases, and must be spelled exactly.
        matches |= {header: header for header in select_columns(headers, *Reducer) if header not in COLUMN_SPECS}
        if "start_s" not in matches or "end_s" not in matches:
            self._match_time_headers([header for header in headers if header not in matches.values()], matches)
        if "level" in matches and matches.get("label") == TAGS_COLUMN:  # other tools use that name for the label
            del matches["label"]
        if "leaked" not in matches:  # then `recording` was not written by asctool, and is an extra column
            matches.pop("recording", None)
        return matches

    def _match_time_headers(self, headers: list[str], matches: dict[str, str]) -> None:
        """Add other spellings of `start_s` and `end_s` to `matches`.

        Durations and other units are rejected: if they were ignored, each row would count as a whole clip.
        """
        times = {header: time for header in headers if (time := TIME_COLUMN.fullmatch(normalize_column_name(header)))}
        for header, time in times.items():
            if not time["duration"] and (time["unit"] or "").startswith("s") and not time["unit"].startswith("sample"):
                matches.setdefault("start_s" if time["start"] else "end_s", header)
        lacks_start = "start_s" not in matches and any(time["start"] and time["unit"] for time in times.values())
        lacks_end = (
            "start_s" in matches and "end_s" not in matches and any(not time["start"] for time in times.values())
        )
        if lacks_start or lacks_end:
            raise AsctoolError(
                f"{self._raw_reader.name}: the time columns ({format_truncated_list(times)}) are not supported; "
                "provide start_s and end_s, in seconds"
            )

    def _resolve_classes(self, head: pa.Table) -> list[str]:
        """Return the sorted classes, spelled like the labels in `head`, and update `header_by_class` to match."""
        labels = []
        if label_header := self.header_by_column.get("label"):
            cells = self._raw_reader.parse_text(head[label_header])
            labels = [label for label in list_unique_values(cells) if label != label_header]
        if not self.header_by_class and self._raw_reader.has_header:
            # In DCASE submissions, the probability columns have no prefix.
            candidates = [header for header in self.extra_headers if _contains_probabilities(head[header], header)]
            if len(candidates) > 1 and set(match_classes(labels, candidates)) <= set(candidates):
                self.header_by_class = {header: header for header in candidates}
                self.extra_headers = [header for header in self.extra_headers if header not in candidates]
        matched_classes = match_classes(list(self.header_by_class), labels)
        if len(set(matched_classes)) == len(self.header_by_class):
            self.header_by_class = dict(zip(matched_classes, self.header_by_class.values()))
        return sorted(self.header_by_class)

    def _find_seconds_renames(self) -> dict[str, str]:
        """Return the standard name of each of a survey's `seconds_<class>` headers that is spelled differently."""
        expected = [SECONDS_PREFIX + name for name in self.classes] if PeriodTable.matches(self.column_names) else []
        unmatched = [header for header in self.extra_headers if header not in expected]
        missing = (name for name in expected if name not in self.extra_headers)
        return {header: name for name in missing if (header := find_column(unmatched, [normalize_column_name(name)]))}


def _read_number_range(column: Column, header: str) -> tuple[float, float] | None:
    """Return the minimum and maximum of `column`, or None if a cell other than a repeated `header` is no number."""
    try:
        cells = column.filter(~to_bool_array(pc.equal(column.cast(pa.string()), header)))
        limits = pc.min_max(parse_numbers(cells)).as_py()
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None
    return (np.nan, np.nan) if limits["min"] is None else (limits["min"], limits["max"])


def _contains_probabilities(column: Column, header: str) -> bool:
    """Return whether all cells of `column`, except repetitions of `header`, are numbers from 0 to 1."""
    limits = _read_number_range(column, header)
    return limits is not None and 0 <= limits[0] <= limits[1] <= MAX_PROBABILITY
