"""Which nodes ONNX Runtime 1.32's CUDA provider has kernels for, at opset 18."""

from collections.abc import Mapping
from typing import Any

from mil2onnx.placement.views import SHAPE_ARITHMETIC, NodeView, ValueView

_FLOATS = "float16 float32 float64"
_WIDE = "int32 int64 uint32 uint64"
_NUMBERS = f"{_FLOATS} {_WIDE} int8 int16 uint8 uint16"
# The ops for each set of types that their data may have.
_BY_TYPES = {
    _FLOATS: """ArgMax ArgMin AveragePool BatchNormalization Ceil Conv ConvTranspose Cos DepthToSpace Einsum
        Elu Erf Exp Floor GRU Gemm GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish InstanceNormalization
        IsNaN LRN LSTM LayerNormalization LeakyRelu Log LogSoftmax MatMul PRelu RNN Reciprocal ReduceLogSum
        ReduceLogSumExp ReduceSumSquare Relu RoiAlign Round Selu Sigmoid Sin Softmax Softplus Softsign
        SpaceToDepth Sqrt Sum Tanh ThresholdedRelu""",
    f"{_NUMBERS} bool": """Cast Compress Concat ConstantOfShape Dropout Expand Flatten Gather GatherElements
        Identity If Loop RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reshape ReverseSequence
        Scan ScatterElements ScatterND Shape Size Slice Split Squeeze Transpose Trilu Unsqueeze""",
    _NUMBERS: "Abs Add Div Mul Sign Sub",
    f"{_FLOATS} {_WIDE}": "CumSum Greater GreaterOrEqual Less LessOrEqual Max Min Mod",
    f"{_FLOATS} {_WIDE} bool": "Equal",
    f"{_FLOATS} int32": "ReduceL1 ReduceL2 ReduceMean ReduceProd",
    f"{_FLOATS} int32 int64": "Pow ReduceSum Tile",
    f"{_FLOATS} int32 int64 int8 uint8": "ReduceMax ReduceMin",
    f"{_FLOATS} int32 int64 int8 int16": "Neg",
    f"{_FLOATS} int32 int64 int8 int16 uint8": "TopK",
    f"{_FLOATS} int32 int64 uint8": "Where",
    f"{_FLOATS} int32 uint8": "Resize",
    f"{_FLOATS} int8 uint8": "MaxPool",
    f"{_FLOATS} int8 uint8 int64 uint64": "Clip",
    f"{_FLOATS} int64 bool": "GatherND",
    f"{_FLOATS} bool": "Pad",
    "float16 float32 int32 int64 uint8 bool": "NonZero",
    "float32 float64 int16 int32 int64": "Range",
    "float32 float64": "IsInf",
    "float32": "GridSample NonMaxSuppression QuantizeLinear",
    "float16 float32": """FastGelu Gelu LpNormalization MatMulNBits MultiHeadAttention SkipLayerNormalization
        SkipSimplifiedLayerNormalization""",
    f"{_WIDE} int8 int16 uint8 uint16": "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor",
    "uint8 uint16 uint32 uint64": "BitShift",
    "int32 int64": "OneHot",
    "int8 uint8": "DequantizeLinear",
    "bool": "And Not Or Xor",
}
KERNELS = {op: frozenset(types.split()) for types, ops in _BY_TYPES.items() for op in ops.split()}
# The first operand from which on an op wants its operands in the CPU's memory.
_FIRST_SIZE_OPERAND = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze"), 1),
}
_LONGEST_SMALL_CONSTANT = 100
# The only activations that the provider takes, for one direction.
_ACTIVATIONS = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}


def objections(nodes: list[NodeView]) -> list[str | None]:
    """Why each node is left to the CPU, or None. Arithmetic on sizes stays there, where they start out."""
    sizes: set[str] = set()
    reasons = []
    for node in nodes:
        stays = _follows_from_sizes(node, sizes)
        reasons.append(SHAPE_ARITHMETIC if stays else _missing_kernel(node) or _refused_option(node))
        if stays or node.op in ("Shape", "Size"):
            sizes.update(value.name for value in node.outputs)
    return reasons


def _follows_from_sizes(node: NodeView, sizes: set[str]) -> bool:
    given = [value for value in node.inputs if value]
    if not node.reads or any(value.dtype == "float16" for value in given):
        return False
    # An op that asks for an operand in the CPU's memory is no reason to move more there.
    if any(value.name in sizes for value in given[_FIRST_SIZE_OPERAND.get(node.op, len(given)) :]):
        return False
    return all(value.name in sizes or _is_small_constant(value) for value in given)


def _is_small_constant(value: ValueView) -> bool:
    is_short = all(size is not None and size <= _LONGEST_SMALL_CONSTANT for size in value.sizes)
    return value.is_constant and value.rank <= 1 and is_short


def _missing_kernel(node: NodeView) -> str | None:
    if node.op not in KERNELS:
        return "no CUDA kernel"
    return None if node.data.dtype in KERNELS[node.op] else f"no CUDA kernel for {node.data.dtype}"


def is_symmetric(attributes: Mapping[str, Any]) -> bool:
    pads = list(attributes.get("pads", ()))
    return pads[: len(pads) // 2] == pads[len(pads) // 2 :]


def _refused_option(node: NodeView) -> str | None:
    if node.op == "ConvTranspose" and not is_symmetric(node.attributes):
        return "its padding differs between the ends of an axis"
    if node.op not in _ACTIVATIONS:
        return None
    usual = _ACTIVATIONS[node.op]
    if node.attributes.get("activations", usual) not in (usual, usual * 2):
        return "cuDNN lacks its activations"
    if node.op == "GRU" and not node.attributes.get("linear_before_reset"):
        return "cuDNN resets a GRU only after its linear layer"
    return "cuDNN has no peepholes" if len(node.inputs) == 8 else None
