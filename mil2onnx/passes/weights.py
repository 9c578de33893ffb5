"""`--expand-weights`: do at conversion what the runtime would do as it loads the model."""

from mil2onnx.graph import folding
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.mil.types import Array


@rule(*folding.OPS)
def store_dense(b: Rewriter, node: Node) -> Tensor | None:
    """Each weight is expanded only as it is written, so that one at a time is in memory."""
    weight = node.output
    is_final = any(user is None or not user.output.is_constant for user in b.users(weight))
    if not (is_final and weight.is_constant and folding.steps_to(weight)):
        return None

    def load() -> Array:
        value = folding.evaluate(weight)
        assert value is not None
        return value

    return b.stored(weight.dtype, weight.shape, load)
