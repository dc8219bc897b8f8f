"""MAC counts, compared with torch's FLOP counter and with closed forms."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import run_cli
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from asctool.exporting.complexity import UnknownCostError, count_macs
from asctool.exporting.graph import trace_module
from asctool.files.model import read_model, write_model
from asctool.onnx_utils import GraphBuilder
from asctool.training.input_spec import InputSpec
from asctool.training.learners.neural import build_network
from asctool.training.recipe import MemberConfig


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(inputs, *self.layers)


def count_exported_macs(network, shape):
    graph = trace_module(network.eval(), (torch.zeros(shape),), {"input": {}, "output": {}})
    return count_macs(graph, np.zeros(shape, np.float32))


def count_torch_macs(network, shape):
    """Count with torch, without the fused kernels for which its counter has no formula."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        network.eval()(torch.zeros(shape))
    return counter.get_total_flops() // 2


def wrap_recurrent(layer):
    return Function(lambda inputs, layer: layer(inputs)[0], layer)


NETWORKS = {
    "grouped convolution": (lambda: nn.Conv2d(4, 6, (3, 5), 2, 1, dilation=(2, 1), groups=2), (1, 4, 11, 13)),
    "1-D convolution": (lambda: nn.Conv1d(3, 5, 4, 3), (2, 3, 20)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (1, 4, 5, 7)),
    "dense": (lambda: nn.Linear(7, 3), (2, 7)),
    "dense on a sequence": (lambda: nn.Linear(7, 3), (2, 5, 7)),
    "GRU": (lambda: wrap_recurrent(nn.GRU(7, 4, 2, batch_first=True, bidirectional=True)), (2, 9, 7)),
    "LSTM": (lambda: wrap_recurrent(nn.LSTM(7, 4, 2, bias=False)), (9, 2, 7)),
    "LSTM state": (lambda: Function(lambda x, layer: layer(x)[1][0], nn.LSTM(7, 4, bidirectional=True)), (9, 1, 7)),
    "RNN": (lambda: wrap_recurrent(nn.RNN(7, 4)), (9, 1, 7)),
    "transformer": (lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), (1, 9, 8)),
    "einsum": (lambda: Function(lambda x: torch.einsum("bij,bkj->bik", x, x[:, :2])), (2, 5, 7)),
    "einsum with ellipsis": (lambda: Function(lambda x: torch.einsum("...ij,...kj", x, x[:, :2])), (2, 5, 7)),
    **{
        name: (lambda name=name: build_network(MemberConfig(name), InputSpec(1, 43, 64, 5), (0,)), (1, 1, 43, 64))
        for name in ("compact", "han2017")
    },
}


@pytest.mark.parametrize("name", NETWORKS)
def test_macs_match_torch_flop_counter(name):
    build, shape = NETWORKS[name]
    assert count_exported_macs(build(), shape) == count_torch_macs(build(), shape) > 0


def test_summed_products_count_as_dot_products():
    network = Function(lambda x, layer: (x[:, None] * layer.weight).sum(2) * x[:, :3], nn.Linear(7, 3))
    assert count_exported_macs(network, (2, 7)) == 2 * 7 * 3


def build_branching_graph(add_condition):
    """Return a graph that multiplies its input, (rows, 3), by a matrix with 5 columns or, by default, 2 columns."""
    builder = GraphBuilder()
    branches = {}
    for name, column_count in ("then_branch", 5), ("else_branch", 2):
        branch = GraphBuilder(name)
        output = branch.add("MatMul", "input", np.ones((3, column_count)))
        value = onnx.helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        branches[name] = onnx.helper.make_graph(branch.nodes, name, [], [value], branch.constants)
    return builder.serialize({"input": ["rows", 3]}, {"output": builder.add("If", add_condition(builder), **branches)})


def test_only_the_branch_that_the_input_shape_selects_is_counted():
    graph = build_branching_graph(lambda builder: builder.add("Equal", builder.add("Size", "input"), 12))
    assert [count_macs(graph, np.zeros((rows, 3), np.float32)) for rows in (4, 7)] == [4 * 3 * 5, 7 * 3 * 2]


def test_branch_on_input_values_has_unknown_cost():
    graph = build_branching_graph(lambda builder: builder.add("Less", builder.add("ReduceMax", "input"), 1.0))
    with pytest.raises(UnknownCostError, match=r"^If$"):
        count_macs(graph, np.zeros((4, 3), np.float32))


def test_unknown_operator_prevents_dcase_verdict(model):
    original = read_model(model / "seed0.npz")
    graph = onnx.load_from_string(original.graph)
    builder = GraphBuilder("test.")
    identity = builder.add("Det", builder.add("Unsqueeze", "original_logits", [2, 3]))
    builder.add_alias(identity, "logits")
    next(node for node in graph.graph.node if "logits" in node.output).output[0] = "original_logits"
    graph.graph.node.extend(builder.nodes)
    graph.graph.initializer.extend(builder.constants)
    write_model(path := Path("det.npz"), replace(original, graph=graph.SerializeToString()))
    result = run_cli("export", path, "-o", "scene.onnx", "--dcase")
    assert "the cost of these operators is unknown: Det." in result.stderr
    assert "DCASE verdict: none" in result.stdout
    assert "unknown" in next(line for line in result.stdout.splitlines() if line.startswith("MACs"))
