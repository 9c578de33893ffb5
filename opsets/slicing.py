"""Reading and writing slices."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.inference import Ranges, slice_operands
from mil2onnx.graph.nodes import Tensor

from .builder import Builder
from .registry import lowers
from .shaping import counted_items

Mask = Sequence[bool] | None
_INT32_MAX = 2**31 - 1


def _ranges(
    b: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: Sequence[int] | None,
    masks: tuple[Mask, Mask, Mask],
) -> Ranges:
    """Python's slices, which these ops follow, in the terms of ONNX's Slice."""
    columns = [
        counted_items(b, begin, x.rank),
        counted_items(b, end, x.rank),
        stride or [1] * x.rank,
        *(mask or [False] * x.rank for mask in masks),
    ]
    if any(len(column) != x.rank for column in columns):
        raise Mil2OnnxError(f"begin, end, stride and the masks must each have {x.rank} entries")
    ranges: Ranges = {}
    for axis, (size, start, stop, step, from_edge, to_edge, is_index) in enumerate(zip(x.shape, *columns)):
        if is_index:
            start, stop, step = _index_range(0 if from_edge else start, size)
        else:
            start = (0 if step > 0 else -1) if from_edge else start
            stop = (END if step > 0 else -END) if to_edge else stop
        if step < 0 and dims.high(stop) >= _INT32_MAX:
            stop = dims.minimum(stop, size)  # Going backwards, ONNX Runtime reads INT32_MAX as the far edge.
        if step < 0 and dims.high(start + size) < 0:
            start, stop, step = 0, 0, 1
        if (start, step) != (0, 1) or dims.slice_length(size, start, stop, step) != size:
            ranges[axis] = start, stop, step
    return ranges


def _index_range(index: Dim, size: Dim) -> tuple[Dim, Dim, int]:
    if dims.low(index - size) >= 0 or dims.high(index + size) < 0:
        raise Mil2OnnxError(f"index {index} is out of range for a size of {size}")
    if dims.low(index) >= 0 or dims.high(index) < -1:
        return index, index + 1, 1
    if index == -1:
        return index, END, 1
    # The index may turn out to be -1, for which index + 1 is no end. A very long step takes one element too.
    return index, END, _INT32_MAX


def _may_start_too_early(size: Dim, start: Dim, step: int) -> bool:
    """Whether a backward slice may start before the axis, where ONNX takes one element and Python none."""
    return step < 0 and start != -1 and dims.low(start + size) < 0


def _indexed(squeeze_mask: Mask) -> list[int]:
    return [axis for axis, is_index in enumerate(squeeze_mask or ()) if is_index]


@lowers("slice_by_index")
def slice_by_index(
    b: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: Sequence[int] | None = None,
    begin_mask: Sequence[bool] | None = None,
    end_mask: Sequence[bool] | None = None,
    squeeze_mask: Sequence[bool] | None = None,
) -> Tensor:
    ranges = _ranges(b, x, begin, end, stride, (begin_mask, end_mask, squeeze_mask))
    for axis, (start, stop, step) in ranges.items():
        if _may_start_too_early(x.shape[axis], start, step):
            x = b.slice(x, axis, -1, -END, -1)
            ranges[axis] = -1 - start, -1 - stop, -step
    x = b.Slice(x, *slice_operands(ranges)) if ranges else x
    return b.Squeeze(x, _indexed(squeeze_mask)) if _indexed(squeeze_mask) else x


@lowers("slice_by_size")
def slice_by_size(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    # A size of -1 takes the rest.
    starts, counts = counted_items(b, begin, x.rank), counted_items(b, size, x.rank)
    if not len(starts) == len(counts) == x.rank:
        raise Mil2OnnxError(f"begin and size must each have {x.rank} entries")
    ranges: Ranges = {}
    for axis, (whole, start, count) in enumerate(zip(x.shape, starts, counts)):
        if dims.high(count) < -1:
            raise Mil2OnnxError(f"a size cannot be {count}")
        start = start + whole if dims.high(start) < 0 else start
        if dims.low(start) < 0:
            x, start = b.slice(x, axis, start), 0
        if count == -1:
            stop: Dim = END
        elif dims.low(count) >= 0:
            stop = start + count
        else:  # It may be -1 at run time. The remainder turns that into more than any axis has.
            stop = start + count % 2**31
        if start != 0 or stop not in (END, whole):
            ranges[axis] = start, stop, 1
    return b.Slice(x, *slice_operands(ranges)) if ranges else x


@lowers("slice_update", since="ios18")
def slice_update(
    b: Builder,
    x: Tensor,
    update: Tensor,
    begin: Tensor,
    end: Tensor,
    stride: Sequence[int] | None = None,
    begin_mask: Sequence[bool] | None = None,
    end_mask: Sequence[bool] | None = None,
    squeeze_mask: Sequence[bool] | None = None,
) -> Tensor:
    ranges = _ranges(b, x, begin, end, stride, (begin_mask, end_mask, squeeze_mask))
    indexed = _indexed(squeeze_mask)
    if len(indexed) == x.rank:
        update = b.reshape(update, [1] * x.rank)
    elif indexed:
        update = b.Unsqueeze(update, indexed)
    if update.rank != x.rank:
        raise Mil2OnnxError(f"the update must have the rank of the slice, {x.rank - len(indexed)}")
    for axis, (size, given) in enumerate(zip(x.shape, update.shape)):
        start, stop, step = ranges.get(axis, (0, END, 1))
        if not _may_start_too_early(size, start, step):  # If it does, the update is empty and writes nothing.
            length = dims.slice_length(size, start, stop, step)
            dims.same(length, given, f"the sizes of the slice and the update on axis {axis}")
    if update.size == 0:
        return x
    return b.SliceUpdate(x, *slice_operands(ranges), update) if ranges else update
