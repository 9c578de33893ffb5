"""Follows values through the ops that hand them on."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.simplify import RESHAPES

Item = TypeVar("Item")

_MOVES = "Concat Expand Gather GatherElements GatherND Pad Resize Slice Split Tile Transpose Trilu Where"
_WRITES = "ScatterElements ScatterND SliceUpdate"
_ARITHMETIC = "Add Cast Clip CumSum Div Max Min Mul Neg ReduceMax ReduceMin ReduceSum Sub"
# An extreme value in a float operand of these can come out in the result.
CARRIERS = frozenset([*RESHAPES, *_MOVES.split(), *_WRITES.split(), *_ARITHMETIC.split()])


def carried(node: Node, carriers: Collection[str] = CARRIERS) -> Iterator[tuple[Tensor, Tensor]]:
    """Each value that a node hands on, with the value that it becomes."""
    if node.op == "If":
        for branch in node.subgraphs:
            yield from zip(branch.outputs, node.outputs)
    elif node.op == "Loop":
        (body,) = node.subgraphs
        for given in (node.inputs[2:], body.outputs[1:]):
            for taken in (body.inputs[2:], node.outputs):
                yield from ((source, result) for source, result in zip(given, taken) if source)
    elif node.op in carriers:
        yield from ((source, result) for source in node.operands for result in node.outputs)


def reached(starts: Iterable[Item], links: Mapping[Item, list[Item]]) -> set[Item]:
    """The starts, and all that their links lead to."""
    found, waiting = set(), list(starts)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += links.get(item, ())
    return found
