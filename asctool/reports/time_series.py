"""Time series figures: training curves and scene timelines."""

from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from asctool.postprocessing.aggregate.clock import Clock, parse_time_zone
from asctool.reports.canvas import (
    SILENT,
    Color,
    assign_class_colors,
    convert_to_axis_times,
    create_figure,
    format_clock_axis,
    generate_colors,
    truncate_label,
)

_METRIC_TITLES = {
    "loss": "Training loss",
    "validation_loss": "Validation loss",
    "validation_accuracy": "Validation accuracy",
}
_MAX_LEGEND_ENTRY_COUNT = 20
_UNCERTAIN_STYLE: dict[str, Any] = {"facecolor": "none", "edgecolor": "0.25", "hatch": "////", "linewidth": 0}


def plot_training_curves(histories: dict[str, list[dict[str, Any]]]) -> Figure:
    """Plot one panel per metric. `histories` maps each curve's name to its rows, one per epoch."""
    metrics = [metric for metric in _METRIC_TITLES if any(metric in rows[0] for rows in histories.values())]
    figure = create_figure(2 + 3.2 * len(metrics), 3.4)
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics):
        for (name, rows), color in zip(histories.items(), generate_colors(len(histories))):
            if metric in rows[0]:
                axes.plot(
                    [row["epoch"] for row in rows],
                    [row[metric] for row in rows],
                    ".-",
                    color=color,
                    label=name if metric == "loss" else None,
                )
        axes.set(xlabel="Epoch", title=_METRIC_TITLES[metric])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(histories) <= _MAX_LEGEND_ENTRY_COUNT:
        figure.legend(loc="outside right center", frameon=False, fontsize=8)
    return figure


def plot_timeline(segments: pa.Table, classes: list[str]) -> Figure:
    """Plot `segments` as bars, with one panel per file and one y position per scene.

    A bar's opacity increases with its confidence, and uncertain segments are hatched.
    """
    rows_by_file: dict[str, list[dict[str, Any]]] = {}
    for row in segments.to_pylist():
        rows_by_file.setdefault(row["file"], []).append(row | {"label": row["label"] or SILENT})
    file_labels = [sorted({row["label"] for row in rows}) for rows in rows_by_file.values()]
    palette = assign_class_colors(set(classes).union(*file_labels) - {SILENT})
    figure = create_figure(9, 0.3 + sum(1 + 0.25 * len(labels) for labels in file_labels))
    panels = figure.subplots(len(rows_by_file), squeeze=False, height_ratios=list(map(len, file_labels)))[:, 0]
    for axes, (file, rows), labels in zip(panels, rows_by_file.items(), file_labels):
        spans = _configure_time_axis(axes, rows)
        for position, label in enumerate(labels):
            bars = [(span, row) for span, row in zip(spans, rows) if row["label"] == label]
            colors = [_apply_confidence_opacity(palette[label], row.get("confidence") or 1) for _, row in bars]
            axes.broken_barh([span for span, _ in bars], (position - 0.4, 0.8), facecolors=colors)
            uncertain_spans = [span for span, row in bars if row.get("status") == "uncertain"]
            axes.broken_barh(uncertain_spans, (position - 0.4, 0.8), **_UNCERTAIN_STYLE)
        axes.set_yticks(range(len(labels)), map(truncate_label, labels))
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.set_title(truncate_label(file), loc="left")
    handles = [
        Patch(color=_apply_confidence_opacity((0, 0, 0, 1), confidence), lw=0, label=f"confidence {confidence:g}")
        for confidence in (1, 0.6, 0.2)
        if "confidence" in segments.column_names
    ]
    if any(row.get("status") == "uncertain" for rows in rows_by_file.values() for row in rows):
        handles.append(Patch(**_UNCERTAIN_STYLE, label="uncertain"))
    figure.legend(handles=handles, loc="outside upper right", ncols=4, frameon=False)
    return figure


def _apply_confidence_opacity(color: Color, confidence: float) -> Color:
    return (*color[:3], 0.3 + 0.7 * min(1, confidence))


def _configure_time_axis(axes: Axes, rows: list[dict[str, Any]]) -> list[tuple[float, float]]:
    """Configure the x axis for `rows`, and return each row's start and width in axis units.

    The axis shows clock times if every row has a `start_time`, and otherwise the time since the start of the file.
    """
    durations_s = np.array([row["end_s"] - row["start_s"] for row in rows])
    zone = parse_time_zone(rows[0].get("timezone"))
    if all(row.get("start_time") for row in rows):
        clocks = [Clock.from_period(row["file"], row["start_time"], row["start_s"], zone) for row in rows]
        timestamps = np.array([clock.start_timestamp + row["start_s"] for clock, row in zip(clocks, rows)])
        starts = convert_to_axis_times(timestamps)
        widths = convert_to_axis_times(timestamps + durations_s) - starts
        axes.set(xlim=(starts.min(), (starts + widths).max()))
        format_clock_axis(axes, clocks[0].zone)
    else:
        end_s = max(row["end_s"] for row in rows)
        unit, unit_s = ("Hours", 3600) if end_s > 10800 else ("Minutes", 60) if end_s > 300 else ("Seconds", 1)
        starts = np.array([row["start_s"] for row in rows]) / unit_s
        widths = durations_s / unit_s
        axes.set(xlim=(0, end_s / unit_s), xlabel=f"{unit} from the start")
    return list(zip(starts.tolist(), widths.tolist()))
