"""Figures of features: the views of a clip, and t-SNE projections of a network's activations."""

import math

import numpy as np
from matplotlib.figure import Figure

from asctool.arrays import FloatArray, IntArray
from asctool.features.delta import STATIC
from asctool.features.feature_config import StretchFeatures
from asctool.features.frontend import Frontend
from asctool.features.mel import compute_band_edges_hz
from asctool.features.views.registry import get_view
from asctool.reports.canvas import Palette, compute_frequency_ticks, create_figure, truncate_label

_MAX_COLUMN_COUNT = 4
_MAX_PANEL_COUNT = 32


def plot_views(clip_name: str, stretch: StretchFeatures, frontend: Frontend | None) -> Figure:
    """Plot one panel per view, variant and channel of `stretch`, as in Figure 1 of Han, Park and Lee (2017).

    The two channels of a stereo or HPSS view share one color scale.
    """
    panels = []
    for (view_name, variant), array in stretch.arrays.items():
        view = get_view(view_name)
        channel_names = view.channel_names
        is_pair = len(array) == len(channel_names) == 2
        if not is_pair:
            channel_names = ("",) if len(array) == 1 else tuple(f"channel {index + 1}" for index in range(len(array)))
        for channel_name, channel in zip(channel_names, array):
            title = ", ".join(
                filter(None, (truncate_label(view_name), channel_name, "" if variant == STATIC else variant))
            )
            panels.append(
                (title, channel, np.percentile(array if is_pair else channel, (1, 99.9)), view.is_spectrogram)
            )
    panels = panels[:_MAX_PANEL_COUNT]
    column_count = min(_MAX_COLUMN_COUNT, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    figure = create_figure(max(6, 3.7 * column_count), 0.5 + 2.3 * row_count)
    for index, (title, values, (vmin, vmax), is_spectrogram) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        image = axes.imshow(
            values.T,
            origin="lower",
            aspect="auto",
            cmap="magma",
            vmin=vmin,
            vmax=vmax,
            extent=(stretch.start_s, stretch.end_s, 0, values.shape[1]),
        )
        figure.colorbar(image, pad=0.02).ax.set_title(
            "dB" if frontend and frontend.log == "db" and is_spectrogram else "", size=8
        )
        axes.set(title=title, ylabel="Hz" if frontend and is_spectrogram else "Band")
        if frontend and is_spectrogram:
            ticks = compute_frequency_ticks(compute_band_edges_hz(frontend)[1:-1])
            axes.set_yticks([position * values.shape[1] for position in ticks.values()], list(ticks))
    figure.suptitle(truncate_label(clip_name))
    figure.supxlabel("Seconds", fontsize=9)
    return figure


def plot_tsne(activations: dict[str, FloatArray], labels: IntArray, classes: list[str], palette: Palette) -> Figure:
    """Plot a t-SNE projection of each layer's activations, as in Figure 4 of Han and Lee (2016).

    `activations` maps up to five layer names to arrays of shape (windows, features). `labels` contains each window's
    index into `classes`.
    """
    from sklearn.manifold import TSNE

    figure = create_figure(11, 7)
    *panels, legend_axes = figure.subplots(2, 3).ravel()
    for axes, (layer_name, values) in zip(panels, activations.items()):
        points = TSNE(perplexity=min(30, (len(values) - 1) / 3), init="random", random_state=0).fit_transform(values)
        handles = [
            axes.scatter(*points[labels == label].T, s=8, color=palette[name], lw=0)
            for label, name in enumerate(classes)
        ]
        axes.set(title=layer_name, xticks=[], yticks=[])
    legend_axes.axis("off")
    legend_axes.legend(
        handles,
        list(map(truncate_label, classes)),
        loc="center",
        ncols=1 + len(classes) // 18,
        markerscale=2,
        frameon=False,
    )
    return figure
