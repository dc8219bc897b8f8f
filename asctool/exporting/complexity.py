"""Count a graph's parameters and multiply-accumulate operations (MACs), as DCASE's low-complexity task does."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx

from asctool.arrays import FloatArray
from asctool.device import open_session
from asctool.exporting.operators import count_product_macs, get_mac_formula, has_known_cost
from asctool.onnx_utils import collect_input_names

DCASE_LIMITS = {"parameter_bytes": 128_000, "file_bytes": 128_000, "macs_per_second": 30_000_000}
"""DCASE's low-complexity limits. The challenge excludes the front end, but an exported file includes it."""


class UnknownCostError(Exception):
    """A graph contains operators whose MACs cannot be counted. The message lists their names."""


def count_parameters(graph: bytes) -> tuple[int, int]:
    """Return the number of parameters in `graph` and their size in bytes."""
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load_from_string(graph).graph.initializer]
    return sum(array.size for array in arrays), sum(array.nbytes for array in arrays)


def count_macs(graph: bytes, example: FloatArray) -> int:
    """Return the MACs of `graph`, with `example` as its first input, or raise `UnknownCostError`.

    Nodes that do not depend on an input are excluded, because the runtime folds them into constants.
    """
    model = onnx.load_from_string(graph)
    _inline_shape_dependent_branches(model, example)
    dependent_names = _find_dependent_values(model.graph)
    nodes = [node for node in model.graph.node if dependent_names.intersection(node.output)]
    if unknown_operators := sorted({node.op_type for node in nodes if not has_known_cost(node)}):
        raise UnknownCostError(", ".join(unknown_operators))
    summed_names = {node.input[0] for node in nodes if node.op_type in ("ReduceSum", "ReduceMean")}
    counted_nodes = [
        (node, formula)
        for node in nodes
        if (formula := count_product_macs if _is_dot_product(node, summed_names) else get_mac_formula(node))
    ]
    # A recurrent node can omit optional inputs and its first output, which then have an empty name.
    names = {name for node, _ in counted_nodes for name in (*node.input, node.output[0]) if name}
    model.graph.node.extend(onnx.helper.make_node("Shape", [name], [f"shape of {name}"]) for name in names)
    shapes = _evaluate_values(model, [f"shape of {name}" for name in names], example)
    shape_by_name: dict[str, list[int]] = {name: shape.tolist() for name, shape in zip(names, shapes)} | {"": []}
    return sum(
        formula(node, [shape_by_name[name] for name in node.input], shape_by_name[node.output[0]])
        for node, formula in counted_nodes
    )


def _is_dot_product(node: onnx.NodeProto, summed_names: Collection[str]) -> bool:
    """Return whether `node` multiplies two different tensors, and its output is in `summed_names`."""
    return node.op_type == "Mul" and node.input[0] != node.input[1] and node.output[0] in summed_names


def _find_dependent_values(graph: onnx.GraphProto, ignored_operators: Collection[str] = ()) -> set[str]:
    """Return the names of the values that depend on an input of `graph`, other than through `ignored_operators`."""
    names = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type not in ignored_operators and names & collect_input_names(node):
            names.update(filter(None, node.output))
    return names


def _evaluate_values(model: onnx.ModelProto, names: Iterable[str], example: FloatArray) -> list[Any]:
    """Run a copy of `model` on `example` and variant 0, and return the intermediate values `names`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(probe.SerializeToString())
    feeds = {spec.name: value for spec, value in zip(session.get_inputs(), (example, np.zeros(1, np.int64)))}
    return list(session.run(None, feeds)[len(model.graph.output) :])


def _inline_shape_dependent_branches(model: onnx.ModelProto, example: FloatArray) -> None:
    """Replace each `If` whose condition depends only on input shapes by the branch that `example` selects, in place."""
    graph = model.graph
    index = 0
    while index < len(graph.node):
        node = graph.node[index]
        if node.op_type != "If" or node.input[0] in _find_dependent_values(graph, ("Shape", "Size")):
            index += 1
            continue
        (condition,) = _evaluate_values(model, node.input, example)
        branch = onnx.helper.get_node_attr_value(node, "then_branch" if condition else "else_branch")
        aliases = [
            onnx.helper.make_node("Identity", [value.name], [name]) for value, name in zip(branch.output, node.output)
        ]
        nodes = [*graph.node[:index], *branch.node, *aliases, *graph.node[index + 1 :]]
        initializers = [*graph.initializer, *branch.initializer]
        graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
