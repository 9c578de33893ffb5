"""Ops that reshape, reorder, join and repeat."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index, axis_indices
from mil2onnx.graph.nodes import Tensor

from .builder import Builder
from .registry import lowers


def counted_items(b: Builder, vector: Tensor, count: int) -> list[Dim]:
    """The elements of a vector that must have `count` of them, though its type may not say so."""
    return b.items(vector if dims.static(vector.shape) is not None else b.reshape(vector, [count]))


def only_item(b: Builder, x: Tensor) -> Dim:
    """The one element of a tensor, such as a length or an index, as a size to compute with."""
    return b.items(b.reshape(x, []))[0]


@lowers("identity")
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@lowers("tensor_buffer_to_tensor", since="ios17")
def tensor_buffer_to_tensor(b: Builder, input: Tensor) -> Tensor:
    return input


@lowers("tensor_to_tensor_buffer", since="ios17", limits="The buffer is given as a plain tensor.")
def tensor_to_tensor_buffer(
    b: Builder, input: Tensor, interleave_factors: Tensor | None = None, strides: Tensor | None = None
) -> Tensor:
    # The strides and the interleaving only place the elements in the Neural Engine's memory.
    return input


@lowers("shape")
def shape(b: Builder, x: Tensor) -> Tensor:
    return b.ints(x.shape)


@lowers("reshape", limits="The length of `shape` must be fixed, as ONNX needs the rank.")
def reshape(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    # A 0 copies the size at its position, counted from the right since ios17.
    target = b.items(shape)
    filler: list[Dim] = [1] * len(target)
    copied = [*filler, *x.shape][len(x.shape) :] if b.opset >= 17 else [*x.shape, *filler][: len(target)]
    target = [own if size == 0 else size for size, own in zip(target, copied)]
    if all(isinstance(size, int) or dims.is_size(size) for size in target):
        return b.reshape(x, target)
    sizes = b.ints(target)  # These may turn out to be 0 or -1.
    if b.opset < 17 or len(target) == x.rank:
        return b.Reshape(x, sizes)
    sizes = b.Where(b.Equal(sizes, 0), b.ints(copied), sizes)
    result = tuple(size if dims.is_size(size) else dims.unknown() for size in target)
    return b.emit("Reshape", [x, sizes], {"allowzero": True}, [(x.dtype, result)])[0]


@lowers("expand_dims")
def expand_dims(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.Unsqueeze(x, sorted(axis_indices(axes, x.rank + len(axes))))


@lowers("squeeze")
def squeeze(b: Builder, x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    # Axes that are not declared as 1 stay, unless the declared rank of the result says that they go.
    chosen = sorted(axis_indices(range(x.rank) if axes is None else axes, x.rank))
    result_shape = b.result_shape()
    if result_shape is None or len(result_shape) != x.rank - len(chosen):
        x_type = b.program.argument_type("x")
        declared = x_type.shape if x_type and len(x_type.shape) == x.rank else x.shape
        chosen = [axis for axis in chosen if declared[axis] == 1]
    return b.Squeeze(x, chosen) if chosen else x


@lowers("transpose")
def transpose(b: Builder, x: Tensor, perm: Sequence[int]) -> Tensor:
    return b.transpose(x, perm)


@lowers("stack")
def stack(b: Builder, values: list[Tensor], axis: int) -> Tensor:
    axis = axis_index(axis, values[0].rank + 1)
    return b.Concat(*(b.Unsqueeze(value, [axis]) for value in values), axis=axis)


@lowers("concat")
def concat(b: Builder, values: list[Tensor], axis: int, interleave: bool = False) -> Tensor:
    values = [value if value.rank else b.reshape(value, [1]) for value in values]
    axis = axis_index(axis, values[0].rank)
    if not interleave:
        return b.Concat(*values, axis=axis)
    stacked = stack(b, values, axis + 1)
    sizes = stacked.shape
    return b.reshape(stacked, [*sizes[:axis], sizes[axis] * len(values), *sizes[axis + 2 :]])


@lowers("split")
def split(
    b: Builder, x: Tensor, axis: int, num_splits: int | None = None, split_sizes: Tensor | None = None
) -> list[Tensor]:
    axis, count = axis_index(axis, x.rank), len(b.operation.outputs)
    if not count or num_splits not in (None, count) or (num_splits is None and split_sizes is None):
        raise Mil2OnnxError(f"num_splits or split_sizes must give the {count} results that are declared")
    sizes = counted_items(b, split_sizes, count) if split_sizes else [x.shape[axis] // count] * count
    if len(sizes) != count:
        raise Mil2OnnxError(f"split_sizes has {len(sizes)} entries, but {count} results are declared")
    return b.split(x, sizes, axis)


@lowers("tile", limits="Repeats of `-1 / size` are [read as 1](output.md#readings).")
def tile(b: Builder, x: Tensor, reps: Tensor) -> Tensor:
    repeats, sizes = counted_items(b, reps, x.rank), b.program.source_of("reps", "real_div", "x")
    if sizes and sizes.items and len(sizes.items) == x.rank and -1 in sizes.items:
        b.notices.append(
            f"tile '{printable(b.operation.label)}' has repeats of -1 / size, a slip of coremltools' "
            "for expand(-1) that has no meaning in MIL: read as 1"
        )
        repeats = [1 if size == -1 else count for size, count in zip(sizes.items, repeats)]
    return b.Tile(x, repeats)
