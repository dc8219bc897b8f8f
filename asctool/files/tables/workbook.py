"""Conversion of a spreadsheet workbook to tab-separated text, which the text table reader then parses."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from asctool.errors import AsctoolError, format_truncated_list, logger
from asctool.files.tables.layout import detect_layout

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")
WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf")
_MAX_CELL_COUNT = 30_000_000
_MAX_UNCOMPRESSED_BYTES = 1 << 30
_LAST_CELL = re.compile(rb'dimension ref="(?:\w+:)?(?P<column>[A-Z]{1,3})(?P<row>\d+)"')
_FILLED_CELL = re.compile(rb'\sr="(?P<column>[A-Z]{1,3})(?P<row>\d+)"[^<>]*>\s*<(?:\w+:)?(?:v|is|f)\b')


def read_workbook_as_text(path: str, origin: str, header_hints: Collection[str], quiet: bool) -> str:
    """Return a visible sheet as tab-separated text with one line per row.

    If several sheets contain data, exactly one must have a recognized header. `origin` is the file name for messages,
    and `header_hints` are passed to `detect_layout`. Unless `quiet` is set, a message names the selected sheet.
    """
    import python_calamine as calamine

    _validate_archive(path, origin)
    has_merged_cells = not origin.lower().endswith(".ods")  # calamine does not report merged cells for ODS
    try:
        with open(path, "rb") as file, calamine.load_workbook(file) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name, load_merged_cells=has_merged_cells)
                for sheet in workbook.sheets_metadata
                if sheet.typ == calamine.SheetTypeEnum.WorkSheet and sheet.visible == calamine.SheetVisibleEnum.Visible
            ]
            texts = {sheet.name: _format_sheet(sheet, has_merged_cells) for sheet in sheets}
    except calamine.CalamineError as error:
        raise AsctoolError(f"{origin}: cannot be read as a workbook ({error}); save it again as .xlsx or CSV") from None
    texts = {name: text for name, text in texts.items() if text.strip('"\t\n ')}
    if len(texts) < 2:
        return next(iter(texts.values()), "")
    table_names = [name for name, text in texts.items() if detect_layout(text, "\t", header_hints).has_header]
    if len(table_names) != 1:
        raise AsctoolError(
            f"{origin}: has several sheets ({format_truncated_list(table_names or texts)}); "
            "save the sheet to be read as a separate file"
        )
    text = texts.pop(table_names[0])
    if not quiet:
        logger.info(f"{origin}: reading the sheet {table_names[0]} and ignoring {format_truncated_list(texts)}.")
    return text


def _validate_archive(path: str, origin: str) -> None:
    """Reject a ZIP archive that is not a workbook, or whose sheets could exhaust the memory."""
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:  # calamine reports corrupt files
        names = archive.namelist()
        if not any(name.startswith("xl/") or name == "content.xml" for name in names):
            raise AsctoolError(f"{origin}: is a ZIP archive; extract it, and pass the extracted files")
        xml_bytes = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if xml_bytes > _MAX_UNCOMPRESSED_BYTES:
            raise AsctoolError(f"{origin}: its uncompressed size exceeds the limit of 1 GiB; save it as CSV")
        for name in names:
            if name.startswith("xl/worksheets/"):
                _validate_sheet_size(archive, name, origin)


def _validate_sheet_size(archive: zipfile.ZipFile, name: str, origin: str) -> None:
    """Reject the sheet `name` if its values span too many cells, because it is loaded as a dense grid."""
    with archive.open(name) as member:
        last_cell = _LAST_CELL.search(member.read(2048))
    if not last_cell or int(last_cell["row"]) * _parse_column_letters(last_cell["column"]) <= _MAX_CELL_COUNT:
        return
    # The declared dimension includes formatted cells without a value, which are not loaded.
    row_count = column_count = 0
    for cell in _FILLED_CELL.finditer(archive.read(name)):
        row_count = max(row_count, int(cell["row"]))
        column_count = max(column_count, _parse_column_letters(cell["column"]))
        if row_count * column_count > _MAX_CELL_COUNT:
            raise AsctoolError(
                f"{origin}: extends to cell {(cell['column'] + cell['row']).decode()}, which exceeds the limit of "
                f"{_MAX_CELL_COUNT:,} cells; delete the cells outside the table, or save it as CSV"
            )


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based column number: 1 for A, and 27 for AA."""
    return sum((letter - ord("A") + 1) * int(26**exponent) for exponent, letter in enumerate(reversed(letters)))


def _format_sheet(sheet: Any, has_merged_cells: bool) -> str:
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        for row in rows[top + 1 : bottom + 1]:  # a vertically merged cell applies to each of its rows
            if left < len(row):
                row[left] = rows[top][left]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def _format_cell(value: Any) -> str:
    """Format `value` on one line: durations in seconds, times of day as `hh:mm:ss`, and errors by name, as `#N/A`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime):
        return value.isoformat()
    return " ".join(str(getattr(value, "value", value)).splitlines())
