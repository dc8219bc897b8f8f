"""The number of multiply-accumulate operations (MACs) of each ONNX operator."""

import math
from collections.abc import Callable, Sequence

import onnx

Shape = Sequence[int]
MacFormula = Callable[[onnx.NodeProto, Sequence[Shape], Shape], int]
"""Maps a node, the shapes of its inputs and the shape of its first output to its MACs."""

_OPERATORS_WITHOUT_MACS = {
    "element-wise": """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        Cast CastLike Ceil Clip Cos Cosh DequantizeLinear Div DynamicQuantizeLinear Equal Erf Exp Floor Greater
        GreaterOrEqual IsInf IsNaN Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow QuantizeLinear Reciprocal
        Round Sign Sin Sinh Sqrt Sub Sum Tan Where Xor""",
    "activation": """Celu Dropout Elu Gelu HardSigmoid HardSwish Hardmax LeakyRelu LogSoftmax Mish PRelu Relu Selu
        Shrink Sigmoid Softmax Softplus Softsign Tanh ThresholdedRelu""",
    "normalization": """BatchNormalization GroupNormalization InstanceNormalization LRN LayerNormalization
        LpNormalization MeanVarianceNormalization""",
    "pooling": """ArgMax ArgMin AveragePool CumSum GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool
        MaxUnpool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Resize TopK""",
    "data movement": """CenterCropPad Col2Im Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Expand
        EyeLike Flatten Gather GatherElements GatherND Identity OneHot Pad Range Reshape ReverseSequence
        ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength Shape Size Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Trilu Unsqueeze""",
}
"""By category, the operators that DCASE's count excludes. Other operators without a formula have an unknown cost."""
_NAMES_WITHOUT_MACS = frozenset(" ".join(_OPERATORS_WITHOUT_MACS.values()).split())


def _count_convolution_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    return math.prod(output) * math.prod(inputs[1][1:])


def _count_transposed_convolution_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    return math.prod(inputs[0]) * math.prod(inputs[1][1:])


def _count_matrix_product_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    is_transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return math.prod(output) * inputs[0][0 if is_transposed else -1]


def _count_recurrent_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    """Each step of each sequence uses every input weight and every recurrent weight once."""
    return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _count_einsum_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    """Count an `Einsum` of one or two operands: each output element sums over the indices that only they share."""
    if len(inputs) == 1:
        return 0
    operands, _, output_indices = node.attribute[0].s.decode().replace(" ", "").partition("->")
    left_term, right_term = operands.split(",")
    leading_indices, _, trailing_indices = left_term.partition("...")
    sizes = dict(zip(leading_indices, inputs[0])) | dict(zip(trailing_indices[::-1], inputs[0][::-1]))
    return math.prod(output) * math.prod(sizes[index] for index in sizes.keys() & set(right_term) - set(output_indices))


def count_product_macs(node: onnx.NodeProto, inputs: Sequence[Shape], output: Shape) -> int:
    """Count a `Mul` whose products are then summed, which is a dot product."""
    return math.prod(output)


_MAC_FORMULAS: dict[str, MacFormula] = {
    "Conv": _count_convolution_macs,
    "ConvInteger": _count_convolution_macs,
    "ConvTranspose": _count_transposed_convolution_macs,
    "Einsum": _count_einsum_macs,
    "GRU": _count_recurrent_macs,
    "Gemm": _count_matrix_product_macs,
    "LSTM": _count_recurrent_macs,
    "MatMul": _count_matrix_product_macs,
    "MatMulInteger": _count_matrix_product_macs,
    "RNN": _count_recurrent_macs,
}


def get_mac_formula(node: onnx.NodeProto) -> MacFormula | None:
    """Return the formula for the MACs of `node`, or None if it has no MACs or an unknown number."""
    if node.domain or (node.op_type == "Einsum" and len(node.input) > 2):  # the cost depends on the contraction order
        return None
    return _MAC_FORMULAS.get(node.op_type)


def has_known_cost(node: onnx.NodeProto) -> bool:
    """Return whether `node` has a MAC formula, or is known to have no MACs."""
    return bool(get_mac_formula(node)) or (not node.domain and node.op_type in _NAMES_WITHOUT_MACS)
