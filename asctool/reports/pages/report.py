"""Assembles the HTML report of a table: the site sections or a summary, and the review."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from asctool.errors import AsctoolError, format_count, format_truncated_list, logger
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.reader import TableReader
from asctool.files.tables.spill import SpillFile, create_spill_file
from asctool.files.tables.tags import FILE_DURATION_COLUMN
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.calibration import RowCalibration, warn_other_calibrations
from asctool.postprocessing.aggregate.file_groups import GroupedWindows
from asctool.postprocessing.aggregate.pooled_rows import build_pooled_table
from asctool.postprocessing.aggregate.scene_levels import SceneLevelTotals
from asctool.postprocessing.aggregate.survey_rows import summarize_grouped_windows
from asctool.postprocessing.aggregate.window_tables import SavedWindows, WindowsInMemory
from asctool.reports.canvas import apply_figure_style, assign_class_colors
from asctool.reports.pages.excerpt_options import ExcerptOptions
from asctool.reports.pages.excerpt_set import ExcerptSet
from asctool.reports.pages.excerpts import MAX_EXCERPT_S, AudioLocator
from asctool.reports.pages.lden import DayPeriods
from asctool.reports.pages.page import hide_in_print, render_page, render_paragraph, render_section
from asctool.reports.pages.review import Review
from asctool.reports.pages.review_selection import select_review_rows
from asctool.reports.pages.row_reader import read_matches, read_periods, read_whole_table, read_windows
from asctool.reports.pages.rows import ReportRows
from asctool.reports.pages.site import HOUR_S, Site, group_by_site
from asctool.reports.pages.site_excerpts import SiteExcerpts
from asctool.reports.pages.site_sections import (
    MAX_SITE_SECTION_COUNT,
    render_noise_indicators,
    render_site_overview,
    render_site_section,
)
from asctool.reports.pages.summary import render_summary_sections

_REVIEW_ROWS_WITHOUT_AUDIO = 100
_MAX_SITE_EXCERPT_FRACTION = 2 / 3  # the review gets the remaining excerpts
_MAX_MATCH_EXCERPT_S = 60.0  # the similar sound can be anywhere in a stretch


@dataclass(frozen=True)
class ReportOptions:
    """The options of `report`."""

    aggregation: Aggregation
    day_periods: DayPeriods
    excerpts: ExcerptOptions
    has_review: bool
    audio_directory: str | None
    """The first directory in which audio is searched for."""
    search_directories: Sequence[str]
    """The directories to which the table's paths may be relative."""

    def create_excerpt_set(self, rows: ReportRows, max_s: float) -> ExcerptSet:
        """Return an empty set for the excerpts of `rows`, each of which lasts up to `max_s`."""
        locator = AudioLocator((file.name for file in rows.files), self.search_directories, self.audio_directory)
        return ExcerptSet(self.excerpts, partial(rows.build_excerpt_request, locator=locator, max_s=max_s))


def render_report(readers: Sequence[TableReader], options: ReportOptions) -> str:
    """Return the HTML report of the tables of `readers`."""
    match_names = [reader.name for reader in readers if reader.has_matches]
    if 0 < len(match_names) < len(readers):
        raise AsctoolError(f"{match_names[0]}: contains search results, unlike the other tables; report it separately")
    if match_names and not options.has_review:
        raise AsctoolError(
            f"{match_names[0]}: contains search results, which have no classes; pass --review to play them"
        )
    with create_spill_file() as spill_file:
        if match_names:
            return _render_matches(read_matches(readers, options.aggregation, spill_file), match_names, options)
        source = SavedWindows(readers)
        return _render_predictions(source.name, *_read_predictions(source, options.aggregation, spill_file), options)


def _render_predictions(table_name: str, rows: ReportRows, sites: list[Site], options: ReportOptions) -> str:
    """Return the report of a prediction table."""
    excerpts = options.create_excerpt_set(rows, MAX_EXCERPT_S)
    sections = []
    if sites:
        sections = _render_sites(rows, sites, excerpts, options)
    elif not options.has_review:
        cause = "is a timeline of tags" if rows.is_tag_timeline else "lacks clock times or durations"
        logger.warning(
            f"{table_name} {cause}, so the report is a summary without audio. Pass --review to listen to the rows and "
            "correct their labels."
        )
        sections = render_summary_sections(rows)
    script_name = ""
    if options.has_review:
        max_row_count = options.excerpts.max_count - len(excerpts.by_row) or _REVIEW_ROWS_WITHOUT_AUDIO
        review = Review(rows, select_review_rows(rows, 0 if rows.has_periods else max_row_count))
        link = hide_in_print('<p><a href="#review">Go to the review</a></p>') if sites else ""
        sections = [link, *sections, _render_review(review, excerpts)]
        script_name = "review.js" if review.row_indices else ""
    notes = _describe_excerpts(rows, excerpts, MAX_EXCERPT_S)
    return render_page(f"Report on {table_name}", _format_summary(rows, sites), [*notes, *sections], script_name)


def _render_matches(rows: ReportRows, table_names: list[str], options: ReportOptions) -> str:
    """Return the review page of the search results `rows`."""
    row_count = min(len(rows), options.excerpts.max_count or _REVIEW_ROWS_WITHOUT_AUDIO)
    excerpts = options.create_excerpt_set(rows, _MAX_MATCH_EXCERPT_S)
    review_html = _render_review(Review(rows, {"Search results": list(range(row_count))}), excerpts)
    summary = f"{format_count(len(rows), 'search result')} in {format_count(len(rows.files), 'file')}."
    if row_count < len(rows):
        summary += f" This page lists the first {row_count}; increase --excerpts to list more."
    sections = [*_describe_excerpts(rows, excerpts, _MAX_MATCH_EXCERPT_S), review_html]
    return render_page(f"Report on {format_truncated_list(table_names)}", summary, sections, "review.js")


def _render_sites(rows: ReportRows, sites: list[Site], excerpts: ExcerptSet, options: ReportOptions) -> list[str]:
    """Add the excerpts of `sites` to `excerpts`, and render the overview and each site's section."""
    max_count = int(options.excerpts.max_count * (_MAX_SITE_EXCERPT_FRACTION if options.has_review else 1))
    site_excerpts = SiteExcerpts.cut(sites[:MAX_SITE_SECTION_COUNT], excerpts, 0 if rows.has_periods else max_count)
    palette = assign_class_colors(rows.classes)
    unit = _describe_level_unit(sites)
    with apply_figure_style():
        site_sections = [
            render_site_section(site, index, site_excerpts, palette, unit)
            for index, site in enumerate(sites[:MAX_SITE_SECTION_COUNT])
        ]
    return [
        render_site_overview(sites, unit),
        render_noise_indicators(sites, options.day_periods, unit),
        *site_sections,
    ]


def _render_review(review: Review, excerpts: ExcerptSet) -> str:
    """Add the excerpts of `review` to `excerpts`, and render its section."""
    excerpts.cut(review.row_indices if excerpts.options.max_count else [])
    if review.row_indices:
        body = review.render_html(excerpts.by_row, assign_class_colors(review.rows.classes))
    elif review.rows.has_periods:
        body = render_paragraph("There is nothing to review, as these rows are periods; report the windows instead.")
    else:
        body = render_paragraph("There is nothing to review, as every row is silent.")
    return hide_in_print(render_section("Review", body, "review"))


def _read_predictions(
    source: SavedWindows, aggregation: Aggregation, spill_file: SpillFile
) -> tuple[ReportRows, list[Site]]:
    """Read `source` once. Return its rows, and its sites if the rows are scenes with clock times."""
    if FILE_DURATION_COLUMN in source.column_names:  # The segments of different tags can start together.
        return read_whole_table(source.read_all(), source.classes, aggregation, spill_file), []
    scene_levels = SceneLevelTotals()  # A survey has none, because each period mixes several scenes.
    hourly = replace(aggregation, every_s=HOUR_S)
    if PeriodTable.matches(source.column_names):
        survey = WindowsInMemory(source.read_all(), source.name, source.classes)
        survey.column_names = source.column_names
        rows = read_periods(survey, aggregation, spill_file)
        if not _has_clock_times(rows):
            return rows, []
        periods = replace(aggregation, every_s=_choose_period_length(rows)).apply(survey)
    else:
        windows = GroupedWindows(source, source.column_names, aggregation, spill_file)
        rows = read_windows(windows, spill_file)
        if not _has_clock_times(rows):
            return rows, []
        periods = build_pooled_table(hourly, *summarize_grouped_windows(hourly, windows, scene_levels), source)
    warn_other_calibrations(periods, aggregation.calibration_db)
    return rows, group_by_site(rows, periods, scene_levels.compute_levels(source.classes))


def _has_clock_times(rows: ReportRows) -> bool:
    return rows.has_durations and any(file.clock for file in rows.files)


def _choose_period_length(rows: ReportRows) -> float:
    """Return an hour if the period `rows` can be merged into hours, and otherwise their own length in seconds."""
    periods = rows.read_all()
    has_clock = np.array([file.clock is not None for file in rows.files])[periods.file_index]
    duration_s = round(float(np.median((periods.end_s - periods.start_s)[has_clock])), 3)
    return duration_s if HOUR_S % duration_s else HOUR_S


def _describe_level_unit(sites: list[Site]) -> str:
    """Return the unit of the levels of `sites`. Aggregation has rejected a mix of calibrated and uncalibrated rows."""
    is_calibrated = any(RowCalibration.from_table(site.periods.rows, 0).is_calibrated.any() for site in sites)
    return "dB(A)" if is_calibrated else "dB(A) re full scale"


def _format_summary(rows: ReportRows, sites: list[Site]) -> str:
    """Return the introductory paragraph of the report."""
    subject = (
        format_count(len(rows), "period")
        if rows.has_periods
        else f"{format_count(len(rows), 'row')} for {format_count(len(rows.files), 'file')}"
    )
    sentences = [f"{subject}; {rows.is_uncertain.mean():.0%} of them are uncertain."]
    calibrations_db = np.unique([db for site in sites for db in site.periods.read_numbers("calibration_db").round(2)])
    if len(calibrations_db := calibrations_db[~np.isnan(calibrations_db)]):
        limits = dict.fromkeys(f"{db:+g}" for db in calibrations_db[[0, -1]])
        sentences.append(f"Levels are calibrated by {' to '.join(limits)} dB.")
    if sites and (undated_files := [file.name for file in rows.files if not file.clock]):
        sentences.append(
            f"The sites exclude {format_count(len(undated_files), 'file')} without a start time "
            f"({format_truncated_list(undated_files)})."
        )
    return " ".join(sentences)


def _describe_excerpts(rows: ReportRows, excerpts: ExcerptSet, max_s: float) -> list[str]:
    """Return the HTML paragraphs that describe `excerpts`, which last up to `max_s`, and warn if audio is missing."""
    notes = []
    if any(excerpts.by_row.values()):
        notes.append(f"Excerpts are up to {max_s:.0f} s from the middle of a row, in mono and peak-normalized.")
    if missing_files := sorted({rows.get_file(row).name for row, excerpt in excerpts.by_row.items() if not excerpt}):
        notes.append(
            f"No excerpts from {format_count(len(missing_files), 'file')} whose scored audio cannot be found or read "
            f"({format_truncated_list(missing_files)})."
        )
        logger.warning(f"{notes[-1]} Pass the audio directory with --audio DIR.")
    return [excerpts.announce_contents(), *(hide_in_print(render_paragraph(note)) for note in notes)]
