"""What ONNX's own op definitions tell us."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from mil2onnx.errors import Mil2OnnxError, listing

if TYPE_CHECKING:
    from mil2onnx.graph.nodes import ElementType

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
# The kinds of element, in NumPy's letters, that a composite's type parameters can stand for.
_COMPOSITE_KINDS = {
    "Attention": {"T": "f"},
    "Dequantize": {"Q": "fiu", "T": "f", "O": "fiu"},
    "Gelu": {"T": "f"},
    "Linear": {"T": "fiu"},
    "RMSNorm": {"T": "f"},
}
_COMPOSITE_DEFAULTS = {"Gelu": {"approximate": "none"}}  # As in opset 20, which has it as an op.

_Kind = onnx.defs.OpSchema.AttrType
_Option = onnx.defs.OpSchema.FormalParameterOption


def is_standard(op: str) -> bool:
    """Whether ONNX defines the op: it is no composite, and from no other domain."""
    return "." not in op and op not in COMPOSITES


@cache
def schema(op: str) -> onnx.defs.OpSchema:
    if not onnx.defs.has(op, OPSET) or onnx.defs.get_schema(op, OPSET).deprecated:
        raise Mil2OnnxError(f"ONNX opset {OPSET} has no op {op}")
    return onnx.defs.get_schema(op, OPSET)


@cache
def input_type_parameters(op: str, count: int) -> tuple[str, ...]:
    """For each of `count` inputs, a name that it shares with those that must have its type."""
    if "." in op or (is_standard(op) and not all(formal.is_homogeneous for formal in schema(op).inputs)):
        return tuple(map(str, range(count)))
    names = COMPOSITES.get(op) or tuple(formal.type_str for formal in schema(op).inputs)
    return (names + names[-1:] * count)[:count]


@cache
def accepts(op: str, parameter: str, dtype: ElementType) -> bool:
    """Whether an input with this type parameter can have the type.

    The data may be of any float or integer type where the op takes one of that kind, as a later rule
    computes it in a wider one.
    """
    if not is_standard(op):
        return dtype.kind in _COMPOSITE_KINDS.get(op, {}).get(parameter, dtype.kind)
    formal = next((each for each in schema(op).inputs if each.type_str == parameter), None)
    if (
        formal is None
        or f"tensor({onnx.TensorProto.DataType.Name(type_code(dtype)).lower()})" in formal.types
    ):
        return True
    if parameter != schema(op).inputs[0].type_str:
        return False
    if dtype.kind == "f":
        return "tensor(float)" in formal.types
    return dtype.kind in "iu" and "tensor(int32)" in formal.types


@cache
def output_type_parameter(op: str, index: int) -> str:
    if op in COMPOSITES:
        return "T"
    outputs = schema(op).outputs
    return str(outputs[min(index, len(outputs) - 1)].type_str)


@cache
def type_code(dtype: ElementType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@cache
def element_type(code: int) -> ElementType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Mil2OnnxError(f"{code} is not one of ONNX's element types")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


@cache
def required_inputs(op: str, count: int) -> tuple[int, ...]:
    """The indices of the inputs that cannot be left out. It is an error if the op cannot take `count`."""
    if not is_standard(op):
        return ()
    definition = schema(op)
    for formal in (*definition.inputs, *definition.outputs):
        if not any(name.startswith("tensor") for name in formal.types):
            raise Mil2OnnxError(f"{op} works on sequences or optionals, and only tensors are supported")
    if count > definition.max_input:
        raise Mil2OnnxError(f"{op} is given {count} inputs, and takes at most {definition.max_input}")
    optional = {index for index, formal in enumerate(definition.inputs) if formal.option == _Option.Optional}
    return tuple(index for index in range(max(count, definition.min_input)) if index not in optional)


@cache
def fewest_results(op: str) -> int:
    return schema(op).min_output if is_standard(op) else 1


@cache
def _attribute_schemas(op: str) -> Mapping[str, onnx.defs.OpSchema.Attribute]:
    return schema(op).attributes


@cache
def _required_attributes(op: str) -> list[str]:
    return [name for name, each in _attribute_schemas(op).items() if each.required]


@cache
def attribute_defaults(op: str) -> Mapping[str, Any]:
    if not is_standard(op):
        return _COMPOSITE_DEFAULTS.get(op, {})
    defaults = {name: each.default_value for name, each in _attribute_schemas(op).items()}
    return {
        name: plain(onnx.helper.get_attribute_value(default))
        for name, default in defaults.items()
        if default.type != onnx.AttributeProto.UNDEFINED
    }


def plain(value: Any) -> Any:
    """A value in the one form that nodes hold it in: Python numbers, strings, tuples, arrays and dtypes."""
    if isinstance(value, int | float | str) and not isinstance(value, np.generic):
        return int(value) if isinstance(value, bool) else value
    if isinstance(value, list | tuple | range):
        return tuple(map(plain, value))
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.dtype(value) if isinstance(value, type) else value


def checked_attributes(op: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that are not None, each of the kind that the op's schema has for it."""
    given = {name: value for name, value in attributes.items() if value is not None}
    if not is_standard(op):
        return {name: plain(value) for name, value in given.items()}
    known = _attribute_schemas(op)
    for name in _required_attributes(op):
        if name not in given:
            raise Mil2OnnxError(f"{op} needs the attribute '{name}'")
    for name, value in given.items():
        if name not in known:
            raise Mil2OnnxError(f"{op} has no attribute '{name}' in opset {OPSET} (it has: {listing(known)})")
        given[name] = _of_kind(value, known[name].type)
    return given


def _of_kind(value: Any, kind: onnx.defs.OpSchema.AttrType) -> Any:
    if kind == _Kind.TENSOR:
        return plain(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    value = plain(value.tolist() if isinstance(value, np.ndarray) else value)
    if kind == _Kind.FLOATS:
        return tuple(map(float, value))
    return float(value) if kind == _Kind.FLOAT else value


def attribute(name: str, value: object) -> onnx.AttributeProto:
    if isinstance(value, np.dtype):
        value = type_code(value)
    elif isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, Sequence) and not isinstance(value, str) and not value:
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, value)
