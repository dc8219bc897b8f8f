"""The `plot` command: select the figure for a store, a model or a table, and write it as an image file."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.figure import Figure

from asctool.arrow_utils import get_column_or_nulls, to_string_array
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import AsctoolError, UsageError, format_truncated_list, logger, require_choice
from asctool.evaluation.alignment import EvaluationOverrides
from asctool.evaluation.pipeline import evaluate_system
from asctool.execution.table_scan import read_table
from asctool.features.windows import compute_window_starts, take_windows
from asctool.files.model import find_model_files, is_model, read_model
from asctool.files.names import match_names
from asctool.files.sources import PathLike
from asctool.files.store.index import is_store, open_store
from asctool.files.tables.reader import open_tables
from asctool.files.tables.schema import build_prediction_table, get_probabilities
from asctool.inference.model_set import ModelSet
from asctool.outputs.cache_key import build_receipt_settings, get_input_locations
from asctool.outputs.locking import OutputFile
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory
from asctool.reports.canvas import apply_figure_style, assign_class_colors, render_figure
from asctool.reports.features import plot_tsne, plot_views
from asctool.reports.scores import list_available_figures, plot_all_figures, plot_figure
from asctool.reports.time_series import plot_timeline, plot_training_curves
from asctool.training.dataset import load_dataset

_IMAGE_FORMATS = ("png", "svg", "pdf")
_TSNE_SAMPLE_FRACTION = 0.2
_TSNE_SAMPLE_COUNT_RANGE = 100, 4000
_MAX_TIMELINE_COUNT = 12


def plot(
    path: PathLike,
    output: PathLike,
    label_options: LabelOptions,
    clip: str | None = None,
    tsne: PathLike | None = None,
    figure: str | None = None,
    partial: bool = False,
    allow_seen: bool = False,
    allow_leaks: bool = False,
    force: bool = False,
) -> None:
    """Plot the store, model or table at `path` to the image file `output`. The arguments match `asctool plot`."""
    image_format = Path(output).suffix[1:].lower()
    require_choice(f"-o {output}: the extension", image_format, _IMAGE_FORMATS)
    settings = build_receipt_settings(
        "plot",
        {
            "path": get_input_locations([path]),
            "label_options": label_options.to_receipt(),
            "clip": clip,
            "tsne": tsne,
            "figure": figure,
            "partial": partial,
            "allow_seen": allow_seen,
            "allow_leaks": allow_leaks,
            "tables": get_input_locations([path]),
        },
    )
    with OutputFile(Path(output), settings, force) as output_file, apply_figure_style():
        if tsne:
            plotted_figure = _plot_model_activations(path, tsne, label_options)
        elif is_store(path):
            plotted_figure = _plot_store_views(path, clip)
        elif is_model(path):
            plotted_figure = _plot_model_history(path)
        elif not label_options.paths:
            plotted_figure = _plot_table_timeline(path, clip)
        else:
            scores = evaluate_system(
                [path], label_options, EvaluationOverrides(partial, allow_seen, allow_leaks)
            ).scores
            require_choice("--figure", figure or "confusion", list_available_figures(scores))
            plotted_figure = plot_figure(scores, figure) if figure else plot_all_figures(scores)
        with output_file.write_atomically() as temporary_path:
            temporary_path.write_bytes(render_figure(plotted_figure, image_format))


def _find_clip(clip: str, files: list[str], origin: PathLike) -> str:
    """Return the entry of `files` that `--clip` matches. `origin` is the store or table that lists them."""
    if (index := match_names(to_string_array([clip]), to_string_array(files), origin)[0]) < 0:
        raise UsageError(f"--clip {clip}: {origin} contains no such clip; choose from {format_truncated_list(files)}")
    return str(files[index])


def _plot_store_views(path: PathLike, clip: str | None) -> Figure:
    """Plot the views of the first stretch of `clip`, which defaults to the store's first clip."""
    store = open_store(path)
    name = _find_clip(clip, store.files, path) if clip else store.files[0]
    stretch_entries = next(entries for entries in store.group_by_stretch() if entries[0].file == name)
    return plot_views(name, store.shards.read_stretch(stretch_entries), store.feature_config.frontend)


def _plot_model_history(path: PathLike) -> Figure:
    """Plot the training curves of each member of each model at `path`."""
    histories: dict[str, list[dict[str, Any]]] = {}
    for file in find_model_files(path):
        rows = read_model(file).training.get("history", [])
        has_multiple_members = len({row["member"] for row in rows}) > 1
        for row in rows:
            name = f"{file.stem}, member {row['member']}" if has_multiple_members else file.stem
            histories.setdefault(name, []).append(row)
    if not histories:
        raise AsctoolError(
            f"{path}: has no training curves, because it was not trained in epochs; plot its predictions instead"
        )
    return plot_training_curves(histories)


def _plot_model_activations(path: PathLike, store_path: PathLike, label_options: LabelOptions) -> Figure:
    """Plot a t-SNE of the activations of the first model at `path`.

    The inputs are a random sample of the test windows of the model's fold, or of all windows if it has no fold.
    """
    from asctool.inference.activations import compute_block_activations

    model_set = ModelSet.load(find_model_files(path)[:1])
    store = open_store(store_path)
    model_set.validate_store_compatibility(store)
    model = model_set.models[0]
    window_frames = model.settings.window_frames
    dataset = load_dataset(store, model.settings.view, label_options)
    test_files = model_set.assign_models(dataset.files, bool(model.held_out))
    windows = [
        (dataset.entries[entry_index], start_frame + offset, label)
        for entry_index, start_frame, stop_frame, label, clip_index in dataset.spans.to_rows()
        if dataset.files[clip_index] in test_files
        and dataset.entries[entry_index].variant == model.settings.feature_config.variants[0]
        for offset in compute_window_starts(stop_frame - start_frame, window_frames)
    ]
    if len(windows) < 5:
        raise AsctoolError(f"{store_path}: contains only {len(windows)} test windows; t-SNE requires at least 5")
    sample_count = int(np.clip(_TSNE_SAMPLE_FRACTION * len(windows), *_TSNE_SAMPLE_COUNT_RANGE))
    samples = [windows[index] for index in np.sort(np.random.default_rng(0).permutation(len(windows))[:sample_count])]
    inputs = np.concatenate(
        [
            take_windows(store.shards.read_features(entry), np.array([start]), window_frames)
            for entry, start, _ in samples
        ]
    )
    activations = compute_block_activations(model.graph, path, inputs, np.zeros(len(inputs), int))
    return plot_tsne(
        activations,
        np.array([label for *_, label in samples]),
        dataset.classes,
        assign_class_colors({*model.settings.classes, *dataset.classes}),
    )


def _plot_table_timeline(path: PathLike, clip: str | None) -> Figure:
    """Plot the timeline of `clip`, or of the table's first files. Window rows are merged into segments."""
    readers = open_tables([path])
    if not all(reader.has_column("start_s") and reader.has_column("end_s") for reader in readers):
        raise UsageError(
            f"{path}: a timeline requires the columns start_s and end_s; pass --labels to plot scores instead"
        )
    table = pa.concat_tables([read_table(reader) for reader in readers], promote_options="permissive")
    if pc.any(pc.equal(get_column_or_nulls(table, "level"), "window")).as_py():
        table = Aggregation(timeline=True).apply(WindowsInMemory(table))
    elif "label" not in table.column_names:
        table = build_prediction_table(
            dict(zip(table.column_names, table.columns)),
            readers[0].classes,
            get_probabilities(table, readers[0].classes),
        )
    files = sorted(pc.unique(table["file"]).to_pylist())
    plotted_files = [_find_clip(clip, files, path)] if clip else files[:_MAX_TIMELINE_COUNT]
    if not clip and len(plotted_files) < len(files):
        logger.warning(f"Plotted the first {len(plotted_files)} of {len(files)} files; select another with --clip.")
    return plot_timeline(table.filter(pc.is_in(table["file"], to_string_array(plotted_files))), readers[0].classes)
