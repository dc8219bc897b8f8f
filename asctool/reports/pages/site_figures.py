"""The figures of one site. They are small, to stay readable in a narrow window, and share a legend in the page."""

import math
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from asctool.arrays import FloatArray
from asctool.reports.canvas import (
    BLUE,
    Palette,
    convert_to_axis_times,
    create_figure,
    format_clock_axis,
    truncate_label,
)
from asctool.reports.pages.schedule import DAY_S
from asctool.reports.pages.site import HOUR_S, Site

_MAX_DAY_TICK_COUNT = 12
_CELLS_PER_DAY = 48
_GAP_COLOR = "#e0533d"


def _create_axes(title: str, height: float = 2.7) -> Axes:
    axes = create_figure(4.9, height).subplots()
    axes.set_title(title, loc="left")
    return axes


def _add_legend(axes: Axes) -> None:
    """Add a legend to the right of the title."""
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3,
        frameon=False,
        borderpad=0,
        columnspacing=0.8,
        handlelength=1,
        fontsize=8,
    )


def _format_time_axis(axes: Axes, site: Site) -> None:
    axes.set_xlim(*convert_to_axis_times(site.period_starts[[0, -1]] + [0, site.period_lengths_s[-1]]))
    format_clock_axis(axes, site.zone, max_tick_count=6)


def _format_hour_axis(axes: Axes) -> None:
    axes.set(xticks=range(0, 25, 6), xticklabels=[f"{hour:02}:00" for hour in range(0, 25, 6)], xlim=(0, 24))


def _build_step_line(site: Site, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the x and y coordinates of a step line through `values`, one per period. NaN breaks it at each gap."""
    starts = site.period_starts
    ends = starts + site.period_lengths_s
    is_before_gap = np.append((starts[1:] - ends[:-1]).round(3) > 0, False)
    heights = np.column_stack([values, values, np.where(is_before_gap, np.nan, values)])
    return convert_to_axis_times(np.column_stack([starts, ends, ends]).ravel()), heights.ravel()


def _plot_scenes_by_hour(site: Site, palette: Palette) -> Axes:
    """Plot each scene's fraction of the recorded time, stacked, for each hour of the day."""
    axes = _create_axes("Scenes by hour of the day")
    hours = site.period_hours
    recorded_s = np.bincount(hours, site.periods.recorded_s, 24)
    baseline = np.zeros(24)
    for scene, durations_s in site.seconds_by_scene.items():
        top = baseline + np.bincount(hours, durations_s, 24) / np.maximum(recorded_s, 1e-9)
        axes.stairs(top, np.arange(25), baseline=baseline, fill=True, color=palette[scene], linewidth=0)
        baseline = top
    _format_hour_axis(axes)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _build_hour_map(site: Site, palette: Palette) -> FloatArray:
    """Return the color of each half hour on the local clock, with shape (days, `_CELLS_PER_DAY`, 4).

    When daylight saving time ends, each of the two repeated hours gets one cell. When it starts, the hour before the
    change extends over the skipped one.
    """
    first_midnight_s = site.local_period_starts.min() // DAY_S * DAY_S
    starts = ((site.local_period_starts - first_midnight_s) * _CELLS_PER_DAY // DAY_S).astype(int)
    stops = starts + _CELLS_PER_DAY // 24
    is_followed = np.diff(site.period_starts) == HOUR_S
    starts[1:] += is_followed & (np.diff(starts) == 0)
    stops[:-1] = np.where(is_followed, starts[1:], stops[:-1])
    cell_colors = np.zeros((math.ceil(stops.max() / _CELLS_PER_DAY) * _CELLS_PER_DAY, 4))
    for start, stop, scene in zip(starts, stops, site.dominant_scenes):
        cell_colors[start:stop] = palette[scene]
    return cell_colors.reshape(-1, _CELLS_PER_DAY, 4)


def _plot_dominant_scenes(site: Site, palette: Palette) -> Axes:
    """Plot a grid of days by hours, colored by the dominant scene. Hours without a recording are transparent."""
    cell_colors = _build_hour_map(site, palette)
    days = np.datetime64(int(site.local_period_starts.min() // DAY_S), "D") + np.arange(len(cell_colors))
    axes = _create_axes(
        "Dominant scene of each hour", float(np.interp(len(days), [2, 7, 60, 365], [1.3, 2.7, 2.7, 4.5]))
    )
    axes.imshow(cell_colors, extent=(0, 24, len(days), 0), aspect="auto", interpolation="none")
    tick_indices = np.arange(0, len(days), math.ceil(len(days) / _MAX_DAY_TICK_COUNT))
    axes.set_yticks(tick_indices + 0.5, [day.strftime("%a %Y-%m-%d") for day in days[tick_indices].tolist()])
    _format_hour_axis(axes)
    return axes


def _plot_coverage(site: Site) -> Axes:
    """Plot the periods that have recordings, and the outages. Scheduled pauses of whole periods are blank."""
    axes = _create_axes("Coverage of the schedule", 1.35)
    axes.fill_between(*_build_step_line(site, site.period_coverage), color=BLUE, linewidth=0, label="Recorded")
    if site.schedule.outages:
        starts, ends = convert_to_axis_times(np.array([(gap.start, gap.end) for gap in site.schedule.outages])).T
        # The edge line keeps a short outage visible.
        axes.broken_barh(list(zip(starts, ends - starts)), (0, 1), color=_GAP_COLOR, linewidth=0.6, label="Gap")
    axes.set(ylim=(0, 1), yticks=[])
    axes.spines["left"].set_visible(False)
    _add_legend(axes)
    _format_time_axis(axes, site)
    return axes


def _plot_levels_over_time(site: Site, unit: str) -> Axes:
    axes = _create_axes("Levels over time")
    times, laeq = _build_step_line(site, site.periods.read_numbers("laeq_db"))
    la90, la10, lamax = (
        _build_step_line(site, site.periods.read_numbers(name))[1] for name in ("la90_db", "la10_db", "lamax_db")
    )
    axes.plot(times, laeq, color=BLUE, linewidth=1.2, label="LAeq")
    if not np.isnan(lamax).all():
        axes.fill_between(times, la90, la10, color=BLUE, alpha=0.3, linewidth=0, label="LA90 to LA10")
        axes.plot(times, lamax, color="0.55", linewidth=0.4, zorder=1, label="LAmax")
    axes.set_ylabel(unit)
    _add_legend(axes)
    _format_time_axis(axes, site)
    return axes


def _plot_levels_by_scene(site: Site, palette: Palette, unit: str) -> Axes:
    levels = site.scene_levels
    axes = _create_axes("Levels by scene", 1.15 + 0.19 * len(levels))
    lower, upper, mean = np.array([(level.p10_db, level.p90_db, level.mean_db) for level in levels.values()]).T
    axes.barh(range(len(levels)), upper - lower, 0.65, lower, color=[palette[scene] for scene in levels])
    axes.plot(mean, range(len(levels)), "k|", markeredgewidth=2)
    axes.set_yticks(range(len(levels)), map(truncate_label, levels))
    axes.set(
        ylim=(len(levels) - 0.4, -0.6),
        xlim=(min(*lower, *mean) - 2, max(*upper, *mean) + 2),
        xlabel=f"{unit}\nMarker: LAeq. Bar: 10th to 90th percentile.",
    )
    return axes


def plot_site_figures(site: Site, palette: Palette, unit: str) -> dict[str, Figure]:
    """Plot each figure for which `site` has data, keyed by title. The last one shows the coverage.

    `unit` labels the sound level axes.
    """
    panels = []
    if site.period_s == HOUR_S:
        panels += [_plot_scenes_by_hour(site, palette), _plot_dominant_scenes(site, palette)]
    if site.has_levels:
        panels.append(_plot_levels_over_time(site, unit))
    if site.scene_levels:
        panels.append(_plot_levels_by_scene(site, palette, unit))
    panels.append(_plot_coverage(site))
    return {axes.get_title("left"): cast(Figure, axes.figure) for axes in panels}
