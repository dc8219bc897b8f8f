"""The model that `train --init` starts from."""

from dataclasses import dataclass, replace
from typing import Self

import onnx

from asctool.errors import AsctoolError
from asctool.features.views.registry import get_view
from asctool.files.model import Model, find_single_model_file, read_model
from asctool.files.sources import PathLike
from asctool.files.store.index import Store
from asctool.inference.model_set import ModelSet
from asctool.pretrained import BUNDLED_MODEL_PATHS, RESEARCH_MODEL, PretrainedNetwork, compute_sha256

EMBEDDING_OUTPUT = "embedding"
"""The graph output that contains the standardized features of each window, (windows, features)."""


@dataclass(frozen=True)
class BaseModel:
    """A model whose graph has the output `EMBEDDING_OUTPUT`, and the identity of its file."""

    model: Model
    network: PretrainedNetwork

    @classmethod
    def load(cls, path: PathLike, store: Store) -> Self:
        """Load the model `path`. Raise AsctoolError if it has no embedding, or if `store` lacks its features."""
        model_file = find_single_model_file(path)
        model_set = ModelSet.load([model_file])
        model = model_set.models[0]
        if (graph := _expose_embedding(model)) is None:
            raise AsctoolError(
                f"--init {path}: this model (recipe {model.settings.recipe}) has no embedding to adapt; pass builtin, "
                "a model that was trained on an --embedding, or an adapted model"
            )
        model_set.validate_store_compatibility(store)
        return cls(replace(model, graph=graph), PretrainedNetwork("init", compute_sha256(model_file)))


def _expose_embedding(model: Model) -> bytes | None:
    """Return the graph of `model` with the output `EMBEDDING_OUTPUT`, or None if the model has no embedding."""
    onnx_model = onnx.load_from_string(model.graph)
    graph = onnx_model.graph
    if any(output.name == EMBEDDING_OUTPUT for output in graph.output):
        return model.graph
    # In a head and in the research model, the first dense layer reads the standardized embedding.
    is_head = not get_view(model.settings.view).is_spectrogram
    dense_layer = next((node for node in graph.node if node.op_type == "Gemm"), None)
    if dense_layer is None or not (is_head or model.graph == read_model(BUNDLED_MODEL_PATHS[RESEARCH_MODEL]).graph):
        return None
    graph.node.append(onnx.helper.make_node("Identity", dense_layer.input[:1], [EMBEDDING_OUTPUT]))
    graph.output.append(onnx.helper.make_tensor_value_info(EMBEDDING_OUTPUT, onnx.TensorProto.FLOAT, ["batch", None]))
    return bytes(onnx_model.SerializeToString())
