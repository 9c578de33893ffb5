"""Finds the nodes that drop a window's padding, in a model that is told by a number how much is filled.

Speech encoders in the style of NeMo and ESPnet take such a count, and make all their masks from it.
"""

from dataclasses import dataclass

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.emitter import RANDOM
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Graph, Node, Tensor


def from_counts(graph: Graph) -> set[Tensor]:
    """The values that come from the inputs which hold one number for each sample, and from no others."""
    columns = {x for x in graph.inputs if dims.product(x.shape[1:]) == 1}
    batches = {1, *(x.shape[0] for x in graph.inputs if x not in columns)}
    # A flexible batch may have another name in each input, but a flexible row of floats is a signal.
    found = {x for x in columns if x.size in batches or (dims.low(x.size) <= 1 and not x.is_float)}
    for node in graph.nodes:
        varying = [x for x in node.operands if not x.is_constant]
        if varying and found.issuperset(varying) and not (node.subgraphs or node.op.startswith(RANDOM)):
            found.update(node.outputs)
    return found


@dataclass(frozen=True)
class Gate:
    """A choice or a product that lets an operand through only where a mask says so."""

    node: Node
    index: int  # Of the operand that it may drop.
    mask: Tensor

    @property
    def gives_zeros(self) -> bool:
        return self.node.op == "Mul" or self.node[3 - self.index].scalar() == 0

    def is_along(self, axis: int, size: Dim) -> bool:
        """Whether the mask and the operand both have this size, on an axis counted from the end."""
        return all(x.rank >= -axis and x.shape[axis] == size for x in (self.mask, self.node[self.index]))

    def is_open(self, b: GraphBuilder) -> Tensor:
        if self.node.op == "Mul":
            return b.Not(b.Equal(self.mask, 0))
        return self.mask if self.index == 1 else b.Not(self.mask)


def gate_of(node: Node, masks: set[Tensor]) -> Gate | None:
    """The node as a gate, if it has one of these masks and just one other operand that varies."""
    if node.op not in ("Mul", "Where"):
        return None
    gated = [index for index, x in enumerate(node.operands) if not (x.is_constant or x in masks)]
    mask = node[1] if node.op == "Mul" and gated == [0] else node[0]
    return Gate(node, gated[0], mask) if len(gated) == 1 and mask in masks else None
