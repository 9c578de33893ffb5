"""Whether weights are expanded at conversion, as `--expand-weights` asks, or as late as they can be."""

from mil2onnx.graph import folding
from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule


@rule(*folding.OPS)
def store_dense(b: Rewriter, node: Node) -> Tensor | None:
    """Stores weights dense. Each is expanded as it is written, so one at a time is in memory."""
    weight = node.output
    is_final = any(user is None or not user.output.is_constant for user in b.users(weight))
    if not (is_final and weight.is_constant and folding.steps_to(weight)):
        return None
    return b.stored(weight.dtype, weight.shape, lambda: folding.value_of(weight))


@rule("Gather")
def gather_before_widening(b: Rewriter, node: Node) -> Tensor | None:
    """Look rows up in an fp16 table before widening them, so that the table never doubles in memory.

    Not for expanded weights: ONNX Runtime's quantiser gives an fp16 table a scale that opset 18 forbids.
    """
    widening = node[0].made_by("Cast")
    if widening and widening[0].load and (widening[0].dtype, node[0].dtype) == (F16, F32):
        return b.cast(b.Gather(widening[0], node[1], **node.attributes), F32)
    return None
