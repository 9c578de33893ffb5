"""Reading by index. Negative indices count from the end, in every opset."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import I32, I64, Tensor

from .builder import Builder
from .registry import lowers


def as_indices(b: Builder, indices: Tensor) -> Tensor:
    """MIL also has 8- and 16-bit indices."""
    if indices.dtype.kind not in "iu":
        raise Mil2OnnxError(f"indices must be integers, not {indices.dtype}")
    return indices if indices.dtype == I64 else b.cast(indices, I32)


@lowers("gather")
def gather(
    b: Builder, x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Tensor:
    axis, indices = axis_index(axis, x.rank), as_indices(b, indices)
    batch_dims += indices.rank if batch_dims < 0 else 0
    if batch_dims == 0:
        return b.Gather(x, indices, axis=axis)
    if not 0 < batch_dims <= min(axis, indices.rank):
        raise Mil2OnnxError(f"batch_dims, {batch_dims}, exceeds the axis or the rank of the indices")
    positions = b.Unsqueeze(b.cast(indices, I64), [-1])
    rows = b.GatherND(b.move_axis(x, axis, batch_dims), positions, batch_dims=batch_dims)
    # The axes between the batch and `axis` now come after those of the indices.
    between = range(indices.rank, indices.rank + axis - batch_dims)
    perm = [*range(batch_dims), *between, *range(batch_dims, indices.rank), *range(between.stop, rows.rank)]
    return b.transpose(rows, perm)
