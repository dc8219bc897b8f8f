"""Builds the model's ONNX graph, which selects its heads by the frame count of the input."""

from collections.abc import Iterable

import onnx
import torch
from model import EMBEDDING_COLUMNS, INPUT_SPEC, SceneClassifier
from sources import SOURCES

from asctool.arrays import FloatArray
from asctool.exporting.graph import fold_batch_norms, trace_module
from asctool.exporting.quantization import quantize_inner_convolutions
from asctool.onnx_utils import GraphBuilder, find_ancestors

SCENE_OUTPUT = "logits"
TAG_OUTPUT = "tags"
_SIZE_BY_OUTPUT = {TAG_OUTPUT: len(SOURCES), "embedding": EMBEDDING_COLUMNS.stop - EMBEDDING_COLUMNS.start}


def build_model_graph(classifier: SceneClassifier, calibration_logmels: Iterable[FloatArray]) -> bytes:
    """Export `classifier`, with its inner convolutions quantized to 8 bits.

    `calibration_logmels` are full-length windows, (1, frames, bands), that determine the quantization ranges.
    """
    fold_batch_norms(classifier.eval())
    example_input = torch.zeros(2, INPUT_SPEC.channels, INPUT_SPEC.frames, INPUT_SPEC.bands)
    output_axes = {name: {0: "batch"} for name in ("short", "whole", *_SIZE_BY_OUTPUT)}
    graph = trace_module(classifier, (example_input,), {"features": {0: "batch", 2: "frames"}, **output_axes})
    return _merge_outputs(quantize_inner_convolutions(graph, ((logmel[None], 0) for logmel in calibration_logmels)))


def _merge_outputs(graph: bytes) -> bytes:
    """Replace the outputs `short` and `whole` by one output, which an If node selects.

    The nodes that only one of them needs move into its branch, so they do not run for the other window length.
    """
    model = onnx.load_from_string(graph)
    shared_names = {node.output[0] for name in _SIZE_BY_OUTPUT for node in find_ancestors(model.graph, name)[0]}
    nodes_by_branch = {name: find_ancestors(model.graph, name)[0] for name in ("whole", "short")}
    shared_names |= set.intersection(*({node.output[0] for node in nodes} for nodes in nodes_by_branch.values()))

    def make_output(name: str, size: int = INPUT_SPEC.classes) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])

    def make_branch(name: str) -> onnx.GraphProto:
        nodes = [node for node in nodes_by_branch[name] if node.output[0] not in shared_names]
        return onnx.helper.make_graph(nodes, name, [], [make_output(name)])

    builder = GraphBuilder("choice.")
    is_whole = builder.add("Equal", builder.add("Gather", builder.add("Shape", "features"), 2), INPUT_SPEC.frames)
    branches = {"then_branch": make_branch("whole"), "else_branch": make_branch("short")}
    nodes = [node for node in model.graph.node if node.output[0] in shared_names]
    nodes += [*builder.nodes, onnx.helper.make_node("If", [is_whole], [SCENE_OUTPUT], **branches)]
    outputs = [make_output(SCENE_OUTPUT), *(make_output(name, size) for name, size in _SIZE_BY_OUTPUT.items())]
    initializers = [*model.graph.initializer, *builder.constants]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "model", model.graph.input, outputs, initializers))
    return model.SerializeToString()
