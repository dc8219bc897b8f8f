"""Quantize a model's graph to 8 bits."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from asctool.arrays import FloatArray
from asctool.exporting.compaction import compact_graph
from asctool.exporting.model_graph import CUSTOM_PREFIX
from asctool.exporting.operators import get_mac_formula
from asctool.onnx_utils import GraphBuilder, get_subgraphs, sort_nodes

_WEIGHT_AXIS_BY_OPERATOR = {"ConvTranspose": 1, "GRU": 1, "LSTM": 1, "MatMul": -1, "RNN": 1}
"""The layers of a custom network that get 8-bit weights but compute in float32, and their axis of output channels."""


@dataclass
class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Adapts an iterator of input feeds to the quantizer's interface."""

    feeds: Iterator[dict[str, Any]]

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def quantize_graph(graph: bytes, batches: Iterable[tuple[FloatArray, int]]) -> bytes:
    """Quantize the convolutions and dense layers of `graph` that are not quantized yet, and custom networks' weights.

    `batches` yields (windows, variant index) pairs, which calibrate the activation ranges.
    """
    model = _load_with_node_names(graph)
    graph = _quantize_operators(model, batches, ["Conv", "Gemm"], excluded_nodes=_find_quantized_layers(model))
    return _quantize_custom_weights(graph)


def quantize_inner_convolutions(graph: bytes, batches: Iterable[tuple[FloatArray, int]]) -> bytes:
    """Quantize all convolutions except the first and the last. They are the slowest and the least sensitive layers."""
    model = _load_with_node_names(graph)
    first_name, *_, last_name = (node.name for node in model.graph.node if node.op_type == "Conv")
    # The quantizer fuses a ReLU into the quantization of the preceding output.
    return _quantize_operators(model, batches, ["Conv", "Relu"], excluded_nodes=[first_name, last_name])


def is_quantized(graph: bytes) -> bool:
    """Return whether any layer of `graph` has 8-bit weights."""
    return bool(_find_quantized_layers(onnx.load_from_string(graph)))


def count_float_bytes(graph: bytes) -> Counter[str]:
    """Return the size of the float32 parameters of `graph`, by the operator that multiplies with them, or `other`."""
    model = onnx.load_from_string(graph)
    parameters = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    operators = dict.fromkeys((tensor.name for tensor in parameters), "other")
    # The parameters that each input-independent value derives from, for example by a transposition.
    sources = {tensor.name: {tensor.name} for tensor in model.graph.initializer}
    branches = [branch for node in model.graph.node for branch in get_subgraphs(node)]
    for node in (node for subgraph in (model.graph, *branches) for node in subgraph.node):
        if all(name in sources for name in node.input):
            names = set() if node.op_type == "DequantizeLinear" else set().union(*map(sources.__getitem__, node.input))
            sources |= dict.fromkeys(node.output, names)
        elif get_mac_formula(node):
            for operand in _get_operand_names(node):
                operators |= dict.fromkeys(sources.get(operand, ()), node.op_type)
    sizes: Counter[str] = Counter()
    for tensor in parameters:
        sizes[operators[tensor.name]] += onnx.numpy_helper.to_array(tensor).nbytes
    return sizes


def _get_operand_names(node: onnx.NodeProto) -> list[str]:
    """Return the inputs that the layer `node` multiplies, which precede its bias."""
    return list(node.input[: 3 if node.op_type in ("GRU", "LSTM", "RNN") else 2])


def _quantize_custom_weights(graph: bytes) -> bytes:
    """Store in 8 bits the weights of custom networks' layers in `_WEIGHT_AXIS_BY_OPERATOR`, with a scale per channel.

    The matrices of built-in networks are excluded. They are filterbanks and Gaussians, which need their precision.
    """
    model = onnx.load_from_string(graph)
    axis_by_name = {
        name: _WEIGHT_AXIS_BY_OPERATOR[node.op_type]
        for node in model.graph.node
        if node.op_type in _WEIGHT_AXIS_BY_OPERATOR
        for name in _get_operand_names(node)
        if name.startswith(CUSTOM_PREFIX)
    }
    builder = GraphBuilder()
    for tensor in model.graph.initializer:
        if tensor.name not in axis_by_name or len(tensor.dims) < 2:
            builder.constants.append(tensor)
            continue
        weights = onnx.numpy_helper.to_array(tensor)
        axis = axis_by_name[tensor.name] % weights.ndim
        peaks = np.abs(weights).max(tuple(set(range(weights.ndim)) - {axis}), keepdims=True)
        scales = np.where(peaks > 0, peaks / 127, 1)
        inputs = {
            f"{tensor.name}.int8": np.round(weights / scales).astype(np.int8),
            f"{tensor.name}.scale": scales.ravel(),
        }
        builder.constants += [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
        builder.nodes.append(onnx.helper.make_node("DequantizeLinear", list(inputs), [tensor.name], axis=axis))
    nodes = [*builder.nodes, *model.graph.node]
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "model", model.graph.input, model.graph.output, builder.constants)
    )
    return bytes(model.SerializeToString())


def _load_with_node_names(graph: bytes) -> onnx.ModelProto:
    """Parse `graph` and give each node a unique name, which the quantizer requires."""
    model = onnx.load_from_string(graph)
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}"
    return model


def _find_quantized_layers(model: onnx.ModelProto) -> list[str]:
    dequantized = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return [node.name for node in model.graph.node if node.op_type in ("Conv", "Gemm") and node.input[1] in dequantized]


def _quantize_operators(
    model: onnx.ModelProto, batches: Iterable[tuple[FloatArray, int]], operators: list[str], excluded_nodes: list[str]
) -> bytes:
    input_names = [value.name for value in model.graph.input]
    feeds = (dict(zip(input_names, (windows, np.full(len(windows), variant)))) for windows, variant in batches)
    logging.disable(logging.WARNING)  # the quantizer recommends a preprocessing step that would store the filterbanks
    try:
        with tempfile.TemporaryDirectory() as directory:
            quantization.quantize_static(
                model,
                path := Path(directory) / "int8.onnx",
                _CalibrationReader(feeds),
                op_types_to_quantize=operators,
                nodes_to_exclude=excluded_nodes,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                reduce_range=True,  # full-range products saturate on x86 processors without VNNI
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
            )
            quantized = onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
    if any(map(get_subgraphs, quantized.graph.node)):
        # The quantizer sorts by explicit inputs only, which can move an `If` before the values that its branches read.
        nodes = sort_nodes(quantized.graph)
        quantized.graph.ClearField("node")
        quantized.graph.node.extend(nodes)
    return compact_graph(quantized.SerializeToString())
