"""Reading of one label file into standard columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, to_bool_array, to_float_array, to_string_array
from asctool.datasets.labels.class_names import validate_single_labels
from asctool.datasets.labels.column_mapping import IGNORE, ColumnMapping
from asctool.datasets.labels.column_roles import ABSENT_VALUES, HeaderKind, assign_roles, describe_columns
from asctool.datasets.labels.folds import validate_split_values
from asctool.datasets.labels.label_studio import flatten_export, is_label_studio_export
from asctool.datasets.labels.times import read_times
from asctool.errors import AsctoolError, UsageError, format_count, logger
from asctool.files.audio.audio_id import AUDIO_ID_PATTERN
from asctool.files.tables.cells import clean_text_cells
from asctool.files.tables.layout import LABEL_COLUMNS, find_column, normalize_column_name
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.row_errors import (
    ORIGIN_COLUMN,
    ROW_NUMBER_COLUMN,
    build_origin_column,
    describe_rows,
    reject_rows,
)

AUDIO_ID_COLUMN = "#audio_id"
"""The values of the column `audio_id` that asctool wrote. Other programs use that header for their own IDs."""
_TEXT_ROLES = ("file", "label", "fold", "recording")
_STANDARD_COLUMNS = (*_TEXT_ROLES, "start_s", "end_s")
_TAU_COLUMN_ALIASES = {"source_label": "device", "identifier": "location"}
_PRESENT_VALUES = ("present", "true", "yes", "y", "1", "1.0")
_NOT_PRESENT_VALUES = (*ABSENT_VALUES, "false", "no", "n", "0", "0.0")
_TRACK_SUFFIX = re.compile(r"(\.Table\.\d+)?(\.selections)?\.\w+$", re.IGNORECASE)


@dataclass(frozen=True)
class LabelTable:
    """The rows of one or more label files."""

    rows: pa.Table
    """`file`, the other columns of the label file, `ROW_NUMBER_COLUMN` and `ORIGIN_COLUMN`.

    Recognized columns have the names `label`, `fold`, `recording`, `start_s`, `end_s` and `AUDIO_ID_COLUMN`.
    """
    recording_source: str = ""
    """A description of the column from which `recording` was read, for messages."""
    is_track: bool = False
    """Whether the label file has no file column, and therefore labels the clip with the same name."""
    is_from_file: bool = True
    """False if the rows were derived from clip names, in which case messages omit row numbers."""


def get_track_stem(path: str) -> str:
    """Return `walk` for `walk.txt` and for `walk.Table.1.selections.txt`."""
    return _TRACK_SUFFIX.sub("", Path(path).name)


def set_column(table: pa.Table, name: str, column: Column) -> pa.Table:
    """Return `table` with the column `name` replaced or appended."""
    return pa.table(dict(zip(table.column_names, table.columns)) | {name: column})


class LabelTableReader:
    """Reads the label files of one command, and applies the values of `--columns` to the files that they fit."""

    def __init__(self, mappings: Sequence[ColumnMapping], has_several_paths: bool) -> None:
        """With `has_several_paths`, the positions in `mappings` apply only to tables without a recognized header."""
        self._mappings = mappings
        self._has_several_paths = has_several_paths
        self._applied_mappings: set[ColumnMapping] = set()
        self._first_table_description: str | None = None

    def read(self, path: str, needs_labels: bool = True) -> LabelTable:
        """Read and validate the label file at `path`. Without `needs_labels`, it can be a plain list of clips."""
        reader = RawTableReader(path, [name for mapping in self._mappings for name in mapping.names])
        table, header_kind = _read_cells(reader)
        nested_headers = [field.name for field in table.schema if pa.types.is_nested(field.type)]
        columns = {name: table[name] for name in table.column_names if name not in (ROW_NUMBER_COLUMN, *nested_headers)}
        mapped_roles = self._resolve_mappings(reader, columns)
        if (
            "label" not in mapped_roles.values()
            and not find_column(columns, LABEL_COLUMNS)
            and (header := find_column(nested_headers, LABEL_COLUMNS))
        ):
            raise AsctoolError(f"{reader.name}: the column {header} contains lists; use one class per row")
        try:
            is_audacity_track = reader.is_annotation and not reader.has_header
            roles = mapped_roles or (dict(zip(columns, ("start", "end", "label"))) if is_audacity_track else {})
            headers = assign_roles(reader.name, columns, header_kind, roles, needs_labels)
        except AsctoolError:
            if not self._has_several_paths:  # a misspelled header is then the more specific cause
                self.validate_mappings_applied()
            raise
        if header_kind is HeaderKind.MISSING:  # name the columns after their roles, for messages
            table = table.rename_columns({header: role for role, header in headers.items()})
            headers = {role: role for role in headers}
        table = table.append_column(ORIGIN_COLUMN, build_origin_column(reader.name, len(table)))
        if "present" in headers:
            table = _drop_absent_rows(table, headers["present"])
        if needs_labels:
            table = _drop_unlabeled_rows(table, headers["label"])
        ignored_headers = [header for header, role in mapped_roles.items() if role == IGNORE]
        rows = _build_rows(reader, table, headers, ignored_headers, get_track_stem(path))
        _validate_rows(rows, headers)
        if needs_labels:
            has_plural_header = normalize_column_name(headers["label"]) in ("labels", "tags", "classes", "annotations")
            validate_single_labels(rows, has_plural_header, reader.is_annotation)
        recording_source = f"the column {headers['recording']}" if "recording" in headers else ""
        return LabelTable(rows, recording_source, is_track="file" not in headers)

    def _resolve_mappings(self, reader: RawTableReader, columns: dict[str, Column]) -> dict[str, str]:
        """Return the roles by header from the mappings that fit `columns`. A later mapping overrides an earlier one."""
        allows_positions = not (self._has_several_paths and (reader.has_header or reader.is_annotation))
        headers = list(columns) if allows_positions or reader.has_header else []
        roles: dict[str, str] = {}
        for mapping in self._mappings:
            if (new_roles := mapping.resolve(headers, allows_positions)) is not None:
                self._applied_mappings.add(mapping)
                replaced_roles = set(new_roles.values()) - {IGNORE}
                roles = {header: role for header, role in roles.items() if role not in replaced_roles} | new_roles
        if self._mappings and self._first_table_description is None:
            self._first_table_description = f"{reader.name} has {describe_columns(columns)}"
        return roles

    def validate_mappings_applied(self) -> None:
        """Raise an error if a mapping fits none of the files that were read."""
        for mapping in self._mappings:
            if mapping not in self._applied_mappings:
                if self._first_table_description is None:
                    raise UsageError(f"--columns {mapping}: there is no label file; pass --labels FILE")
                raise AsctoolError(
                    f"--columns {mapping}: no label file has all these columns; {self._first_table_description}; "
                    "pass the headers of one file, or positions if its header is not recognized"
                )


def _read_cells(reader: RawTableReader) -> tuple[pa.Table, HeaderKind]:
    """Return the data rows of `reader` as text. Without a header, the columns are named by their 1-based positions."""
    table = reader.read()
    header_kind = HeaderKind.RECOGNIZED
    if not reader.has_header:
        header_kind = HeaderKind.UNRECOGNIZED if reader.unrecognized_header else HeaderKind.MISSING
        headers = reader.unrecognized_header or map(str, range(1, table.num_columns))
        table = table.rename_columns([*headers, ROW_NUMBER_COLUMN])
    elif is_label_studio_export(table.column_names):
        table = flatten_export(table, reader.name)
    table = _drop_non_data_rows(table, header_kind is not HeaderKind.MISSING)
    if not len(table):
        raise AsctoolError(f"{reader.name}: has no rows; add one row per clip, with its file and its label")
    return table, header_kind


def _drop_non_data_rows(table: pa.Table, has_header: bool) -> pa.Table:
    """Clean the text cells, and drop empty rows, repeated headers and Audacity's frequency range rows."""
    columns = {
        field.name: clean_text_cells(table[field.name])
        for field in table.schema
        if not pa.types.is_nested(field.type) and field.name != ROW_NUMBER_COLUMN
    }
    filled_counts = np.sum([to_bool_array(column.is_valid()) for column in columns.values()], axis=0)
    if has_header:
        header_counts = np.sum([to_bool_array(pc.equal(column, name)) for name, column in columns.items()], axis=0)
        is_data = filled_counts > header_counts
    else:
        is_data = (filled_counts > 0) & ~to_bool_array(pc.equal(columns["1"], "\\"))
    table = pa.table({name: columns.get(name, table[name]) for name in table.column_names})
    return table if is_data.all() else table.filter(is_data)


def _drop_absent_rows(table: pa.Table, header: str) -> pa.Table:
    """Drop the rows whose column `header` states that their class does not occur, with a message."""
    values = pc.utf8_lower(table[header])
    is_present = to_bool_array(pc.is_in(values, to_string_array(_PRESENT_VALUES)))
    is_absent = to_bool_array(pc.is_in(values, to_string_array(_NOT_PRESENT_VALUES)))
    mapping = ColumnMapping.from_headers([(IGNORE, header)], table.column_names)
    remedy = f"use PRESENT or NOT_PRESENT, or pass --columns {mapping}"
    reject_rows(table, ~(is_present | is_absent), f"{header} has an unknown value", remedy, table[header])
    if is_absent.any():
        row_count = format_count(int(is_absent.sum()), "row")
        logger.warning(f"{table[ORIGIN_COLUMN][0]}: ignored {row_count} whose class is marked as absent in {header}.")
    return table.filter(is_present)


def _drop_unlabeled_rows(table: pa.Table, header: str) -> pa.Table:
    """Drop the rows whose column `header` is empty, with a message."""
    if not (row_count := table[header].null_count):
        return table
    is_empty = to_bool_array(table[header].is_null())
    description = describe_rows(table, is_empty, "the label is empty")
    logger.warning(f"{description}; ignored {format_count(row_count, 'row')} as unlabelled.")
    return table.filter(~is_empty)


def _build_rows(
    reader: RawTableReader, table: pa.Table, headers: dict[str, str], ignored_headers: list[str], track_stem: str
) -> pa.Table:
    """Convert `table` to `LabelTable.rows`. `headers` has each role's column, and `track_stem` the default file."""
    columns = {"file": pa.repeat(track_stem, len(table))}
    columns |= {role: reader.parse_text(table[headers[role]], trim=False) for role in _TEXT_ROLES if role in headers}
    if "start" in headers:
        columns["start_s"], columns["end_s"] = read_times(reader, table, headers)
    metadata_headers = [
        field.name
        for field in table.schema
        if pa.types.is_string(field.type)
        and field.name != headers.get("file")
        and (reader.has_header or reader.unrecognized_header)
    ]
    for header in metadata_headers:
        for name in normalize_column_name(header), _TAU_COLUMN_ALIASES.get(normalize_column_name(header)):
            if name and name not in _STANDARD_COLUMNS:
                columns.setdefault(name, table[header])
    if (header := find_column(metadata_headers, ["audio_id"])) and header not in ignored_headers:
        audio_ids = pc.utf8_lower(table[header])
        columns[AUDIO_ID_COLUMN] = pc.if_else(pc.match_substring_regex(audio_ids, AUDIO_ID_PATTERN), audio_ids, None)
    rows = pa.table(columns | {name: table[name] for name in (ROW_NUMBER_COLUMN, ORIGIN_COLUMN)}).combine_chunks()
    return _drop_point_labels(rows) if "start" in headers else rows


def _drop_point_labels(table: pa.Table) -> pa.Table:
    """Drop the rows whose start equals their end, with a warning."""
    if (is_point := to_float_array(table["start_s"]) == to_float_array(table["end_s"])).any():
        logger.warning(f"{describe_rows(table, is_point, 'ignored a point label (zero duration)')}.")
    return table.filter(~is_point)


def _validate_rows(table: pa.Table, headers: dict[str, str]) -> None:
    reject_rows(table, to_bool_array(table["file"].is_null()), "the file name is empty", "fill it in or remove the row")
    if "fold" in headers:
        validate_split_values(table, headers["fold"])
    if "start" in headers:
        starts_s = to_float_array(table["start_s"])
        ends_s = to_float_array(table["end_s"])
        is_valid = (starts_s >= 0) & (starts_s < ends_s) & (ends_s < np.inf)
        reject_rows(table, ~is_valid, "the segment times are invalid", "use seconds with 0 <= start < end")


def read_label_table(path: str, needs_labels: bool = True) -> LabelTable:
    """Read a file to which `--columns` does not apply. See `LabelTableReader.read`."""
    return LabelTableReader((), has_several_paths=False).read(path, needs_labels)
