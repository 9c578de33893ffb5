"""Forms in which Core ML's provider takes tensors of flexible shape, and a cache that is written to.

It lacks ScatterND and Expand, and takes Reshape and Slice only of a fixed shape and with constant bounds.
Each layer of a decoder has all four, and would go back to the CPU for each.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.assertions import fail_if
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.inference import Ranges, axis_index, slice_operands, slice_ranges
from mil2onnx.graph.nodes import I64, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.cache_writes import known_ranges, sliced

_MOST_PARTS = 128  # The most parts of a Split that stands for a Reshape. It has one for each head.


def _is_flexible(x: Tensor) -> bool:
    return not x.is_constant and dims.static(x.shape) is None


def _fixed_runs(shape: Shape) -> list[list[int]]:
    """The fixed sizes before, between and after the flexible ones, but for those of 1."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if not isinstance(size, int):
            runs.append([])
        elif size != 1:
            runs[-1].append(size)
    return runs


def _regrouping(old: Sequence[int], new: Sequence[int]) -> list[tuple[int, int | None]]:
    """The steps from one list of sizes to another of the same product.

    Each is an axis, and how many parts to divide it into, or None to join it with the next.
    """
    old_ends, new_ends = (list(accumulate(sizes, mul)) for sizes in (old, new))
    shared = [end for end in old_ends if end in new_ends]
    steps: list[tuple[int, int | None]] = [
        (sum(each < end for each in shared), None) for end in old_ends if end not in new_ends
    ]
    return steps + [(axis, new[axis]) for axis, end in enumerate(new_ends) if end not in old_ends]


def _in_parts(b: Rewriter, x: Tensor, source: int, count: int, destination: int) -> Tensor:
    size = x.shape[source] // count
    return b.Concat(*b.split(x, [size] * count, source), axis=destination)


def _shape_as_used(b: Rewriter, y: Tensor) -> Shape:
    """The shape of `y`, with its last size fixed if a product needs that. A -1 can leave it a formula."""
    weights = [user[1] for user in b.users(y) if user and user.op == "MatMul" and user[0] is y]
    rows = [weight.shape[0] for weight in weights if weight.rank == 2 and isinstance(weight.shape[0], int)]
    return (*y.shape[:-1], rows[0]) if rows else y.shape


def _with_size(b: Rewriter, x: Tensor, axis: int, size: Dim) -> Tensor:
    """`x`, in a run that fails unless the axis has this size."""
    given, wanted = (b.Squeeze(b.ints_by_formula([each]), [0]) for each in (x.shape[axis], size))
    differs, indices = b.Not(b.Equal(given, wanted)), b.Range(0, wanted, 1)
    return b.Gather(
        x, fail_if(b, differs, "the sizes of the inputs do not fit each other", indices), axis=axis
    )


@rule("Reshape")
def reshape_in_parts(b: Rewriter, node: Node) -> Tensor | None:
    """Writes a Reshape of a flexible tensor, which Core ML's provider refuses, as Split and Concat."""
    x, shape = node[0], _shape_as_used(b, node.output)
    axes = [axis for axis, size in enumerate(x.shape) if not isinstance(size, int)]
    sizes = [size for size in shape if not isinstance(size, int)]
    if not _is_flexible(x) or len(axes) != len(sizes) or 0 in x.shape:
        return None
    runs = list(zip(_fixed_runs(x.shape), _fixed_runs(shape)))
    if any(math.prod(old) != math.prod(new) for old, new in runs):
        return None
    changed = [(axis, size) for axis, size in zip(axes, sizes) if x.shape[axis] != size]
    if len(changed) > 1:
        return None
    if changed:  # The counts of elements are equal only if this size stays too.
        x = _with_size(b, x, *changed[0])
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    x, first = b.Squeeze(x, ones) if ones else x, 0
    for old, new in runs:
        for place, parts in _regrouping(old, new):
            axis = first + place
            count = parts or int(dims.high(x.shape[axis]))
            if count > _MOST_PARTS:
                return None
            if parts:
                x = _in_parts(b, b.Unsqueeze(x, [axis]), axis + 1, count, axis)
            else:
                x = b.Squeeze(_in_parts(b, x, axis, count, axis + 1), [axis])
        first += len(new) + 1
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    return b.Unsqueeze(x, ones) if ones else x


@rule("Slice")
def slice_as_split(b: Rewriter, node: Node) -> Tensor | None:
    """Writes a Slice of a flexible tensor's fixed axes, which Core ML's provider refuses, as Split."""
    x, ranges = node[0], known_ranges(node)
    if not _is_flexible(x) or ranges is None or 0 in node.output.shape:
        return None
    for axis, (start, end, step) in ranges.items():
        if (bounds := dims.static([x.shape[axis], start, end])) is None:
            return None
        taken = range(bounds[0])[bounds[1] : bounds[2] : step]
        if len(taken) != node.output.shape[axis]:  # Backwards from before the start, ONNX takes one more.
            return None
        if step != 1:
            x = b.Gather(x, np.array(taken, I64), axis=axis)
        elif len(taken) < bounds[0]:
            sizes = taken.start, len(taken), bounds[0] - taken.stop
            x = b.split(x, [size for size in sizes if size], axis)[1 if taken.start else 0]
    return x


@rule("Gather")
def scalar_index_as_list(b: Rewriter, node: Node) -> Tensor | None:
    """Gathers from a flexible tensor by a list of one index, as Core ML's provider refuses a scalar."""
    if node[1].rank or not _is_flexible(node[0]):
        return None
    axis = node.attributes["axis"]
    return b.Squeeze(b.Gather(node[0], b.Unsqueeze(node[1], [0]), axis=axis), [axis])


@rule("Shape")
def sizes_from_inputs(b: Rewriter, node: Node) -> Tensor:
    """Computes sizes from those of the inputs, so that the CPU need not wait for the provider's tensors."""
    return b.ints_by_formula(node[0].shape[node.attributes["start"] : node.attributes.get("end")])


def _written_axis(write: Node) -> int | None:
    """The axis of a write of floats that takes every other axis whole."""
    axes = list(slice_ranges(write))
    return axes[0] if len(axes) == 1 and write[0].is_float and not write[0].is_constant else None


def _gathered(b: Rewriter, write: Node, axis: int, read: Ranges) -> Tensor:
    """Part of a write's result, as a Gather. Only its indices depend on bounds, and the CPU makes those."""
    x, update = write[0], write[5]
    written = b.slice(b.arange(x.shape[axis]), 0, *slice_ranges(write)[axis])
    nowhere = b.full([x.shape[axis]], -1, I64)
    in_update = b.ScatterND(nowhere, b.Unsqueeze(written, [1]), b.arange(update.shape[axis]))
    if read:
        x, in_update = sliced(b, x, read), b.slice(in_update, 0, *read[axis])
    length = x.shape[axis]
    indices = b.Where(b.Less(in_update, 0), b.arange(length), b.Add(in_update, length))
    return b.Gather(b.Concat(x, update, axis=axis), indices, axis=axis)


@rule("Slice")
def read_as_gather(b: Rewriter, node: Node) -> Tensor | None:
    """Gathers a read of a cache from the old entries and the new, as Core ML's provider cannot scatter."""
    write, read = node[0].made_by("SliceUpdate"), known_ranges(node)
    axis = _written_axis(write) if write else None
    if write is None or axis is None or read is None or list(read) != [axis] or not _goes_forwards(write):
        return None
    return _gathered(b, write, axis, read)


@rule("SliceUpdate")
def write_as_gather(b: Rewriter, node: Node) -> Tensor | None:
    """Gathers a written tensor from the old entries and the new, as Core ML's provider cannot scatter."""
    axis = _written_axis(node)
    if axis is None or not any(b.users(node.output)) or not _goes_forwards(node):
        return None
    return _gathered(b, node, axis, {})


def _goes_forwards(write: Node) -> bool:
    return all(step > 0 for _, _, step in slice_ranges(write).values())


@rule("Concat")
def never_empty_past(b: Rewriter, node: Node) -> Tensor | None:
    """Reads at least one earlier entry of a cache, as Core ML's provider fails on an empty tensor."""
    past, axis = node[0].made_by("Slice"), axis_index(node.attributes["axis"], node.output.rank)
    ranges = known_ranges(past) if past and node[0].is_float else None
    if past is None or ranges is None or axis not in ranges or dims.low(past[0].shape[axis]) < 1:
        return None
    length = node[0].shape[axis]
    if ranges[axis][::2] != (0, 1) or dims.low(length) >= 1:
        return None
    at_least_one: Dim = dims.maximum(length, 1)
    longer = b.Slice(past[0], *slice_operands(ranges | {axis: (0, at_least_one, 1)}))
    indices = b.Add(b.arange(node.output.shape[axis]), at_least_one - length)
    return b.Gather(b.Concat(longer, *node.operands[1:], axis=axis), indices, axis=axis)


RULES = (reshape_in_parts, slice_as_split, scalar_index_as_list, sizes_from_inputs)
