"""Computes the intermediate activations of the papers' convolutional networks from their ONNX graphs."""

import numpy as np
import onnx

from asctool.arrays import FloatArray, IntArray
from asctool.device import open_session
from asctool.errors import AsctoolError
from asctool.postprocessing.probabilities import compute_softmax

_BLOCK_COUNT = 4
_BATCH_SIZE = 16


def compute_block_activations(
    graph: bytes, model_name: object, windows: FloatArray, variant_indices: IntArray
) -> dict[str, FloatArray]:
    """Return the activations of each convolutional block and of the softmax, by title, as (windows, features).

    Each filter's activation map is max-pooled. For a network with two branches, corresponding blocks are concatenated.
    """
    model = onnx.load_from_string(graph)
    block_outputs = [
        node.output[0] if node.op_type == "MaxPool" else node.input[0]
        for node in model.graph.node
        if node.op_type in ("MaxPool", "GlobalAveragePool")
    ]
    if not block_outputs or len(block_outputs) % _BLOCK_COUNT:
        raise AsctoolError(
            f"{model_name}: does not have four convolutional blocks to plot; use a han2016 or han2017 model"
        )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in block_outputs)
    session = open_session(model.SerializeToString())
    batches = []
    for start in range(0, len(windows), _BATCH_SIZE):
        feeds = {
            spec.name: values[start : start + _BATCH_SIZE]
            for spec, values in zip(session.get_inputs(), (windows, variant_indices))
        }
        logits, *activations = session.run([model.graph.output[0].name, *block_outputs], feeds)
        pooled = [
            np.hstack([branch.max(axis=(2, 3)) for branch in activations[block_index::_BLOCK_COUNT]])
            for block_index in range(_BLOCK_COUNT)
        ]
        batches.append([*pooled, compute_softmax(logits)])
    titles = [*(f"Block {block_index + 1}" for block_index in range(_BLOCK_COUNT)), "Softmax"]
    return {title: np.concatenate(values) for title, values in zip(titles, zip(*batches))}
