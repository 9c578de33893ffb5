"""The vectors, tables, results and checks that the classic types share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import BOOL, F64, I64, ElementType, Tensor
from mil2onnx.mil.types import Array, DType, held_type

from ..builder import Builder


def doubles(b: Builder, x: Tensor) -> Tensor:
    if x.dtype == object:
        raise Mil2OnnxError("it takes numbers, and is given strings")
    return b.cast(x, F64)


def feature_vector(b: Builder, inputs: Sequence[Tensor]) -> Tensor:
    """All the inputs, end to end."""
    parts = [b.reshape(doubles(b, x), [x.size]) for x in inputs]
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=0)


def only(inputs: Sequence[Tensor]) -> Tensor:
    if len(inputs) != 1:
        raise Mil2OnnxError(f"it takes one input, not {len(inputs)}")
    return inputs[0]


def vector(values: Sequence[float], count: int, what: str) -> Array:
    if len(values) != count:
        raise Mil2OnnxError(f"it has {len(values)} {what}, and needs {count}")
    return np.array(values, F64)


def matrix(rows: Sequence[Sequence[float]], what: str, dtype: ElementType = F64) -> Array:
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise Mil2OnnxError(f"its {what} are missing, or differ in length")
    return np.array([np.array(row, dtype) for row in rows])


def zeros(shape: tuple[int, ...], dtype: ElementType = F64) -> Array:
    """A table of zeros, refused if it is over the limit, as it can be much larger than the file."""
    if (size := math.prod(shape) * dtype.itemsize) > limits.GENERATED_TENSOR_BYTES:
        raise Mil2OnnxError(f"a table would take {limits.excess(size, limits.GENERATED_TENSOR_BYTES)}")
    return np.zeros(shape, dtype)


def dot_rows(b: Builder, rows: Array, x: Tensor) -> Tensor:
    """The product of each row and `x`. ONNX Runtime would fold a scale into a MatMul, rounded to fp32."""
    dims.same(x.shape[0], rows.shape[1], "the numbers of inputs and of weights")
    return b.reshape(b.Gemm(b.reshape(x, [1, x.shape[0]]), rows, transB=1), [len(rows)])


def as_result(b: Builder, x: Tensor, index: int = 0) -> Tensor:
    """`x` with the element type and the shape that the model describes for an output."""
    declared = held_type(b.operation.outputs[index].type)
    if (x.dtype == object) != (declared.dtype is DType.string):
        raise Mil2OnnxError(f"its output is described as {declared}, but it gives {x}")
    if not declared.variadic:
        dims.same(x.size, declared.size, "the sizes of its result and of the output that it describes")
        x = b.reshape(x, declared.static_shape)
    return b.cast(x, b.compute_type(declared.dtype))


def repeat(
    b: Builder, most: int, values: Sequence[Tensor], turn: Callable[..., tuple[Any, Sequence[Tensor]]]
) -> list[Tensor]:
    """A loop. `turn` takes its number and the values, and gives whether to go on and the new values."""
    types = [(x.dtype, x.shape) for x in values]
    with b.subgraph() as body:
        body.inputs = [b.input(I64, ()), b.input(BOOL, ()), *(b.input(*each) for each in types)]
        goes_on, following = turn(body.inputs[0], *body.inputs[2:])
        body.outputs = [b.tensor(goes_on, BOOL), *following]
    return b.emit("Loop", [b.constant(most, I64), b.constant(True), *values], {"body": body}, types)
