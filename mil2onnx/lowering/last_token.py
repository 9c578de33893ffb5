"""`last_token`: a language model's logits for only the last position, with no others computed."""

from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Node, Tensor

_ELEMENTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")  # Enough for a bias and a soft cap.
_MOST_STEPS = 12  # Between the last linear layer and the logits.


def last_position(b: GraphBuilder, x: Tensor, steps: int = _MOST_STEPS) -> Tensor:
    """`x[:, -1:]` of [batch, positions, width], taken before the ops that treat each position alone."""
    node = x.node
    if node is None or steps == 0 or not _treats_positions_alone(node):
        return b.Gather(x, [-1], axis=1)
    inputs = [last_position(b, y, steps - 1) if y is not None and _varies(y) else y for y in node.inputs]
    return b.emit(node.op, inputs, node.attributes)[0]


def _varies(x: Tensor) -> bool:
    return x.rank == 3 and not x.is_constant


def _treats_positions_alone(node: Node) -> bool:
    others = [x for x in node.operands if not _varies(x)]
    if len(others) != len(node.operands) - 1:
        return False
    if node.op in ("Linear", "MatMul"):
        return _varies(node[0]) and node[1].rank == 2
    return node.op in _ELEMENTWISE and all(x.shape[-2:-1] in ((), (1,)) for x in others)
