"""Build the ONNX graph of an embedding whose network takes overlapping patches of a mel spectrogram."""

from collections.abc import Callable

import numpy as np

from asctool.features.onnx_mel import MelConfig, add_mel_spectrogram
from asctool.onnx_utils import GraphBuilder

_EPSILON = 1e-20


def build_embedding_graph(
    config: MelConfig, patch_frames: int, add_layers: Callable[[GraphBuilder, str], list[str]]
) -> bytes:
    """Return a graph from `signal`, (samples,), to `embedding`, which does not depend on the signal's gain.

    `add_layers` adds the network on mel patches, (patches, 1, patch_frames, bands), and returns the layers to embed,
    each (patches, values). The embedding contains each layer's mean over the patches, and the last layer's maximum.
    """
    graph = GraphBuilder("embedding.")
    signal = _normalize_and_tile(graph, "signal", (patch_frames - 1) * config.hop_length + len(config.window))
    patches = _extract_patches(graph, add_mel_spectrogram(graph, signal, config), patch_frames)
    layers = add_layers(graph, patches)

    # Patches are weighted by loudness, so that the silence around a short sound does not dominate the mean.
    loudness = graph.add("Pow", graph.add("ReduceMean", patches, [1, 2, 3], keepdims=0), 0.5 / config.power)
    weights = graph.add("Div", loudness, graph.add("Max", graph.add("ReduceSum", loudness), _EPSILON))
    means = [graph.add("MatMul", weights, layer) for layer in layers]
    maxima = graph.add("ReduceMax", layers[-1], [0], keepdims=0)
    # ReLU activations are skewed, and a linear classifier performs better on their square roots.
    embedding = graph.add("Sqrt", graph.add("Concat", *means, maxima, axis=0))
    return graph.serialize({"signal": ["samples"]}, {"embedding": embedding})


def _normalize_and_tile(graph: GraphBuilder, signal: str, min_length: int) -> str:
    """Add nodes that scale `signal` to a peak of 1, and tile it if it has fewer than `min_length` samples."""
    peak = graph.add("Max", graph.add("ReduceMax", graph.add("Abs", signal)), _EPSILON)
    length = graph.add("Size", signal)
    indices = graph.add("Mod", graph.add("Range", 0, graph.add("Max", length, min_length), 1), length)
    return graph.add("Gather", graph.add("Div", signal, peak), indices)


def _extract_patches(graph: GraphBuilder, spectrogram: str, patch_frames: int) -> str:
    """Add patches, (patches, 1, patch_frames, bands), with 50% overlap. The last patch is aligned to the end."""
    hop_frames = patch_frames // 2
    max_start = graph.add("Sub", graph.add("Gather", graph.add("Shape", spectrogram), 0), patch_frames)
    starts = graph.add("Min", graph.add("Range", 0, graph.add("Add", max_start, hop_frames), hop_frames), max_start)
    frame_indices = graph.add("Add", graph.add("Reshape", starts, [-1, 1, 1]), np.arange(patch_frames))
    return graph.add("Gather", spectrogram, frame_indices)
