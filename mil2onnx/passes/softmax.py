"""Finds a softmax that is written out, and keeps zeros out of the logarithm of one."""

import numpy as np

from mil2onnx.graph.inference import reduced_axes
from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.masks import Masks
from mil2onnx.passes.matching import uncast, with_scalar


def _reduced_axis(x: Tensor, op: str, source: Tensor) -> int | None:
    """The one axis on which `x` is this reduction of `source`, and has kept its place."""
    node = x.made_by(op)
    axes = reduced_axes(node) if node and node[0] is source and x.rank == source.rank else []
    return axes[0] if len(axes) == 1 else None


@rule("Div", concerns=lambda node: node[0].made_by("Exp") is not None)
def written_out_softmax(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises exp(x - max(x)) over its sum, as models for the Neural Engine write a softmax."""
    powers = node[0].made_by("Exp")
    shifted = powers[0].made_by("Sub") if powers else None
    axis = _reduced_axis(node[1], "ReduceSum", node[0])
    if shifted is None or axis is None or axis != _reduced_axis(shifted[1], "ReduceMax", shifted[0]):
        return None
    # `mask_difference` gives a row that is masked whole equal weights, where the op would give NaN.
    return None if shifted in b.analysis(Masks).differences else b.Softmax(shifted[0], axis=axis)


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
