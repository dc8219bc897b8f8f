"""Builds the graph of the YAMNet tagger, whose convolutions run in 8 bits like those of its TFLite file."""

import numpy as np

from asctool.features.views.embeddings.yamnet_weights import Convolution, Yamnet
from asctool.onnx_utils import GraphBuilder

# The TFLite file clips activations at 6, which about 0.04% of them exceed. Twice that range is closer to the float
# network. It also leaves almost all values below 128, where the 16-bit sums of an x86 without VNNI cannot saturate.
_ACTIVATION_SCALE = np.float32(12 / 255)
_MAX_WEIGHT = 127
_MAX_BIAS = 1 << 30


def build_quantized_graph(network: Yamnet) -> bytes:
    """Return `network.build_tagger_graph()` with 8-bit weights and activations after the first convolution.

    ONNX Runtime fuses each convolution with the adjacent conversions into an integer operator.
    """
    graph = GraphBuilder()
    first_layer, *other_layers = network.convolutions
    activations = _add_quantized_relu(
        graph, graph.add("Conv", "patches", first_layer.kernel, first_layer.bias, **first_layer.attributes)
    )
    for layer in other_layers:
        activations = _add_quantized_relu(graph, _add_quantized_convolution(graph, layer, activations))
    return network.serialize_tagger(graph, activations)


def _add_quantized_relu(graph: GraphBuilder, values: str) -> str:
    """Add nodes that round `values` to unsigned 8-bit steps, which sets the negative ones to 0."""
    parameters = graph.add_constant(_ACTIVATION_SCALE), graph.add_tensor(np.zeros((), np.uint8))
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", values, *parameters), *parameters)


def _add_quantized_convolution(graph: GraphBuilder, layer: Convolution, activations: str) -> str:
    """Add `layer` with one weight scale per output channel. That restores the integers of the TFLite file."""
    scales = np.abs(layer.kernel).max(axis=(1, 2, 3)) / _MAX_WEIGHT
    # A channel whose weights are nearly 0 needs a larger scale, so that its bias fits in 32 bits.
    scales = np.maximum(scales, (np.abs(layer.bias) + 1) / (_ACTIVATION_SCALE * _MAX_BIAS))
    kernel, bias = (
        graph.add(
            "DequantizeLinear",
            graph.add_tensor(np.rint(values.T / value_scales).T.astype(dtype)),
            value_scales,
            graph.add_tensor(np.zeros(len(values), dtype)),
            axis=0,
        )
        for values, value_scales, dtype in (
            (layer.kernel, scales, np.int8),
            (layer.bias, scales * _ACTIVATION_SCALE, np.int32),
        )
    )
    return graph.add("Conv", activations, kernel, bias, **layer.attributes)
