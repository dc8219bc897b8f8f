"""The 8-bit graph of the YAMNet tagger, compared with the float graph."""

from dataclasses import replace

import numpy as np
import pytest
from small_yamnet import build_tflite_file

from asctool.device import open_session
from asctool.features.views.embeddings.yamnet_weights import parse_yamnet
from asctool.inference.tagging.yamnet_graph import build_quantized_graph


@pytest.mark.parametrize("last_kernel_gain", [1, 1e-12, 0])
def test_quantized_graph_approximates_float_graph(last_kernel_gain):
    network = parse_yamnet(build_tflite_file())
    *layers, last_layer = network.convolutions[:5]
    last_layer = replace(last_layer, kernel=last_layer.kernel * np.float32(last_kernel_gain))
    network = replace(network, convolutions=[*layers, last_layer], tag_weights=np.eye(8), tag_bias=np.zeros(8))
    patches = np.random.default_rng(0).normal(0, [0.2, 0.5, 1], (1, 96, 64, 3)).astype(np.float32).transpose(3, 0, 1, 2)
    expected, actual = (
        open_session(graph).run(None, {"patches": patches})[0]
        for graph in (network.build_tagger_graph(), build_quantized_graph(network))
    )
    assert expected.max() > 0.1
    np.testing.assert_allclose(actual, expected, atol=0.04)
