"""Writer for `--format table`: chooses the columns of a prediction table that are informative and fit the terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import to_bool_array
from asctool.errors import format_truncated_list, logger
from asctool.files.tables.columns import ALWAYS_DISPLAYED, LIST_SEPARATOR, get_column_spec
from asctool.files.tables.periods import TOTAL_PREFIXES, PeriodTable
from asctool.files.tables.schema import (
    DROPPED_COLUMN,
    UNFAMILIAR_THRESHOLD,
    get_classes,
    is_dropped_most_probable,
)
from asctool.files.tables.tags import (
    FILE_DURATION_COLUMN,
    TAG_PREFIX,
    TAG_SECONDS_PREFIX,
    TAGS_COLUMN,
    find_top_tags,
    get_scored_tags,
)
from asctool.text_layout import format_row, measure_columns, measure_row, measure_width, truncate_to_width

_MIN_FILE_WIDTH = 24  # usually enough to distinguish truncated paths
_RESERVED_WIDTHS = {"start_s": 8, "end_s": 8, "status": len("uncertain: unfamiliar")}
"""Minimum column widths, so that the values of later batches fit."""
_MAX_DISPLAYED_SCORE_COUNT = 4
_TAGS_WIDTH = 20  # `tags` is the last column, so a longer list continues on the next line
OTHER_CLASS = "other"
"""In a table with tag scores but without the column `tags`, this label is followed by the top tag."""


def encode_terminal_table(batches: Iterable[pa.Table], terminal_width: int | None, file_width: int) -> Iterator[bytes]:
    """Yield the aligned lines of each batch. The first batch determines the columns and their widths.

    `terminal_width` is None if the output is not a terminal. `file_width` is the width of the longest file name.
    """
    widths: dict[str, int] = {}
    for batch in filter(len, batches):
        names = list(widths) or [name for name in batch.column_names if _should_display(batch, name)]
        rows = _format_cells(batch, names)
        if not widths:
            rows.insert(0, {name: _format_cell(name) for name in names})
            widths = _choose_widths(batch, rows, file_width)
            if terminal_width:
                _fit_widths(widths, terminal_width, _list_droppable_columns(batch, names))
        yield "".join(_format_line(row, widths, bool(terminal_width)) for row in rows).encode()


def _format_line(row: dict[str, str], widths: dict[str, int], truncate_paths: bool) -> str:
    cells = (
        truncate_to_width(row[name], width) if truncate_paths and name in ("file", "site") else row[name]
        for name, width in widths.items()
    )
    return format_row(cells, widths.values()).rstrip() + "\n"


def _should_display(batch: pa.Table, name: str) -> bool:
    """Return whether the column `name` is displayable and informative in `batch`."""
    if get_column_spec(name).display_priority is None:
        return False
    if name in ("start_time", "end_time"):
        return bool(batch[name].null_count < len(batch))
    if name == TAGS_COLUMN or name.startswith(TAG_PREFIX):
        return name in _list_displayed_tag_columns(batch.column_names)
    if name.startswith(TOTAL_PREFIXES):  # a survey is one batch, so a column of zeros stays zero
        return bool(pc.any(pc.not_equal(batch[name].cast(pa.string()), "0")).as_py())
    if name == "status":  # always `ok` in a tag timeline
        return FILE_DURATION_COLUMN not in batch.column_names
    if name == "site":
        return not batch[name].equals(batch["file"])
    if name == "seen" and to_bool_array(batch[name]).any():
        return True
    return name not in ("model", "variant", "seen") or len(pc.unique(batch[name])) > 1


def _list_displayed_tag_columns(column_names: list[str]) -> list[str]:
    """Return `tags`, and the score columns if they are few. Tag timelines and tag totals make both redundant."""
    has_totals = any(name.startswith(TAG_SECONDS_PREFIX) for name in column_names)
    if TAGS_COLUMN not in column_names or FILE_DURATION_COLUMN in column_names or has_totals:
        return []
    score_columns = [name for name in column_names if name.startswith(TAG_PREFIX)]
    return [TAGS_COLUMN, *score_columns] if len(score_columns) <= _MAX_DISPLAYED_SCORE_COUNT else [TAGS_COLUMN]


def _choose_widths(batch: pa.Table, rows: list[dict[str, str]], file_width: int) -> dict[str, int]:
    """Return the width of each column of `rows`, with space reserved for later batches. A survey has only one batch."""
    widths = dict(zip(rows[0], measure_columns(row.values() for row in rows)))
    if TAGS_COLUMN in widths:
        widths[TAGS_COLUMN] = _TAGS_WIDTH
    if PeriodTable.matches(batch.column_names):
        return widths
    tags = get_scored_tags(batch.column_names)
    labels = [f"{name}?" for name in get_classes(batch)] or tags
    if _should_append_top_tag(batch):
        labels += [f"{OTHER_CLASS}: {tag}" for tag in tags]
    label_width = max((measure_width(_format_cell(label)) for label in labels), default=0)
    reserved = {name: label_width for name in widths if name.startswith("label")} | {"file": file_width}
    return {name: max(width, (_RESERVED_WIDTHS | reserved).get(name, 0)) for name, width in widths.items()}


def _list_droppable_columns(batch: pa.Table, names: list[str]) -> list[str]:
    """Return the `names` that may be dropped, lowest priority first. Clips and rows with a clock need no `start_s`."""
    priorities = {name: get_column_spec(name).display_priority or 0 for name in names}
    if "start_time" in names or ("level" in batch.column_names and batch["level"][:1].to_pylist() == ["clip"]):
        priorities["start_s"] = -1
    return sorted((name for name in names if priorities[name] < ALWAYS_DISPLAYED), key=priorities.__getitem__)


def _fit_widths(widths: dict[str, int], terminal_width: int, droppable_columns: list[str]) -> None:
    """Reduce `widths` in place: narrow `file` to `_MIN_FILE_WIDTH`, drop columns, then give `file` any spare width."""
    full_file_width = widths["file"]
    widths["file"] = min(full_file_width, _MIN_FILE_WIDTH)
    for name in droppable_columns:
        if measure_row(widths.values()) > terminal_width:
            del widths[name]
    spare_width = terminal_width - measure_row(widths.values())
    widths["file"] = max(len("file"), min(full_file_width, widths["file"] + spare_width))
    if dropped_columns := [name for name in reversed(droppable_columns) if name not in widths]:
        logger.info(
            f"The terminal is too narrow for {format_truncated_list(dropped_columns)}; use --format tsv for all."
        )


def _format_cells(batch: pa.Table, names: list[str]) -> list[dict[str, str]]:
    """Format the columns `names` of each row. An uncertain row gets `?` after its label and a reason in its status."""
    has_periods = PeriodTable.matches(batch.column_names)
    rows = batch.select(
        [name for name in batch.column_names if name in (*names, "confidence", "unfamiliar", DROPPED_COLUMN)]
    ).to_pylist()
    for row in rows:
        if row.get("status") == "uncertain":
            row["label"] = f"{row['label']}?"
            if not has_periods:
                row["status"] += f": {_describe_uncertainty(row)}"
    if _should_append_top_tag(batch):
        for row, tag in zip(rows, find_top_tags(batch)):
            if tag and row["label"] in (OTHER_CLASS, f"{OTHER_CLASS}?"):
                row["label"] += f"{'' if row['label'].endswith('?') else ':'} {tag}"
    decimals = {name: get_column_spec(name).display_decimals for name in names}
    return [{name: _format_cell(row[name], decimals[name]) for name in names} for row in rows]


def _should_append_top_tag(batch: pa.Table) -> bool:
    return TAGS_COLUMN not in batch.column_names and bool(get_scored_tags(batch.column_names))


def _describe_uncertainty(row: dict[str, Any]) -> str:
    if (row.get("unfamiliar") or 0) >= UNFAMILIAR_THRESHOLD:
        return "unfamiliar"
    is_dropped = row.get(DROPPED_COLUMN) and is_dropped_most_probable(row["confidence"], row[DROPPED_COLUMN])
    return "dropped" if is_dropped else "close call"


def _format_cell(value: Any, decimals: int = 1) -> str:
    if isinstance(value, float):
        return f"{value:.{decimals}f}"
    text = LIST_SEPARATOR.join(value) if isinstance(value, list) else "" if value is None else str(value)
    return text if text.isprintable() else repr(text)
