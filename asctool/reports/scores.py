"""Figures of evaluation scores."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from asctool.evaluation.scores import Scores
from asctool.reports.canvas import BLUE, MAX_LABEL_LENGTH, create_figure, truncate_label

_MAX_CLASS_TICK_COUNT = 60
_MAX_COMPACT_LABEL_LENGTH = 16
_PHONE_WIDTH_IN = 3.8
# It starts transparent, so that a count in the text color is readable on a light and on a dark page.
_CONFUSION_COLORMAP = LinearSegmentedColormap.from_list("confusion", [(BLUE, 0), (BLUE, 0.7), ("#1a5fa8", 1)])


def _compute_matrix_size(scores: Scores) -> float:
    """Return the side length of the confusion matrix figure, in inches."""
    return float(np.clip(2.4 + 0.26 * len(scores.classes), 3.8, 11))


def _compute_class_ticks(scores: Scores, max_label_length: int = MAX_LABEL_LENGTH) -> tuple[range, list[str]]:
    """Return the tick positions and labels of a class axis, subsampled to at most `_MAX_CLASS_TICK_COUNT`."""
    labels = [truncate_label(name, max_label_length) for name in scores.classes]
    step = math.ceil(len(labels) / _MAX_CLASS_TICK_COUNT)
    return range(0, len(labels), step), labels[::step]


def _draw_confusion_cells(axes: Axes, scores: Scores, font_size: float) -> AxesImage:
    """Draw the cells of the confusion matrix, with their counts in `font_size`, and return their image."""
    counts = np.array(scores.confusion, float)
    fractions = counts / np.maximum([[class_scores.support] for class_scores in scores.classes.values()], 1e-9)
    axes.set(xlabel="Predicted", ylabel="True", title=f"Confusion ({scores.unit})")
    if len(counts) <= _MAX_CLASS_TICK_COUNT:
        for row, column in zip(*np.nonzero(counts)):
            axes.text(
                column,
                row,
                f"{counts[row, column]:.0f}",
                ha="center",
                va="center",
                color="white" if fractions[row, column] > 0.4 else "black",
                fontsize=font_size,
                in_layout=False,
            )
    # The square-root scale keeps rare misclassifications visible.
    return axes.imshow(fractions, cmap=_CONFUSION_COLORMAP, norm=PowerNorm(0.5, 0, 1))


def _draw_confusion_matrix(axes: Axes, scores: Scores) -> None:
    is_small = len(scores.classes) <= 20
    image = _draw_confusion_cells(axes, scores, 8 if is_small else 6)
    axes.figure.colorbar(
        image, cax=axes.inset_axes((1.02, 0, 0.03, 1)), ticks=[0, 0.1, 0.5, 1], label="Fraction of the true class"
    )
    axes.set_xticks(
        *_compute_class_ticks(scores), rotation=45 if is_small else 90, ha="right" if is_small else "center"
    )
    axes.set_yticks(*_compute_class_ticks(scores))


def plot_compact_confusion_matrix(scores: Scores) -> Figure:
    """Plot the confusion matrix for a phone's screen. The figure is wider than that only if its text requires it."""
    positions, labels = _compute_class_ticks(scores, _MAX_COMPACT_LABEL_LENGTH)
    cell_size_in = max(0.14, 0.062 * len(f"{np.max(scores.confusion):.0f}"))
    margin_in = 0.3 + 0.065 * max(map(len, labels))
    size_in = max(_PHONE_WIDTH_IN, margin_in + cell_size_in * len(labels))
    figure = create_figure(size_in, size_in + 0.3)
    axes = figure.subplots()
    _draw_confusion_cells(axes, scores, 7)
    axes.set_xticks(positions, labels, rotation=90)
    axes.set_yticks(positions, labels)
    axes.tick_params(labelsize=8, length=0)
    return figure


def _draw_class_scores(axes: Axes, scores: Scores) -> None:
    positions = np.arange(len(scores.classes))
    recalls = [class_scores.recall or 0 for class_scores in scores.classes.values()]
    precisions = np.array([class_scores.precision for class_scores in scores.classes.values()], float)  # None is NaN.
    axes.barh(positions, recalls, 0.7, color=BLUE, alpha=0.75, label="Recall")
    axes.plot(precisions, positions, "k|", mew=2, label="Precision")
    axes.set_yticks(*_compute_class_ticks(scores))
    axes.set(xlim=(0, 1.02), ylim=(len(positions) - 0.4, -0.6))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)


def _draw_fold_accuracies(axes: Axes, scores: Scores) -> None:
    folds = scores.folds or []
    bars = axes.bar([str(fold.fold) for fold in folds], [fold.accuracy for fold in folds], 0.6, color=BLUE, alpha=0.75)
    axes.bar_label(bars, fmt="%.3f" if len(folds) <= 6 else "%.2f", padding=2)
    axes.set(xlabel="Fold", ylabel="Accuracy", ylim=(0, 1.08), title=f"Folds (mean {scores.fold_mean_accuracy:.3f})")


def _draw_reliability_diagram(axes: Axes, scores: Scores) -> None:
    confidence, accuracy, support = np.array(
        [(bin.confidence, bin.accuracy, bin.support) for bin in scores.reliability or []]
    ).T
    axes.plot([0, 1], [0, 1], "--", color="gray", linewidth=1)
    axes.plot(confidence, accuracy, color=BLUE, linewidth=1)
    axes.scatter(confidence, accuracy, 8 + 300 * support / support.sum(), color=BLUE, clip_on=False)
    axes.set(
        xlabel="Confidence (marker area shows bin size)",
        ylabel="Accuracy",
        xlim=(0, 1.02),
        ylim=(0, 1.02),
        title=f"Reliability (calibration error {scores.calibration_error:.3f})",
    )


# Each key is a value of `--figure`, and also the field of `Scores` that the figure requires.
_DRAW_FUNCTIONS: dict[str, Callable[[Axes, Scores], None]] = {
    "confusion": _draw_confusion_matrix,
    "classes": _draw_class_scores,
    "folds": _draw_fold_accuracies,
    "reliability": _draw_reliability_diagram,
}


def list_available_figures(scores: Scores) -> list[str]:
    """Return the names of the figures for which `scores` contains data. The first two are always available."""
    return [name for name in _DRAW_FUNCTIONS if getattr(scores, name)]


def plot_figure(scores: Scores, name: str) -> Figure:
    """Plot the figure `name`, which must be one of `list_available_figures(scores)`."""
    matrix_size = _compute_matrix_size(scores)
    sizes = {
        "confusion": (matrix_size + 1.1, matrix_size),
        "classes": (6.5, max(1.8, matrix_size - 2) + len(scores.classes) / 50),
    }
    figure = create_figure(*sizes.get(name, (4.2, 3.4)))
    _DRAW_FUNCTIONS[name](figure.subplots(), scores)
    return figure


def plot_all_figures(scores: Scores) -> Figure:
    """Plot the confusion matrix and the class scores in one row, and any other available figures in a second row."""
    matrix_size = _compute_matrix_size(scores)
    names = list_available_figures(scores)
    second_row_count = len(names) - 2
    figure = create_figure(matrix_size + 5.7, matrix_size + (3 if second_row_count else 0))
    rows: Any = figure.subfigures(2, height_ratios=(matrix_size, 3)) if second_row_count else [figure]
    panels = list(rows[0].subplots(1, 2, width_ratios=(matrix_size, 3.5)))
    if second_row_count:
        panels.extend(rows[1].subplots(1, second_row_count, squeeze=False)[0])
    for axes, name in zip(panels, names):
        _DRAW_FUNCTIONS[name](axes, scores)
    return figure
