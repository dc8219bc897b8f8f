"""The sections of a report that summarize a table without sites."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray
from asctool.arrow_utils import factorize_column, get_column_or_nulls
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.tags import TAGS_COLUMN
from asctool.postprocessing.intervals import trim_overlaps
from asctool.reports.canvas import SILENT, UNCERTAIN
from asctool.reports.pages.formatting import format_duration, format_fraction
from asctool.reports.pages.page import render_paragraph, render_section
from asctool.reports.pages.rows import ReportRows, RowBatch
from asctool.reports.pages.sound_sources import render_sound_sources
from asctool.reports.pages.tables import render_table


def render_summary_sections(rows: ReportRows) -> list[str]:
    """Render a table of the classes of `rows`, and one of their tags. A table without values is omitted."""
    names = [*rows.classes, UNCERTAIN, SILENT]
    if rows.is_tag_timeline:
        bodies = {"Tags": _render_tag_segments(rows)}
    elif rows.has_periods:
        periods = PeriodTable("the survey", rows.read_all().table)
        totals_s = periods.read_seconds(rows.classes).sum(axis=0)
        bodies = {
            "Classes": _render_totals("Class", names, totals_s, float(periods.recorded_s.sum()), has_seconds=True),
            "Tags": render_sound_sources(periods),
        }
    else:
        bodies = _render_row_totals(rows, names)
    sections = [render_section(title, body) for title, body in bodies.items() if body]
    return [render_paragraph("These are a model's predictions, and may be incorrect."), *sections]


def _render_row_totals(rows: ReportRows, names: list[str]) -> dict[str, str]:
    """Render the total weight of the rows of each of `names`, and of the rows that list each tag, by section title."""
    totals = np.zeros(len(names))
    totals_by_tag: dict[str, float] = defaultdict(float)
    for batch in rows.iter_batches():
        weights = _compute_distinct_seconds(batch) if rows.has_durations else np.ones(len(batch.table))
        class_index = batch.find_class_indices(rows.classes)
        name_indices = np.select([class_index < 0, batch.is_uncertain], [-1, -2], class_index) % len(names)
        totals += np.bincount(name_indices, weights, len(names))
        tag_lists = get_column_or_nulls(batch.table, TAGS_COLUMN, pa.list_(pa.string()))
        tag_indices, tags = factorize_column(pc.list_flatten(tag_lists))
        tag_totals = np.bincount(tag_indices, weights[pc.list_parent_indices(tag_lists).to_numpy()])
        for tag, total in zip(tags.to_pylist(), tag_totals):
            totals_by_tag[tag] += total
    render = partial(_render_totals, total_weight=float(totals.sum()), has_seconds=rows.has_durations)
    bodies = {"Classes": render("Class", names, totals)}
    if tags := sorted(totals_by_tag):
        note = render_paragraph("A row can have several tags, and the whole row counts for each of them.")
        bodies["Tags"] = render("Tag", tags, np.array([totals_by_tag[tag] for tag in tags])) + note
    return bodies


def _compute_distinct_seconds(batch: RowBatch) -> FloatArray:
    """Return each row's seconds that no earlier row of its file covers. The rows are sorted by file and time."""
    starts_s, ends_s = trim_overlaps(batch.file_index, batch.start_s, batch.end_s)
    return ends_s - starts_s


def _render_tag_segments(rows: ReportRows) -> str:
    """Render the number and the total duration of each tag's segments."""
    counts = np.bincount(rows.class_index)
    totals_s = np.bincount(rows.class_index, rows.collect(lambda batch: batch.end_s - batch.start_s, float))
    body = [[tag, str(count), format_duration(total_s)] for tag, count, total_s in zip(rows.classes, counts, totals_s)]
    return render_table([["Tag", "Segments", "Duration"], *body])


def _render_totals(title: str, names: Sequence[str], totals: FloatArray, total_weight: float, has_seconds: bool) -> str:
    """Render the nonzero `totals` of `names` in descending order, and their fractions of `total_weight`.

    `title` heads the names. The weights are seconds if `has_seconds`, and otherwise row counts.
    """
    body = [
        [name, format_duration(total) if has_seconds else f"{total:.0f}", format_fraction(total / total_weight)]
        for name, total in sorted(zip(names, totals.tolist()), key=lambda item: -item[1])
        if total
    ]
    return render_table([[title, "Duration" if has_seconds else "Rows", "Fraction"], *body])
