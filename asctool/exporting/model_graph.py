"""Assemble the graph of a trained model from its members. torch is imported only if a member contains a module."""

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from asctool.arrays import FloatArray
from asctool.exporting.compaction import compact_graph
from asctool.files.model import NOVELTY_OUTPUT
from asctool.onnx_utils import GraphBuilder, collect_input_names, load_with_prefix, serialize_graph
from asctool.training.input_spec import InputSpec
from asctool.training.learners.novelty import NoveltyScorer
from asctool.training.learners.task import MAX_Z_SCORE, StatisticalClassifier
from asctool.training.trainer import TrainedModel

if TYPE_CHECKING:
    from torch import nn

CUSTOM_PREFIX = "custom:"
"""Starts the name of each weight of a custom network."""
_ABSENT_CLASS_LOGIT = -1e9


def build_model_graph(trained: TrainedModel, band_count: int, class_count: int) -> bytes:
    """Return the graph of `trained`, for features with `band_count` bands and logits of all `class_count` classes.

    The inputs are `features` and, if a member uses it, `variant`. The outputs are `logits` and, if a member has a
    novelty score, `novelty`.
    """
    spec = trained.plan.window_dataset.input_spec
    builder = GraphBuilder()
    features = _add_preprocessing(builder, spec, band_count)
    weighted_logits = []
    output_shapes: dict[str, list[int | str]] = {"logits": ["batch", class_count]}
    for classifier, factor in zip(trained.classifiers, trained.factors):
        if isinstance(classifier, StatisticalClassifier):
            statistics = _add_statistics(builder, classifier, features, spec)
            if classifier.novelty and NOVELTY_OUTPUT not in output_shapes:
                builder.add_alias(add_novelty_score(builder, classifier.novelty, statistics), NOVELTY_OUTPUT)
                output_shapes[NOVELTY_OUTPUT] = ["batch"]
            if factor:
                weighted_logits.append(builder.add("Mul", _add_heads(builder, classifier, statistics), factor))
        else:
            weighted_logits.append(builder.add("Mul", _add_network(builder, classifier, features, spec), factor))
    logits = builder.add("Sum", *weighted_logits)
    if spec.classes < class_count:  # the classes without training audio get a probability of 0
        selection = np.eye(class_count)[trained.plan.classes]
        logits = builder.add("MatMul", logits, selection)
        logits = builder.add("Add", logits, _ABSENT_CLASS_LOGIT * (1 - selection.sum(0)))
    builder.add_alias(logits, "logits")
    return _serialize_model(builder, ["batch", spec.channels, spec.frames, band_count], output_shapes)


def _serialize_model(
    builder: GraphBuilder, input_shape: list[int | str], output_shapes: dict[str, list[int | str]]
) -> bytes:
    """Return the compacted graph. Only its float tensors remain initializers, because these count as parameters."""
    make_value = onnx.helper.make_tensor_value_info
    inputs = [make_value("features", onnx.TensorProto.FLOAT, input_shape)]
    if any("variant" in collect_input_names(node) for node in builder.nodes):
        inputs.append(make_value("variant", onnx.TensorProto.INT64, ["batch"]))
    outputs = [make_value(name, onnx.TensorProto.FLOAT, shape) for name, shape in output_shapes.items()]
    weights = []
    constant_nodes = []
    for tensor in builder.constants:
        if tensor.dims and tensor.data_type == onnx.TensorProto.FLOAT:
            weights.append(tensor)
        else:
            constant_nodes.append(onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
            constant_nodes[-1].attribute[0].t.ClearField("name")
    graph = onnx.helper.make_graph([*constant_nodes, *builder.nodes], "model", inputs, outputs, weights)
    return compact_graph(serialize_graph(graph))


def _add_module(builder: GraphBuilder, module: nn.Module, input_shape: tuple[int, ...], *inputs: str) -> str:
    """Trace `module` and apply it to `inputs`: a batch of `input_shape` and, if it takes one, the variant."""
    from asctool.exporting.graph import to_onnx

    graph = to_onnx(module, input_shape, takes_variant=len(inputs) > 1)
    return builder.add_graph(load_with_prefix(graph, f"{len(builder.nodes)}:"), *inputs)[0]


def _add_preprocessing(builder: GraphBuilder, spec: InputSpec, band_count: int) -> str:
    """Add the members' input: the bands that they were trained on, with the level that they were trained at."""
    features = builder.add("Slice", "features", [0], [spec.bands], [3]) if spec.bands < band_count else "features"
    if not spec.normalizes_peak:
        return features
    from asctool.training.networks.layers import PeakNormalization

    return _add_module(builder, PeakNormalization(spec), spec.window_shape, features)


def _add_network(builder: GraphBuilder, network: Any, features: str, spec: InputSpec) -> str:
    """Add the logits of the module `network`, which maps features and variants to logits."""
    from asctool.exporting.custom_graph import export_custom_network, find_custom_network

    if (custom := find_custom_network(network)) is None:
        return _add_module(builder, network, spec.window_shape, features, "variant")
    standardized = _add_module(builder, network.standardise, spec.window_shape, features, "variant")
    graph = load_with_prefix(export_custom_network(custom), f"{CUSTOM_PREFIX}{len(builder.nodes)}:")
    return builder.add_graph(graph, standardized)[0]


def _add_statistics(builder: GraphBuilder, classifier: StatisticalClassifier, features: str, spec: InputSpec) -> str:
    """Add the standardized and clipped statistics, (batch, statistics)."""

    def select_variant(values: FloatArray) -> FloatArray | str:
        return values if len(values) == 1 else builder.add("Gather", values, "variant")

    if classifier.extractor is None:
        statistics = builder.add("Flatten", features)
    else:
        statistics = _add_module(builder, classifier.extractor, spec.window_shape, features)
    centered = builder.add("Sub", statistics, select_variant(classifier.means))
    z_scores = builder.add("Mul", centered, select_variant(classifier.scales))
    return builder.add("Clip", z_scores, -MAX_Z_SCORE, MAX_Z_SCORE)


def _add_heads(builder: GraphBuilder, classifier: StatisticalClassifier, statistics: str) -> str:
    """Add the sum of the logits of the discriminant and of the MLPs."""
    logits = [builder.add("Gemm", statistics, classifier.weights, classifier.bias, transB=1)]
    logits += [_add_module(builder, mlp, classifier.weights.shape[1:], statistics) for mlp in classifier.mlps]
    return builder.add("Sum", *logits)


def add_novelty_score(builder: GraphBuilder, scorer: NoveltyScorer, statistics: str) -> str:
    """Add the score of each row of the standardized `statistics`, (batch,), as `score_distances` defines it."""
    block_distances = []
    for block in scorer.blocks:
        columns = builder.add("Slice", statistics, [block.columns.start], [block.columns.stop], [1])
        points = builder.add("Unsqueeze", builder.add("MatMul", columns, block.projection), [1])
        block_distances.append(builder.add("ReduceSumSquare", builder.add("Sub", points, block.class_means), [2]))
    distances = builder.add("Concat", *block_distances, axis=2)  # (batch, classes, blocks)
    nearest_classes = builder.add("ArgMin", builder.add("ReduceSum", distances, [2], keepdims=0), axis=1)
    ratios = builder.add("Div", distances, np.square(scorer.mean_distances.T))
    scores = builder.add("GatherElements", builder.add("ReduceMean", ratios, [2], keepdims=0), nearest_classes, axis=1)
    return builder.add("Sub", builder.add("Squeeze", scores, [1]), scorer.threshold)
