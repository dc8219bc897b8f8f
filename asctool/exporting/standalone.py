"""Combine a model's graph with its front end and pooling into one graph from a waveform to class probabilities."""

import json

import onnx
import torch

from asctool.exporting.graph import trace_module
from asctool.exporting.traceable import EmbeddingPreprocessing, Pooling, SpectrogramPreprocessing
from asctool.features.delta import build_delta_matrix
from asctool.features.frontend import Frontend
from asctool.features.mel import get_log_scale
from asctool.features.onnx_mel import MelConfig, add_log_scale, add_mel_spectrogram
from asctool.features.views.embeddings.onnx_embedder import OnnxEmbedder, is_onnx_embedding, load_onnx_embedder
from asctool.features.views.embeddings.view import EmbeddingView
from asctool.features.views.registry import get_view
from asctool.files.class_map import ClassMap
from asctool.files.model import ModelSettings
from asctool.files.tables.schema import DROPPED_CLASS, DROPPED_COLUMN
from asctool.onnx_utils import OPSET, GraphBuilder, load_with_prefix
from asctool.settings import serialize_settings

EXPORTABLE_VIEWS = ("mono", "lr", "ms")
_MAX_CHANNELS = 64


def get_onnx_embedder(view_name: str) -> OnnxEmbedder | None:
    """Return the embedder of the view, or None if the view is not an embedding with an ONNX graph."""
    view = get_view(view_name)
    return (
        load_onnx_embedder(view.model, "cpu")  # explicit, because the arguments are the cache key
        if isinstance(view, EmbeddingView) and is_onnx_embedding(view.model)
        else None
    )


def _add_channel_check(graph: GraphBuilder, waveform: str) -> str:
    """Add a copy of `waveform` that fails at run time if the waveform is probably transposed."""
    # ONNX has no assertions, but an out-of-range Gather fails, and the error message contains the node's name.
    channel_count = graph.add("Gather", graph.add("Shape", waveform), 1)
    unit_gain = graph.add("Gather", [1.0], graph.add("Div", channel_count, _MAX_CHANNELS + 1))
    graph.nodes[-1].name = f"waveform must be samples x channels, with at most {_MAX_CHANNELS} channels"
    return graph.add("Mul", waveform, unit_gain)


def _add_logmel_windows(
    graph: GraphBuilder, signals: str, frame_indices: str, settings: ModelSettings, frontend: Frontend
) -> str:
    """Add the model's input, (batch, channels, frames, bands), from the outputs of `SpectrogramPreprocessing`."""
    spectrogram = add_mel_spectrogram(graph, signals, MelConfig.from_frontend(frontend, precompute=False))
    logmel = add_log_scale(graph, spectrogram, frontend)
    if (dynamic_range := get_log_scale(frontend)[2]) is not None:
        logmel = graph.add("Max", logmel, graph.add("Sub", graph.add("ReduceMax", logmel), dynamic_range))
    logmel = graph.add("Reshape", logmel, [-1, len(get_view(settings.view).channel_names), frontend.n_mels])
    windows = graph.add("Transpose", graph.add("Gather", logmel, frame_indices), perm=[0, 2, 1, 3])
    if not settings.feature_config.mwfd:
        return windows
    relative_levels = graph.add("Sub", windows, graph.add("Gather", windows, [0], axis=3))
    deltas = [
        graph.add("MatMul", relative_levels, build_delta_matrix(frontend.n_mels, width))
        for width in settings.feature_config.mwfd
    ]
    return graph.add("Concat", windows, *deltas, axis=1 if settings.feature_config.layout == "stack" else 0)


def _add_features(
    graph: GraphBuilder, waveform: str, settings: ModelSettings, frontend: Frontend, input_rate: int
) -> tuple[str, str, str]:
    """Add the front end, and return the model's features, their variant indices and the non-silent window mask."""
    example = (torch.ones(input_rate, max(2, settings.feature_config.channel or 0)),)
    axes = {"waveform": {0: "samples", 1: "channels"}, "signal": {}, "variant": {}, "mask": {}}
    if embedder := get_onnx_embedder(settings.view):
        traced = trace_module(EmbeddingPreprocessing(settings, frontend, input_rate), example, axes)
        signal, variant, mask = graph.add_graph(load_with_prefix(traced, "<"), waveform)
        (embedding,) = graph.add_graph(load_with_prefix(embedder.graph, "~"), signal)
        return graph.add("Reshape", embedding, [1, 1, 1, -1]), variant, mask
    traced = trace_module(SpectrogramPreprocessing(settings, frontend, input_rate), example, axes | {"frames": {}})
    signals, variant, mask, frame_indices = graph.add_graph(load_with_prefix(traced, "<"), waveform)
    return _add_logmel_windows(graph, signals, frame_indices, settings, frontend), variant, mask


def build_standalone_graph(
    model_graph: bytes, settings: ModelSettings, frontend: Frontend, input_rate: int, class_map: ClassMap | None
) -> bytes:
    """Return `model_graph` with the front end and the pooling of `settings`.

    The input is `waveform`, (samples, channels) at `input_rate`. The output is `probabilities`, (classes,), and the
    scalar `dropped_probability` if `class_map` drops classes.
    """
    graph = GraphBuilder("#")
    features, variant, mask = _add_features(
        graph, _add_channel_check(graph, "waveform"), settings, frontend, input_rate
    )

    model = onnx.load_from_string(model_graph)
    if next(opset.version for opset in model.opset_import if not opset.domain) != OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    logits = graph.add_graph(model.graph, features, variant)[0]

    example = torch.zeros(2 * len(settings.feature_config.variants), len(settings.classes)), torch.ones(2)
    pooling = Pooling(settings, class_map)
    classes = [name for name in pooling.classes if name != DROPPED_CLASS]
    output_shapes = {"probabilities": [len(classes)], **({DROPPED_COLUMN: []} if classes != pooling.classes else {})}
    axes = {"logits": {0: "batch"}, "mask": {0: "windows"}, **{name: {} for name in output_shapes}}
    outputs = graph.add_graph(load_with_prefix(trace_module(pooling, example, axes), ">"), logits, mask)
    return graph.serialize(
        inputs={"waveform": ["samples", "channels"]},
        outputs=dict(zip(output_shapes, outputs)),
        output_shapes=output_shapes,
        metadata={
            "classes": json.dumps(classes),
            "sample_rate": str(input_rate),
            "min_confidence": str(settings.uncertainty.min_confidence if settings.uncertainty else 0.0),
            "stretch_s": str(settings.feature_config.stretch_s),
            **({"notice": "\n".join(settings.notices)} if settings.notices else {}),
            **({"class_map": json.dumps(class_map.to_receipt())} if class_map else {}),
            "asctool": json.dumps(serialize_settings(settings)),
        },
    )
