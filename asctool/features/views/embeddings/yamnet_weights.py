"""Read YAMNet's TFLite file as a float network. Running the file itself would limit the outputs to 8 bits."""

import io
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from asctool.arrays import FloatArray
from asctool.onnx_utils import GraphBuilder

HOP_LENGTH, N_FFT = 160, 512
PATCH_FRAMES = 96
_DTYPES = {tflite.TensorType.FLOAT32: np.float32, tflite.TensorType.INT32: np.int32, tflite.TensorType.INT8: np.int8}


@dataclass(frozen=True)
class Convolution:
    """A convolutional layer that is followed by a ReLU."""

    kernel: FloatArray
    """(output channels, input channels per group, frames, bands)."""
    bias: FloatArray
    stride: int
    group_count: int
    """1 for a regular convolution, and the channel count for a depthwise one."""

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes of the ONNX operator `Conv`."""
        # TensorFlow's "same" padding, given that every strided layer has an input of even size.
        padding = self.kernel.shape[-1] - self.stride
        pads = [padding // 2] * 2 + [padding - padding // 2] * 2
        return {"strides": [self.stride] * 2, "group": self.group_count, "pads": pads}


@dataclass(frozen=True)
class Yamnet:
    """The weights of YAMNet's front end, convolutions and output layer."""

    window: FloatArray
    mel_weights: FloatArray
    """(bins, bands), applied to a magnitude spectrogram."""
    mel_offset: FloatArray
    convolutions: list[Convolution]
    tag_weights: FloatArray
    """(channels, tags)."""
    tag_bias: FloatArray

    def add_layers(self, graph: GraphBuilder, patches: str) -> list[str]:
        """Add the convolutions on log-mel `patches`, (batch, 1, 96, bands), and return the output of each layer."""
        layers = [patches]
        for layer in self.convolutions:
            convolved = graph.add("Conv", layers[-1], layer.kernel, layer.bias, **layer.attributes)
            layers.append(graph.add("Relu", convolved))
        return layers[1:]

    def build_tagger_graph(self) -> bytes:
        """Return an ONNX graph from `patches`, (batch, 1, 96, bands), to `logits`, (batch, tags)."""
        graph = GraphBuilder()
        return self.serialize_tagger(graph, self.add_layers(graph, "patches")[-1])

    def serialize_tagger(self, graph: GraphBuilder, activations: str) -> bytes:
        """Add the output layer on the last convolution's `activations`, and serialize `graph` as a tagger."""
        pooled = graph.add("Flatten", graph.add("GlobalAveragePool", activations))
        logits = graph.add("Gemm", pooled, self.tag_weights, self.tag_bias)
        return graph.serialize({"patches": ["batch", 1, PATCH_FRAMES, len(self.mel_offset)]}, {"logits": logits})


def parse_yamnet(content: bytes) -> Yamnet:
    """Return the weights in `content`, the bytes of the TFLite file."""
    model = tflite.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    operators = [graph.Operators(index) for index in range(graph.OperatorsLength())]

    def find_operators(*names: str) -> list[Any]:
        return [operator for operator in operators if _get_operator_name(model, operator) in names]

    (windowing,) = find_operators("MUL")
    mel, tags = find_operators("FULLY_CONNECTED")
    return Yamnet(
        window=_read_constant(model, windowing, 1),
        mel_weights=_read_constant(model, mel, 1).T,
        mel_offset=_read_constant(model, mel, 2),
        convolutions=[
            _read_convolution(model, operator) for operator in find_operators("CONV_2D", "DEPTHWISE_CONV_2D")
        ],
        tag_weights=_read_constant(model, tags, 1).T,
        tag_bias=_read_constant(model, tags, 2),
    )


def read_tag_names(content: bytes) -> list[str]:
    """Return the tag of each logit. `content`, the bytes of the TFLite file, is also a ZIP archive."""
    return zipfile.Path(io.BytesIO(content), "yamnet_label_list.txt").read_text("utf-8").splitlines()


def _get_operator_name(model: Any, operator: Any) -> str:
    return str(tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()))


def _read_constant(model: Any, operator: Any, input_index: int) -> FloatArray:
    """Return a constant input of `operator` as float32. TFLite quantizes weights symmetrically, with no zero point."""
    tensor = model.Subgraphs(0).Tensors(operator.Inputs(input_index))
    values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(_DTYPES[tensor.Type()]).reshape(tensor.ShapeAsNumpy())
    if (quantization := tensor.Quantization()) and quantization.ScaleLength():
        shape = [1] * values.ndim
        shape[quantization.QuantizedDimension()] = -1
        values = values * quantization.ScaleAsNumpy().reshape(shape)
    return np.asarray(values, np.float32)


def _read_convolution(model: Any, operator: Any) -> Convolution:
    is_depthwise = _get_operator_name(model, operator) == "DEPTHWISE_CONV_2D"
    options = tflite.DepthwiseConv2DOptions() if is_depthwise else tflite.Conv2DOptions()
    options.Init(operator.BuiltinOptions().Bytes, operator.BuiltinOptions().Pos)
    kernel = _read_constant(model, operator, 1).transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
    return Convolution(
        kernel, _read_constant(model, operator, 2), options.StrideH(), len(kernel) if is_depthwise else 1
    )
