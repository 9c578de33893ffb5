"""Leaves out the padding that fills a text up to an encoder's length.

A token is padding if every attention mask hides it, and the pooling that follows the layers does not read it.
Which tokens those are is worked out on each call. The layers then run on the others alone.
"""

from collections import defaultdict
from dataclasses import dataclass

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import BROADCASTING, UNARY, axis_index
from mil2onnx.graph.nodes import BOOL, I32, I64, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.cache_writes import known_ranges
from mil2onnx.passes.hidden_keys import hidden_keys, hiding_depth
from mil2onnx.passes.layout import stretched

_LEAST_TOKENS = 32
_ALONG_LAST_AXIS = ("LayerNormalization", "Linear", "RMSNorm")

# Axes of tokens are counted from the end.
_TokenAxes = dict[int, int]  # By the index of each operand that has one.
_Readings = set[tuple[Node, int | None]]  # The nodes that read a tensor, by an axis of tokens or whole.


def visible_anywhere(b: Rewriter, attention: Node) -> Tensor:
    """For each key, whether the attention's mask leaves it visible to any query."""
    return _anywhere(b, b.Not(hidden_keys(b, attention[3], hiding_depth(attention))), -1)


def _anywhere(b: Rewriter, flags: Tensor, axis: int) -> Tensor:
    """For each index on that axis, whether any flag there is set."""
    others = [each for each in range(flags.rank) if each != axis_index(axis, flags.rank)]
    return b.cast(b.ReduceMax(b.cast(flags, I32), others, keepdims=0), BOOL) if others else flags


def chosen_indices(b: Rewriter, flags: Tensor) -> Tensor:
    """Where a vector is true, as it must be somewhere."""
    count = dims.unknown(1, dims.high(flags.size))
    return b.Squeeze(b.emit("NonZero", [flags], {}, [(I64, (1, count))])[0], [0])


@dataclass(frozen=True)
class _Step:
    """A node that computes each token from that token alone, or from those that a mask leaves visible."""

    node: Node
    result_axis: int
    operand_axes: _TokenAxes


def _operand_axes(node: Node, axis: int) -> _TokenAxes | None:
    """None if the node's result at one token may depend on padding."""
    if len(node.outputs) > 1 or node.output.is_constant:
        return None
    if node.op in UNARY or node.op in BROADCASTING or node.op == "Clip":
        operands = ((index, x) for index, x in enumerate(node.inputs) if x and x.rank >= -axis)
        return {index: axis for index, x in operands if x.shape[axis] != 1}
    if node.op in _ALONG_LAST_AXIS:
        is_last_alone = node.op != "LayerNormalization" or node.attributes["axis"] in (-1, node[0].rank - 1)
        has_plain_weights = all(x.rank <= 1 for x in node.operands[2 if node.op == "Linear" else 1 :])
        return {0: axis} if axis != -1 and is_last_alone and has_plain_weights else None
    if node.op == "Transpose":
        return {0: node.attributes["perm"][axis] - node[0].rank}
    if node.op in RESHAPES:
        same = _axis_before_reshape(node, axis)
        return None if same is None else {0: same}
    if node.op == "Attention" and axis == -2 and (mask := node.optional(3)):
        is_self_attention = all(x.shape[-2] == node.output.shape[-2] for x in node.operands[:3])
        return dict.fromkeys(range(3), -2) if is_self_attention and mask.rank >= 1 else None
    return None


def _axis_before_reshape(node: Node, axis: int) -> int | None:
    """The operand's axis that is this one of the result, if the reshape leaves it whole."""
    old, new = node[0].shape, node.output.shape
    for each in range(-len(old), 0):
        starts_alike = dims.product(old[:each]) == dims.product(new[:axis])
        ends_alike = dims.product(old[each:]) == dims.product(new[axis:])
        if old[each] == new[axis] and (starts_alike or ends_alike):
            return each
    return None


def _layers_before(b: Rewriter, pooling: Node, tokens: Tensor) -> list[_Step]:
    """The steps that lead to `tokens`, in order. Nothing else reads their results."""
    length, places = tokens.shape[-2], b.survey(_places)
    readings: defaultdict[Tensor, _Readings] = defaultdict(set, {tokens: {(pooling, -2)}})
    waiting, steps = {tokens.node} if tokens.node else set(), []
    while waiting := {node for node in waiting if node in places}:
        node = max(waiting, key=places.__getitem__)  # Its readers come later, so all have been looked at.
        waiting.remove(node)
        axis = _token_axis(b, node.output, readings[node.output])
        if axis is None or node.output.shape[axis] != length:
            continue
        if (axes := _operand_axes(node, axis)) is None:
            continue
        steps.append(_Step(node, axis, axes))
        for index, x in enumerate(node.inputs):
            if x is not None:
                readings[x].add((node, axes.get(index)))
        waiting.update(maker for index in axes if (maker := node[index].node))
    return steps[::-1]


def _token_axis(b: Rewriter, x: Tensor, readings: _Readings) -> int | None:
    """The axis along which all readers of `x` take only the kept tokens."""
    readers, axes = {reader for reader, _ in readings}, {axis for _, axis in readings}
    return axes.pop() if len(axes) == 1 and readers.issuperset(b.users(x)) else None


def _places(graph: Graph) -> dict[Node, int]:
    return {node: place for place, node in enumerate(graph.nodes)}


def _has_masked_attention(graph: Graph) -> bool:
    return any(node.op == "Attention" and node.optional(3) for node in graph.nodes)


def _pooled_operands(node: Node) -> list[int]:
    """Which operands may be [..., tokens, features], of which the node reads only some tokens."""
    if node.op == "Gather":
        return [0] if axis_index(node.attributes["axis"], node[0].rank) == node[0].rank - 2 else []
    if node.op == "Slice":
        return [0] if node[0].rank - 2 in (known_ranges(node) or {}) else []
    if node.op == "MatMul":
        return [1] if node[0].shape[-2:-1] == (1,) else []
    choices = {1: node[0], 2: node[0]} if node.op == "Where" else {0: node[1], 1: node[0]}
    return [index for index, chooser in choices.items() if _is_by_token(chooser)]


def _is_by_token(x: Tensor) -> bool:
    """Whether it has one value for all of a token's features."""
    while step := x.made_by("Cast", "Expand", "Tile"):
        x = step[0]
    return x.rank >= 2 and x.shape[-1] == 1


def _pooled_tokens(b: Rewriter, node: Node, index: int) -> Tensor:
    """For each token of that operand, whether the node reads it."""
    length = node[index].shape[-2]
    if node.op == "Mul":
        return _anywhere(b, b.Not(b.Equal(node[1 - index], 0)), -2)
    if node.op == "MatMul":
        return _anywhere(b, b.Not(b.Equal(node[0], 0)), -1)
    if node.op == "Where":
        return _anywhere(b, node[0] if index == 1 else b.Not(node[0]), -2)
    places = b.arange(length)
    if node.op == "Gather":
        read = b.Gather(places, node[1])
    else:
        read = b.slice(places, 0, *(known_ranges(node) or {})[node[0].rank - 2])
    read = b.reshape(read, [-1])
    return b.ScatterElements(b.full([length], False, BOOL), read, b.full(read.shape, True, BOOL))


@rule("Gather", "MatMul", "Mul", "Slice", "Where")
def unpadded_tokens(b: Rewriter, node: Node) -> Tensor | None:
    """Runs an encoder only on the tokens that its mask leaves visible, or that its pooling reads."""
    # Only in the main graph, so that no layer moves into a loop.
    if node not in b.survey(_places) or not b.survey(_has_masked_attention):
        return None
    for index in _pooled_operands(node):
        tokens = node[index]
        if tokens.rank < 2 or dims.high(tokens.shape[-2]) < _LEAST_TOKENS or node.operands.count(tokens) > 1:
            continue
        steps = _layers_before(b, node, tokens)
        attentions = [step.node for step in steps if step.node.op == "Attention"]
        masks = [attention[3] for attention in attentions]
        if not masks or any(dims.low(size) < 1 for x in (tokens, *masks) for size in x.shape):
            continue
        is_kept = _read_or_visible(b, _pooled_tokens(b, node, index), attentions, tokens.shape[-2])
        inputs = list(node.inputs)
        inputs[index] = _spread(b, _on_kept_tokens(b, steps, chosen_indices(b, is_kept)), is_kept)
        return b.emit(node.op, inputs, node.attributes, [(node.output.dtype, node.output.shape)])[0]
    return None


def _read_or_visible(b: Rewriter, is_read: Tensor, attentions: list[Node], length: Dim) -> Tensor:
    is_kept = b.slice(is_read, 0, 0, length)  # A single token may have been broadcast over more weights.
    for is_visible in dict.fromkeys(visible_anywhere(b, attention) for attention in attentions):
        is_kept = b.Or(is_kept, is_visible)
    # This fails the run if a mask is longer than the text, as its attention would have.
    return b.split(b.Expand(is_kept, [length]), [length], 0)[0]


def _on_kept_tokens(b: Rewriter, steps: list[_Step], kept: Tensor) -> Tensor:
    """The last step's result."""
    length, shortened = steps[-1].node.output.shape[-2], dict[Tensor, Tensor]()

    def taken(x: Tensor, axis: int) -> Tensor:
        if x.rank < -axis or x.shape[axis] == 1:
            return x
        return b.Gather(stretched(b, x, axis, length), kept, axis=x.rank + axis)

    for step in steps:
        node, shape = step.node, list(step.node.output.shape)
        b.origin, shape[step.result_axis] = node.origin, kept.size
        axes = step.operand_axes
        operands = {i: shortened.get(node[i]) or taken(node[i], axis) for i, axis in axes.items()}
        if node.op == "Attention":
            operands[3] = taken(taken(node[3], -1), -2)
        if node.op in RESHAPES:
            result = b.reshape(operands[0], shape)
        else:
            inputs = [operands.get(index, x) for index, x in enumerate(node.inputs)]
            (result,) = b.emit(node.op, inputs, node.attributes, [(node.output.dtype, tuple(shape))])
        shortened[node.output] = result
    return shortened[steps[-1].node.output]


def _spread(b: Rewriter, x: Tensor, is_kept: Tensor) -> Tensor:
    """Each kept token at its own place again. Padding, which nothing reads, gets a neighbour's values."""
    kept_so_far = b.CumSum(b.cast(is_kept, I64), b.tensor(0))
    return b.Gather(x, b.Max(b.Sub(kept_so_far, 1), 0), axis=x.rank - 2)
