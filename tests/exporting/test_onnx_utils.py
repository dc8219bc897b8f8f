"""Traversal of ONNX graphs."""

import onnx

from asctool.onnx_utils import find_ancestors


def test_ancestors_include_outer_values_that_branches_read():
    graph = onnx.parser.parse_graph("""
        example (float[1] x, bool condition) => (float[1] y, float[1] z) <float[1] weight = {2}, float[1] bias = {3}> {
            negated = Neg(x)
            z = Add(x, bias)
            y = If(condition) <
                then_branch = scaled () => (float[1] product) { product = Mul(negated, weight) },
                else_branch = unchanged () => (float[1] copy) { copy = Identity(x) }
            >
        }
    """)
    nodes, initializers = find_ancestors(graph, "y")
    assert [node.op_type for node in nodes] == ["Neg", "If"]
    assert [tensor.name for tensor in initializers] == ["weight"]
