"""Build and traverse ONNX graphs without torch."""

from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

OPSET = 18


class GraphBuilder:
    """An ONNX graph under construction: its nodes in topological order, and its initializers.

    The names of new values start with `prefix`, so that they do not collide with those of another graph.
    """

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node of type `operator` and return the name of its output.

        A string in `inputs` is the name of a value. Any other input becomes a constant.
        """
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_name = f"{self._prefix}{operator}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_constant(self, value: Any, float_dtype: type = np.float32) -> str:
        """Append `value` as an initializer and return its name. Integers are stored as int64."""
        array = np.asarray(value)
        return self.add_tensor(array.astype(float_dtype if array.dtype.kind == "f" else np.int64))

    def add_tensor(self, array: NDArray[Any]) -> str:
        """Append `array` as an initializer of its own dtype, and return its name."""
        self.constants.append(onnx.numpy_helper.from_array(array, f"{self._prefix}constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def add_alias(self, source: str, alias: str) -> None:
        """Make the value `source` available under the name `alias`."""
        self.nodes.append(onnx.helper.make_node("Identity", [source], [alias]))

    def add_graph(self, graph: onnx.GraphProto, *inputs: str) -> list[str]:
        """Inline `graph`, connect the values `inputs` to its inputs in order, and return the names of its outputs."""
        for source, graph_input in zip(inputs, graph.input):
            self.add_alias(source, graph_input.name)
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def serialize(
        self,
        inputs: dict[str, list[int | str]],
        outputs: dict[str, str],
        output_shapes: dict[str, list[int]] | None = None,
        metadata: dict[str, str] | None = None,
    ) -> bytes:
        """Return the serialized model, whose inputs and outputs are all float32.

        `inputs` maps each input name to its shape, and `outputs` maps each output name to a value in the graph.
        """
        for name, value in outputs.items():
            self.add_alias(value, name)
        graph = onnx.helper.make_graph(
            self.nodes,
            "asctool",
            [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
            [
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (output_shapes or {}).get(name))
                for name in outputs
            ],
            self.constants,
        )
        return serialize_graph(graph, metadata)


def serialize_graph(graph: onnx.GraphProto, metadata: dict[str, str] | None = None) -> bytes:
    """Return the serialized model of `graph`, whose operators belong to `OPSET`."""
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=8)
    onnx.helper.set_model_props(model, metadata or {})
    return bytes(model.SerializeToString())


def load_with_prefix(graph: bytes, prefix: str) -> onnx.GraphProto:
    """Parse `graph` and prepend `prefix` to its names. A one-character prefix keeps the file small."""
    return onnx.compose.add_prefix_graph(onnx.load_from_string(graph).graph, prefix)


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the branches of an `If` or the body of a `Loop`, and an empty list for other nodes."""
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def collect_input_names(node: onnx.NodeProto) -> set[str]:
    """Return the names of the values that `node` and the nodes in its subgraphs read."""
    return set(node.input).union(*(collect_input_names(inner) for body in get_subgraphs(node) for inner in body.node))


def sort_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` in topological order, counting the outer values that subgraphs read as inputs."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    predecessors = {
        index: sorted(producers[name] for name in collect_input_names(node) & producers.keys())
        for index, node in enumerate(graph.node)
    }
    return [graph.node[index] for index in TopologicalSorter(predecessors).static_order()]


def find_ancestors(graph: onnx.GraphProto, value: str) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Return the nodes, in topological order, and the initializers that `value` depends on."""
    # onnx.utils.Extractor follows only a node's explicit inputs. It drops the outer nodes and initializers that the
    # branches of an `If` read, which leaves an invalid graph.
    required_names = {value}
    nodes = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(collect_input_names(node))
            nodes.append(node)
    return nodes[::-1], [tensor for tensor in graph.initializer if tensor.name in required_names]
