"""Keeps zeros out of the logarithm of a softmax."""

import numpy as np

from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.matching import uncast, with_scalar


@rule("Log")
def log_softmax(b: Rewriter, node: Node) -> Tensor | None:
    """Reads log(softmax(x)), with no epsilon or one too small to be a floor, as LogSoftmax."""
    x, epsilon = with_scalar(node[0], "Add") or (node[0], 0.0)
    softmax = uncast(x).made_by("Softmax")
    if softmax is None:
        return None
    if 0 <= epsilon < np.finfo(F32).tiny:
        return b.cast(b.LogSoftmax(b.cast(softmax[0], F32), **softmax.attributes), node.output.dtype)
    if softmax.output.dtype != F16:
        return None
    wide = b.Softmax(b.cast(softmax[0], F32), **softmax.attributes)
    return b.cast(b.Log(b.Add(wide, epsilon)), node.output.dtype)
