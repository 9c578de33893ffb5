"""Decides which keys a mask hides, so that leaving them out changes no result.

A mask only lowers a score, and a high enough score would outweigh it. So a key counts as hidden only where
its mask lies further below the best of its row than any two scores can differ. The weights of the layers
before an attention often limit that difference. Where they do not, only a mask as good as infinite hides.
"""

import math
from collections.abc import Callable

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.mil.types import Array
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges
from mil2onnx.passes.matching import clip_bounds, uncast, unscaled

# A mask this deep hides any score: fp32 cannot add two numbers of that size to within 1e21.
AS_GOOD_AS_INFINITE = 1e29
# Just short of the masks that exports use: -10,000, the lowest fp16 number and -1e9. With few depths to
# choose from, layers share the nodes that examine their mask.
_DEPTHS = (9e3, 6e4, 9e8)
_VANISHING = 110.0  # The exponential of minus this is 0 in fp32.
_ROUNDING_SLACK = 1.05
_MOST_STEPS = 24  # Between a linear layer and its attention, or between the scores and their softmax.
# As one of these operands grows, the op's result moves one way only.
_MONOTONIC = {
    **dict.fromkeys(("Add", "Max", "Min", "Mul", "Sub"), (0, 1)),
    **dict.fromkeys(("Cast", "Clip", "Div", "Round", "Tanh"), (0,)),
    "Where": (1, 2),
}


def hidden_keys(b: GraphBuilder, mask: Tensor, depth: float) -> Tensor:
    """For each element of a mask, whether it lies over `depth` below the best of its row."""
    mask = b.cast(mask, F32)
    return b.Less(mask, b.Sub(b.ReduceMax(mask, [-1]), depth))


def hiding_depth(attention: Node) -> float:
    """How far below the best of its row a mask must be to leave a key a weight of exactly 0."""
    needed = 2 * _largest_score(attention[0], attention[1]) * abs(attention.attributes["scale"]) + _VANISHING
    return next((depth for depth in _DEPTHS if needed <= depth), AS_GOOD_AS_INFINITE)


def masks_of(node: Node) -> list[Tensor]:
    """What an attention or a softmax combines with its scores, and has a value for each key."""
    if node.op == "Attention":
        return [mask for mask in node.operands[3:] if mask.rank]
    others = [x for step, index in _path_from_scores(node[0]) or () for x in _other_operands(step, index)]
    return [x for x in others if x.shape[-1:] not in ((), (1,))]


def may_hide(mask: Tensor) -> bool:
    """Whether a mask can hide a key, which a constant that is only a bias cannot."""
    values = folding.evaluate(mask) if mask.is_constant and mask.is_float else None
    return values is None or bool(values.min() < -_VANISHING)


def visible_keys(b: GraphBuilder, node: Node, ready: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """For each query and key of an attention or a softmax that has masks, whether the key can have weight.

    `ready` gives what stands for an operand.
    """
    if node.op == "Attention":
        return b.Not(hidden_keys(b, ready(node[3]), hiding_depth(node)))
    product, _ = _scores_and_path(node)
    # A MatMul has its keys in columns.
    turn = product[1].made_by("Transpose")
    is_by_rows = turn is not None and turn.attributes["perm"][-2] == product[1].rank - 1
    largest = _largest_score(product[0], turn[0]) if turn and is_by_rows else math.inf
    largest = largest if largest < AS_GOOD_AS_INFINITE / 2 else AS_GOOD_AS_INFINITE / 2
    ends = [masked_score(b, node, score, ready) for score in (-largest, largest)]
    return b.Not(b.Less(b.Max(*ends), b.Sub(b.ReduceMax(b.Min(*ends), [-1]), _VANISHING)))


def masked_score(b: GraphBuilder, softmax: Node, score: float, ready: Callable[[Tensor], Tensor]) -> Tensor:
    """What a softmax that has masks would take, if all its scores were this number."""
    product, path = _scores_and_path(softmax)
    x = b.tensor(score, product.output.dtype)
    for step, index in path:
        inputs = [x if i == index else other and ready(other) for i, other in enumerate(step.inputs)]
        (x,) = b.emit(step.op, inputs, step.attributes)
    return b.cast(x, F32)


def _scores_and_path(softmax: Node) -> tuple[Node, list[tuple[Node, int]]]:
    path = _path_from_scores(softmax[0])
    assert path
    first, index = path[0]
    product = first[index].node
    assert product is not None
    return product, path


def _other_operands(node: Node, index: int) -> list[Tensor]:
    return [x for i, x in enumerate(node.inputs) if x and i != index]


def _path_from_scores(x: Tensor) -> list[tuple[Node, int]] | None:
    """The monotonic steps from a matrix product to `x`, each with the index of the operand on the way."""
    waiting: list[tuple[Tensor, list[tuple[Node, int]]]] = [(x, [])]
    for _ in range(4 * _MOST_STEPS):
        if not waiting:
            break
        x, path = waiting.pop()
        if x.made_by("MatMul") and x.is_float:
            return path
        if (node := x.node) and not x.is_constant and not _may_wrap(node):
            indices = [index for index in _MONOTONIC.get(node.op, ()) if node.optional(index)]
            # The scores are likely the largest operand, so that one is tried first.
            ordered = sorted(indices, key=lambda index: dims.high(node[index].size))
            waiting += [(node[index], [(node, index), *path]) for index in ordered]
    return None


def _may_wrap(node: Node) -> bool:
    """Whether the node gives integers, unless it casts values that have been clipped to fit them."""
    if node.output.is_float:
        return False
    bounds = clip_bounds(node[0].node) if node.op == "Cast" and node.output.dtype.kind in "iu" else None
    if bounds is None:
        return True
    limits = np.iinfo(node.output.dtype)
    return not (limits.min <= min(bounds) and max(bounds) <= min(limits.max, 1 << 16))


def _largest_score(query: Tensor, key: Tensor) -> float:
    width = query.shape[-1]
    if not isinstance(width, int) or width < 1:
        return math.inf
    return math.prod(_longest_head(x, width, _MOST_STEPS) for x in (query, key)) * _ROUNDING_SLACK


def _longest_head(x: Tensor, width: int, steps: int) -> float:
    """A bound on the length of each head, where the last axis of `x` is cut into heads of `width`."""
    size, node = x.shape[-1] if x.rank else None, x.node
    if (number := x.scalar()) is not None:
        return abs(number) * math.sqrt(width)
    if not isinstance(size, int) or size < 1 or size % width or steps == 0:
        return math.inf
    if x.is_constant:
        value = folding.evaluate(x)
        return math.inf if value is None else _longest_row(value.reshape(-1, width))
    if node is None:
        return math.inf
    if node.op == "Linear":
        return _longest_projection(node, width)
    if node.op in ("Add", "Sub"):
        return sum(_longest_head(term, width, steps // 2) for term in node.operands)
    if node.op == "Cast" and x.is_float and node[0].dtype.kind in "iu" and node[0].dtype.itemsize == 1:
        limits = np.iinfo(node[0].dtype)  # Activations that are quantised.
        return max(-limits.min, limits.max) * math.sqrt(width)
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
    return node.op in RESHAPES or (node.op == "Cast" and node[0].is_float and node.output.is_float)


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
