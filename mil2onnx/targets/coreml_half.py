"""What the coreml target computes in fp32 for the sake of a Mac's CPU provider, whose kernels use true fp16.

Only fp16 runs on the Neural Engine, so the layers that Core ML takes stay as the source has them.
"""

import math

from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.half_kernels import is_half, widened
from mil2onnx.placement import coreml_facts
from mil2onnx.placement.views import NodeView, ValueView

_LARGEST_WINDOW = 64  # An fp16 sum of this many terms is still good to about 60 dB.


@rule("AveragePool", "Conv", "Elu", "Erf", "Gemm", "MatMul", "Softmax", concerns=is_half)
def widen_what_core_ml_leaves(b: Rewriter, node: Node) -> Tensor | None:
    """Computes in fp32 the sums and curves that Core ML's provider leaves to the CPU's fp16 kernels."""
    is_left = node in b.analysis(_inner_nodes) or any(coreml_facts.objections([_view(node)]))
    return widened(b, node) if is_left else None


@rule("AveragePool", "Erf", concerns=is_half)
def widen_large_pool_and_erf(b: Rewriter, node: Node) -> Tensor | None:
    """Computes large average pools and erf in fp32, as they are far off if the file runs on an Arm CPU."""
    if node.op == "Erf":  # GELU adds 1, beside which the error is small.
        is_at_risk = not all(user and user.op == "Add" for user in b.users(node.output))
    else:
        is_at_risk = math.prod(node.attributes["kernel_shape"]) > _LARGEST_WINDOW
    return widened(b, node) if is_at_risk else None


def _inner_nodes(graph: Graph) -> set[Node]:
    """The nodes in loops and branches, which the provider does not look into."""
    return set(graph.walk()).difference(graph.nodes)


def _view(node: Node) -> NodeView:
    def value(x: Tensor) -> ValueView:
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        return ValueView("", x.dtype.name, shape, x.is_constant)

    return NodeView(
        name="",
        op=node.op,
        source_op="",
        inputs=[value(x) if x else None for x in node.inputs],
        outputs=[value(node.output)],
        attributes=node.attributes,
        reads=[],
    )


RULES = (widen_what_core_ml_leaves, widen_large_pool_and_erf)
