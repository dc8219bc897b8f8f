"""The embeddings that run in ONNX Runtime: `builtin` and YAMNet. They do not require torch."""

from functools import cache
from pathlib import Path

import numpy as np

from asctool.arrays import FloatArray
from asctool.device import open_session
from asctool.features.views.embeddings.bundled import is_bundled_embedding


class OnnxEmbedder:
    """Runs a graph from `signal`, (samples,), to `embedding`."""

    sample_rate = 16000

    def __init__(self, graph: bytes, device: str) -> None:
        self.graph = graph
        self._session = open_session(graph, device)

    def embed(self, signal: FloatArray) -> FloatArray:
        """Return the embedding vector of `signal`, (samples,) at `sample_rate`."""
        return np.asarray(self._session.run(None, {"signal": signal})[0])


def is_onnx_embedding(model: str) -> bool:
    """Return whether `model`, the model of an embedding view, runs in ONNX Runtime."""
    return model == "yamnet" or is_bundled_embedding(model) or is_tflite(model)


def is_tflite(model: str) -> bool:
    """Return whether `model` is the path of a TFLite file, which must contain YAMNet."""
    return model.lower().endswith(".tflite")


@cache
def load_onnx_embedder(model: str, device: str = "cpu") -> OnnxEmbedder:
    """Return the embedder for `model` on `device`. It is loaded once per process."""
    # The imports are deferred, because prediction without an embedding does not need the onnx package.
    if is_bundled_embedding(model):
        from asctool.features.views.embeddings.builtin import build_builtin_graph

        return OnnxEmbedder(build_builtin_graph(model), device)
    from asctool.features.views.embeddings.yamnet import build_yamnet_graph

    return OnnxEmbedder(build_yamnet_graph(Path(model) if is_tflite(model) else None), device)
