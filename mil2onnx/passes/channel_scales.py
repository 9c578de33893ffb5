"""Folds what scales or shifts a convolution's channels into its weights, before those are rounded."""

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.mil.types import Array


def _by_channel(x: Tensor, like: Tensor) -> Array | None:
    """A constant that has one value for each channel of `like`, or one for all, as a vector."""
    shape = (1,) * (like.rank - x.rank) + x.shape
    is_by_channel = len(shape) == like.rank and {shape[0], *shape[2:]} == {1}
    value = folding.evaluate(x) if is_by_channel and shape[1] in (1, like.shape[1]) else None
    return None if value is None else value.ravel()


def _scale_and_shift(node: Node, x: Tensor) -> tuple[Array, Array] | None:
    """The `a` and `b` of each channel, if the node gives `a * x + b`."""
    if node.op == "BatchNormalization":
        known = [value for each in node.operands[1:] if (value := folding.evaluate(each)) is not None]
        if len(known) < 4 or x is not node[0]:
            return None
        gamma, beta, mean, variance = known
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + np.float32(node.attributes["epsilon"]))
            return scale, beta - mean * scale
    if (value := _by_channel(node[1] if x is node[0] else node[0], x)) is None:
        return None
    return (value, np.zeros_like(value)) if node.op == "Mul" else (np.ones_like(value), value)


@rule("Add", "BatchNormalization", "Mul")
def folded_channel_scales(b: Rewriter, node: Node) -> Tensor | None:
    """For `calibrate`, folds a batch norm, a scale or a bias into the convolution before it."""
    conv = next((made for x in node.operands if not x.is_constant and (made := b.private(x, "Conv"))), None)
    if conv is None or conv.output.dtype != F32 or not all(x.is_constant for x in conv.operands[1:]):
        return None
    if (found := _scale_and_shift(node, conv.output)) is None or not np.isfinite(found).all():
        return None
    scale, shift = (np.resize(each.astype(F32), int(dims.high(conv[1].shape[0]))) for each in found)
    bias = b.Add(b.Mul(conv[2], scale), shift) if conv.optional(2) else shift
    weight = b.Mul(conv[1], scale.reshape(-1, *[1] * (conv[1].rank - 1)))
    return b.Conv(conv[0], weight, bias, **conv.attributes)
