"""Finds attention that is written out, and spares it the copies that exports make of masks and heads."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.layout import stretched
from mil2onnx.passes.matching import either_way, uniform_value, unscaled

_ABSORBING = -1e30  # In fp32, adding this to a score gives what putting it in the score's place does.


def _query_and_key(b: Rewriter, scores: Tensor) -> tuple[Node, float] | None:
    product, scale = unscaled(scores)
    node = b.private(product, "MatMul") if len(b.users(scores)) <= 1 else None
    return (node, scale) if node and min(node[0].rank, node[1].rank) >= 2 else None


def _softmax_input(b: Rewriter, product: Node) -> Tensor | None:
    """The masked scores, if this product weighs values by their softmax."""
    softmax = b.private(product[0], "Softmax")
    if softmax is None or product[1].rank < 2 or softmax.attributes["axis"] not in (-1, product[0].rank - 1):
        return None
    return softmax[0]


def _attention(b: Rewriter, scores: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
    if (found := _query_and_key(b, scores)) is None:
        return None
    product, scale = found
    query, more = unscaled(product[0]) if len(b.users(product[0])) <= 1 else (product[0], 1.0)
    return b.Attention(query, b.move_axis(product[1], -1, -2), value, mask, scale=scale * more)


@rule("MatMul")
def written_out_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises attention that is written as two products around a softmax."""
    if (masked := _softmax_input(b, node)) is None:
        return None
    added = b.private(masked, "Add")
    readings = either_way(added) if added else [(masked, None)]
    return next(filter(None, (_attention(b, scores, node[1], mask) for scores, mask in readings)), None)


def _before_regrouping(b: Rewriter, x: Tensor) -> Tensor:
    """`x` before any reshapes that keep its matrices whole, and whose results nothing else needs."""
    while (step := b.private(x, *RESHAPES)) and step[0].shape[-2:] == x.shape[-2:]:
        x = step[0]
    return x


@rule("MatMul")
def attention_with_heads_in_batch(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises attention whose products have the batch and the heads on one axis, as `bmm` needs them."""
    softmax = b.private(_before_regrouping(b, node[0]), "Softmax")
    if softmax is None or softmax.attributes["axis"] not in (-1, softmax.output.rank - 1):
        return None
    masked = _before_regrouping(b, softmax[0])
    if min(x.rank for x in node.operands) < 3 or any(dims.low(size) < 1 for size in masked.shape):
        return None
    added = b.private(masked, "Add")
    for scores, mask in either_way(added) if added else [(masked, None)]:
        found = _query_and_key(b, _before_regrouping(b, scores)) if scores.shape == masked.shape else None
        if found and all(x.shape[:-2] == y.shape[:-2] for x, y in (found[0].operands, node.operands)):
            product, scale = found
            query, key, value = (
                b.reshape(x, [*masked.shape[:-2], *x.shape[-2:]])
                for x in (product[0], b.move_axis(product[1], -1, -2), node[1])
            )
            return b.reshape(b.Attention(query, key, value, mask, scale=scale), node.output.shape)
    return None


@rule("MatMul")
def transposed_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises attention with its axes in another order, as the Neural Engine's einsums have them."""
    rank = node.output.rank
    if rank < 3 or any(x.rank != rank for x in node.operands):
        return None
    for index, weights in enumerate(node.operands):
        turn = b.private(weights, "Transpose")
        softmax = b.private(turn[0] if turn else weights, "Softmax")
        # The order of the softmax's axes that puts its queries and keys last.
        perm = list(turn.attributes["perm"] if turn else range(rank))
        if index == 1:
            perm[-2:] = perm[-1], perm[-2]
        if softmax is None or softmax.attributes["axis"] % rank != perm[-1]:
            continue
        value = b.move_axis(node[0], -1, -2) if index == 1 else node[1]
        added = b.private(softmax[0], "Add")
        for scores, mask in either_way(added) if added else [(softmax[0], None)]:
            if mixed := _attention_in_order(b, scores, value, mask, perm):
                return b.move_axis(mixed, -1, -2) if index == 1 else mixed
    return None


def _attention_in_order(
    b: Rewriter, scores: Tensor, value: Tensor, mask: Tensor | None, perm: list[int]
) -> Tensor | None:
    """An Attention, from scores and a mask that have yet to be transposed by `perm`."""
    product, scale = unscaled(scores)
    turn, rank = b.private(product, "Transpose"), len(perm)
    node = b.private(turn[0] if turn else product, "MatMul")
    if node is None or len(b.users(scores)) > 1 or any(x.rank != rank for x in (scores, *node.operands)):
        return None
    order = [turn.attributes["perm"][axis] for axis in perm] if turn else perm
    if order[:-2] != list(range(rank - 2)):
        return None
    rows, columns = node[0], b.move_axis(node[1], -1, -2)
    query, key = (rows, columns) if order[-1] == rank - 1 else (columns, rows)
    if mask:
        mask = b.transpose(b.reshape(mask, (1,) * (rank - mask.rank) + mask.shape), perm)
    if (turned := query.made_by("Transpose")) and len(b.users(turned[0])) <= 1:
        source, more = unscaled(turned[0])
        query, scale = b.Transpose(source, **turned.attributes), scale * more
    return b.Attention(query, key, value, mask, scale=scale)


@rule("MatMul")
def otherwise_masked_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises attention whose mask is a choice of scores, or is added after a bias of positions."""
    masked = _softmax_input(b, node)
    step = b.private(masked, "Add", "Where") if masked and masked.dtype == F32 else None
    if step is None:
        return None
    if step.op == "Add":
        biased = b.private(step[0], "Add")
        return _attention(b, biased[0], node[1], b.Add(biased[1], step[1])) if biased else None
    condition, if_true, if_false = step.operands
    if (if_true.scalar() or 0) <= _ABSORBING:
        return _attention(b, if_false, node[1], b.Where(condition, if_true, 0))
    if (if_false.scalar() or 0) <= _ABSORBING:
        return _attention(b, if_true, node[1], b.Where(condition, 0, if_false))
    return None


def weights_of(b: Rewriter, attention: Node, products: Tensor) -> Tensor:
    """An attention's weights, given the products of its queries and keys."""
    scores, mask = b.Mul(products, attention.attributes["scale"]), attention.optional(3)
    return b.Softmax(b.Add(scores, mask) if mask else scores, axis=-1)


@rule("Where")
def uniform_fill(b: Rewriter, node: Node) -> Tensor | None:
    """Fills with one number where a model stores that number for each element, as some do for a mask."""
    for index in (1, 2):
        fill, other = node[index], node[3 - index]
        fits = dims.broadcast(node[0].shape, other.shape) == node.output.shape
        if fill.is_float and fill.size != 1 and fits and (number := uniform_value(fill)) is not None:
            return b.Where(*(b.tensor(number, x.dtype) if x is fill else x for x in node.operands))
    return None


@rule("Attention")
def unexpanded_mask(b: Rewriter, node: Node) -> Tensor | None:
    """Broadcasts an attention mask, in place of copying it for each query."""
    mask = node.optional(3)
    expand = mask.made_by("Expand") if mask else None
    if mask is None or expand is None:
        return None
    lead = dims.broadcast(node[0].shape[:-2], node[1].shape[:-2])
    if mask.rank > len(lead) + 2 or dims.broadcast(lead, mask.shape[:-2]) != lead:
        return None
    query, key, value = node.operands[:3]
    rows, columns = (1, 1, *mask.shape)[-2:]
    if query.shape[-2] == 1 and rows != 1:
        return None
    # Without the copies, the mask no longer broadcasts a single query or key to its own size.
    mask = b.Expand(expand[0], [columns]) if key_may_stretch(node) else expand[0]
    inputs = [stretched(b, query, -2, rows), key, value, mask]
    return b.emit("Attention", inputs, node.attributes, [(node.output.dtype, node.output.shape)])[0]


def key_may_stretch(node: Node) -> bool:
    """Whether the mask can broadcast the score of a single key over several values."""
    keys, values, mask = node[1].shape[-2], node[2].shape[-2], node.optional(3)
    return mask is not None and keys != values and dims.may_stretch(keys, (1, *mask.shape)[-1])


def shared_heads(x: Tensor) -> Tensor | None:
    """The [batch, groups, 1, length, width] tensor whose heads `x` repeats. It may lack a batch of 1."""
    reshape = x.made_by("Reshape")
    expand = reshape[0].made_by("Expand") if reshape else None
    if expand is None or x.rank != 4 or expand[0].rank not in (4, 5):
        return None
    batch, groups, repeats, *rest = (1, *expand.output.shape)[-5:]
    fits = x.shape == (batch, groups * repeats, *rest) and (1, *expand[0].shape)[-5:] == (
        batch,
        groups,
        1,
        *rest,
    )
    return expand[0] if fits else None


@rule("Attention")
def grouped_queries(b: Rewriter, node: Node) -> Tensor | None:
    """Broadcasts each key and value head over its group of query heads, in place of repeating it."""
    query, key, value, mask = node[0], shared_heads(node[1]), shared_heads(node[2]), node.optional(3)
    if not (key and value and query.rank == 4 and query.shape[1] == node[1].shape[1] == node[2].shape[1]):
        return None
    key, value = (b.reshape(x, (1, *x.shape)[-5:]) for x in (key, value))
    if key.shape[1] != value.shape[1] or (mask and (mask.rank > 4 or mask.shape[-3:-2] not in ((), (1,)))):
        return None
    batch, heads, *rest = query.shape
    query = b.reshape(query, [batch, key.shape[1], heads // key.shape[1], *rest])
    mask = b.Unsqueeze(mask, [1]) if mask and mask.rank == 4 else mask
    return b.reshape(b.Attention(query, key, value, mask, **node.attributes), node.output.shape)
