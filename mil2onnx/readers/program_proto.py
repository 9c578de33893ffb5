"""From the protobuf form of an ML Program to the program that its text would give."""

import itertools
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil import bits
from mil2onnx.mil.program import Blob, Block, Function, Literal, Operand, Operation, Program, Variable
from mil2onnx.mil.types import Array, DictType, DType, ListType, StateType, TensorType, Type
from mil2onnx.readers.annotations import is_annotation

_IOS_VERSIONS = {"CoreML5": 15, "CoreML6": 16, "CoreML7": 17, "CoreML8": 18, "CoreML9": 26}
DTYPE_CODES = {
    1: DType.bool,
    2: DType.string,
    10: DType.fp16,
    11: DType.fp32,
    12: DType.fp64,
    21: DType.int8,
    22: DType.int16,
    23: DType.int32,
    24: DType.int64,
    25: DType.int4,
    31: DType.uint8,
    32: DType.uint16,
    33: DType.uint32,
    34: DType.uint64,
    35: DType.uint4,
    36: DType.uint2,
    37: DType.uint1,
    38: DType.uint6,
    39: DType.uint3,
}
_FIELD_KINDS = {"floats": "f", "doubles": "f", "ints": "iu", "longInts": "iu", "bools": "b", "strings": "O"}


def read_program(proto: Any, filename: str) -> Program:
    if not proto.functions:
        raise Mil2OnnxError(f"{filename}: the program has no functions")
    return Program({name: _function(name, value, filename) for name, value in _entries(proto.functions)})


def _entries(mapping: Any) -> list[tuple[str, Any]]:
    """A protobuf map in the order of its keys. Its own order changes from run to run."""
    return [(key, mapping[key]) for key in sorted(mapping)]


def _function(name: str, proto: Any, filename: str) -> Function:
    where = f"{filename}, function '{printable(name)}'"
    if proto.opset not in _IOS_VERSIONS:
        raise Mil2OnnxError(
            f"{where}: unknown opset '{printable(proto.opset)}' (known: {listing(_IOS_VERSIONS)})"
        )
    bodies = proto.block_specializations
    if proto.opset not in bodies:
        raise Mil2OnnxError(f"{where} has no body for its opset, {proto.opset}")
    numbers = itertools.count(1)

    def block(proto: Any, depth: int) -> Block:
        if depth > limits.NESTING:
            raise Mil2OnnxError(f"{where}: blocks nested deeper than the limit of {limits.NESTING}")
        operations = []
        for statement in proto.operations:
            operations.append(_operation(statement, f"{filename}, op {next(numbers)}"))
            operations[-1].blocks = [block(inner, depth + 1) for inner in statement.blocks]
        return Block(list(map(_variable, proto.inputs)), operations, list(proto.outputs))

    body = block(bodies[proto.opset], 0)
    body.inputs = list(map(_variable, proto.inputs))
    return Function(name, _IOS_VERSIONS[proto.opset], body)


def _operation(proto: Any, place: str) -> Operation:
    try:
        operation = Operation(proto.type, {}, list(map(_variable, proto.outputs)), place=place)
        for key, argument in _entries(proto.inputs):
            operation.arguments[key] = tuple(map(_operand, argument.arguments))
        for key, value in _entries(proto.attributes):
            if key == "name":
                operation.name = "".join(value.immediateValue.tensor.strings.values)
            elif _is_operand(proto.type, key, value):
                if key in operation.arguments:
                    raise Mil2OnnxError(f"argument '{printable(key)}' is given twice")
                operation.arguments[key] = (_value(value),)
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{place} ({printable(proto.type)}): {error}") from None
    return operation


def _is_operand(op: str, attribute: str, value: Any) -> bool:
    if op == "custom_layer":
        return attribute == "class_name"
    return not is_annotation(op, attribute, is_container=not value.type.HasField("tensorType"))


def _operand(binding: Any) -> Operand:
    return _value(binding.value) if binding.WhichOneof("binding") == "value" else str(binding.name)


def _variable(proto: Any) -> Variable:
    if not proto.name:
        raise Mil2OnnxError("a variable has no name")
    return Variable(proto.name, _type(proto.type))


def _type(proto: Any) -> Type:
    match proto.WhichOneof("type"):
        case "tensorType":
            return _tensor_type(proto.tensorType)
        case "listType":
            return ListType(_type(proto.listType.type), _dimension(proto.listType.length))
        case "dictionaryType":
            return DictType(_type(proto.dictionaryType.keyType), _type(proto.dictionaryType.valueType))
        case "stateType":
            return StateType(_tensor_type(proto.stateType.wrappedType.tensorType))
    raise Mil2OnnxError("a type is missing or unsupported")


def _tensor_type(proto: Any) -> TensorType:
    if proto.dataType not in DTYPE_CODES:
        raise Mil2OnnxError(f"unsupported element type code {proto.dataType}")
    dtype = DTYPE_CODES[proto.dataType]
    if proto.rank < 0 or any(dim.unknown.variadic for dim in proto.dimensions):
        return TensorType(dtype, variadic=True)
    if proto.rank != len(proto.dimensions):
        raise Mil2OnnxError(f"a type of rank {proto.rank} has {len(proto.dimensions)} dims")
    return TensorType(dtype, tuple(map(_dimension, proto.dimensions)))


def _dimension(proto: Any) -> int | None:
    return int(proto.constant.size) if proto.WhichOneof("dimension") == "constant" else None


def _value(proto: Any) -> Literal | Blob:
    declared = _type(proto.type)
    if isinstance(declared, ListType) and isinstance(declared.element, TensorType):
        dtype = declared.element.dtype
        parts = [
            _elements(item.immediateValue.tensor, TensorType(dtype))
            for item in proto.immediateValue.list.values
        ]
        return Literal(
            TensorType(dtype, (len(parts),)), np.array([part.item() for part in parts], dtype.numpy)
        )
    if not isinstance(declared, TensorType):
        raise Mil2OnnxError(f"a value of type {declared} cannot be an operand")
    if proto.WhichOneof("value") == "blobFileValue":
        static = TensorType(declared.dtype, declared.static_shape)
        return Blob(static, proto.blobFileValue.fileName, proto.blobFileValue.offset)
    return Literal(declared, _elements(proto.immediateValue.tensor, declared))


def _elements(proto: Any, declared: TensorType) -> Array:
    field, dtype = proto.WhichOneof("value"), declared.dtype
    values: Any = getattr(proto, field).values if field else []
    if field == "bytes" and dtype is not DType.string:
        if len(values) != declared.nbytes:
            raise Mil2OnnxError(f"{len(values)} bytes are not a value of type {declared}")
        data = np.frombuffer(values, dtype.numpy)
        if dtype.bits < 8:
            data = bits.unpack(data.view(np.uint8), dtype.bits, declared.size, dtype.numpy.kind == "i")
    elif len(values) != declared.size or (values and dtype.numpy.kind not in _FIELD_KINDS.get(field, "")):
        raise Mil2OnnxError(f"{len(values)} {field or 'elements'} are not a value of type {declared}")
    elif (
        values
        and dtype.numpy.kind in "iu"
        and not dtype.bounds()[0] <= min(values) <= max(values) <= dtype.bounds()[1]
    ):
        raise Mil2OnnxError(f"a value is outside the range of {dtype.name}")
    else:
        with np.errstate(over="ignore"):
            data = np.array(list(values), dtype.numpy)
    try:
        return data.reshape(declared.static_shape)
    except ValueError:
        raise Mil2OnnxError(f"{declared} is too large") from None
