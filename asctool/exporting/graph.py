"""Convert a torch module into a compact ONNX graph."""

import io
import threading
import warnings
from itertools import pairwise

import onnx
import torch
from torch import Tensor, nn

from asctool.exporting.compaction import compact_graph
from asctool.onnx_utils import OPSET, find_ancestors

_export_lock = threading.Lock()


def fold_batch_norms(module: nn.Module) -> None:
    """Fuse, in place, each batch normalization in `module` into the bias-free convolution that precedes it."""
    for layers in [submodule for submodule in module.modules() if isinstance(submodule, nn.Sequential)]:
        for index, (layer, next_layer) in enumerate(pairwise(list(layers))):
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d) and layer.bias is None:
                layers[index] = nn.utils.fuse_conv_bn_eval(layer, next_layer)
                layers[index + 1] = nn.Identity()


def to_onnx(module: nn.Module, input_shape: tuple[int, ...], takes_variant: bool = False) -> bytes:
    """Fold the batch normalizations of `module`, and return its graph for a batch of examples of `input_shape`.

    If `takes_variant`, the module's second argument is each example's variant. The graph omits it if it is unused.
    """
    torch.set_num_threads(1)
    fold_batch_norms(module.eval())
    inputs = {"input": torch.zeros(2, *input_shape)}
    if takes_variant:
        inputs["variant"] = torch.zeros(2, dtype=torch.int64)
    return trace_module(module, tuple(inputs.values()), {name: {0: "batch"} for name in (*inputs, "output")})


def trace_module(module: nn.Module, example: tuple[Tensor, ...], dynamic_axes: dict[str, dict[int, str]]) -> bytes:
    """Trace `module` on the inputs `example` and return the compacted graph.

    The keys of `dynamic_axes` name all inputs and then all outputs, in order.
    """
    buffer = io.BytesIO()
    # The tracing exporter is deprecated, so pyproject.toml has an upper bound for torch. Its successor is at least ten
    # times slower, and stores the filterbanks that modules compute from a formula.
    with _export_lock, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            example,
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            do_constant_folding=False,  # folding would store the filterbanks that modules compute from a formula
            input_names=list(dynamic_axes)[: len(example)],
            output_names=list(dynamic_axes)[len(example) :],
            dynamic_axes=dynamic_axes,
        )
    return compact_graph(buffer.getvalue())


def extract_logits_graph(graph: bytes) -> bytes:
    """Return `graph` with only its first output, the logits, and the nodes and weights that they depend on."""
    model = onnx.load_from_string(graph)
    if len(model.graph.output) == 1:
        return graph
    nodes, weights = find_ancestors(model.graph, model.graph.output[0].name)
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "model", model.graph.input, model.graph.output[:1], weights))
    return bytes(model.SerializeToString())


def suppress_tracer_warnings() -> None:
    """Ignore tracer warnings for the rest of the process.

    The temporary filter in `trace_module` is not sufficient, because libraries on other threads restore the filters.
    """
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)  # type: ignore[attr-defined]
