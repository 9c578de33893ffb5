"""What a graph does with its integer inputs, which says what values are fit for them."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce

from mil2onnx.graph.nodes import Graph, Tensor

_LARGEST = 9
# These pass their operands' values on unchanged.
_CARRY = {"Cast", "Concat", "Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Where"}
_MOVE_FIRST_OPERAND = _CARRY - {"Concat", "Where"}  # Their other operands are sizes or axes.
_HARMLESS = (_CARRY - {"Where"}) | {"Abs", "Add", "Linear", "MatMul", "Max", "Min", "Mul", "ReduceSum", "Sub"}


def safe_integers(graph: Graph) -> dict[Tensor, int]:
    """The largest value that may be made up for each integer input: 1 for a mask, a length or if unclear.

    One walk serves all inputs: a set of them is an integer with a bit for each.
    """
    bits = {x: 1 << index for index, x in enumerate(graph.inputs) if x.dtype.kind in "iu"}
    if not bits:
        return {}
    holds = dict(bits)  # The inputs whose own values a tensor holds.
    depends_on = dict(bits)  # The inputs that a tensor depends on in any way.
    sensitive = 0  # The inputs that set a size or a choice, and are not only computed with.
    # The inputs that index a table, by the largest value that fits it, or None if its length is flexible.
    indices: dict[int | None, int] = defaultdict(int)
    for node in graph.walk():
        if not (reaching := _union(depends_on, node.operands)):
            continue
        depends_on.update(dict.fromkeys(node.outputs, reaching))
        data = node.operands[:1] if node.op in _MOVE_FIRST_OPERAND else node.operands
        sensitive |= _union(depends_on, node.operands[len(data) :]) if node.op in _HARMLESS else reaching
        if node.op in _CARRY:
            holds.update(dict.fromkeys(node.outputs, _union(holds, data)))
        if node.op == "Gather":
            rows = node[0].shape[node.attributes["axis"]]
            indices[max(0, min(rows - 1, _LARGEST)) if isinstance(rows, int) else None] |= holds.get(
                node[1], 0
            )

    def largest_for(bit: int) -> int:
        bounds = [bound for bound, inputs in indices.items() if inputs & bit]
        if bounds and None not in bounds:
            return min(bound for bound in bounds if bound is not None)
        return 1 if sensitive & bit else _LARGEST

    return {x: largest_for(bit) for x, bit in bits.items()}


def table_rows(graph: Graph) -> dict[Tensor, int]:
    """For each input whose values pick the rows of a matrix, as token ids do, how many rows it has."""
    origins = {x: x for x in graph.inputs}
    found: dict[Tensor, int] = {}
    for node in graph.walk():
        if node.op in _MOVE_FIRST_OPERAND | {"Clip", "Floor", "Round", "Where"}:
            data = node.operands[1:] if node.op == "Where" else node.operands[:1]
            if held := [origins[x] for x in data if x in origins]:
                origins[node.output] = held[0]
        elif node.op == "Gather" and node[1] in origins and node[0].rank == 2:
            rows = node[0].shape[0]
            if node.attributes["axis"] == 0 and isinstance(rows, int):
                found.setdefault(origins[node[1]], rows)
    return found


def _union(sets: Mapping[Tensor, int], tensors: Iterable[Tensor]) -> int:
    return reduce(operator.or_, (sets.get(tensor, 0) for tensor in tensors), 0)
