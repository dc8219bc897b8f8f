"""Conversion of Label Studio's CSV and JSON exports to a plain label table."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from asctool.arrow_utils import to_string_array
from asctool.errors import AsctoolError
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN

_UPLOAD_PREFIX = re.compile(r"^(?:https?://[^/]+)?/(?:data/)?upload/\d+/[0-9a-f]{8}-")
_LOCAL_FILE_PREFIX = re.compile(r"^(?:https?://[^/]+)?/data/local-files/\?d=")
_BOOKKEEPING_COLUMNS = ("id", "annotation_id", "lead_time")

Row = dict[str, Any]


def is_label_studio_export(headers: list[str]) -> bool:
    """Return whether `headers` are those of a flat export (CSV or JSON-MIN) or of a full JSON export."""
    return {"annotation_id", "annotator", "lead_time"} <= set(headers) or {"annotations", "data"} <= set(headers)


def flatten_export(table: pa.Table, origin: str) -> pa.Table:
    """Return one row per region or whole-clip annotation of `table`, with the clips' original names."""
    rows = table.to_pylist()
    try:
        if "annotation_id" not in table.column_names:
            rows = [row for task in rows for row in _list_annotations(task)]
        rows = [region_row for row in rows for region_row in _list_regions(row)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise AsctoolError(f"{origin}: is not a valid Label Studio export ({error!r}); export it again") from None
    headers = dict.fromkeys(header for row in rows for header in row if header not in _BOOKKEEPING_COLUMNS)
    columns = {header: to_string_array([_format_cell(row.get(header)) for row in rows]) for header in headers}
    return pa.table(columns | {ROW_NUMBER_COLUMN: [row[ROW_NUMBER_COLUMN] for row in rows]})


def _parse_cell(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) else cell


def _list_annotations(task: Row) -> Iterator[Row]:
    """Yield each annotation of a task in a full export as a row of a flat export, or one row without a label."""
    annotations = [item for item in _parse_cell(task["annotations"]) or () if not item.get("was_cancelled")]
    for annotation in annotations or [{"result": []}]:
        values: dict[str, list[Any]] = {}
        for result in annotation["result"]:
            if "from_name" in result:  # relations between regions have no name
                value = result["value"]
                values.setdefault(result["from_name"], []).extend(value.get("choices", [value]))
        cells = {name: _join_values(items) for name, items in values.items()}
        yield _parse_cell(task["data"]) | cells | {ROW_NUMBER_COLUMN: task[ROW_NUMBER_COLUMN]}


def _join_values(values: list[Any]) -> str | None:
    """Return a sole class name as it is, and anything else as a JSON list."""
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(values) if values else None


def _list_regions(row: Row) -> Iterator[Row]:
    """Yield a copy of `row` for each labelled region in its cells, or `row` itself if it has none."""
    lists = {
        header: json.loads(cell) for header, cell in row.items() if isinstance(cell, str) and cell.startswith("[{")
    }
    regions = [(header, item) for header, items in lists.items() for item in items if {"start", "labels"} <= set(item)]
    metadata = {header: cell for header, cell in row.items() if header not in dict(regions)}
    for header, region in regions:
        yield metadata | {"start": region["start"], "end": region["end"], header: _join_values(region["labels"])}
    if not regions:
        yield row


def _format_cell(cell: Any) -> str | None:
    """Convert `cell` to text, and remove the prefix that Label Studio adds to a file's name."""
    if cell is None:
        return None
    text = str(cell)
    return unquote(_LOCAL_FILE_PREFIX.sub("", text)) if _LOCAL_FILE_PREFIX.match(text) else _UPLOAD_PREFIX.sub("", text)
