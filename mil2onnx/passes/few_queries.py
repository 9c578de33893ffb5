"""Attends from a few queries to many frames without computing the frames' keys and values.

A decoder that is given its encoder's frames would project all of them for each token. But q (x W)ᵀ is
(q Wᵀ) xᵀ, and w (x W) is (w x) W, so the weights can be applied to the few rows instead.
"""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.attention import weights_of
from mil2onnx.passes.layout import parted_heads
from mil2onnx.passes.rearranging import is_same_arrangement, rearrangements_before

_LEAST_FRAMES = 128
_LEAST_SAVING = 4  # The products shrink by the width of a head over the number of queries.


def _projection(b: Rewriter, x: Tensor, is_turned: bool, few: Tensor) -> Node | None:
    """The layer whose heads `x` is, if nothing else needs it and `few` has few enough rows.

    `x` is [batch, heads, frames, width], or if it is turned, has the last two the other way round.
    """
    source, steps = rearrangements_before(x)
    linear = source.made_by("Linear")
    if linear is None or (x.rank, few.rank, source.rank) != (4, 4, 3) or x.dtype != F32:
        return None
    if any(len(b.users(step[0])) > 1 for step in steps) or len(b.users(x)) > 1:
        return None
    heads = b.move_axis(x, -1, -2) if is_turned else x
    batch, count, frames, width = heads.shape
    if source.shape != (batch, frames, count * width) or few.shape[:2] != (batch, count):
        return None
    if dims.static([count, width]) is None or any(dims.low(size) < 1 for size in (*x.shape, *few.shape)):
        return None
    pays = dims.low(frames) >= _LEAST_FRAMES and dims.high(few.shape[2]) * _LEAST_SAVING <= dims.low(width)
    if not pays or source.is_constant or not all(each.is_constant for each in linear.operands[1:]):
        return None
    return linear if is_same_arrangement(heads, parted_heads(b, source, count)) else None


def _times_frames(b: Rewriter, x: Tensor, frames: Tensor) -> Tensor:
    """x @ frames, with the rows of all heads in one product, which reads the frames once."""
    batch, heads, rows, width = x.shape
    product = b.MatMul(b.reshape(x, [batch, heads * rows, width]), frames)
    return b.reshape(product, [batch, heads, rows, frames.shape[-1]])


def _scores(b: Rewriter, query: Tensor, keys: Node) -> Tensor:
    _, heads, _, width = query.shape
    spread = b.MatMul(query, b.reshape(keys[1], [heads, width, -1]))
    scores = _times_frames(b, spread, b.move_axis(keys[0], -1, -2))
    bias = keys.optional(2)
    return b.Add(scores, b.MatMul(query, b.reshape(bias, [heads, width, 1]))) if bias else scores


def _weighted(b: Rewriter, weights: Tensor, values: Node) -> Tensor:
    heads = weights.shape[1]
    layer = b.transpose(b.reshape(values[1], [heads, -1, values[1].shape[1]]), [0, 2, 1])
    mixed, bias = b.MatMul(_times_frames(b, weights, values[0]), layer), values.optional(2)
    return b.Add(mixed, b.Mul(b.ReduceSum(weights, [-1]), b.reshape(bias, [heads, 1, -1]))) if bias else mixed


@rule("Attention", "MatMul")
def unprojected_frames(b: Rewriter, node: Node) -> Tensor | None:
    """Applies cross-attention's key and value weights to its few queries, and not to its many frames."""
    if node.op == "Attention":
        keys, values = (_projection(b, x, False, node[0]) for x in node.operands[1:3])
        if keys is None or values is None or node.output.shape[:-1] != node[0].shape[:-1]:
            return None
        return _weighted(b, weights_of(b, node, _scores(b, node[0], keys)), values)
    # An attention stays written out where the model gives its weights too, as Whisper does for timestamps.
    if any(x.rank != 4 for x in node.operands):
        return None
    for is_swapped in (False, True):
        few, many = (b.move_axis(node[1], -1, -2), node[0]) if is_swapped else node.operands
        for product, is_turned in ((_scores, not is_swapped), (_weighted, is_swapped)):
            if layer := _projection(b, many, is_turned, few):
                result = product(b, few, layer)
                return b.move_axis(result, -1, -2) if is_swapped else result
    return None
