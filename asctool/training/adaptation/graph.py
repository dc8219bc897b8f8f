"""Appends a head to the ONNX graph of the base model."""

import onnx

from asctool.files.model import NOVELTY_OUTPUT
from asctool.onnx_utils import GraphBuilder
from asctool.training.adaptation.base_model import EMBEDDING_OUTPUT
from asctool.training.adaptation.examples import MIN_NORM
from asctool.training.adaptation.head import DISCOUNT, FAMILIAR_SIMILARITY, MIN_PROBABILITY, Head


def append_head(base_graph: bytes, head: Head, base_class_count: int) -> bytes:
    """Return `base_graph` with the logits of `Head.compute_logits` as its first output.

    The other outputs are unchanged, except that `novelty` is at most 0 for windows that are close to a correction.
    """
    model = onnx.load_from_string(base_graph)
    graph = model.graph
    builder = GraphBuilder(f"head{len(graph.node)}.")  # The prefix differs from those of earlier adaptations.

    norms = builder.add("Max", builder.add("ReduceL2", EMBEDDING_OUTPUT, [1]), MIN_NORM)
    embeddings = builder.add("Div", EMBEDDING_OUTPUT, norms)
    similarities = builder.add("MatMul", embeddings, head.prototypes.T)
    max_similarities = builder.add("ReduceMax", similarities, [1])
    references = builder.add("Max", max_similarities, head.plateau_similarity)
    kernel = builder.add("Exp", builder.add("Mul", builder.add("Sub", similarities, references), head.decay_rate))
    gates = builder.add("ReduceMax", kernel, [1])

    logits_output = graph.output[0]
    log_probabilities = builder.add("LogSoftmax", _detach_output(graph, logits_output.name), axis=1)
    exponents = builder.add("Sub", 1.0, builder.add("Mul", gates, DISCOUNT))
    discounted = builder.add("Exp", builder.add("Mul", log_probabilities, exponents))
    padded = builder.add("Pad", discounted, [0, 0, 0, len(head.floors) - base_class_count])
    priors = builder.add("Sum", padded, builder.add("Mul", gates, head.floors), MIN_PROBABILITY)
    offsets = builder.add("MatMul", kernel, head.weights)
    builder.add_alias(builder.add("Add", builder.add("Log", priors), offsets), logits_output.name)
    logits_output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, ["batch", len(head.floors)]))

    if any(output.name == NOVELTY_OUTPUT for output in graph.output):
        novelty = _detach_output(graph, NOVELTY_OUTPUT)
        is_familiar = builder.add("Greater", max_similarities, FAMILIAR_SIMILARITY)
        is_familiar = builder.add("Reshape", is_familiar, builder.add("Shape", novelty))
        builder.add_alias(builder.add("Where", is_familiar, builder.add("Min", novelty, 0.0), novelty), NOVELTY_OUTPUT)

    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    return bytes(model.SerializeToString())


def _detach_output(graph: onnx.GraphProto, output_name: str) -> str:
    """Rename the value `output_name` in `graph`, so that a new node can produce it. Return the new name."""
    value_name = f"base{len(graph.node)}.{output_name}"
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [value_name if name == output_name else name for name in names]
    return value_name
