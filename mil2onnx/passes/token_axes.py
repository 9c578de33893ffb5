"""Says where a node's operands have the tokens that its result has, if it computes each token by itself.

Axes are counted from the end. Attention scores have two axes of tokens: the queries', then the keys'.
"""

from typing import TypeAlias

from mil2onnx.graph import dims
from mil2onnx.graph.inference import BROADCASTING, REDUCTIONS, UNARY, axis_index, reduced_axes
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.cache_writes import known_ranges

Axes: TypeAlias = tuple[int, ...]
ALONG_LAST_AXIS = ("LayerNormalization", "Linear", "RMSNorm")


def aligned_axes(node: Node, axis: int) -> dict[int, int] | None:
    """By operand, the axis on which the result at one index reads that index alone. Others are read whole.

    None if the result at one index of `axis` reads several.
    """
    op, rank = node.op, node.output.rank
    if len(node.outputs) > 1 and op != "Split":
        return None
    if op in UNARY or op in BROADCASTING or op in ("Clip", "Expand"):
        operands = enumerate(node.inputs[:1] if op == "Expand" else node.inputs)
        return {index: axis for index, x in operands if _has_axis(x, axis)}
    if op in ALONG_LAST_AXIS:
        is_last_alone = op != "LayerNormalization" or node.attributes["axis"] in (-1, rank - 1)
        has_plain_weights = all(x.rank <= 1 for x in node.operands[2 if op == "Linear" else 1 :])
        return {0: axis} if axis != -1 and is_last_alone and has_plain_weights else None
    if op == "Transpose":
        return {0: node.attributes["perm"][axis] - rank}
    if op in RESHAPES:
        return _before_reshape(node, axis)
    if op in ("Concat", "LogSoftmax", "Softmax", "Split"):
        count = len(node.inputs) if op == "Concat" else 1
        is_other = axis_index(node.attributes["axis"], rank) != rank + axis
        return dict.fromkeys(range(count), axis) if is_other else None
    if op == "Slice":
        ranges = known_ranges(node)
        return {0: axis} if ranges is not None and rank + axis not in ranges else None
    if op in REDUCTIONS or op in ("ArgMax", "ArgMin"):
        reduced = reduced_axes(node)
        left = [each for each in range(node[0].rank) if rank == node[0].rank or each not in reduced]
        return None if left[axis] in reduced else {0: left[axis] - node[0].rank}
    if op == "Gather":
        after = node[0].rank - 1 - axis_index(node.attributes["axis"], node[0].rank)
        if -axis <= after:
            return {0: axis}
        return {1: axis + after} if -axis <= after + node[1].rank else {0: axis + node[1].rank - 1}
    if op == "GatherElements":
        if axis_index(node.attributes["axis"], rank) == rank + axis:
            return {1: axis}
        return {0: axis, 1: axis} if node[0].shape[axis] == node[1].shape[axis] else None
    if op == "MatMul" and min(x.rank for x in node.operands) >= 2:
        return {-2: {0: -2}, -1: {1: -1}}.get(axis)
    if op == "Attention" and axis == -2:
        return {index: -2 for index in (0, 3) if _has_axis(node.optional(index), -2)}
    return None


def _has_axis(x: Tensor | None, axis: int) -> bool:
    return x is not None and x.rank >= -axis and x.shape[axis] != 1


def _before_reshape(node: Node, axis: int) -> dict[int, int] | None:
    old, new = node[0].shape, node.output.shape
    for each in range(-len(old), 0):
        starts_alike = dims.product(old[:each]) == dims.product(new[:axis])
        ends_alike = dims.product(old[each:]) == dims.product(new[axis:])
        if old[each] == new[axis] and (starts_alike or ends_alike):
            return {0: each}
    return None


def weighing(node: Node) -> Node | None:
    """The attention or the softmax whose mask says which keys this node's result takes."""
    if node.op == "Attention":
        return node
    softmax = node[0].node if node.op == "MatMul" and node[1].rank >= 2 else node
    if softmax is None or softmax.op != "Softmax":
        return None
    return softmax if softmax.attributes["axis"] in (-1, node[0].rank - 1) else None


def key_axes(node: Node) -> dict[int, int]:
    """By operand, the axis of the keys, for a node that has a `weighing`."""
    if node.op == "Attention":
        return {1: -2, 2: -2} | ({3: -1} if _has_axis(node.optional(3), -1) else {})
    return {0: -1, 1: -2} if node.op == "MatMul" else {0: -1}


def operand_axes(node: Node, axes: Axes, with_keys: bool) -> dict[int, Axes] | None:
    """Each operand's aligned axes for all of `axes`. `with_keys` adds those of the keys that it weighs."""
    own = [axis for axis in axes if not (with_keys and node.op == "Softmax" and axis == -1)]
    mappings = [aligned_axes(node, axis) for axis in own] + ([key_axes(node)] if with_keys else [])
    found: dict[int, Axes] = {}
    for mapping in mappings:
        if mapping is None:
            return None
        for index, axis in mapping.items():
            found[index] = (*found.get(index, ()), axis)
    return found
