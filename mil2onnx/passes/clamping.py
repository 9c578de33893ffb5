"""Bounds that a NeuralNetwork has to write in several layers."""

from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.matching import with_scalar


@rule("Neg")
def written_out_relu6(b: Rewriter, node: Node) -> Tensor | None:
    """Computes ReLU, negate, threshold, negate as one Clip, which runtimes fuse into a convolution."""
    threshold = with_scalar(node[0], "Max")
    if threshold is None or not (node[0].is_float and threshold[1] < 0):
        return None
    negation = threshold[0].made_by("Neg")
    relu = negation[0].made_by("Relu") if negation else None
    return b.Clip(relu[0], 0, -threshold[1]) if relu else None
