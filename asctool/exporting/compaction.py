"""Reduce the size of an ONNX graph without changing its results."""

import onnx

from asctool.onnx_utils import get_subgraphs


def compact_graph(graph: bytes) -> bytes:
    """Merge duplicate nodes and shorten the names of intermediate values.

    The exporter's repeated constants and long names take more space than the weights of a small model.
    """
    model = onnx.load_from_string(graph)
    original = model.graph
    if any(map(get_subgraphs, original.node)):  # a custom network can have subgraphs, which refer to values by name
        return graph
    reserved_names = {value.name for value in (*original.input, *original.output, *original.initializer)} | {""}
    new_names: dict[str, str] = {}
    outputs_by_signature: dict[bytes, list[str]] = {}
    nodes: list[onnx.NodeProto] = []
    for node in original.node:
        outputs = list(node.output)
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.ClearField("name")
        node.ClearField("output")
        signature = node.SerializeToString() + bytes([len(outputs)])
        if signature not in outputs_by_signature or reserved_names.intersection(outputs):
            outputs_by_signature[signature] = [
                name if name in reserved_names else f"{len(nodes):x}{'.' * index}" for index, name in enumerate(outputs)
            ]
            node.output.extend(outputs_by_signature[signature])
            nodes.append(node)
        new_names.update(zip(outputs, outputs_by_signature[signature]))
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "model", original.input, original.output, original.initializer))
    return bytes(model.SerializeToString())
