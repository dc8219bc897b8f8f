"""Conversion of a label table's time columns to seconds from the start of each file."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column, to_bool_array, to_float_array
from asctool.errors import AsctoolError
from asctool.files.tables.cells import clean_text_cells
from asctool.files.tables.layout import TIME_COLUMN, find_column, normalize_column_name
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.row_errors import reject_rows

RAVEN_START_COLUMN = "begin_time_s"
_TIMECODE_PATTERN = r"\d+(:\d\d){1,2}([.,]\d+)?"
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "milliseconds"), 0.001),
}
_RATE_DEPENDENT_UNITS = ("sample", "samples", "frame", "frames")


def contains_times(column: Column) -> bool:
    """Return whether at least half of the non-empty cells are numbers or timecodes.

    The threshold is low so that a column with a typo is still recognized, and the error can identify the row.
    """
    is_time = pc.match_substring_regex(clean_text_cells(column), rf"^(-?[\d.,]+([eE][-+]?\d+)?|{_TIMECODE_PATTERN})$")
    return bool(2 * to_bool_array(is_time).sum() >= len(is_time) - is_time.null_count)


def _get_unit(header: str) -> str:
    return (match["unit"] or "") if (match := TIME_COLUMN.fullmatch(normalize_column_name(header))) else ""


def _parse_seconds(reader: RawTableReader, table: pa.Table, header: str) -> FloatArray:
    """Convert the column `header` to seconds. Its cells are numbers in the header's unit, `m:ss` or `h:mm:ss`."""
    if (unit := _get_unit(header)) in _RATE_DEPENDENT_UNITS:
        raise AsctoolError(f"{reader.name}: {header} has the unit {unit}, whose rate is unknown; convert it to seconds")
    cells = clean_text_cells(table[header])
    is_timecode = to_bool_array(pc.match_substring_regex(cells, f"^{_TIMECODE_PATTERN}$"))
    if is_timecode.any():
        table = table.set_column(table.column_names.index(header), header, pc.if_else(is_timecode, None, cells))
    seconds = to_float_array(reader.parse_number_column(table, header)) * _SECONDS_PER_UNIT.get(unit, 1.0)
    for row, timecode in zip(np.flatnonzero(is_timecode), cells.filter(is_timecode).to_pylist()):
        components = reversed(timecode.replace(",", ".").split(":"))
        seconds[row] = sum(float(component) * 60**exponent for exponent, component in enumerate(components))
    return seconds


def read_times(reader: RawTableReader, table: pa.Table, headers: Mapping[str, str]) -> tuple[FloatArray, FloatArray]:
    """Return the start and the end of each row in seconds. `headers` has the column of each role."""
    starts_s = _parse_seconds(reader, table, headers["start"])
    if "end" in headers:
        ends_s = _parse_seconds(reader, table, headers["end"])
    else:
        ends_s = np.round(starts_s + _parse_seconds(reader, table, headers["duration"]), 9)
    if normalize_column_name(headers["start"]) != RAVEN_START_COLUMN:
        return starts_s, ends_s
    offsets_s = _read_raven_offsets(reader, table, starts_s, headers.get("file"))
    return offsets_s, np.round(offsets_s + ends_s - starts_s, 9)


def _read_raven_offsets(
    reader: RawTableReader, table: pa.Table, begin_times_s: FloatArray, file_header: str | None
) -> FloatArray:
    """Return each selection's start within its file. Raven's `Begin Time` is cumulative over all open files."""
    if file_header and (end_file_header := find_column(table.column_names, ["end_path", "end_file"])):
        begin_names, end_names = (
            clean_text_cells(pc.replace_substring_regex(table[header], r"^.*[/\\]", ""))
            for header in (file_header, end_file_header)
        )
        reject_rows(
            table,
            to_bool_array(pc.not_equal(begin_names, end_names)),
            "the selection extends into another file",
            "split it at the end of the first file",
            table[end_file_header],
            origin=reader.name,
        )
    offset_header = find_column(table.column_names, ["file_offset_s", "file_offset"])
    offsets_s = _parse_seconds(reader, table, offset_header) if offset_header else begin_times_s
    if file_header is None and (np.abs(offsets_s - begin_times_s) > 0.01).any():
        missing_column = "Begin File"
    elif (
        file_header
        and not offset_header
        and normalize_column_name(file_header).startswith("begin_")
        and len(pc.unique(table[file_header])) > 1
    ):
        missing_column = "File Offset"
    else:
        return offsets_s
    raise AsctoolError(
        f"{reader.name}: its times are cumulative over several files, and it has no column {missing_column}; "
        "add that measurement in Raven, and save the table again"
    )
