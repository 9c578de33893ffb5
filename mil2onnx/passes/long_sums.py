"""Keeps sums of many terms from drifting.

ONNX Runtime adds in fp32, one term after another. Once the total is far larger than a term, each addition
rounds the same way: the mean of a 4K picture comes out 3% off. Short sums of short sums do not.
"""

from collections.abc import Callable, Sequence
from typing import Any

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index, reduced_axes
from mil2onnx.graph.nodes import F16, F32, F64, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule

# The most terms that each kind of kernel may add. At worst, it is then off by about 2 parts in 10,000.
_MOST_IN_REDUCTION = 1 << 14
_MOST_IN_NORM = _MOST_IN_PRODUCT = 1 << 16
_MOST_IN_SOFTMAX = 1 << 20
# A running sum is often a phase, where the absolute error counts and not the relative one.
_MOST_IN_RUNNING_SUM = 128
_MOST_IN_STEP, _BLOCK = 4096, 512  # An axis that is longer than the first is cut into blocks of the second.
_ANY_SIZE = 1 << 40  # More elements than a tensor can have.


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in axes)


def _is_rounded(x: Tensor) -> bool:
    return x.dtype in (F16, F32)


def _accurate_if_long(
    b: Rewriter, node: Node, axes: Sequence[int], most: int, accurate: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """The node's result, by `accurate` if those axes have over `most` elements. That works in fp32.

    Where only a call's sizes can tell, the file holds both forms, and short sums keep their kernel.
    """
    count, result = _count(node[0], axes), node.output
    if not _is_rounded(node[0]) or dims.high(count) <= most or len(node.outputs) > 1:
        return None

    def long_form() -> Tensor:
        return b.cast(b.reshape(accurate(b.cast(node[0], F32)), result.shape), result.dtype)

    is_one_signal = all(size == 1 for axis, size in enumerate(node[0].shape) if axis not in axes)
    if dims.low(count) > most or (is_one_signal and node.op in _REDUCTIONS):  # A short one costs nothing.
        return long_form()
    is_long, types = b.Greater(b.ints([count]), most), [(result.dtype, result.shape)]
    with b.subgraph() as long:
        long.outputs = [long_form()]
    with b.subgraph() as short:
        short.outputs = b.emit(node.op, node.inputs, node.attributes, types)
    return b.emit("If", [is_long], {"then_branch": long, "else_branch": short}, types)[0]


def _sum(b: Rewriter, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Adds along one axis at a time, in blocks if it is long. The axes stay, with a size of 1."""
    for axis in sorted(axes):
        longest = min(dims.high(x.shape[axis]), _ANY_SIZE)
        while longest > _MOST_IN_STEP:
            block = _block_for(x.shape[axis])
            x, longest = b.ReduceSum(_in_blocks(b, x, axis, block), [axis + 1], keepdims=0), longest / block
        x = x if x.shape[axis] == 1 else b.ReduceSum(x, [axis])
    return x


def _block_for(size: Dim) -> int:
    """A block length for an axis of this size: one that needs no padding, if there is one."""
    fitting = (block for block in range(_BLOCK, _BLOCK // 8, -1) if size % block == 0)
    return next(fitting, _BLOCK) if isinstance(size, int) else _BLOCK


def _in_blocks(b: Rewriter, x: Tensor, axis: int, block: int) -> Tensor:
    """`x` with that axis cut in two, the second of length `block`. Zeros fill the last block."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, missing = dims.ceil_div(size, block), b.Mod(b.ints([-size]), block)
    pads = b.Concat([0] * (x.rank + axis), missing, [0] * len(after), axis=0)
    (padded,) = b.emit("Pad", [x, pads], {}, [(x.dtype, (*before, count * block, *after))])
    shape = (*before, count, block, *after)
    if (others := dims.static([*before, *after])) is not None and all(others):
        return b.emit("Reshape", [padded, b.ints([*before, -1, block, *after])], {}, [(x.dtype, shape)])[0]
    return b.reshape(padded, shape)


def _mean(b: Rewriter, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.Div(_sum(b, x, axes), b.cast(b.tensor(_count(x, axes)), F32))


_REDUCTIONS: dict[str, Callable[[Rewriter, Tensor, Sequence[int]], Tensor]] = {
    "ReduceL1": lambda b, x, axes: _sum(b, b.Abs(x), axes),
    "ReduceL2": lambda b, x, axes: b.Sqrt(_sum(b, b.Mul(x, x), axes)),
    "ReduceMean": _mean,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda b, x, axes: _sum(b, b.Mul(x, x), axes),
}


@rule(*_REDUCTIONS, concerns=lambda node: dims.high(node[0].size) > _MOST_IN_REDUCTION)
def long_reduction(b: Rewriter, node: Node) -> Tensor | None:
    """Adds the terms of a long sum, mean or norm in blocks, so that it does not drift."""
    axes = reduced_axes(node)
    return _accurate_if_long(b, node, axes, _MOST_IN_REDUCTION, lambda x: _REDUCTIONS[node.op](b, x, axes))


@rule("AveragePool", concerns=lambda node: _window(node) > _MOST_IN_REDUCTION)
def long_average_pool(b: Rewriter, node: Node) -> Tensor:
    """Averages a large window along one axis at a time, so that it does not drift."""
    x, rank = b.cast(node[0], F32), node[0].rank - 2
    given: dict[str, Any] = {"strides": (1,) * rank, "pads": (0,) * 2 * rank, **node.attributes}
    for axis, size in enumerate(given["kernel_shape"]):
        if x.shape[axis + 2] == size and not any(given["pads"][axis::rank]) and "auto_pad" not in given:
            x = _mean(b, x, [axis + 2])
            continue
        along = {
            name: [each if index % rank == axis else neutral for index, each in enumerate(given[name])]
            for name, neutral in (("kernel_shape", 1), ("strides", 1), ("pads", 0))
        }
        x = b.AveragePool(x, **(given | along))
    return b.cast(x, node.output.dtype)


def _window(pool: Node) -> float:
    return dims.high(dims.product(pool.attributes["kernel_shape"]))


@rule(
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNorm",
    concerns=lambda node: dims.high(node[0].size) > _MOST_IN_NORM,
)
def long_norm(b: Rewriter, node: Node) -> Tensor | None:
    """Writes out a norm over many elements, with sums that do not drift."""
    is_by_channel = node.op == "InstanceNormalization"
    first = 2 if is_by_channel else axis_index(node.attributes.get("axis", -1), node[0].rank)
    axes = range(first, node[0].rank)

    def spread(parameter: Tensor) -> Tensor:
        parameter = b.cast(parameter, F32)
        return b.Unsqueeze(parameter, [axis - 1 for axis in axes]) if is_by_channel else parameter

    def normalized(x: Tensor) -> Tensor:
        centred = x if node.op == "RMSNorm" else b.Sub(x, _mean(b, x, axes))
        variance = _mean(b, b.Mul(centred, centred), axes)
        y = b.Mul(b.Div(centred, b.Sqrt(b.Add(variance, node.attributes["epsilon"]))), spread(node[1]))
        return b.Add(y, spread(node[2])) if node.optional(2) else y

    return _accurate_if_long(b, node, axes, _MOST_IN_NORM, normalized)


@rule("LogSoftmax", "Softmax", concerns=lambda node: dims.high(node[0].size) > _MOST_IN_SOFTMAX)
def long_softmax(b: Rewriter, node: Node) -> Tensor | None:
    """Writes out a softmax over a million elements or more, with a sum that does not drift."""
    axes = [axis_index(node.attributes["axis"], node[0].rank)]
    size = node[0].shape[axes[0]]
    if not isinstance(size, int) and any(user and user.op == "MatMul" for user in b.users(node.output)):
        return None  # This is attention, whose keys are never that many.

    def softmax(x: Tensor) -> Tensor:
        lowered = b.Sub(x, b.ReduceMax(x, axes))
        powers = b.Exp(lowered)
        total = _sum(b, powers, axes)
        return b.Div(powers, total) if node.op == "Softmax" else b.Sub(lowered, b.Log(total))

    return _accurate_if_long(b, node, axes, _MOST_IN_SOFTMAX, softmax)


@rule("MatMul", concerns=lambda node: dims.high(node[0].shape[-1]) > _MOST_IN_PRODUCT)
def long_product(b: Rewriter, node: Node) -> Tensor | None:
    """Multiplies matrices with a very long inner axis in blocks, so that the sum does not drift."""
    size = node[0].shape[-1]
    if not isinstance(size, int) and node[0].made_by("Softmax"):
        return None  # This is attention, which should stay as runtimes know it.

    return _accurate_if_long(b, node, [-1], _MOST_IN_PRODUCT, lambda x: _product(b, x, b.cast(node[1], F32)))


def _product(b: Rewriter, x: Tensor, y: Tensor) -> Tensor:
    """x @ y, added up in blocks. Its axes are those of the matrix product, but for some of size 1."""
    x, y = (b.Unsqueeze(each, [axis]) if each.rank == 1 else each for axis, each in enumerate((x, y)))
    rows = b.move_axis(_in_blocks(b, x, x.rank - 1, _MOST_IN_STEP), -2, -3)
    parts = b.MatMul(rows, _in_blocks(b, y, y.rank - 2, _MOST_IN_STEP))
    return _sum(b, parts, [parts.rank - 3])


@rule("Attention", concerns=lambda node: dims.low(node[2].shape[-2]) > _MOST_IN_REDUCTION)
def long_attention(b: Rewriter, node: Node) -> Tensor:
    """Writes out attention that always has very many keys, in fp32 and with sums that do not drift."""
    query, key, value, *mask = (b.cast(x, F32) for x in node.operands)
    scores = b.MatMul(b.Mul(query, node.attributes["scale"]), b.move_axis(key, -1, -2))
    scores = b.Add(scores, *mask) if mask else scores
    powers = b.Exp(b.Sub(scores, b.ReduceMax(scores, [-1])))
    mixed = _product(b, b.Div(powers, _sum(b, powers, [powers.rank - 1])), value)
    return b.cast(b.reshape(mixed, node.output.shape), node.output.dtype)


@rule("CumSum", concerns=lambda node: _is_rounded(node[0]))
def long_running_sum(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Keeps a long running sum in fp64, so that a phase made of it does not drift."""
    axis = node[1].scalar()
    length = node[0].size if axis is None else node[0].shape[int(axis)]
    cast = node[0].made_by("Cast")
    only_counts = cast is not None and cast[0].dtype == bool  # Counting booleans is exact.
    return None if only_counts or dims.high(length) <= _MOST_IN_RUNNING_SUM else b.computed_in(node, F64)


RULES = (
    long_reduction,
    long_average_pool,
    long_norm,
    long_softmax,
    long_product,
    long_running_sum,
)
