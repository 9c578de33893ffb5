"""Estimates what a graph costs in NumPy, and stops one that would take too long or too much memory."""

import math
from collections.abc import Iterable, Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.evaluation.fp64.kernels import EXACT
from mil2onnx.placement.views import NodeView, ValueView

MOST_WORK = 2e11  # In the time of one multiply-add of a matrix product: some 20 seconds on one core.
MOST_ELEMENTS = 1 << 26  # Of one tensor. A kernel holds a few of that size in fp64.
MOST_HELD_BYTES = 1 << 31
_NODE_WORK, _COPY_WORK, _ELEMENT_WORK = 3e5, 10, 60
_SLOW_ELEMENT_WORK = {"Erf": 1000, "GridSample": 500, "Pow": 300, "Resize": 200, "TopK": 1000}

Shape = Sequence[int]


class OutOfReachError(Mil2OnnxError):
    """The graph cannot be run in NumPy. The message says why."""


class Budget:
    def __init__(self) -> None:
        self._work = 0.0

    def spend(self, op: str, operands: Sequence[Shape], result: Shape) -> None:
        require_room(op, [result])
        require_room(op, operands)
        self._work += _NODE_WORK + _work(op, operands, result)
        if self._work > MOST_WORK:
            raise OutOfReachError(f"it takes the work of over {MOST_WORK / 1e9:.0f} billion multiply-adds")


def require_room(op: str, shapes: Iterable[Shape]) -> None:
    """Refuses tensors too large for fp64. An exact op makes no copy, so it may read a large table."""
    if op not in EXACT and any(math.prod(shape) > MOST_ELEMENTS for shape in shapes):
        raise OutOfReachError(f"it has a tensor of over {MOST_ELEMENTS:,} elements")


def require_affordable(nodes: Iterable[NodeView]) -> None:
    """Refuses at once what the fixed sizes rule out. Flexible sizes and loops are counted as they run."""

    def least(value: ValueView | None) -> Shape:
        return [size or 1 for size in value.sizes] if value else []

    budget = Budget()
    for node in nodes:
        budget.spend(node.op, list(map(least, node.inputs)), least(node.result))


def _work(op: str, operands: Sequence[Shape], result: Shape) -> float:
    if op in EXACT:
        return _COPY_WORK * math.prod(result)
    elements = math.prod(result) + sum(map(math.prod, operands))
    return _SLOW_ELEMENT_WORK.get(op, _ELEMENT_WORK) * elements + _products(op, operands, result)


def _products(op: str, operands: Sequence[Shape], result: Shape) -> float:
    if op in ("MatMul", "Gemm"):
        return math.prod(result) * math.prod(operands[0][-1:])
    if op in ("Conv", "ConvTranspose"):
        data, weight = operands[:2]
        # Each place in the window also copies the input and adds to the result.
        copies = _COPY_WORK * math.prod(weight[2:]) * (math.prod(data) + math.prod(result))
        return math.prod(result if op == "Conv" else data) * math.prod(weight[1:]) + copies
    if op in ("RNN", "GRU", "LSTM"):
        data, weight, recurrence = operands[:3]
        step = _NODE_WORK + math.prod(data[1:2]) * (math.prod(weight) + math.prod(recurrence))
        return math.prod(data[:1]) * step
    return 0
