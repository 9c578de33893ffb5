"""Attends over a cache that comes in as an input, without first blending the new token into all its places.

WhisperKit's decoder has `cache * keep + new * chosen` on [batch, channels, 1, places]. The two factors have a
number for each place, so they can weigh the scores in place of the far larger keys and values.
"""

from typing import NamedTuple

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.attention import weights_of
from mil2onnx.passes.matching import either_way
from mil2onnx.passes.rearranging import is_same_arrangement, rearrangements_before

_LEAST_PLACES, _MOST_QUERIES = 128, 4


class _Term(NamedTuple):
    heads: Tensor  # [batch, heads, width, places or 1]
    factors: Tensor  # [batch or 1, 1, 1, places]


def _terms(b: Rewriter, x: Tensor) -> list[_Term] | None:
    """The products whose sum is these keys or values, of [batch, heads, places, width]."""
    blend, steps = rearrangements_before(x)
    total, (batch, heads, places, width) = blend.made_by("Add"), x.shape
    if total is None or blend.shape != (batch, heads * width, 1, places):
        return None
    if any(len(b.users(each)) > 1 for each in (x, *(step[0] for step in steps))):
        return None
    if not is_same_arrangement(x, b.move_axis(b.reshape(blend, [batch, heads, width, places]), -1, -2)):
        return None
    terms = [
        _Term(b.reshape(values, [batch, heads, width, values.shape[3]]), factors)
        for product in filter(None, (b.private(each, "Mul") for each in total.operands))
        for values, factors in either_way(product)
        if values.shape[:-1] == blend.shape[:-1] and factors.shape[1:] == (1, 1, places)
    ]
    is_blend = heads * width != 1 and len(terms) == 2 and {t.heads.shape[3] for t in terms} == {places, 1}
    return terms if is_blend else None


def _is_flexible(x: Tensor) -> bool:
    """Whether more than its places vary. Those do where only the used ones are read."""
    return dims.static([*x.shape[:2], x.shape[3]]) is None or dims.low(x.shape[2]) < 1


@rule("Attention")
def unblended_cache(b: Rewriter, node: Node) -> Tensor | None:
    """Blends a new token into an attention's scores, and not into the whole cache that is given for it."""
    query, key, value = node.operands[:3]
    if query.dtype != F32 or any(x.rank != 4 or _is_flexible(x) for x in (query, key, value)):
        return None
    if dims.high(key.shape[2]) < _LEAST_PLACES or dims.high(query.shape[2]) > _MOST_QUERIES:
        return None
    keys, values = _terms(b, key), _terms(b, value)
    if keys is None or values is None:
        return None
    scores = b.Add(*(b.Mul(b.MatMul(query, term.heads), term.factors) for term in keys))
    weights = weights_of(b, node, scores)

    def weighted(term: _Term) -> Tensor:
        shares = b.Mul(weights, term.factors)
        shares = b.ReduceSum(shares, [-1]) if term.heads.shape[3] == 1 else shares
        return b.MatMul(shares, b.move_axis(term.heads, -1, -2))

    return b.Add(*map(weighted, values))
