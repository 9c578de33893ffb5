"""Indices and sizes, which a network holds as floats.

Where such a blob was computed from integers, the same steps are taken again in integers. The graph can then
follow a flexible size through them, and an index beyond 2²⁴ is not rounded.
"""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.folding import MOST_ITEMS
from mil2onnx.graph.nodes import I64, Tensor
from mil2onnx.graph.simplify import RESHAPES

from ..builder import Builder
from ..elementwise import floor_div
from ..shaping import counted_items, only_item

_ARITHMETIC = ("Add", "Concat", "Max", "Min", "Mul", "Neg", "Sub")  # Every operand is a value.
_MOVES = (*RESHAPES, "Expand", "Gather", "Slice", "Transpose")  # Only the first operand is a value.
_MOST_STEPS = 64


def as_integers(b: Builder, x: Tensor) -> Tensor:
    """`x` in int64. A fraction is dropped."""
    return exact_integers(b, x) or b.cast(x, I64)


def integer(b: Builder, x: Tensor) -> Dim:
    return only_item(b, as_integers(b, x))


def integer_list(b: Builder, x: Tensor, count: int | None = None) -> list[Dim]:
    """A shape, or another short list. Without `count`, its length must be fixed."""
    values = as_integers(b, x)
    return b.items(values) if count is None else counted_items(b, values, count)


def constant_integers(b: Builder, x: Tensor, what: str) -> list[int]:
    values = b.value(as_integers(b, x)) if x.has_at_most(MOST_ITEMS) else None
    if values is None:
        raise Mil2OnnxError(f"its input for {what} must be a short constant")
    return list(values.ravel().tolist())


def exact_integers(b: Builder, x: Tensor) -> Tensor | None:
    """`x` in int64, or None unless it is sure to hold whole numbers."""
    found: dict[Tensor, Tensor | None] = {}

    def visit(x: Tensor) -> Tensor | None:
        if x not in found:
            found[x] = None
            if len(found) <= _MOST_STEPS:
                found[x] = recomputed(x)
        return found[x]

    def recomputed(x: Tensor) -> Tensor | None:
        if not x.is_float:
            return b.cast(x, I64)
        if x.load and x.has_at_most(MOST_ITEMS):
            values = x.load()
            is_whole = np.all(np.abs(values) < 2**31) and np.array_equal(values, np.rint(values))
            return b.constant(values, I64) if is_whole else None
        if (node := x.made_by("Cast")) and not node[0].is_float:
            return visit(node[0])
        if (node := x.made_by(*_MOVES)) and (source := visit(node[0])):
            return b.emit(node.op, [source, *node.inputs[1:]], node.attributes, [(I64, x.shape)])[0]
        if not x.has_at_most(MOST_ITEMS):
            return None
        if (node := x.made_by("Floor")) and (division := node[0].made_by("Div")):
            dividend, divisor = map(visit, division.operands)
            is_positive = (division[1].scalar() or 0) > 0  # An integer division by zero would fail the run.
            return floor_div(b, dividend, divisor) if dividend and divisor and is_positive else None
        if node := x.made_by("Floor", "Ceil", "Round"):
            return visit(node[0])
        if (node := x.made_by(*_ARITHMETIC)) and all(operands := list(map(visit, node.operands))):
            return b.emit(node.op, operands, node.attributes)[0]
        return None

    return visit(x)
