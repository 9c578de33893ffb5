"""Ops that move elements: flattening, reversing, windows, and blocks between space, depth and batch."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.inference import axis_index, axis_indices, fixed_items
from mil2onnx.graph.nodes import I64, Tensor

from .builder import Builder
from .gather import as_indices
from .padding import padded
from .registry import lowers


@lowers("flatten2d")
def flatten2d(b: Builder, x: Tensor, axis: int = 1) -> Tensor:
    return b.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@lowers("reshape_like", since="ios16")
def reshape_like(
    b: Builder,
    x: Tensor,
    ref_tensors: list[Tensor],
    begins: list[Tensor],
    ends: list[Tensor],
    end_masks: list[Tensor],
) -> Tensor:
    columns = [
        [item for each in column for item in fixed_items(each)] for column in (begins, ends, end_masks)
    ]
    if any(len(column) != len(ref_tensors) for column in columns):
        raise Mil2OnnxError("begins, ends and end_masks must each have one entry for each of ref_tensors")
    shape: list[Dim] = []
    for reference, begin, end, to_edge in zip(ref_tensors, *columns, strict=True):
        shape += reference.shape[begin : None if to_edge else end]
    return b.reshape(x, shape)


@lowers("reverse")
def reverse(b: Builder, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    chosen = axis_indices(range(x.rank) if axes is None else axes, x.rank)
    chosen = [axis for axis in chosen if dims.high(x.shape[axis]) > 1]
    if not chosen:
        return x
    count = len(chosen)
    starts, ends, steps = [-1] * count, [-END] * count, [-1] * count
    return b.emit("Slice", [x, starts, ends, chosen, steps], {}, [(x.dtype, x.shape)])[0]


@lowers("reverse_sequence", limits="`seq_axis` and `batch_axis` must differ, though both default to 0.")
def reverse_sequence(
    b: Builder, x: Tensor, lengths: Tensor, seq_axis: int = 0, batch_axis: int = 0
) -> Tensor:
    time, batch = axis_indices([seq_axis, batch_axis], x.rank)
    dims.same(x.shape[batch], lengths.size, "the batch size and the number of lengths")
    # For a length of 0, ONNX Runtime leaves the result unwritten. A length of 1 means the same.
    lengths = b.Max(b.cast(as_indices(b, b.reshape(lengths, [lengths.size])), I64), 1)
    front = sorted([time, batch])  # ONNX wants these two first, in either order.
    perm = [*front, *(axis for axis in range(x.rank) if axis not in front)]
    x = b.transpose(x, perm)
    attributes = {"time_axis": front.index(time), "batch_axis": front.index(batch)}
    (result,) = b.emit("ReverseSequence", [x, lengths], attributes, [(x.dtype, x.shape)])
    return b.transpose(result, [perm.index(axis) for axis in range(x.rank)])


@lowers("sliding_windows")
def sliding_windows(b: Builder, x: Tensor, axis: int, size: int, stride: int = 1) -> Tensor:
    axis = axis_index(axis, x.rank)
    if size < 1 or stride < 1 or dims.high(x.shape[axis]) < size:
        raise Mil2OnnxError(f"windows of size {size} and stride {stride} do not suit axis {axis} of {x}")
    starts = b.Range(0, x.shape[axis] - size + 1, stride)
    return b.Gather(x, b.Add(b.Unsqueeze(starts, [1]), b.arange(size)), axis=axis)


def _image_shape(x: Tensor, *block: int) -> Shape:
    if x.rank != 4:
        raise Mil2OnnxError(f"the input must have rank 4, not {x.rank}")
    if min(block) < 1:
        raise Mil2OnnxError(f"a block cannot have a size of {min(block)}")
    return x.shape


def _divided(size: Dim, parts: int) -> Dim:
    if isinstance(size, int) and size % parts:
        raise Mil2OnnxError(f"a size of {size} is not a multiple of {parts}")
    return size // parts


def _depth_to_space(b: Builder, x: Tensor, block: int, order: str) -> Tensor:
    batch, channels, height, width = _image_shape(x, block)
    shape = batch, _divided(channels, block * block), height * block, width * block
    return b.emit("DepthToSpace", [x], {"blocksize": block, "mode": order}, [(x.dtype, shape)])[0]


def _in_blocks(b: Builder, x: Tensor, tall: int, wide: int) -> Tensor:
    """`x` as [batch, channel, row of blocks, row in the block, column of blocks, column in the block]."""
    batch, channels, height, width = _image_shape(x, tall, wide)
    return b.reshape(x, [batch, channels, _divided(height, tall), tall, _divided(width, wide), wide])


@lowers("depth_to_space")
def depth_to_space(b: Builder, x: Tensor, block_size: int) -> Tensor:
    return _depth_to_space(b, x, block_size, "DCR")


@lowers("pixel_shuffle")
def pixel_shuffle(b: Builder, x: Tensor, upscale_factor: int) -> Tensor:
    return _depth_to_space(b, x, upscale_factor, "CRD")


@lowers("space_to_depth")
def space_to_depth(b: Builder, x: Tensor, block_size: int) -> Tensor:
    batch, channels, height, width = _image_shape(x, block_size)
    shape = batch, channels * block_size**2, _divided(height, block_size), _divided(width, block_size)
    return b.emit("SpaceToDepth", [x], {"blocksize": block_size}, [(x.dtype, shape)])[0]


@lowers("pixel_unshuffle", since="ios16")
def pixel_unshuffle(b: Builder, x: Tensor, downscale_factor: int) -> Tensor:
    blocks = _in_blocks(b, x, downscale_factor, downscale_factor)
    batch, channels, rows, tall, columns, wide = blocks.shape
    return b.reshape(b.transpose(blocks, [0, 1, 3, 5, 2, 4]), [batch, channels * tall * wide, rows, columns])


def _check_two_axes(block_shape: Sequence[int], margins: Sequence[int]) -> None:
    if len(block_shape) != 2 or len(margins) != 4 or min(margins) < 0:
        raise Mil2OnnxError("it takes a block size and two margins, not negative, for each of two axes")


@lowers("space_to_batch")
def space_to_batch(b: Builder, x: Tensor, block_shape: Sequence[int], paddings: Sequence[int]) -> Tensor:
    _check_two_axes(block_shape, paddings)
    blocks = _in_blocks(b, padded(b, x, paddings), *block_shape)
    batch, channels, rows, tall, columns, wide = blocks.shape
    return b.reshape(b.transpose(blocks, [3, 5, 0, 1, 2, 4]), [tall * wide * batch, channels, rows, columns])


@lowers("batch_to_space")
def batch_to_space(b: Builder, x: Tensor, block_shape: Sequence[int], crops: Sequence[int]) -> Tensor:
    _check_two_axes(block_shape, crops)
    (tall, wide), (top, bottom, left, right) = block_shape, crops
    stacked, channels, rows, columns = _image_shape(x, tall, wide)
    batch = _divided(stacked, tall * wide)
    blocks = b.transpose(b.reshape(x, [tall, wide, batch, channels, rows, columns]), [2, 3, 4, 0, 5, 1])
    whole = b.reshape(blocks, [batch, channels, rows * tall, columns * wide])
    return b.Slice(whole, [top, left], [-bottom if bottom else END, -right if right else END], [2, 3])
