"""Conversion of the cells of one column to text or numbers."""

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column


def clean_text_cells(column: Column, trim: bool = True) -> Column:
    """Cast `column` to strings, strip whitespace if `trim` is set, and replace empty cells with null."""
    cells = pc.utf8_trim_whitespace(column.cast(pa.string())) if trim else column.cast(pa.string())
    is_empty = pc.equal(cells, "")
    return pc.if_else(is_empty, None, cells) if pc.any(is_empty).as_py() else cells


def parse_numbers(column: Column) -> Column:
    """Convert `column` to float64, accepting decimal commas, `NA` and `null`. Raise ArrowInvalid for other text."""
    try:
        return column if column.type == pa.float64() else column.cast(pa.float64())
    except pa.ArrowInvalid:
        cells = pc.replace_substring_regex(clean_text_cells(column), r"^(?i:na|null)$", "nan")
        return pc.replace_substring(cells, ",", ".").cast(pa.float64())
