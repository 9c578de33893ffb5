"""Finds the nodes that read only some of a text's tokens, and computes no others for them."""

from dataclasses import dataclass

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.inference import axis_index, reduced_axes
from mil2onnx.graph.nodes import BOOL, I32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.cache_writes import known_ranges, sliced
from mil2onnx.passes.token_steps import Tokens, Walk, on_chosen_tokens, places_of

POOLING_OPS = ("Gather", "MatMul", "Mul", "Slice", "Where")
LEAST_TOKENS = 32  # With fewer, leaving some out gains too little.
_MOST_PICKED = 8


def anywhere(b: GraphBuilder, flags: Tensor, *axes: int) -> Tensor:
    """For each index on these axes, whether any flag there is set."""
    kept = [axis_index(axis, flags.rank) for axis in axes]
    others = [axis for axis in range(flags.rank) if axis not in kept]
    return b.cast(b.ReduceMax(b.cast(flags, I32), others, keepdims=0), BOOL) if others else flags


def count_to_last(b: GraphBuilder, flags: list[tuple[Tensor, int]], size: int) -> Dim:
    """How many places there are up to the last that any flag marks on its axis. It is at least 1."""
    places = b.Range(1, size + 1, 1)
    marked = dict.fromkeys(b.Where(anywhere(b, x, axis), places, 0) for x, axis in flags)
    (last,) = b.items(b.ReduceMax(b.Concat(*marked, axis=0), keepdims=0))
    return dims.minimum(dims.maximum(last, 1), size)


@dataclass(frozen=True)
class Pooling:
    """A node that picks tokens of one operand, or gives some of them no weight."""

    node: Node
    index: int  # The operand that holds the tokens.
    axis: int  # That operand's axis of tokens, counted from the end.

    @property
    def tokens(self) -> Tokens:
        return Tokens((self.axis,), self.node[self.index].shape[self.axis])

    @property
    def choosers(self) -> list[Tensor]:
        """The operands that say which tokens are read."""
        if self.node.op == "Where":
            return [self.node[0]]
        return [x for index, x in enumerate(self.node.inputs) if x and index != self.index]

    def is_read(self, b: GraphBuilder, choosers: list[Tensor]) -> Tensor:
        """A flag for each token, given what stands for the choosers."""
        op, length = self.node.op, self.tokens.length
        if op in ("MatMul", "Mul"):
            return anywhere(b, b.Not(b.Equal(choosers[0], 0)), -2 if op == "Mul" else -1)
        if op == "Where":
            return anywhere(b, choosers[0] if self.index == 1 else b.Not(choosers[0]), -2)
        read = b.reshape(self.picked(b, b.arange(length), choosers), [-1])
        return b.ScatterElements(b.full([length], False, BOOL), read, b.full(read.shape, True, BOOL))

    def picked(self, b: GraphBuilder, vector: Tensor, choosers: list[Tensor]) -> Tensor:
        """What a Gather or a Slice would take of a vector with an element for each token."""
        if self.node.op == "Gather":
            return b.Gather(vector, choosers[0])
        return b.slice(vector, 0, *(known_ranges(self.node) or {})[self.node[0].rank + self.axis])

    def result_from(self, b: Rewriter, x: Tensor, indices: Tensor) -> Tensor:
        """The result of a Gather or a Slice whose tokens lie at these indices of `x`."""
        axis = x.rank + self.axis
        taken = b.Gather(x, indices, axis=axis)
        ranges = (known_ranges(self.node) or {}) if self.node.op == "Slice" else {}
        return sliced(b, taken, {other: bounds for other, bounds in ranges.items() if other != axis})


def poolings_of(node: Node) -> list[Pooling]:
    """The ways to see this node as a pooling, the likeliest first."""
    if node.op == "Gather":
        return [Pooling(node, 0, axis_index(node.attributes["axis"], node[0].rank) - node[0].rank)]
    if node.op == "Slice":
        axes = sorted((axis - node[0].rank for axis in known_ranges(node) or ()), key=lambda axis: axis != -2)
        return [Pooling(node, 0, axis) for axis in axes]
    if node.op == "MatMul":
        indices = [1] if node[0].shape[-2:-1] == (1,) else []
    elif node.op in ("Mul", "Where"):
        choices = {1: node[0], 2: node[0]} if node.op == "Where" else {0: node[1], 1: node[0]}
        indices = [index for index, chooser in choices.items() if _is_by_token(chooser)]
    else:
        indices = []
    once = (index for index in indices if node[index].rank >= 2 and node.operands.count(node[index]) == 1)
    return [Pooling(node, index, -2) for index in once if not _is_by_token(node[index])]


def _is_by_token(x: Tensor) -> bool:
    """Whether it has one value for all of a token's features."""
    while step := x.made_by("Cast", "Expand", "Tile"):
        x = step[0]
    return x.rank >= 2 and x.shape[-1] == 1


def long_pooling(node: Node) -> Pooling | None:
    """The node as a pooling of enough tokens to be worth a rewrite."""
    found = (each for each in poolings_of(node) if not node[each.index].is_constant)
    return next((each for each in found if dims.high(each.tokens.length) >= LEAST_TOKENS), None)


@rule("Gather", "Slice")
def picked_tokens_only(b: Rewriter, node: Node) -> Tensor | None:
    """Computes the last layer only for the few tokens that are picked from it, such as the first."""
    pooling, places = long_pooling(node), b.analysis(places_of)
    if pooling is None or node not in places or (maker := node[0].node) is None:
        return None
    count = node[1].size if node.op == "Gather" else node.output.shape[pooling.axis]
    if not isinstance(count, int) or not 1 <= count <= _MOST_PICKED:
        return None
    walk = Walk(b.users, leaves_out_keys=False)
    walk.note(node, node[0], pooling.tokens)
    steps = walk.run_from(maker, None, places)
    if not any(step.node.op == "Linear" for step in steps):
        return None
    chosen = pooling.picked(b, b.arange(pooling.tokens.length), pooling.choosers)
    x = on_chosen_tokens(b, steps, b.reshape(chosen, [count]))[node[0]]
    return pooling.result_from(b, x, b.reshape(b.arange(count), chosen.shape))


@rule("ReduceSum")
def unexpanded_sum(b: Rewriter, node: Node) -> Tensor | None:
    """Counts a mask's tokens once, where a mean's divisor has the mask copied for each feature."""
    expand, axes = node[0].made_by("Expand"), reduced_axes(node)
    if expand is None or expand[0].rank != node[0].rank or not axes:
        return None
    if any(expand[0].shape[axis] != node[0].shape[axis] for axis in axes):
        return None
    return b.Expand(b.ReduceSum(expand[0], axes, **node.attributes), list(node.output.shape))
