"""Keeps infinities out of what goes into a softmax, and zeros out of the logarithm of what comes out."""

import math

import numpy as np

from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.matching import either_way, uncast, unscaled, with_scalar

# Low enough to hide any score, and high enough that adding a score to it does not overflow fp16.
MASKED = -30000.0
_PASS_ON = (*RESHAPES, "Add", "Cast", "Expand", "Slice", "Tile", "Transpose")


@rule("Log")
def log_softmax(b: Rewriter, node: Node) -> Tensor | None:
    """coremltools writes log_softmax this way, with an epsilon too small to be meant as a floor."""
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


def _only_masks(b: Rewriter, tensor: Tensor, depth: int = 8) -> bool:
    """Whether every use of the tensor ends in being added to the scores of a softmax."""
    return depth > 0 and all(
        user is not None
        and (
            user.op == "Softmax"
            or (user.op == "Attention" and tensor not in user.inputs[:3])
            or (user.op in _PASS_ON and user.output.is_float and _only_masks(b, user.output, depth - 1))
        )
        for user in b.users(tensor)
    )


@rule("Mul")
def mask_factor(b: Rewriter, node: Node) -> Tensor | None:
    """`(1 - mask) * lowest`, whose constant became -inf in fp16, would be NaN wherever it should be 0."""
    for flags, factor in either_way(node):
        if factor.scalar() == -math.inf and _only_masks(b, node.output):
            return b.Mul(flags, b.full(factor.shape, MASKED, factor.dtype))
    return None


def _finite(b: Rewriter, mask: Tensor) -> Tensor:
    if mask.is_constant:  # Runtimes fold constants in fp32 only.
        return b.cast(b.Max(b.cast(mask, F32), MASKED), mask.dtype)
    return b.Max(mask, MASKED)


@rule("Attention", "Softmax")
def finite_half_mask(b: Rewriter, node: Node) -> Tensor | None:
    """In fp16 a mask of -65504 overflows as a score is added, and a row of -inf gives NaN."""
    if node.output.dtype != F16:
        return None
    if node.op == "Attention":
        mask = node.optional(3)
        return mask and b.Attention(*node.inputs[:3], _finite(b, mask), **node.attributes)
    if added := node[0].made_by("Add"):
        for scores, mask in either_way(added):
            if unscaled(scores)[0].made_by("MatMul"):
                return b.Softmax(b.Add(scores, _finite(b, mask)), **node.attributes)
    # Whatever else makes the scores, a row that is all -inf becomes one of equal, finite ones.
    lowest = float(np.finfo(np.float16).min)
    return b.Softmax(b.Max(node[0], lowest), **node.attributes) if node[0].made_by("Add", "Where") else None
