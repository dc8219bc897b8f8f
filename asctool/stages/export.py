"""Export a model as a self-contained ONNX file."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.arrow_utils import to_string_array
from asctool.device import open_session
from asctool.errors import AsctoolError, UsageError, logger
from asctool.exporting.complexity import DCASE_LIMITS, UnknownCostError, count_macs, count_parameters
from asctool.exporting.graph import extract_logits_graph
from asctool.exporting.quantization import count_float_bytes, is_quantized, quantize_graph
from asctool.exporting.resampling import validate_rate_ratio
from asctool.exporting.standalone import EXPORTABLE_VIEWS, build_standalone_graph, get_onnx_embedder
from asctool.features.resampling import resample
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.features.views.embeddings.onnx_embedder import OnnxEmbedder
from asctool.features.windows import compute_window_starts, take_windows
from asctool.files.audio.decoding import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from asctool.files.class_map import ClassMap, ClassMapArgument, read_class_map
from asctool.files.extensions import require_extension
from asctool.files.model import Model, ModelSettings, find_single_model_file, find_training_store, write_model
from asctool.files.names import match_names
from asctool.files.sources import PathLike
from asctool.files.store.index import Store, open_store
from asctool.files.tables.schema import DROPPED_COLUMN, get_classes, get_probabilities
from asctool.inference.model_set import ModelSet
from asctool.outputs.cache_key import build_receipt_settings
from asctool.outputs.locking import OutputFile
from asctool.stages.predict import predict_array

_MAX_CALIBRATION_STRETCHES = 200
_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.05  # a small rounding difference can change an activation by a whole quantization step


def export(
    model: PathLike,
    output: PathLike,
    *,
    int8: bool = False,
    store: PathLike | None = None,
    sample_rate: int | None = None,
    class_map: ClassMapArgument = None,
    dcase: bool = False,
    force: bool = False,
) -> pa.Table:
    """Write a model as one ONNX file that takes a waveform and returns class probabilities.

    Args:
        model: A model file, a directory that contains one model, or `builtin`.
        output: The `.onnx` file. With the extension `.npz`, an asctool model file is written, to evaluate `int8`.
        int8: Quantize the convolutional, dense and recurrent layers to 8 bits, and log what remains in float32.
        store: The store on which `int8` is calibrated. The default is the model's training store.
        sample_rate: The sample rate of the input in Hz, from which the graph resamples. The default is the model's.
        class_map: A file or a mapping that merges, renames or drops classes, `coarse`, or a list of these.
        dcase: Add the column `within_dcase_limits`: whether the model meets DCASE's low-complexity limits.
        force: Replace an existing output that was written with other settings or by another program.

    Returns:
        A table with one row: the parameter count, the sizes in bytes, the MACs per second, and the maximum difference
        from the probabilities of `predict`. If an operator's MACs are unknown, the MACs and the verdict are null.

    Example:
        >>> sizes = asctool.export("runs/fold1-seed0.npz", "scene.onnx")
    """
    is_model_file = require_extension("-o", output, "an ONNX graph or a model file", (".onnx", ".npz")) == ".npz"
    model_path = find_single_model_file(model)
    model_set = ModelSet.load([model_path])
    original = exported = model_set.models[0]
    settings = original.settings
    frontend = settings.feature_config.frontend
    embedder = get_onnx_embedder(settings.view)
    if frontend is None or not (embedder or settings.view in EXPORTABLE_VIEWS):
        subject = f"the view {settings.view}" if frontend else "a view from a user's script"
        raise AsctoolError(
            f"{model}: {subject} cannot be exported; train on {', '.join(EXPORTABLE_VIEWS)}, "
            "or the embedding yamnet or builtin"
        )
    if embedder:
        frontend = replace(frontend, sample_rate=embedder.sample_rate, f_min=0.0, f_max=None)
    if is_model_file and (sample_rate is not None or class_map):
        raise UsageError("--sample-rate and --class-map apply only to ONNX files; pass an -o that ends in .onnx")
    if sample_rate is not None:
        _validate_input_rate(sample_rate, frontend.sample_rate, settings)
    if mapping := read_class_map(class_map):
        mapping.validate_classes(settings.classes, "the model")
    receipt_settings = build_receipt_settings(
        "export",
        {
            "model": model_set.digests,
            "int8": int8,
            "store": store,
            **({"sample_rate": sample_rate} if sample_rate else {}),
            **({"class_map": mapping.to_receipt()} if mapping else {}),
        },
    )
    output_file = OutputFile(Path(output), receipt_settings, force)
    if int8:
        if not (store_path := store or find_training_store(model_path)):
            raise UsageError(f"{model}: --int8 requires features for calibration; pass --store")
        model_set.validate_store_compatibility(calibration_store := open_store(store_path))
        batches = _iter_calibration_batches(calibration_store, original)
        exported = replace(original, graph=quantize_graph(original.graph, batches))
    logits_graph = extract_logits_graph(exported.graph)
    input_rate = sample_rate or frontend.sample_rate
    graph = build_standalone_graph(logits_graph, settings, frontend, input_rate, mapping)

    difference = _measure_max_difference(graph, exported, input_rate, mapping)
    tolerance = _INT8_TOLERANCE if is_quantized(exported.graph) else _TOLERANCE
    if not difference <= tolerance and settings.pool != "vote":
        raise AsctoolError(
            f"{model}: the exported graph differs from predict by {difference:.2g}, more than the tolerance of "
            f"{tolerance:g}; nothing was written"
        )
    with output_file, output_file.write_atomically() as temporary_path:
        if is_model_file:
            write_model(temporary_path, exported)
        else:
            temporary_path.write_bytes(graph)
    if int8:
        _log_float_parameters(logits_graph, embedder)
    embedder_parameter_count, embedder_bytes = count_parameters(embedder.graph) if embedder else (0, 0)
    summary: dict[str, Any] = {
        "parameters": count_parameters(extract_logits_graph(original.graph))[0] + embedder_parameter_count,
        "parameter_bytes": count_parameters(logits_graph)[1] + embedder_bytes,
        "file_bytes": len(graph),
        "macs_per_second": None,
        "difference": difference,
    }
    try:
        summary["macs_per_second"] = _count_macs_per_second(original, embedder)
    except UnknownCostError as error:
        logger.warning(f"{model}: the MACs are not counted, because the cost of these operators is unknown: {error}.")
    if dcase:
        summary["within_dcase_limits"] = (
            None
            if summary["macs_per_second"] is None
            else all(summary[key] <= limit for key, limit in DCASE_LIMITS.items())
        )
    return pa.Table.from_pylist([summary])


def _log_float_parameters(graph: bytes, embedder: OnnxEmbedder | None) -> None:
    """Log the sizes of the parameters that `--int8` has not quantized, in descending order."""
    sizes = count_float_bytes(graph)
    labels = {operator: f"{operator} layers" for operator in sizes} | {"other": "scales, offsets and other constants"}
    if embedder:
        sizes["embedder"] = count_float_bytes(embedder.graph).total()
        labels["embedder"] = "the embedding network, which --int8 does not change"
    items = [f"{size:,} bytes in {labels[key]}" for key, size in sizes.most_common()]
    logger.info(f"These parameters remain in float32: {'; '.join(items) or 'none'}.")


def _validate_input_rate(input_rate: int, model_rate: int, settings: ModelSettings) -> None:
    if not MIN_SAMPLE_RATE <= input_rate <= MAX_SAMPLE_RATE:
        raise UsageError(f"--sample-rate must be from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, but is {input_rate}")
    validate_rate_ratio(input_rate, model_rate)
    if settings.uncertainty and input_rate / 2 < (min_bandwidth_hz := settings.uncertainty.min_bandwidth_hz):
        logger.warning(
            f"Audio at {input_rate} Hz lacks the bandwidth of {min_bandwidth_hz / 1000:.1f} kHz that the model "
            "requires, so the probabilities are unreliable. Record at a higher sample rate, or train on such audio."
        )


def _count_macs_per_second(model: Model, embedder: OnnxEmbedder | None) -> int:
    """Return the MACs for a clip of 1 s, as DCASE counts them. A window that is longer than 1 s counts in full."""
    graph = extract_logits_graph(model.graph)
    frame_count = int(model.settings.frame_rate) + 1
    window_frames = model.settings.get_window_frames(frame_count)
    _, channel_count, _, band_count = open_session(graph).get_inputs()[0].shape
    window_macs = count_macs(graph, np.zeros((1, channel_count, window_frames, band_count), np.float32))
    if embedder:
        return count_macs(embedder.graph, np.zeros(embedder.sample_rate, np.float32)) + window_macs
    window_count = len(compute_window_starts(frame_count, window_frames))
    return window_macs * window_count * len(model.settings.feature_config.variants)


def _iter_calibration_batches(store: Store, model: Model) -> Iterator[tuple[FloatArray, int]]:
    """Yield (windows, variant index) pairs from random stretches of `store`, excluding the test clips of `model`."""
    settings = model.settings
    variants = settings.feature_config.variants
    file_indices = match_names(to_string_array(model.held_out), to_string_array(store.files), store.path)
    test_files = {store.files[index] for index in file_indices if index >= 0}
    entries = [
        entry
        for entry in store.entries
        if entry.view == settings.view and entry.variant in variants and entry.file not in test_files
    ]
    if not entries:
        raise AsctoolError(f"{store.path}: contains only the model's test clips; pass a --store with training clips")
    for index in np.random.default_rng(0).permutation(len(entries))[:_MAX_CALIBRATION_STRETCHES]:
        entry = entries[index]
        starts = compute_window_starts(entry.frames, settings.window_frames)[:4]
        windows = take_windows(store.shards.read_features(entry), starts, settings.window_frames)
        yield windows, variants.index(entry.variant)


def _measure_max_difference(graph: bytes, model: Model, sample_rate: int, class_map: ClassMap | None) -> float:
    """Return the maximum absolute difference between the probabilities of `graph` and those of `predict`.

    The inputs are synthetic scenes: a full stretch, an irregular length, and a clip much shorter than a window.
    """
    session = open_session(graph)
    config = model.settings.feature_config
    mappings = class_map.to_receipt() if class_map else None
    differences = []
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory) / "model.npz"
        write_model(model_path, replace(model, settings=replace(model.settings, notice=None)))
        for seed, (scene, fraction) in enumerate((("park", 1), ("street", 0.83), ("bus", 0.05))):
            stereo = synthesize_scene(scene, fraction * min(config.stretch_s, 10), seed).T.astype(np.float32)
            stereo = resample(stereo, SYNTHETIC_SAMPLE_RATE, sample_rate)
            stereo += np.random.default_rng(0).normal(0, 1e-3, stereo.shape)  # masks rounding errors in empty bands
            waveform = np.ascontiguousarray(np.resize(stereo, (max(2, config.channel or 0), stereo.shape[1])).T)
            row = predict_array(waveform, sample_rate, model_path, class_map=mappings)
            expected = get_probabilities(row, get_classes(row) if class_map else model.settings.classes)[0]
            if DROPPED_COLUMN in row.column_names:
                expected = np.append(expected, row[DROPPED_COLUMN])
            differences.append(np.abs(np.hstack(session.run(None, {"waveform": waveform})) - expected).max())
    return float(np.max(differences))
