"""Detection of the delimiter, the header and the column roles of a text table."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from asctool.files.names import CLIP_EXTENSION_PATTERN

FILE_COLUMNS = (
    *("file", "filename", "file_name", "slice_file_name", "filepath", "file_path", "path", "audio_file"),
    *("audio_filename", "audio_path", "begin_path", "begin_file", "audio", "fname", "wav", "clip", "clip_name"),
    *("sound_file", "name", "recording", "clip_id", "file_id", "id"),
)
LABEL_COLUMNS = (
    *("label", "scene_label", "scene", "class_name", "classname", "category", "class", "class_label", "labels"),
    *("annotation", "tag", "target", "classid", "class_id", "event_label", "sound_class", "scene_class"),
    *("species", "common_name", "call_type", "sound_type", "annotations", "classes", "tags"),
)
TIME_COLUMN = re.compile(
    r"(?:(?:segment|event|label|time|t)_?)?"
    r"(?:(?P<start>start|onset|begin|from|tmin)|(?P<end>end|offset|stop|finish|to|tmax)"
    r"|(?P<duration>duration|dur|length|delta(?=_time)))"
    r"(?:_?time)?(?:_in)?_?(?P<unit>s|secs?|seconds?|ms|msecs?|millis|milliseconds|mins?|minutes|samples?|frames?)?"
)
"""Fully matches the normalized name of a column with a segment's start, end or duration."""
_SAMPLE_ROW_COUNT = 200
_AUDACITY_ROW = re.compile(r"\s*\d+[.,]\d{6}\t\d+[.,]\d{6}(\t[^\t\n]*)?\t*\r?(\n|$)")
_RAVEN_HEADER = re.compile(r'^(?:[^"\n]*\t)?Begin Time \(s\)\t[^"\n]*$', re.IGNORECASE | re.MULTILINE)
_CLIP_NAME = re.compile(CLIP_EXTENSION_PATTERN, re.IGNORECASE)


def normalize_column_name(header: str) -> str:
    """Convert `header` to snake case: `Scene Label` and `scene-label` both become `scene_label`."""
    return re.sub(r"[\W_]+", "_", header.casefold()).strip("_")


def find_column(headers: Collection[str], aliases: Collection[str]) -> str | None:
    """Return the header whose normalized name comes first in `aliases`. Headers that start with `#` are ignored."""
    header_by_name = {normalize_column_name(header): header for header in reversed(list(headers)) if header[:1] != "#"}
    return next((header_by_name[alias] for alias in aliases if alias in header_by_name), None)


@dataclass(frozen=True)
class Layout:
    """The delimiter and the columns of a text table."""

    delimiter: str
    skipped_line_count: int
    """The number of lines before the data: titles, empty lines and the header."""
    columns: list[str]
    """The headers, or `0`, `1`, ... if there is no header row. An empty header becomes `#INDEX`."""
    has_header: bool
    is_annotation: bool = False
    """True for Audacity and Raven files, which have no quoting and can omit a row's trailing empty cells."""
    unrecognized_header: tuple[str, ...] = ()
    """The cells of a skipped row that directly precedes the data and has its width, if `has_header` is false."""


def detect_layout(head: str, delimiters: str = "\t;,| ", header_hints: Collection[str] = ()) -> Layout:
    """Parse `head`, the start of a file, with each of the `delimiters`, and return the layout with the best score.

    `header_hints` are column names from the user, which identify the header row.
    """
    if _AUDACITY_ROW.match(head):
        return Layout("\t", 0, ["0", "1", "2"], has_header=False, is_annotation=True)
    if match := _RAVEN_HEADER.search(head[: 1 << 13]):
        columns = _name_empty_headers([name.strip() for name in match[0].split("\t")])
        return Layout("\t", head.count("\n", 0, match.start()) + 1, columns, has_header=True, is_annotation=True)
    candidates: list[tuple[tuple[int, int, int], Layout]] = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(head[: 1 << 17], newline=""), delimiter=delimiter, strict=False)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in islice(reader, _SAMPLE_ROW_COUNT)]
        rows = [row for row in rows if any(row[1])]
        score, skipped_line_count, header = _detect_header(rows, header_hints)
        # Headers, classes and paths contain spaces, so only a space that alone yields a header or clip names delimits.
        if delimiter == " " and (not any(score[:2]) or any(any(other_score[:2]) for other_score, _ in candidates)):
            continue
        has_header = header != [str(index) for index in range(len(header))]
        skipped_rows = [cells for line_number, cells in rows if line_number <= skipped_line_count and not has_header]
        layout = Layout(
            delimiter,
            skipped_line_count,
            _name_empty_headers(header),
            has_header,
            unrecognized_header=_parse_unrecognized_header(skipped_rows[-1], len(header)) if skipped_rows else (),
        )
        candidates.append((score, layout))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _name_empty_headers(cells: list[str]) -> list[str]:
    return [cell or f"#{index}" for index, cell in enumerate(cells)]


def _parse_unrecognized_header(cells: list[str], column_count: int) -> tuple[str, ...]:
    """Return `cells` as distinct column names, or an empty tuple if they are a title."""
    if len(cells) != column_count or sum(map(bool, cells)) < 2:
        return ()
    return tuple(_name_empty_headers(["" if cell in cells[:index] else cell for index, cell in enumerate(cells)]))


def _is_file_or_start_column(name: str) -> bool:
    match = TIME_COLUMN.fullmatch(name)
    return name in FILE_COLUMNS or bool(match and match["start"] not in (None, "from"))


def _detect_header(
    rows: list[tuple[int, list[str]]], header_hints: Collection[str]
) -> tuple[tuple[int, int, int], int, list[str]]:
    """Return the delimiter's score, the number of lines before the data, and the column names.

    `rows` contains the line number and the cells of each non-empty row. The score consists of whether there is a
    header with several columns, the number of rows with a clip name, and the number of rows of the most common width.
    """
    if not rows:
        return (0, 0, 0), 0, ["0"]
    data_indices = [index for index, (_, cells) in enumerate(rows) if any(map(_CLIP_NAME.search, cells[:8]))]
    width_counts = Counter(len(cells) for _, cells in rows[min(data_indices, default=0) :])
    width, row_count = width_counts.most_common(1)[0]
    data_indices = [index for index in data_indices if len(rows[index][1]) == width]
    score = (len(data_indices), row_count) if width > 1 else (0, 0)
    hinted_names = set(map(normalize_column_name, header_hints)) - {""}

    def count_recognized_names(cells: list[str]) -> int:
        names = [normalize_column_name(cell) for cell in cells]
        key_count = sum(_is_file_or_start_column(name) or name in hinted_names for name in names)
        class_count = sum(name in LABEL_COLUMNS or name.startswith("p_") for name in names)
        has_time = any(map(TIME_COLUMN.fullmatch, names))
        if not (key_count or (class_count and has_time)) or (width > 1 and sum(map(bool, cells)) < 2):
            return 0
        return key_count + class_count

    header_line, header = max(
        rows[: min(data_indices, default=20)],
        key=lambda row: (count_recognized_names(row[1]), len(row[1]) == width),
        default=(0, []),
    )
    if count_recognized_names(header):
        return (len(header) > 1, *score), header_line, header + [""] * (width - len(header))
    min_filled_count = max(2, width / 2) if width > 1 else 1
    filled_counts = [sum(map(bool, cells)) if len(cells) == width else 0 for _, cells in rows]
    start_index = next((index for index, count in enumerate(filled_counts) if count >= min_filled_count), 0)
    if data_indices:
        # A row that has no clip name and no cell in common with the data rows is a title or an unrecognized header.
        data_cells = {cell for _, cells in rows[data_indices[0] :] for cell in cells if cell}
        start_index = next(
            (index for index in range(start_index, data_indices[0]) if data_cells.intersection(rows[index][1])),
            data_indices[0],
        )
    return (0, *score), rows[start_index][0] - 1, [str(index) for index in range(width)]
