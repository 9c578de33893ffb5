"""Decides which keys a mask hides, so that leaving them out changes no result.

A mask only lowers a score, and a high enough score would outweigh it. So a key counts as hidden only where
its mask lies further below the best of its row than any two scores can differ. The weights of the layers
before an attention often limit that difference. Where they do not, only a mask as good as infinite hides.
"""

import math

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.mil.types import Array
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges
from mil2onnx.passes.matching import uncast, unscaled

# A mask this deep hides any score: fp32 cannot add two numbers of that size to within 1e21.
AS_GOOD_AS_INFINITE = 1e29
# Just short of the masks that exports use: -10,000, the lowest fp16 number and -1e9. With few depths to
# choose from, layers share the nodes that examine their mask.
_DEPTHS = (9e3, 6e4, 9e8)
_VANISHING = 110.0  # The exponential of minus this is 0 in fp32.
_ROUNDING_SLACK = 1.05
_MOST_STEPS = 12  # Between a linear layer and its attention.


def hidden_keys(b: Rewriter, mask: Tensor, depth: float) -> Tensor:
    """For each element of a mask, whether it lies over `depth` below the best of its row."""
    mask = b.cast(mask, F32)
    return b.Less(mask, b.Sub(b.ReduceMax(mask, [-1]), depth))


def hiding_depth(attention: Node) -> float:
    """How far below the best of its row a mask must be to leave a key a weight of exactly 0."""
    width = attention[0].shape[-1]
    if not isinstance(width, int) or width < 1:
        return AS_GOOD_AS_INFINITE
    query, key = (_longest_head(x, width, _MOST_STEPS) for x in attention.operands[:2])
    needed = 2 * query * key * abs(attention.attributes["scale"]) * _ROUNDING_SLACK + _VANISHING
    return next((depth for depth in _DEPTHS if needed <= depth), AS_GOOD_AS_INFINITE)


def _longest_head(x: Tensor, width: int, steps: int) -> float:
    """A bound on the length of each head, where the last axis of `x` is cut into heads of `width`."""
    size, node = x.shape[-1] if x.rank else None, x.node
    if not isinstance(size, int) or size < 1 or size % width or steps == 0:
        return math.inf
    if x.is_constant:
        value = folding.evaluate(x)
        return math.inf if value is None else _longest_row(value.reshape(-1, width))
    if node is None:
        return math.inf
    if node.op == "Linear":
        return _longest_projection(node, width)
    if node.op == "Add":
        return sum(_longest_head(term, width, steps // 2) for term in node.operands)
    source, factor = unscaled(x)
    if source is not x:
        return abs(factor) * _longest_head(source, width, steps - 1)
    return _longest_head(node[0], width, steps - 1) if _moves_whole_heads(node, width) else math.inf


def _moves_whole_heads(node: Node, width: int) -> bool:
    """Whether each head of the result is one of the operand's, given that both have whole heads."""
    last = node[0].rank - 1
    if node.op == "Transpose":
        return bool(node.attributes["perm"][-1] == last)
    if node.op == "Gather":
        return axis_index(node.attributes["axis"], node[0].rank) != last
    if node.op == "Split":
        return all(part.shape[-1] % width == 0 for part in node.outputs)
    if node.op == "Slice" and (ranges := known_ranges(node)) is not None:
        taken = fixed_ranges(node[0], ranges).get(last)
        return last not in ranges or (taken is not None and taken.start % width == 0)
    return node.op in RESHAPES or (node.op == "Cast" and node[0].is_float)


def _longest_projection(linear: Node, width: int) -> float:
    """A norm gives vectors of a known length, which a head's weights can stretch only so far."""
    norm = uncast(linear[0]).made_by("LayerNormalization", "RMSNorm")
    if norm is None or norm.attributes.get("axis", -1) not in (-1, norm[0].rank - 1):
        return math.inf
    given = linear[1], linear.optional(2), norm[1], norm.optional(2)
    weight, bias, gain, shift = (_fixed_value(x) for x in given)
    if weight is None or bias is None or gain is None or shift is None or max(gain.ndim, shift.ndim) > 1:
        return math.inf
    size = weight.shape[1]
    heads = (weight * gain).reshape(-1, width, size)
    products = heads @ heads.swapaxes(1, 2)
    if norm.attributes["epsilon"] < 0 or not np.isfinite(products).all():
        return math.inf
    offsets = weight @ np.broadcast_to(shift, size) + bias
    return math.sqrt(np.linalg.eigvalsh(products).max() * size) + _longest_row(offsets.reshape(-1, width))


def _fixed_value(x: Tensor | None) -> Array | None:
    """A constant's value, which is 0 for an operand that is left out. None if it comes at run time."""
    if x is None:
        return np.zeros(())
    value = folding.evaluate(x) if x.is_constant and dims.static(x.shape) is not None else None
    return None if value is None else value.astype(np.float64)


def _longest_row(rows: Array) -> float:
    return float(np.linalg.norm(rows.astype(np.float64), axis=1).max(initial=0))
