"""Reads the infinities in a softmax's mask as the source model meant them.

PyTorch models build masks from the lowest fp32 number, which coremltools rounds to -inf in fp16. Then
`0 * -inf` and `-inf - -inf` are NaN where the source has 0. A mask, here, is any value that a constant's
infinity can reach and that goes on to a softmax, whatever lies between.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from mil2onnx.graph.nodes import F16, F32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.flow import carried, reached
from mil2onnx.passes.matching import either_way, unscaled

# The best of a row's mask is raised to this, so that adding a score to it does not overflow fp16.
MASKED_IN_FP16 = -30000.0

_SOFTMAXES = ("Softmax", "LogSoftmax", "Exp")  # Exp is how a softmax that is written out begins.


def _scores(node: Node) -> Tensor | None:
    """The operand that a node takes a softmax of, or adds to what it takes one of."""
    if node.op == "Attention":
        return node.optional(3)
    return node[0] if node.op in _SOFTMAXES else None


def _can_be_zero(x: Tensor) -> bool:
    return x.load is None or not x.load().all()


class Masks:
    """Where a graph's masks would turn into NaN."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = list(graph.walk()), graph.outputs
        self._sources: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._results: dict[Tensor, list[Tensor]] = defaultdict(list)
        scores = [tensor for tensor in map(_scores, self._nodes) if tensor]
        for node in self._nodes if scores else ():
            for source, result in carried(node):
                if source.is_float and result.is_float:
                    self._sources[result].append(source)
                    self._results[source].append(result)
        before_softmax = reached(scores, self._sources)
        largest = {x: np.abs(x.load()).max(initial=0) for x in before_softmax if x.load}
        infinite = reached((x for x in largest if np.isinf(largest[x])), self._results)
        too_large_for_fp16 = reached((x for x in largest if largest[x] >= np.finfo(F16).max), self._results)
        masks = before_softmax & (infinite | {x for x in too_large_for_fp16 if x.dtype == F16})

        self.products: dict[Node, int] = {}  # With the index of the operand that is the mask.
        self.differences: set[Node] = set()
        for node in (node for node in self._nodes if node.output in masks):
            if node.op == "Sub" and masks.issuperset(node.operands):
                self.differences.add(node)
            elif node.op == "Mul":
                for mask, factor in either_way(node):
                    if mask in masks and _can_be_zero(factor):
                        self.products[node] = node.inputs.index(mask)

    @cached_property
    def observed(self) -> set[Tensor]:
        """The values that something other than a softmax depends on, such as a comparison or an output."""
        seen = list(self._outputs)
        for node in self._nodes:
            if node.op not in (*_SOFTMAXES, "Shape") and node.output not in self._sources:
                seen += node.operands[:3] if node.op == "Attention" else node.operands
        return reached(seen, self._sources)

    @cached_property
    def left_infinite(self) -> set[Tensor]:
        """The values that come from a product which has to keep its infinities, as it is observed."""
        return reached((node.output for node in self.products if node.output in self.observed), self._results)


def _finite(b: Rewriter, mask: Tensor, at_both_ends: bool = False) -> Tensor:
    lowest = float(np.finfo(F16 if mask.dtype == F16 else F32).min)
    # Runtimes fold constants in fp32 only.
    result = b.Max(b.cast(mask, F32) if mask.is_constant else mask, lowest)
    return b.cast(b.Min(result, -lowest) if at_both_ends else result, mask.dtype)


@rule("Sub")
def other_triangle(b: Rewriter, node: Node) -> Tensor | None:
    """Reads `x - band_part(x)` as the other triangle of x, which is how coremltools writes triu and tril."""
    triangle = node[1].made_by("Trilu")
    if triangle is None or triangle[0] is not node[0]:
        return None
    diagonal = triangle.optional(1) or b.tensor(0)
    if triangle.attributes["upper"]:
        return b.Trilu(node[0], b.Sub(diagonal, 1), upper=0)
    return b.Trilu(node[0], b.Add(diagonal, 1), upper=1)


@rule("Mul")
def mask_product(b: Rewriter, node: Node) -> Tensor | None:
    """Reads `0 * -inf` in a mask as 0."""
    masks = b.analysis(Masks)
    if node not in masks.products:
        return None
    index = masks.products[node]
    mask, factor = node[index], node[1 - index]
    if node.output in masks.observed:
        return b.Mul(b.Where(b.Equal(factor, 0), 0, mask), factor)
    return b.Mul(_finite(b, mask, at_both_ends=True), factor)


@rule("Sub")
def mask_difference(b: Rewriter, node: Node) -> Tensor | None:
    """Reads `-inf - -inf` in a mask as 0."""
    if node not in b.analysis(Masks).differences:
        return None
    is_same = b.Equal(node[0], node[1])
    return b.Sub(b.Where(is_same, 0, node[0]), b.Where(is_same, 0, node[1]))


@rule("Attention", "Softmax")
def wholly_masked_row(b: Rewriter, node: Node) -> Tensor | None:
    """Gives equal weights, as the source does, to a row that a mask with `0 * -inf` in it hides whole."""
    scores, left_infinite = _scores(node), {*map(b.current, b.analysis(Masks).left_infinite)}
    if scores is None or scores not in left_infinite:
        return None
    if node.op == "Attention":
        return b.Attention(*node.inputs[:3], _finite(b, scores), **node.attributes)
    if added := scores.made_by("Add"):  # The mask alone is smaller than the scores, and shared by the layers.
        for mask, other in either_way(added):
            if mask in left_infinite and other not in left_infinite:
                return b.Softmax(b.Add(other, _finite(b, mask)), **node.attributes)
    return b.Softmax(_finite(b, scores), **node.attributes)


def _raised(b: Rewriter, mask: Tensor, axis: int) -> Tensor:
    """A finite mask, with each row that is low throughout raised as a whole, which a softmax ignores.

    `axis` is that of the keys, counted from the end.
    """
    finite = _finite(b, mask)
    finite = b.cast(finite, F32) if mask.is_constant else finite
    best = b.ReduceMax(finite, [axis]) if mask.rank >= -axis else finite
    return b.cast(b.Add(finite, b.Relu(b.Sub(MASKED_IN_FP16, best))), mask.dtype)


@rule("Attention", "Softmax")
def finite_half_mask(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps masks finite in fp16, where -65504 overflows as a score is added and a row of -inf gives NaN."""
    if node.output.dtype != F16:
        return None
    if node.op == "Attention":
        mask = node.optional(3)
        return mask and b.Attention(*node.inputs[:3], _raised(b, mask, -1), **node.attributes)
    if added := node[0].made_by("Add"):
        axis = node.attributes["axis"] % node[0].rank - node[0].rank
        for scores, mask in either_way(added):
            if unscaled(scores)[0].made_by("MatMul"):
                return b.Softmax(b.Add(scores, _raised(b, mask, axis)), **node.attributes)
    # Whatever else makes the scores, a row that is all -inf becomes one of equal, finite ones.
    return b.Softmax(_finite(b, node[0]), **node.attributes) if node[0].made_by("Add", "Where") else None
