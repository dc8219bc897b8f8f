"""The HTML sections of a report that describe its sites."""

from html import escape

import numpy as np

from asctool.errors import format_count, format_truncated_list
from asctool.reports.canvas import Palette
from asctool.reports.pages.formatting import format_duration, format_fraction, format_level
from asctool.reports.pages.lden import DayPeriods, NoiseIndicators
from asctool.reports.pages.page import render_columns, render_image, render_paragraph, render_section, render_swatch
from asctool.reports.pages.site import HOUR_S, Site
from asctool.reports.pages.site_excerpts import SiteExcerpts
from asctool.reports.pages.site_figures import plot_site_figures
from asctool.reports.pages.sound_sources import render_sound_sources
from asctool.reports.pages.tables import render_table

MAX_SITE_SECTION_COUNT = 50
_MAX_LISTED_GAP_COUNT = 5
_LEVEL_TITLES = {"laeq_db": "LAeq", "la10_db": "LA10", "la90_db": "LA90", "lamax_db": "LAmax"}


def _describe_time_zone(sites: list[Site]) -> str:
    """Return a sentence that names the time zones of `sites`."""
    if names := sorted({name for site in sites for name in site.zone_names}):
        return f"Times are in {' and '.join(names)}."
    return "Times are those of the recorder's clock, whose time zone is not stated."


def _describe_schedule(site: Site) -> str:
    """Return a sentence that describes the inferred schedule of `site`, or "" if it has none."""
    clauses = []
    # The cycle of a survey's rows is that of its periods, and not that of the recordings within them.
    if (cycle := site.schedule.duty_cycle) and not site.all_rows.has_periods:
        cycle_s = cycle.recording_s + cycle.pause_s
        clauses.append(f"{format_duration(cycle.recording_s)} every {format_duration(cycle_s)}")
    if site.schedule.has_daily_hours:
        clauses.append("during the same hours of each day")
    return f"Inferred schedule: {', '.join(clauses)}." if clauses else ""


def render_site_overview(sites: list[Site], unit: str) -> str:
    """Render a table of each site's time range, coverage and sound levels. `unit` is the unit of the levels."""
    has_clipping = any(site.clipped_fraction > 0 for site in sites)
    titles = ["Site", "From", "To", "Recorded", "Coverage", "Gaps", *_LEVEL_TITLES.values()]
    rows = [[*titles, *(["Clipped"] if has_clipping else [])]] + [
        [
            site.name,
            *(site.format_time(timestamp)[:16].replace(" ", "\n") for timestamp in site.time_range),
            format_duration(site.recorded_s),
            format_fraction(site.coverage),
            str(len(site.schedule.outages)),
            *(format_level(site.levels[name]) for name in _LEVEL_TITLES),
            *([format_fraction(site.clipped_fraction)] if has_clipping else []),
        ]
        for site in sites
    ]
    links = [
        f'<a href="#site{index}">{escape(site.name)}</a>' for index, site in enumerate(sites[:MAX_SITE_SECTION_COUNT])
    ]
    notes = [
        _describe_time_zone(sites),
        "Coverage is the recorded fraction of the recorder's schedule, and a scheduled pause is not a gap.",
        f"Levels are in {unit}, computed from A-weighted 125 ms blocks. LA10 is exceeded 10% of the time, and LA90 90% "
        "of the time. They were not measured with a certified sound level meter.",
    ]
    if has_clipping:
        notes.append("Clipped is the fraction of samples at full scale. Levels are unreliable where audio is clipped.")
    notes.append("Scenes are a model's predictions, and may be incorrect.")
    if len(sites) > MAX_SITE_SECTION_COUNT:
        notes.append(
            f"Only the first {MAX_SITE_SECTION_COUNT} sites have a section; create a separate report for the others."
        )
    return render_section("Sites", render_table(rows, links) + render_paragraph(" ".join(notes)))


def render_noise_indicators(sites: list[Site], day_periods: DayPeriods, unit: str) -> str:
    """Render a table of each site's Lden and its components, or return "" if no site has levels."""
    if not (sites := [site for site in sites if site.has_levels]):
        return ""
    rows = [["Site", "Lden", "Coverage", "Lday", "Coverage", "Levening", "Coverage", "Lnight", "Coverage"]]
    omitted_sites: dict[str, list[str]] = {}
    for site in sites:
        if site.period_s != HOUR_S:
            omitted_sites.setdefault("it requires periods of an hour or a fraction of one", []).append(site.name)
        elif not site.has_local_time:
            cause = "it requires local time, but the times are in UTC; pass --timezone"
            omitted_sites.setdefault(cause, []).append(site.name)
        else:
            rows.append([site.name, *_format_noise_indicators(site.compute_noise_indicators(day_periods))])
    elements = [
        render_paragraph(f"There is no Lden for {format_truncated_list(names)}: {cause}.")
        for cause, names in omitted_sites.items()
    ]
    if len(rows) > 1:
        day, evening, night = day_periods.format_ranges()
        note = (
            f"Levels are in {unit}. In local time, the day is {day}, the evening {evening}, and the night {night}. "
            "Lden adds 5 dB to the evening and 10 dB to the night, and requires recordings in all three. Coverage here "
            "is the recorded fraction of all the time in those periods. The values describe the recorded time, "
            "whereas Directive 2002/49/EC defines them over a year."
        )
        elements = [render_table(rows), render_paragraph(note), *elements]
    return render_section("Day, evening and night levels", "".join(elements))


def _format_noise_indicators(indicators: NoiseIndicators) -> list[str]:
    """Return Lden, Lday, Levening and Lnight, each followed by its coverage."""
    levels_db = [indicators.lden_db, *indicators.levels_db]
    coverage = [indicators.recorded_s.sum() / indicators.elapsed_s.sum(), *indicators.recorded_s / indicators.elapsed_s]
    return [
        cell
        for level_db, fraction in zip(levels_db, coverage)
        for cell in (format_level(level_db), format_fraction(min(float(fraction), 1)))
    ]


def render_site_section(site: Site, site_index: int, excerpts: SiteExcerpts, palette: Palette, unit: str) -> str:
    """Render the figures, tables and excerpts of `site`."""
    images = [render_image(figure, title) for title, figure in plot_site_figures(site, palette, unit).items()]
    *figures, coverage_figure = images
    # A dominant scene can have a duration of 0: an hour is uncertain if its confident windows disagree.
    scenes = dict.fromkeys([*site.seconds_by_scene, *(site.dominant_scenes if site.period_s == HOUR_S else ())])
    legend = "".join(render_swatch(scene, palette[scene]) for scene in scenes)
    elements = [
        render_paragraph(f"{_describe_time_zone([site])} {_describe_schedule(site)}".strip()),
        f'<div class="legend">{legend}<span>Blank: not recorded</span></div>',
        f'<div class="figures">{render_columns(*figures)}',
        render_columns(_render_scene_table(site, palette), _render_gaps(site, coverage_figure)) + "</div>",
    ]
    blocks = [
        render_section(site.name, "\n".join(elements), f"site{site_index}"),
        f"<h3>Sources</h3>{sources}" if (sources := render_sound_sources(site.periods)) else "",
        excerpts.render_events(site),
        excerpts.render_examples(site, palette),
    ]
    return "".join(f'<section class="unbroken">{block}</section>' for block in blocks if block)


def _render_scene_table(site: Site, palette: Palette) -> str:
    rows = [["Scene", "Duration", "Fraction", "LAeq"]]
    for scene, durations_s in site.seconds_by_scene.items():
        level_db = site.scene_levels[scene].mean_db if scene in site.scene_levels else np.nan
        total_s = float(durations_s.sum())
        rows.append([scene, format_duration(total_s), f"{total_s / site.recorded_s:.1%}", format_level(level_db)])
    return "<h3>Scenes</h3>" + render_table(
        rows, [render_swatch(scene, palette[scene]) for scene in site.seconds_by_scene]
    )


def _render_gaps(site: Site, coverage_figure: str) -> str:
    """Render the HTML `coverage_figure`, followed by a table of the longest outages."""
    heading = f"<h3>Gaps</h3>{coverage_figure}"
    if not (gaps := sorted(site.schedule.outages, key=lambda gap: gap.start - gap.end)):
        return heading + render_paragraph("There are no gaps between the first and the last recording.")
    rows = [["From", "To", "Duration"]] + [
        [site.format_time(gap.start), site.format_time(gap.end), format_duration(gap.end - gap.start)]
        for gap in gaps[:_MAX_LISTED_GAP_COUNT]
    ]
    note = f"{format_count(len(gaps), 'gap')}, {format_duration(sum(gap.end - gap.start for gap in gaps))} in total."
    if len(gaps) > _MAX_LISTED_GAP_COUNT:
        note += f" The {_MAX_LISTED_GAP_COUNT} longest are listed."
    return heading + render_table(rows) + render_paragraph(note)
