"""What ONNX's own op definitions tell us."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.nodes import CONTROL_FLOW, ElementType, Node

OPSET = 18
IR_VERSION = 8

# Composites: the type parameter of each input, as ONNX's schemas have them.
COMPOSITES = {
    "Attention": ("T", "T", "T", "T"),
    "Dequantize": ("Q", "T", "O"),
    "Gelu": ("T",),
    "Linear": ("T", "T", "T"),
    "RMSNorm": ("T", "T"),
    "SliceUpdate": ("T", "I", "I", "I", "I", "T"),
    "Unpack": ("Q",),
}


@cache
def _schema(op: str) -> onnx.defs.OpSchema:
    if not onnx.defs.has(op, OPSET):
        raise Mil2OnnxError(f"ONNX opset {OPSET} has no op {op}")
    return onnx.defs.get_schema(op, OPSET)


@cache
def input_type_parameters(op: str, count: int) -> tuple[str, ...]:
    """For each of `count` inputs, a name that it shares with those that must have its type."""
    if "." in op:
        return tuple(map(str, range(count)))
    if op in CONTROL_FLOW:
        return tuple(f"V{index}" for index in range(count))
    names = COMPOSITES.get(op) or tuple(formal.type_str for formal in _schema(op).inputs)
    return (names + names[-1:] * count)[:count]


@cache
def output_type_parameter(op: str, index: int) -> str:
    if op in COMPOSITES:
        return "T"
    outputs = _schema(op).outputs
    return str(outputs[min(index, len(outputs) - 1)].type_str)


@cache
def type_code(dtype: ElementType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@cache
def element_type(code: int) -> ElementType:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def attribute(name: str, value: object) -> onnx.AttributeProto:
    if isinstance(value, np.dtype):
        value = type_code(value)
    elif isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, Sequence) and not isinstance(value, str) and not value:
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, value)


def infer_with_onnx(node: Node, count: int) -> list[tuple[ElementType, Shape]]:
    """Result types for the ops that `inference` has no rule for. Slower, and blind to arithmetic."""
    names = [f"x{i}" if tensor else "" for i, tensor in enumerate(node.inputs)]
    proto = onnx.helper.make_node(node.op, names, [f"y{i}" for i in range(count)])
    proto.attribute.extend(attribute(name, value) for name, value in node.attributes.items())
    symbols: dict[Dim, str] = {}
    types, data = {}, {}
    for name, tensor in zip(names, node.inputs):
        if tensor is not None:
            shape = [
                d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}") for d in tensor.shape
            ]
            types[name] = onnx.helper.make_tensor_type_proto(type_code(tensor.dtype), shape)
            if tensor.load and tensor.has_at_most(64):
                data[name] = onnx.numpy_helper.from_array(tensor.load(), name)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            _schema(node.op), proto, types, data, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Mil2OnnxError(f"ONNX's {node.op} rejects these operands: {error}") from None
    known = {name: dim for dim, name in symbols.items()}

    def dim_of(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value"):
            return dim.dim_value
        return known[dim.dim_param] if dim.dim_param in known else dims.unknown()

    results = [inferred.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    if not all(result.HasField("shape") for result in results):
        raise Mil2OnnxError(f"the rank of {node.op}'s result is unknown")
    return [(element_type(r.elem_type), tuple(map(dim_of, r.shape.dim))) for r in results]
