"""The papers' networks: their dimensions, and their optimized convolution layers."""

import numpy as np
import pytest
import torch
from torch import nn

from asctool.exporting.complexity import count_macs
from asctool.exporting.graph import to_onnx
from asctool.training.input_spec import InputSpec
from asctool.training.learners.neural import build_network
from asctool.training.networks.layers import call_with_seed
from asctool.training.networks.papers import AveragedConvolution, FullConvolution, PooledConvolution
from asctool.training.recipe import MemberConfig, load_recipe

PAPER_SPEC = InputSpec(1, 43, 128, 15)


def build_named_network(name, spec=PAPER_SPEC):
    return build_network(MemberConfig(network=name), spec, (0,))


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_parameter_counts_match_papers():
    assert count_parameters(build_named_network("han2016")) == 1_450_223
    assert count_parameters(build_named_network("han2017")) == 1_451_633
    assert count_parameters(build_named_network("han2017", InputSpec(2, 43, 128, 15, is_paired=True))) == 2_886_867
    assert count_parameters(build_named_network("dnn")) == (43 * 128 + 1) * 1024 + 7 * 1025 * 1024 + 1025 * 15
    assert count_parameters(build_named_network("mlp2017", InputSpec(1, 5, 40, 15))) == 201 * 50 + 51 * 50 + 51 * 15


@pytest.mark.parametrize("name", ["han2016", "han2017"])
def test_layer_output_shapes_match_paper_table_1(name):
    network = build_named_network(name)
    shapes = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.Linear):
            layer.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape[1:])))
    network.eval()(torch.zeros(2, 1, 43, 128))
    assert shapes == [
        *((32, 45, 130), (32, 47, 132), (32, 15, 44)),
        *((64, 17, 46), (64, 19, 48), (64, 6, 16)),
        *((128, 8, 18), (128, 10, 20), (128, 3, 6)),
        *((256, 5, 8), (256, 7, 10), (1024,), (15,)),
    ]


@pytest.mark.parametrize("recipe, expected_fraction", [("han2017", 0.5), ("han2017-fast", 0.99)])
def test_lift_input_sets_fraction_that_passes_first_relu(recipe, expected_fraction):
    network = build_network(load_recipe(recipe).members[0], InputSpec(2, 43, 128, 15, is_paired=True), (0,))
    inputs = call_with_seed(lambda: torch.randn(8, 1, 43, 128), (0,))
    for trunk in network.trunks:
        without_padding = trunk[:3](inputs)[..., 1:-1, 1:-1]
        assert (without_padding > 0).float().mean() == pytest.approx(expected_fraction, abs=0.01)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("size", [(5, 16, 11, 31), (1, 32, 3, 4), (2, 3, 4, 5)])
@pytest.mark.parametrize(
    "build_layer",
    [
        lambda channels: PooledConvolution(channels, padding=1),
        lambda channels: PooledConvolution(channels, padding=2),
        lambda channels: FullConvolution(channels, 5),
        lambda channels: nn.Sequential(AveragedConvolution(channels, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1)),
    ],
)
def test_optimized_convolutions_match_torch_outputs_and_gradients(build_layer, size, thread_count):
    torch.set_num_threads(thread_count)
    layer, inputs = call_with_seed(lambda: (build_layer(size[1]), torch.randn(size, requires_grad=True)), (0,))

    def compute_outputs_and_gradients(training):
        outputs = layer.train(training)(inputs)
        return outputs, *torch.autograd.grad(outputs.relu().square().sum(), [inputs, *layer.parameters()])

    torch.testing.assert_close(
        compute_outputs_and_gradients(True), compute_outputs_and_gradients(False), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("thread_count", [1, 3])
def test_pooled_convolution_bfloat16_gradients_match_float32(thread_count):
    torch.set_num_threads(thread_count)
    layer = call_with_seed(lambda: PooledConvolution(16, padding=2), (0,))
    # Sums of small integers are exact in bfloat16, so both precisions select the same maxima.
    integers = call_with_seed(lambda: torch.randint(-1, 2, (4, 16, 9, 13)).float(), (0,))
    layer.convolution.weight.data = layer.convolution.weight.sign()
    layer.convolution.bias.data = torch.zeros(16)

    def compute_gradients(dtype, training):
        inputs = integers.to(dtype).requires_grad_()
        with torch.autocast("cpu", dtype, enabled=training):
            outputs = layer.train(training)(inputs)
        return [gradient.float() for gradient in torch.autograd.grad(outputs.sum(), [inputs, *layer.parameters()])]

    torch.testing.assert_close(compute_gradients(torch.bfloat16, True), compute_gradients(torch.float32, False))


def test_han2016_requires_200_mmac_per_window():
    graph = to_onnx(build_named_network("han2016"), PAPER_SPEC.window_shape)
    assert count_macs(graph, np.zeros((1, 1, 43, 128), np.float32)) == pytest.approx(200e6, rel=0.01)
