"""Detection of unclosed quotes, which make a CSV parser merge several rows into one cell."""

import re


def find_unclosed_quote(block: bytes, delimiter: str, column_count: int) -> int | None:
    """Return the 0-based line index of the first unclosed quote in `block`, or None.

    A quoted cell can contain line breaks, but not lines that look like complete rows of `column_count` cells.
    """
    separator = delimiter.encode()
    boundary = re.escape(separator) + rb"\r\n"
    cell_pattern = rb'(?<![^%b])"(?P<text>(?:[^"]++|"")*+)(?P<closing>" *(?![^%b]))?' % (boundary, boundary)
    for cell in re.finditer(cell_pattern, block):
        if b"\n" not in cell["text"]:
            continue
        start = block.rfind(b"\n", 0, cell.start()) + 1
        stop = block.find(b"\n", cell.end())
        cell_counts = [line.count(separator) + 1 for line in block[start : stop if stop >= 0 else None].split(b"\n")]
        # Two unrelated quotes, such as ditto marks, would otherwise be parsed as a pair.
        contains_rows = cell_counts[0] >= column_count and column_count in cell_counts[1:]
        if not cell["closing"] or (contains_rows and column_count > 1):
            return block.count(b"\n", 0, start)
    return None
