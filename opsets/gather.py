"""Reading by index. Negative indices count from the end, in every opset."""

from dataclasses import replace

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import I32, I64, Tensor

from .builder import Builder
from .registry import lowers


def as_indices(b: Builder, indices: Tensor) -> Tensor:
    """Indices from the program, in a type that ONNX takes. The op's reads and writes will check them."""
    if indices.dtype.kind not in "iu":
        raise Mil2OnnxError(f"indices must be integers, not {indices.dtype}")
    b.origin = replace(b.origin, has_given_indices=True)
    return indices if indices.dtype == I64 else b.cast(indices, I32)


def as_coordinates(b: Builder, indices: Tensor) -> Tensor:
    """Indices in int64, the only type that GatherND and ScatterND take."""
    return b.cast(as_indices(b, indices), I64)


def coordinate_count(indices: Tensor, implied: int, most: int) -> int:
    """How many axes a row of `indices` addresses. If that size is flexible, `implied` is taken for it."""
    count = indices.shape[-1] if indices.rank else 0
    count = count if isinstance(count, int) else implied
    if not 1 <= count <= most:
        raise Mil2OnnxError(f"the last axis of the indices, {indices}, must have 1 to {most} entries")
    return count


def check_along_axis(x: Tensor, indices: Tensor, axis: int) -> None:
    if indices.rank != x.rank:
        raise Mil2OnnxError(f"the indices, {indices}, must have the rank of {x}")
    for other, (size, given) in enumerate(zip(x.shape, indices.shape)):
        if other != axis and dims.low(given - size) > 0:
            raise Mil2OnnxError(f"the indices, {indices}, are longer than {x} on axis {other}")


def gather_slices(b: Builder, x: Tensor, indices: Tensor, count: int, batch_dims: int = 0) -> Tensor:
    """The slices of `x` at rows of `count` coordinates."""
    for size, given in zip(x.shape[:batch_dims], indices.shape):
        dims.same(size, given, "the batch sizes of the data and the indices")
    result = x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + count :])
    return b.emit("GatherND", [x, as_coordinates(b, indices)], {"batch_dims": batch_dims}, [result])[0]


@lowers("gather")
def gather(
    b: Builder, x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    axis, indices = axis_index(axis, x.rank), as_indices(b, indices)
    if batch_dims < 0:
        batch_dims += indices.rank
    if batch_dims == 0:
        return b.Gather(x, indices, axis=axis)
    if not 0 < batch_dims <= min(axis, indices.rank):
        raise Mil2OnnxError(f"batch_dims, {batch_dims}, exceeds the axis or the rank of the indices")
    rows = gather_slices(b, b.move_axis(x, axis, batch_dims), b.Unsqueeze(indices, [-1]), 1, batch_dims)
    # The axes between the batch and `axis` now come after those of the indices.
    between = range(indices.rank, indices.rank + axis - batch_dims)
    perm = [*range(batch_dims), *between, *range(batch_dims, indices.rank), *range(between.stop, rows.rank)]
    return b.transpose(rows, perm)


@lowers("gather_along_axis")
def gather_along_axis(
    b: Builder, x: Tensor, indices: Tensor, axis: int = 0, validate_indices: bool = False
) -> Tensor:
    axis = axis_index(axis, x.rank)
    check_along_axis(x, indices, axis)
    return b.GatherElements(x, as_indices(b, indices), axis=axis)


@lowers("gather_nd")
def gather_nd(
    b: Builder, x: Tensor, indices: Tensor, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    if not 0 <= batch_dims < indices.rank:
        raise Mil2OnnxError(f"batch_dims, {batch_dims}, does not suit indices of rank {indices.rank}")
    free = x.rank - batch_dims
    declared = b.result_shape()
    implied = 0 if declared is None else indices.rank - 1 + free - len(declared)
    count = coordinate_count(indices, implied, free)
    return gather_slices(b, x, indices, count, batch_dims)
