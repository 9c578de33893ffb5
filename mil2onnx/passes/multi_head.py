"""Attention as ONNX Runtime's MultiHeadAttention, which takes and gives the heads side by side."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import BOOL, F32, I32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.hidden_keys import visible_keys
from mil2onnx.passes.layout import joined_heads, parted_heads
from mil2onnx.passes.matching import unscaled
from mil2onnx.passes.padding import chosen_indices
from mil2onnx.passes.poolings import anywhere

_LEAST_QUERIES = 32


def has_plain_heads(attention: Node) -> bool:
    """Whether each operand is [batch, heads, length, width], with no batch or head to broadcast."""
    query, key, value = attention.operands[:3]
    if any(x.rank != 4 or x.shape[:2] != query.shape[:2] for x in (query, key, value)):
        return False
    has_fixed_heads = dims.static([query.shape[1], query.shape[3], value.shape[3]]) is not None
    return has_fixed_heads and attention.output.rank == 4 and bool(attention.attributes["scale"])


def multi_head_attention(
    b: Rewriter, operands: list[Tensor], mask: Tensor | None, *, heads: dims.Dim, scale: float
) -> Tensor:
    """Adds a MultiHeadAttention. Its query, key, value and result have their heads joined."""
    query, _, value = operands
    (mixed,) = b.emit(
        "com.microsoft.MultiHeadAttention",
        [*operands, None, None, mask],
        {"num_heads": heads, "scale": float(scale)},
        [(query.dtype, (*query.shape[:2], value.shape[2]))],
    )
    return mixed


@rule("Attention")
def flash_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Runs an encoder's attention in the CPU kernel that never holds all scores, without the padded keys."""
    if not _suits_flash(node):
        return None
    heads, mask = node.output.shape[1], node.optional(3)
    query, factor = unscaled(b.move_axis(node[0], 1, 2))
    query = joined_heads(b, b.move_axis(query, 2, 1))
    key, value = (joined_heads(b, x) for x in node.operands[1:3])
    scale = factor * node.attributes["scale"]
    if mask is None:
        mixed = multi_head_attention(b, [query, key, value], None, heads=heads, scale=scale)
        return parted_heads(b, mixed, heads)

    # With a mask the op would take its slow kernel. Which form will do shows only at run time.
    is_untouched = _adds_nothing(b, mask)
    batch, _, length, width = node.output.shape
    broadcasts_nothing = b.Equal(b.ints([batch, length, mask.shape[-1]]), [*query.shape[:2], key.shape[1]])
    with b.subgraph() as fast:
        kept = chosen_indices(b, is_untouched)
        operands = [query, b.Gather(key, kept, axis=1), b.Gather(value, kept, axis=1)]
        fast.outputs = [multi_head_attention(b, operands, None, heads=heads, scale=scale)]
    with b.subgraph() as general:
        parted = [parted_heads(b, x, heads) for x in (query, key, value)]
        general.outputs = [joined_heads(b, b.Attention(*parted, mask, scale=scale))]
    (mixed,) = b.emit(
        "If",
        [b.And(_all(b, broadcasts_nothing), _only_pads(b, node))],
        {"then_branch": fast, "else_branch": general},
        [(F32, (batch, length, heads * width))],
    )
    return parted_heads(b, mixed, heads)


def _suits_flash(node: Node) -> bool:
    query, key, value, mask = node[0], node[1], node[2], node.optional(3)
    if not has_plain_heads(node) or query.dtype != F32 or node.output.is_constant:
        return False
    if any(dims.low(size) < 1 for x in node.operands for size in x.shape):
        return False
    if dims.high(query.shape[2]) < _LEAST_QUERIES or key.shape[2] != value.shape[2]:
        return False
    if mask is None:
        return True
    # A constant mask, or one for each head, holds more than padding.
    heads, _, keys = (1, 1, 1, *mask.shape)[-3:]
    return heads == 1 and keys != 1 and not mask.is_constant


def _adds_nothing(b: Rewriter, mask: Tensor) -> Tensor:
    """For each key, whether the mask is 0 for every query."""
    return b.Equal(b.ReduceL1(b.reshape(mask, [-1, mask.shape[-1]]), [0], keepdims=0), 0)


def _only_pads(b: Rewriter, attention: Node) -> Tensor:
    """Whether the mask adds nothing to some keys, and hides all the others from every query."""
    is_untouched = _adds_nothing(b, attention[3])
    is_plain = b.Or(is_untouched, b.Not(anywhere(b, visible_keys(b, attention), -1)))
    return b.And(_all(b, is_plain), b.Not(_all(b, b.Not(is_untouched))))


def _all(b: Rewriter, flags: Tensor) -> Tensor:
    return b.cast(b.ReduceMin(b.cast(flags, I32), keepdims=0), BOOL)
