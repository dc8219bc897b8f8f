"""HTML tables whose columns are all visible at any width, on screen and on paper."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from asctool.reports.score_tables import TextTable
from asctool.text_layout import measure_width

_NUMBER_PATTERN = re.compile(r"([-+<\d\s.:%]|\b(to|s|min|h)\b)*")  # also intervals, times and durations
_MAX_UNBROKEN_WORD_LENGTH = 20
_CHARACTER_WIDTH_EM = 0.64  # a digit of DejaVu Sans, the widest common system font
_CELL_PADDING_EM = 1.1
_PLAYER_WIDTH_EM = 14


@dataclass(frozen=True)
class _ColumnLayout:
    """The class of `page.css` that styles a column, and its width."""

    css_class: str
    width_em: float
    """An estimate of the width that the column requires."""


def render_table(rows: TextTable, name_cells: Sequence[str] = (), players: Sequence[str] = ()) -> str:
    """Render `rows` as a table. Where its columns do not fit, `page.css` lays out each row as a grid instead.

    `name_cells` is HTML that replaces the first cell of each body row. `players` is the HTML of an additional column,
    which is not printed, and which is omitted if it is empty.
    """
    layouts = [_plan_column_layout(title, cells) for title, *cells in zip(*rows)]
    titles = list(map(escape, rows[0]))
    body = [list(map(escape, row)) for row in rows[1:]]
    for cells, name_cell in zip(body, name_cells):
        cells[0] = name_cell
    if any(players):
        titles.append("Audio")
        layouts.append(_ColumnLayout("screen-only", _PLAYER_WIDTH_EM))
        body = [[*cells, player] for cells, player in zip(body, players)]
    header_html = "".join(f'<th class="{layout.css_class}">{title}</th>' for layout, title in zip(layouts, titles))
    start_tags = [f'<td class="{layout.css_class}" data-title="{title}">' for layout, title in zip(layouts, titles)]
    body_html = "".join(
        "<tr>" + "".join(f"{tag}{cell}</td>" for tag, cell in zip(start_tags, cells)) + "</tr>\n" for cells in body
    )
    return (
        f'<div class="table" style="--width: {sum(layout.width_em for layout in layouts):.1f}">'
        f"<table><thead><tr>{header_html}</tr></thead><tbody>{body_html}</tbody></table></div>"
    )


def _plan_column_layout(title: str, cells: Sequence[str]) -> _ColumnLayout:
    """Return a column's layout. Numbers wrap only at newlines, text at spaces, and long words anywhere."""
    is_numeric = all(map(_NUMBER_PATTERN.fullmatch, cells))
    unbroken_texts = [*title.split(), *(text for cell in cells for text in cell.split("\n" if is_numeric else None))]
    length = max(map(measure_width, unbroken_texts), default=0)
    css_class = "number" if is_numeric else "text"
    if length > _MAX_UNBROKEN_WORD_LENGTH:
        css_class = "long-text"
    return _ColumnLayout(css_class, _CELL_PADDING_EM + _CHARACTER_WIDTH_EM * min(length, _MAX_UNBROKEN_WORD_LENGTH))
