"""Computes small constants, and arithmetic on shapes, during the conversion."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import reduced_axes, slice_ranges
from mil2onnx.graph.nodes import BOOL, Node, Tensor
from mil2onnx.mil import bits
from mil2onnx.mil.types import Array

MOST_ITEMS = 32  # A longer integer tensor is data, and not a shape.
_MOST_STEPS = 100
# A computed constant may have this many elements for each stored one. The most that real models
# need is for 1-bit indices into a palette of long vectors.
_MOST_GROWTH = 256


def _shape(node: Node) -> Any:
    return node.output.shape


def _slice(node: Node, x: Array, *_: Array) -> Any:
    ranges: dict[int, Any] = slice_ranges(node)
    if not all(isinstance(bound, int) for bounds in ranges.values() for bound in bounds):
        return None
    for axis, (start, end, step) in ranges.items():
        # Going backwards, ONNX clamps a start before the beginning where NumPy takes nothing.
        start = max(start, -x.shape[axis]) if step < 0 else start
        x = x[(slice(None),) * axis + (slice(start, end, step),)]
    return x


def _gather(node: Node, x: Array, indices: Array) -> Any:
    try:
        return np.take(x, indices.astype(np.int64), node.attributes["axis"])
    except IndexError as error:
        raise Mil2OnnxError(str(error)) from None


def _gather_elements(node: Node, x: Array, indices: Array) -> Any:
    axis = node.attributes["axis"] % x.ndim
    x = x[tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))]
    try:
        return np.take_along_axis(x, indices, axis)
    except IndexError as error:
        raise Mil2OnnxError(str(error)) from None


def _total_type(x: Array) -> Any:
    """The type to add `x` up in: fp64 for floats, as a long sum would drift in their own type."""
    return np.float64 if x.dtype.kind == "f" else x.dtype


def _running_sum(node: Node, x: Array, axis: Array) -> Any:
    flipped = (axis.item(),) if node.attributes["reverse"] else ()
    sums = np.cumsum(np.flip(x, flipped), axis.item(), _total_type(x))
    if node.attributes["exclusive"]:
        sums = np.delete(np.insert(sums, 0, 0, axis.item()), -1, axis.item())
    return np.flip(sums, flipped)


def _cast(node: Node, x: Array) -> Any:
    """Folds a Cast, but leaves those between numbers and strings to the runtime."""
    return None if object in (x.dtype, node.output.dtype) else x


def _divide(_: Node, x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return x / y
    if not y.all():
        raise Mil2OnnxError("an integer is divided by zero")
    return (x - np.fmod(x, y)) // y


def _dequantize(node: Node, data: Array, scale: Array, offset: Array | None = None) -> Any:
    blocks = [n for size, count in zip(data.shape, scale.shape) for n in (count, size // count)]
    spread = [n for count in scale.shape for n in (count, 1)]
    values = data.reshape(blocks).astype(scale.dtype)
    if offset is not None:
        values -= offset.reshape(spread).astype(scale.dtype)
    values *= scale.reshape(spread)
    return values.reshape(data.shape)


def _unpack(node: Node, data: Array) -> Any:
    width, signed = node.attributes["bits"], node.attributes["signed"]
    return bits.unpack(data, width, math.prod(_shape(node)), signed).reshape(_shape(node))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*arrays)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, x, *_: function(x, axis=tuple(reduced_axes(node))).reshape(_shape(node))


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    """The folding of a minimum or a maximum, which leaves that of an empty tensor to the runtime."""
    return lambda node, x, *_: _reduction(function)(node, x) if x.size else None


# These only move elements, so they work on arrays of symbolic sizes too.
MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("Reshape", "Squeeze", "Unsqueeze", "Identity"), lambda node, x, *_: x.reshape(_shape(node))
    ),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes["axis"]),
    "Expand": lambda node, x, _: np.broadcast_to(x, _shape(node)),
    "Gather": _gather,
    "Slice": _slice,
    "Tile": lambda _, x, repeats: np.tile(x, repeats.astype(np.int64)),
    "Transpose": lambda node, x: x.transpose(node.attributes["perm"]),
}
_IN_NUMPY = """Abs:abs Add:add And:logical_and Ceil:ceil Equal:equal Floor:floor Greater:greater
    GreaterOrEqual:greater_equal Less:less LessOrEqual:less_equal Mul:multiply Neg:negative Not:logical_not
    Or:logical_or Reciprocal:reciprocal Round:rint Sign:sign Sqrt:sqrt Sub:subtract Where:where
    Xor:logical_xor"""
_NUMERIC: dict[str, Callable[..., Any]] = {
    **MOVES,
    **{op: _plain(getattr(np, name)) for op, name in (pair.split(":") for pair in _IN_NUMPY.split())},
    "Cast": _cast,
    "Compress": lambda node, x, flags: np.compress(flags, x, node.attributes.get("axis")),
    "CumSum": _running_sum,
    "GatherElements": _gather_elements,
    "ConstantOfShape": lambda node, _: np.broadcast_to(node.attributes["value"].reshape(()), _shape(node)),
    "Dequantize": _dequantize,
    "Div": _divide,
    "Max": lambda _, *arrays: reduce(np.maximum, arrays),
    "Min": lambda _, *arrays: reduce(np.minimum, arrays),
    "Mod": lambda node, x, y: (np.fmod if node.attributes["fmod"] else np.mod)(x, y),
    "Range": lambda node, start, _, step: start + np.arange(_shape(node)[0]) * step,
    "ReduceMax": _extreme(np.max),
    "ReduceMin": _extreme(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(lambda x, axis: np.sum(x, axis, _total_type(x))),
    "Unpack": _unpack,
}
OPS = tuple(_NUMERIC)


def compute(node: Node, arrays: list[Array]) -> Array | None:
    """The result of `node` on these operands, if we know the op."""
    if node.op not in _NUMERIC:
        return None
    with np.errstate(all="ignore"):
        result = _NUMERIC[node.op](node, *arrays)
        return None if result is None else np.asarray(result).astype(node.output.dtype, copy=False)


def steps_to(tensor: Tensor) -> list[Node] | None:
    """The nodes that compute a constant, in order. None if that would cost far more than what is stored."""
    steps: dict[Node, None] = {}
    stored: set[Tensor] = set()

    def visit(tensor: Tensor, depth: int) -> bool:
        node = tensor.node
        if node is None or node in steps:
            stored.update([tensor] if tensor.load else [])
            return tensor.is_constant
        if (
            node.op not in _NUMERIC
            or dims.static(tensor.shape) is None
            or max(depth, len(steps)) > _MOST_STEPS
        ):
            return False
        is_ready = all(visit(operand, depth + 1) for operand in node.operands)
        steps[node] = None
        return is_ready

    if not tensor.is_constant or not visit(tensor, 0):
        return None
    most = max(1 << 20, _MOST_GROWTH * sum(int(dims.high(each.size)) for each in stored))
    return list(steps) if all(node.output.has_at_most(most) for node in steps) else None


def evaluate(tensor: Tensor) -> Array | None:
    """The value of a constant, stored or computed."""
    steps = steps_to(tensor)
    if not steps:
        return tensor.load() if tensor.load else None
    last_use = {operand: node for node in steps for operand in node.operands}
    values: dict[Tensor, Array] = {}
    for node in steps:
        result = compute(node, [x.load() if x.load else values[x] for x in node.operands])
        if result is None:
            return None
        values = {x: value for x, value in values.items() if last_use[x] is not node} | {node.output: result}
    return values[tensor]


def value_of(tensor: Tensor) -> Array:
    """The value of a constant that is stored, or that `steps_to` has a way to."""
    value = evaluate(tensor)
    assert value is not None
    return value


def _quotient(a: Dim, b: Dim) -> Dim | None:
    if b != 0 and dims.low(a) >= 0 and dims.low(b) >= 0:
        return a // b
    return None if b == 0 else dims.exact_quotient(a, b)


def _decide(holds: bool, fails: bool) -> Dim | None:
    """1 or 0 for a comparison whose outcome is known, and None for one that is not."""
    if holds:
        return 1
    return 0 if fails else None


def _less(a: Dim, b: Dim) -> Dim | None:
    return _decide(dims.high(a - b) < 0, dims.low(a - b) >= 0)


def _where(test: Dim, a: Dim, b: Dim) -> Dim | None:
    if test == 1 or a == b:
        return a
    return b if test == 0 else None


_SYMBOLIC: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Cast": lambda a: a,
    "Div": _quotient,
    "Equal": lambda a, b: _decide(a == b, _less(a, b) == 1 or _less(b, a) == 1),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b - 1, a),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": lambda *sizes: reduce(dims.maximum, sizes),
    "Min": lambda *sizes: reduce(dims.minimum, sizes),
    "Mod": lambda a, b: a % b if dims.low(a) >= 0 and dims.low(b) > 0 else None,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": _where,
}


def tracks_items(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "iub" and tensor.has_at_most(MOST_ITEMS)


def unknown_item(tensor: Tensor) -> Dim:
    if tensor.dtype == BOOL:
        return dims.unknown(0, 1, "item")
    return dims.unknown(int(np.iinfo(tensor.dtype).min), int(np.iinfo(tensor.dtype).max), "item")


def result_items(node: Node, result: Tensor) -> tuple[Dim, ...]:
    """The elements of a short integer result, as far as formulas give them."""
    found = _formulas(node) if len(node.outputs) == 1 else None
    if found is None:
        found = [None] * int(dims.high(result.size))
    return tuple(item if item is not None and _fits(item, result) else unknown_item(result) for item in found)


def _formulas(node: Node) -> list[Dim | None] | None:
    if node.op == "Shape":
        return list(node[0].shape[node.attributes["start"] : node.attributes.get("end")])
    if any(tensor.items is None for tensor in node.operands):
        return None
    arrays = [np.array(t.items, object).reshape(dims.static(t.shape) or ()) for t in node.operands]
    if node.op in _SYMBOLIC:
        columns = (array.ravel() for array in np.broadcast_arrays(*arrays))
        return [_SYMBOLIC[node.op](*row) for row in zip(*columns)]
    if node.op == "ReduceProd" and node.output.size == 1:
        return [dims.product(arrays[0].ravel())]
    if node.op in MOVES and (node.op == "Concat" or all(t.load for t in node.operands[1:])):
        return list(np.asarray(MOVES[node.op](node, *arrays), object).ravel())
    return None


def _fits(item: Dim, tensor: Tensor) -> bool:
    """Whether the element type holds `item` unchanged. Sizes are taken never to overflow 32 bits."""
    if dims.is_unwieldy(item):
        return False
    low, high = (0, 1) if tensor.dtype == BOOL else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
    is_size = not isinstance(item, int) and not dims.has_items(item)
    if is_size and tensor.dtype.kind == "i" and tensor.dtype.itemsize >= 4:
        return True
    return bool(low <= dims.low(item) and dims.high(item) <= high)
