"""Ops that make a tensor from a shape, a range or indices."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, I64, Tensor

from .builder import Builder
from .gather import as_indices
from .registry import lowers
from .shaping import counted_items, only_item

RANK_LIMITS = "The length of `shape` must be fixed, as ONNX needs the rank"


def requested_shape(b: Builder, shape: Tensor) -> list[Dim]:
    """The sizes in the `shape` argument of an op that makes a tensor."""
    declared = b.result_shape()
    sizes = b.items(shape) if declared is None else counted_items(b, shape, len(declared))
    if any(dims.high(size) < 0 for size in sizes):
        raise Mil2OnnxError(f"the shape {sizes} has a negative size")
    return sizes


def scalar_or(b: Builder, value: Tensor | None, default: int) -> Tensor:
    """An optional argument that is one element of the result."""
    return b.reshape(value, []) if value else b.tensor(default, b.result_dtype())


@lowers("fill", limits=f"{RANK_LIMITS}.")
def fill(b: Builder, shape: Tensor, value: Tensor | None = None) -> Tensor:
    return b.Expand(scalar_or(b, value, 0), requested_shape(b, shape))


@lowers("fill_like", since="ios16")
def fill_like(b: Builder, ref_tensor: Tensor, value: Tensor | None = None) -> Tensor:
    return b.Expand(scalar_or(b, value, 0), list(ref_tensor.shape))


@lowers("one_hot", limits="An index that is negative or too large gives only `off_value`, as in TensorFlow.")
def one_hot(
    b: Builder,
    indices: Tensor,
    one_hot_vector_size: Tensor,
    axis: int = -1,
    on_value: Tensor | None = None,
    off_value: Tensor | None = None,
) -> Tensor:
    # Not ONNX's OneHot, which counts negative indices from the end and has kernels for few types.
    axis, indices = axis_index(axis, indices.rank + 1), as_indices(b, indices)
    size = only_item(b, one_hot_vector_size)
    if dims.high(size) < 0:
        raise Mil2OnnxError(f"one_hot_vector_size cannot be {size}")
    classes = b.cast(b.arange(size), indices.dtype)
    classes = b.reshape(classes, [classes.size, *[1] * (indices.rank - axis)])
    is_hot = b.Equal(b.Unsqueeze(indices, [axis]), classes)
    on, off = scalar_or(b, on_value, 1), scalar_or(b, off_value, 0)
    return b.cast(is_hot, on.dtype) if (on.scalar(), off.scalar()) == (1, 0) else b.Where(is_hot, on, off)


@lowers("range_1d")
def range_1d(b: Builder, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    start, end, step = (b.reshape(bound, []) for bound in (start, end, step))
    if any(bound.dtype.kind not in "fiu" for bound in (start, end, step)):
        raise Mil2OnnxError("start, end and step must be numbers")
    if not start.is_float:
        return b.Range(start, end, step)
    if step.scalar() == 0:
        raise Mil2OnnxError("the step is 0")
    start, end, step = (b.cast(bound, F32) for bound in (start, end, step))
    declared = b.result_shape()
    if start.is_constant and end.is_constant and step.is_constant and declared and declared[0] is not None:
        count = b.tensor(declared[0])  # Whether the last step fits depends on the source's rounding.
    else:
        count = b.cast(b.Ceil(b.Div(b.Sub(end, start), step)), I64)
    # ONNX Runtime's Range adds the step again and again, so its rounding errors build up.
    return b.Add(start, b.Mul(b.cast(b.Range(0, count, 1), F32), step))
