"""Undoes the detours through 16 bits that coremltools adds around a few ops, as they wrap large values.

It casts the int32 operands of these ops to int16 or uint16, and their results back. Each such op gets a
twin in int32, and casts and indices read from the twin. Any other reader still gets the 16-bit value.
"""

from dataclasses import dataclass, replace

from mil2onnx.mil.program import Block, Function, Operand, Operation, Variable
from mil2onnx.mil.types import DType, TensorType

_NARROWED_OPS = ("gather", "gather_along_axis", "gather_nd", "squeeze", "topk")
_TWIN = "/int32"  # No MIL name has a slash.


@dataclass(frozen=True)
class _Known:
    """What is known of a variable."""

    is_int32: bool = False
    wide: Operand | None = None  # For a 16-bit variable, the int32 that it stands for.
    is_cast: bool = False


def without_int16_detours(function: Function) -> Function:
    if not any(_is_16_bit(result) for operation in function.body.walk() for result in operation.outputs):
        return function
    return replace(function, body=_widened_block(function.body, {}))


def _has_type(variable: Variable, *dtypes: DType) -> bool:
    return isinstance(variable.type, TensorType) and variable.type.dtype in dtypes


def _is_16_bit(variable: Variable) -> bool:
    return _has_type(variable, DType.int16, DType.uint16)


def _twin(variable: Variable, is_widened: bool) -> Variable:
    declared = variable.type
    if isinstance(declared, TensorType) and is_widened:
        declared = replace(declared, dtype=DType.int32)
    return Variable(variable.name + _TWIN, declared)


def _widened_block(block: Block, outer: dict[Operand, _Known]) -> Block:
    known = outer | {variable.name: _Known(_has_type(variable, DType.int32)) for variable in block.inputs}
    operations = []
    for operation in block.operations:
        if operation.blocks:
            operation = replace(
                operation, blocks=[_widened_block(inner, known) for inner in operation.blocks]
            )
        operations += _widened(operation, known)
    return replace(block, operations=operations)


def _widened(operation: Operation, known: dict[Operand, _Known]) -> list[Operation]:
    """The operation, and its twin if it needs one. Its results are added to `known`."""

    def argument(name: str) -> _Known:
        operands = operation.arguments.get(name, ())
        return known.get(operands[0], _Known()) if len(operands) == 1 else _Known()

    def reading_wide(name: str) -> Operation:
        wide = argument(name).wide
        return (
            operation if wide is None else replace(operation, arguments=operation.arguments | {name: (wide,)})
        )

    x, narrow_results = argument("x"), list(filter(_is_16_bit, operation.outputs))
    found: dict[Operand, _Known] = {}
    twins = []
    if operation.kind == "cast" and x.is_int32:
        found = {v.name: _Known(wide=operation.arguments["x"][0], is_cast=True) for v in narrow_results}
    elif operation.kind == "cast" and not x.is_cast:  # A cast straight back is meant to wrap.
        operation = reading_wide("x")
    elif operation.kind in _NARROWED_OPS:
        operation = reading_wide("indices")
        if x.wide is None:  # Of these ops' results, only topk's indices can then have wrapped.
            narrow_results = list(filter(_is_16_bit, operation.outputs[1:]))
        if narrow_results:
            outputs = [_twin(v, is_widened=v in narrow_results) for v in operation.outputs]
            twins.append(replace(reading_wide("x"), outputs=outputs))
            found = {v.name: _Known(wide=v.name + _TWIN) for v in narrow_results}
    known.update({v.name: _Known(_has_type(v, DType.int32)) for v in operation.outputs} | found)
    return [operation, *twins]
