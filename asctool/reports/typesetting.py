"""Scores as text, JSON, Markdown or LaTeX. Cells are escaped, so that names are never interpreted as markup."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict

from asctool.evaluation.scores import Scores
from asctool.reports.score_tables import (
    TextTable,
    build_breakdown_tables,
    build_confusion_table,
    build_score_tables,
    build_systems_table,
    format_summary_lines,
)
from asctool.text_layout import escape_control_characters, format_table, replace_control_characters

_MAX_CONFUSION_CLASS_COUNT = 30
_NUMBER_OR_INTERVAL = re.compile(r"[-+]?\d+\.\d+( to [-+]?\d+\.\d+)?")
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "{}$&#_%"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the `\\` that ends a row, `[` and `*` would be parsed as its arguments.
    "[": "{[}",
    "*": "{*}",
    "`": "{`}",
}


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$#@]|:(?=//)", r"\\\g<0>", replace_control_characters(text))


def _escape_latex(text: str) -> str:
    if _NUMBER_OR_INTERVAL.fullmatch(text):
        return re.sub(r"[-+]", r"$\g<0>$", text)
    return re.sub(
        "-(?=-)",
        "-{}",
        "".join(_LATEX_ESCAPES.get(character, character) for character in replace_control_characters(text)),
    )


def _escape_and_pad(rows: TextTable, escape: Callable[[str], str]) -> TextTable:
    """Apply `escape` to each cell, and pad the columns so that the markup source is aligned too."""
    rows = [[escape(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    return [[name.ljust(widths[0]), *map(str.rjust, values, widths[1:])] for name, *values in rows]


def format_markdown_table(rows: TextTable, notes: list[str]) -> str:
    """Format `rows` as a Markdown table, followed by `notes` as one paragraph."""
    header, *body = _escape_and_pad(rows, _escape_markdown)
    delimiter_row = ["-" * len(header[0]), *("-" * (len(cell) - 1) + ":" for cell in header[1:])]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))
    return f"{table}\n\n{' '.join(map(_escape_markdown, notes))}".rstrip()


def format_latex_table(rows: TextTable, notes: list[str]) -> str:
    """Format `rows` as a LaTeX `tabular` that requires no packages, with `notes` as its last rows."""
    header, *body = (" & ".join(row) + r" \\" for row in _escape_and_pad(rows, _escape_latex))
    column_count = len(rows[0])
    note_rows = [rf"\multicolumn{{{column_count}}}{{l}}{{\footnotesize {_escape_latex(note)}}} \\" for note in notes]
    begin = rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", *note_rows, r"\end{tabular}"])


def format_scores(scores: Scores, system_names: Sequence[str], output_format: str) -> str:
    """Format `scores` as `text`, `json`, `markdown` or `latex`. `system_names` starts with the evaluated system."""
    if output_format == "json":
        return json.dumps(asdict(scores))
    summary_lines = format_summary_lines(scores, system_names)
    if formatter := {"markdown": format_markdown_table, "latex": format_latex_table}.get(output_format):
        breakdown = [formatter(table, []) for table in build_breakdown_tables(scores, system_names).values()]
        return "\n\n".join([formatter(build_systems_table(scores, system_names), summary_lines), *breakdown])
    tables = build_score_tables(scores, system_names)
    confusion = [build_confusion_table(scores)] if len(scores.classes) <= _MAX_CONFUSION_CLASS_COUNT else []
    summary = "\n".join(map(escape_control_characters, summary_lines))
    return "\n\n".join([summary, *map(format_table, [*tables.values(), *confusion])])
