"""Exact simplifications, tried on each node as it is added."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.inference import BROADCASTING, UNARY, items
from mil2onnx.graph.nodes import BOOL, Node, Tensor

if TYPE_CHECKING:
    from mil2onnx.graph.graph_builder import GraphBuilder

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


def simplify(b: GraphBuilder, node: Node) -> Tensor | None:
    rule = _RULES.get(node.op)
    simpler = rule(b, node) if rule else None
    if simpler is None and (node.op in UNARY or node.op in BROADCASTING):
        return _broadcast_late(b, node)
    return simpler


def _if_same_shape(_: GraphBuilder, node: Node) -> Tensor | None:
    return node[0] if node[0].shape == node.output.shape else None


def _cast(b: GraphBuilder, node: Node) -> Tensor | None:
    x, dtype = node[0], node.output.dtype
    if x.dtype == dtype:
        return x
    if inner := x.made_by("Cast"):
        source = inner[0].dtype
        stays_in_kind = source == BOOL or (source.kind == "f") == x.is_float
        if stays_in_kind and np.can_cast(source, x.dtype):
            return b.cast(inner[0], dtype)
    return None


def _reshape(b: GraphBuilder, node: Node) -> Tensor | None:
    x, shape = node[0], node.output.shape
    if x.shape == shape:
        return x
    inner = x.made_by(*RESHAPES)
    if inner and inner[0].shape == shape:
        return inner[0]
    # A 0 or a -1 in the target would mean something else if the inner reshape were skipped.
    if inner and node.op == "Reshape" and items(node[1]) == shape:
        return b.emit("Reshape", [inner[0], node[1]], node.attributes, [(x.dtype, shape)])[0]
    return None


def _transpose(b: GraphBuilder, node: Node) -> Tensor | None:
    x, perm = node[0], node.attributes["perm"]
    if list(perm) == sorted(perm):
        return x
    if inner := x.made_by("Transpose"):
        return b.transpose(inner[0], [inner.attributes["perm"][axis] for axis in perm])
    return None


def _slice(b: GraphBuilder, node: Node) -> Tensor | None:
    is_forward = node.optional(4) is None or all(step == 1 for step in items(node[4]))
    return _if_same_shape(b, node) if is_forward else None


def _pad(_: GraphBuilder, node: Node) -> Tensor | None:
    return node[0] if all(amount == 0 for amount in items(node[1])) else None


def _concat(b: GraphBuilder, node: Node) -> Tensor | None:
    axis = node.attributes["axis"]
    parts = [part for part in node.operands if part.shape[axis] != 0] or node.operands[:1]
    if len(parts) == 1:
        return parts[0]
    return b.Concat(*parts, axis=axis) if len(parts) < len(node.inputs) else None


def _tile(b: GraphBuilder, node: Node) -> Tensor | None:
    """Writes a Tile of axes of size 1 as a broadcast, which later ops may not need at all."""
    repeats = items(node[1])
    if all((size == 1 and dims.low(count) >= 0) or count == 1 for size, count in zip(node[0].shape, repeats)):
        return b.Expand(node[0], node[1])
    return None


def _broadcast_late(b: GraphBuilder, node: Node) -> Tensor | None:
    """Compute on a tensor before it is broadcast, if that is less work."""
    for index, operand in enumerate(node.operands):
        if expand := operand.made_by("Expand"):
            inputs = [expand[0] if i == index else x for i, x in enumerate(node.operands)]
            needless = dims.broadcast(*(x.shape for x in inputs)) == node.output.shape
            others_are_small = all(
                x.size == 1 or x.shape == expand[0].shape or x.made_by("Expand") for x in inputs
            )
            if needless or others_are_small:
                result = b.emit(node.op, inputs, node.attributes)[0]
                return result if needless else b.Expand(result, expand[1])
    return None


def _expand(b: GraphBuilder, node: Node) -> Tensor | None:
    if node[0].shape == node.output.shape:
        return node[0]
    inner = node[0].made_by("Expand")
    if inner and dims.broadcast(inner[0].shape, items(node[1])) == node.output.shape:
        return b.Expand(inner[0], node[1])
    return None


_RULES: dict[str, Callable[[GraphBuilder, Node], Tensor | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Cast": _cast,
    "Concat": _concat,
    "Expand": _expand,
    "Identity": _if_same_shape,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _if_same_shape,
    "Tile": _tile,
    "Transpose": _transpose,
}
