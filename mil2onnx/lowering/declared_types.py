"""Checks what a lowering gives against the type that the program declares."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import I64, Tensor
from mil2onnx.mil.program import Operation, Variable
from mil2onnx.mil.types import TensorType, Type, Undeclared, held_type
from mil2onnx.opsets.builder import Builder


def conform(b: Builder, result: Tensor, variable: Variable) -> Tensor:
    """`result` in the type of `variable`, or an error if it cannot be of that type."""
    if isinstance(variable.type, Undeclared):
        return result
    declared = held_type(variable.type)
    dtype = b.compute_type(declared.dtype)

    def mismatch() -> Mil2OnnxError:
        return Mil2OnnxError(
            f"'{printable(variable.name)}' is declared as {variable.type}, but the op gives {result}"
        )

    if result.dtype != dtype:
        # ONNX gives int64 for indices and sizes, and mixed floats are computed in the wider type.
        is_index = result.dtype == I64 and dtype.kind in "iu"
        if not is_index and not (result.is_float and dtype.kind == "f"):
            raise mismatch()
        result = b.cast(result, dtype)
    if declared.variadic or not isinstance(variable.type, TensorType):
        return result
    if {result.shape, declared.shape} == {(), (1,)}:
        return b.reshape(result, declared.static_shape)
    if result.rank != len(declared.shape):
        raise mismatch()
    shape = list(result.shape)
    for axis, (size, expected) in enumerate(zip(shape, declared.shape)):
        if expected is None or size == expected:
            continue
        if isinstance(size, int):
            raise mismatch()
        if any(atom.kind in ("size", "item") for atom in dims.atoms(size)):
            shape[axis] = expected  # The program knows what we could not infer.
    return b.with_shape(result, tuple(shape))


def check_float_source(operation: Operation, operands: Sequence[Type]) -> None:
    """At fp32 precision fp16 and fp32 look alike in the graph, so compare the declared types too."""
    if operation.kind == "cast":
        return
    if not all(isinstance(operand, TensorType) for operand in operands):
        return
    floats = {t.dtype for t in operands if isinstance(t, TensorType) and t.dtype.numpy.kind == "f"}
    data = operation.arguments.keys() & {"x", "values"}
    for variable in operation.outputs if floats and data else ():
        declared = variable.type
        is_float = isinstance(declared, TensorType) and declared.dtype.numpy.kind == "f"
        if is_float and held_type(declared).dtype not in floats:
            raise Mil2OnnxError(
                f"'{printable(variable.name)}' is declared as {declared}, but no operand has that type"
            )
