"""Convert a custom network to ONNX with torch's supported exporter, which is based on `torch.export`.

Capturing a network takes seconds, so its graph is cached, and each fold and seed only replaces the weights.
"""

import io
import logging
import pickle
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import FunctionType
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from asctool.onnx_utils import OPSET, serialize_graph
from asctool.training.learners.neural import StandardizedNetwork
from asctool.training.networks.custom import CustomNetwork, wrap_user_code_errors

_MAX_CACHED_GRAPHS = 16
_MIN_FOLDING_LIMIT = 512 * 512  # elements; the default of onnxscript
_captured_graphs: dict[bytes, tuple[onnx.ModelProto, nn.Module]] = {}
"""By cache key: the unoptimized graph, and the network, which keeps the object IDs in the key valid."""


def _get_state_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `network`, under each of their names."""
    return dict([*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)])


class _StructurePickler(pickle.Pickler):
    """Serializes a network without the values of its parameters and buffers. The result is never unpickled."""

    def __init__(self, file: io.BytesIO, network: nn.Module) -> None:
        super().__init__(file)
        self._state_names = {id(tensor): name for name, tensor in _get_state_tensors(network).items()}

    def persistent_id(self, value: Any) -> str | None:
        if type(value) is str:
            return sys.intern(value)  # pickle encodes a repeated object differently from an equal one
        if id(value) in self._state_names:
            return f"{self._state_names[id(value)]} {value.shape} {value.dtype}"
        return str(id(value)) if isinstance(value, type | FunctionType) else None  # edited code has the same name


def _compute_cache_key(custom: CustomNetwork) -> bytes | None:
    """Return a key that is equal only for networks that differ at most in their weights, or None if there is none."""
    buffer = io.BytesIO()
    try:
        _StructurePickler(buffer, custom.network).dump((custom.input_shape, custom.network.eval()))
    except pickle.PicklingError, TypeError, RuntimeError:  # a user's attribute cannot be pickled
        return None
    return buffer.getvalue()


def find_custom_network(classifier: object) -> CustomNetwork | None:
    """Return the custom network of a trained member's `classifier`, or None if the member is built in."""
    network = classifier.network if isinstance(classifier, StandardizedNetwork) else None
    return network if isinstance(network, CustomNetwork) else None


def requires_capture(classifier: object) -> bool:
    """Return whether `classifier` contains a custom network whose graph is not cached.

    No other thread may use torch during a capture, because `torch.export` patches `nn.Module` and disables oneDNN for
    the whole process.
    """
    custom = find_custom_network(classifier)
    return custom is not None and _compute_cache_key(custom) not in _captured_graphs


def _capture_graph(custom: CustomNetwork) -> onnx.ModelProto:
    """Return the unoptimized graph of `custom`, whose initializers have the names of its parameters and buffers."""
    logging.disable()  # The exporter logs, warns and prints partial graphs. The exception contains the cause.
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                custom.network.eval(),
                (torch.zeros(2, *custom.input_shape),),
                dynamo=True,
                opset_version=OPSET,
                dynamic_shapes=({0: "batch"},),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:  # these only name the failed step
            cause = cause.__cause__
        raise cause from None
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    return program.model_proto


def _optimize_graph(model: onnx.ModelProto, network: nn.Module) -> bytes:
    """Return the graph of `model` with the weights of `network`, with constants folded and without metadata."""
    import onnx_ir  # these imports take a second
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript.optimizer import optimize_ir

    ir_model = onnx_ir.from_proto(model)
    state_tensors = _get_state_tensors(network)
    for name, tensor in state_tensors.items():
        if name in ir_model.graph.initializers:
            ir_model.graph.initializers[name].const_value = onnx_ir.tensor(tensor.detach().contiguous(), name=name)
    # Fold the transposition and reordering of weights of any size, so that `quantize_graph` finds them.
    size_limit = max(_MIN_FOLDING_LIMIT, sum(tensor.numel() for tensor in state_tensors.values()))
    optimize_ir(ir_model, input_size_limit=size_limit, output_size_limit=size_limit)
    ClearMetadataAndDocStringPass()(ir_model)  # the metadata contains stack traces with the user's paths
    graph: onnx.GraphProto = onnx_ir.to_proto(ir_model).graph
    graph.ClearField("value_info")
    return serialize_graph(graph)


def export_custom_network(custom: CustomNetwork) -> bytes:
    """Return the graph of `custom`, from (batch, channels, frames, bands) to logits, or raise `AsctoolError`."""
    remedy = "use layers that torch.export supports, and do not branch on tensor values"
    with wrap_user_code_errors(custom.name, "cannot be exported", remedy):
        key = _compute_cache_key(custom)
        model = _captured_graphs[key][0] if key in _captured_graphs else _capture_graph(custom)
        if key is not None:
            _captured_graphs.setdefault(key, (model, custom.network))
            if len(_captured_graphs) > _MAX_CACHED_GRAPHS:
                del _captured_graphs[next(iter(_captured_graphs))]
        return _optimize_graph(model, custom.network)
