"""The `builtin` embedding, which uses the convolutional layers of a bundled model."""

import numpy as np
import onnx

from asctool.features.frontend import Frontend
from asctool.features.onnx_mel import MelConfig, add_log_scale
from asctool.features.views.embeddings.bundled import find_bundled_model, read_bundled_settings
from asctool.features.views.embeddings.patches import build_embedding_graph
from asctool.onnx_utils import GraphBuilder, find_ancestors

_PATCH_FRAMES = 96  # the patch length that the network was trained on
_FIRST_EMBEDDED_LAYER = 2


def build_builtin_graph(stored_name: str) -> bytes:
    """Return the ONNX graph from `signal` to `embedding` for the bundled embedding `stored_name`."""
    with np.load(find_bundled_model(stored_name)) as arrays:
        model = onnx.load_from_string(arrays["onnx"].tobytes()).graph
    frontend = Frontend(**read_bundled_settings(stored_name)["chain"]["frontend"])
    convolutions = [node for node in model.node if node.op_type == "Conv"]
    last_activation = next(node for node in model.node if convolutions[-1].output[0] in node.input)
    layers = [*(node.input[0] for node in convolutions[1:]), last_activation.output[0]]

    def add_layers(graph: GraphBuilder, patches: str) -> list[str]:
        nodes, weights = find_ancestors(model, layers[-1])
        backbone = onnx.helper.make_graph(nodes, "backbone", model.input, [], weights)
        graph.add_graph(backbone, add_log_scale(graph, patches, frontend))
        # Each layer is (patches, channels, bands, frames).
        return [graph.add("Flatten", graph.add("ReduceMean", layer, [3])) for layer in layers[_FIRST_EMBEDDED_LAYER:]]

    return build_embedding_graph(MelConfig.from_frontend(frontend, precompute=True), _PATCH_FRAMES, add_layers)
