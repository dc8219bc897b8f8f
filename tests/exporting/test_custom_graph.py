"""The graphs of custom networks."""

import onnx
from custom_networks import write_network

from asctool.exporting.custom_graph import export_custom_network, requires_capture
from asctool.training.input_spec import InputSpec
from asctool.training.learners.neural import StandardizedNetwork, build_network
from asctool.training.recipe import MemberConfig


def test_large_recurrent_weights_are_initializers_and_other_seeds_reuse_the_graph(tmp_path):
    write_network(init="self.gru = nn.GRU(bands, 400)", forward="return self.gru(x[:, 0].transpose(0, 1))[1][0, :, :5]")
    network, other_network = (
        build_network(MemberConfig(f"{tmp_path}/custom.py:Net"), InputSpec(1, 2, 3, 5), (seed,)) for seed in range(2)
    )
    graph = export_custom_network(network)
    model = onnx.load_from_string(graph)
    gru = next(node for node in model.graph.node if node.op_type == "GRU")
    assert set(gru.input[1:3]) <= {tensor.name for tensor in model.graph.initializer}  # which --int8 requires
    assert not requires_capture(StandardizedNetwork(None, other_network))
    assert export_custom_network(other_network) != graph == export_custom_network(network)
