"""Text measurement and table layout for terminals. All widths are in terminal cells."""

import shutil
import sys
from collections.abc import Iterable

COLUMN_SEPARATOR = "  "


def measure_width(text: str) -> int:
    """Return the display width of `text`. A CJK character or an emoji sequence has width 2, a combining mark 0."""
    if text.isascii():
        return len(text)
    import wcwidth  # imported lazily: it would add about 20 ms to every command, including --help

    return wcwidth.width(text, control_codes="ignore")


def truncate_to_width(text: str, width: int) -> str:
    """Replace the start of `text` with an ellipsis if it exceeds `width`. Paths usually differ at the end."""
    if measure_width(text) <= width:
        return text
    import wcwidth

    suffix = ""
    for grapheme in wcwidth.iter_graphemes_reverse(text):
        if measure_width(grapheme + suffix) >= width:
            break
        suffix = grapheme + suffix
    return f"…{suffix}"


def replace_control_characters(text: str) -> str:
    """Replace line breaks, tabs and other non-printable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_control_characters(value: object) -> str:
    """Convert `value` to a stripped string in which non-printable characters are Python escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value).strip())


def measure_columns(rows: Iterable[Iterable[str]]) -> list[int]:
    """Return the width of the widest cell in each column of `rows`."""
    return [max(map(measure_width, column)) for column in zip(*rows)]


def measure_row(widths: Iterable[int]) -> int:
    """Return the total width of columns with these `widths`, including the separators between them."""
    return sum(width + len(COLUMN_SEPARATOR) for width in widths) - len(COLUMN_SEPARATOR)


def format_row(cells: Iterable[str], widths: Iterable[int], right_align_values: bool = False) -> str:
    """Pad `cells` to `widths` and join them. `right_align_values` right-aligns all cells except the first."""
    return COLUMN_SEPARATOR.join(
        (cell.rjust if right_align_values and index > 0 else cell.ljust)(len(cell) + width - measure_width(cell))
        for index, (cell, width) in enumerate(zip(cells, widths))
    )


def format_table(rows: list[list[str]], indent: str = "") -> str:
    """Lay out `rows` for standard output, with the first column left-aligned and the others right-aligned.

    Columns that do not fit in the terminal continue in further blocks below, each of which repeats the first column.
    """
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = measure_columns(rows)
    max_width = (shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize) - len(indent)
    widths[0] = min(widths[0], max(max_width // 2, max_width - measure_row([0, *widths[1:]])))
    blocks = [{0: widths[0]}]  # for each block, the width of each column index
    for index in range(1, len(widths)):
        width = max(2, min(widths[index], max_width - measure_row([widths[0], 0])))
        if measure_row([*blocks[-1].values(), width]) > max_width:
            blocks.append({0: widths[0]})
        blocks[-1][index] = width

    def format_line(row: list[str], block: dict[int, int]) -> str:
        cells = (truncate_to_width(row[index], width) for index, width in block.items())
        return (indent + format_row(cells, block.values(), right_align_values=True)).rstrip()

    return "\n\n".join("\n".join(format_line(row, block) for row in rows) for block in blocks)
