"""Build a TFLite file with YAMNet's layer structure, 8 channels per layer and random weights."""

from dataclasses import dataclass

import flatbuffers
import librosa
import numpy as np
import tflite

MEL_WEIGHTS = librosa.filters.mel(sr=16000, n_fft=512, n_mels=64, fmin=125, fmax=7500, htk=True, norm=None)
_CHANNEL_COUNT = 8
_OPERATOR_NAMES = ["MUL", "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"]


@dataclass(frozen=True)
class Layer:
    kernel: np.ndarray
    """int8, in TFLite's axis order."""
    scales: np.ndarray
    bias: np.ndarray
    stride: int
    is_depthwise: bool


def generate_layers():
    rng = np.random.default_rng(0)
    layers = []
    for index in range(27):
        is_depthwise = index % 2 == 1
        shape = (
            (_CHANNEL_COUNT, 3, 3, 1)
            if index == 0
            else (1, 3, 3, _CHANNEL_COUNT)
            if is_depthwise
            else (_CHANNEL_COUNT, 1, 1, _CHANNEL_COUNT)
        )
        kernel = rng.integers(-100, 128, shape, np.int8)
        scales, bias = rng.uniform((0.004, 0), (0.008, 0.2), (_CHANNEL_COUNT, 2)).astype(np.float32).T
        layers.append(Layer(kernel, scales, bias, 2 if index in (0, 3, 7, 11, 23) else 1, is_depthwise))
    return layers


class _TfliteWriter:
    def __init__(self):
        self.builder = flatbuffers.Builder()
        self.tensors = []
        self.buffers = []
        self.operators = []

    def add_table(self, table_type, **fields):
        """Write a table and return its offset. An array becomes a vector of scalars, a list a vector of tables."""
        offsets = {
            name: self._add_vector(value) for name, value in fields.items() if isinstance(value, list | np.ndarray)
        }
        getattr(tflite, f"{table_type}Start")(self.builder)
        for name, value in (fields | offsets).items():
            getattr(tflite, f"{table_type}Add{name}")(self.builder, value)
        return getattr(tflite, f"{table_type}End")(self.builder)

    def _add_vector(self, values):
        if isinstance(values, np.ndarray):
            return self.builder.CreateNumpyVector(values)
        self.builder.StartVector(4, len(values), 4)
        for offset in reversed(values):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def add_tensor(self, values, scales=None, axis=0):
        fields = {"Shape": np.int32(values.shape), "Buffer": len(self.buffers)}
        if scales is not None:
            quantization = self.add_table("QuantizationParameters", Scale=scales, QuantizedDimension=axis)
            fields |= {"Type": tflite.TensorType.INT8, "Quantization": quantization}
        content = values.astype(np.float32 if scales is None else np.int8).tobytes()
        self.buffers.append(self.add_table("Buffer", Data=np.frombuffer(content, np.uint8)))
        self.tensors.append(self.add_table("Tensor", **fields))
        return len(self.tensors) - 1

    def add_operator(self, operator_name, *constants, **fields):
        inputs = np.int32([-1, *constants])
        self.operators.append(
            self.add_table("Operator", OpcodeIndex=_OPERATOR_NAMES.index(operator_name), Inputs=inputs, **fields)
        )


def build_tflite_file():
    """Return the bytes of the file. It contains only the operators that have weights."""
    writer = _TfliteWriter()
    writer.add_operator("MUL", writer.add_tensor(librosa.filters.get_window("hann", 400)))
    writer.add_operator("FULLY_CONNECTED", writer.add_tensor(MEL_WEIGHTS), writer.add_tensor(np.full(64, 0.001)))
    for layer in generate_layers():
        operator_name, options = (
            ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if layer.is_depthwise else ("CONV_2D", "Conv2D")
        )
        kernel = writer.add_tensor(layer.kernel, layer.scales, 3 if layer.is_depthwise else 0)
        strides = writer.add_table(f"{options}Options", StrideH=layer.stride, StrideW=layer.stride)
        writer.add_operator(operator_name, kernel, writer.add_tensor(layer.bias), BuiltinOptions=strides)
    writer.add_operator(
        "FULLY_CONNECTED", writer.add_tensor(np.ones((3, _CHANNEL_COUNT))), writer.add_tensor(np.zeros(3))
    )
    opcodes = [getattr(tflite.BuiltinOperator, operator_name) for operator_name in _OPERATOR_NAMES]
    codes = [writer.add_table("OperatorCode", BuiltinCode=opcode, DeprecatedBuiltinCode=opcode) for opcode in opcodes]
    graph = writer.add_table("SubGraph", Tensors=writer.tensors, Operators=writer.operators)
    writer.builder.Finish(writer.add_table("Model", OperatorCodes=codes, Subgraphs=[graph], Buffers=writer.buffers))
    return bytes(writer.builder.Output())
