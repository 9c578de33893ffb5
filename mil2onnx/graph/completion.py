"""Writes out what ONNX lets a node leave unsaid, where the op's schema has no default to fall back on.

Inference, folding and the rules then meet each op in one form.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.inference import axis_index, items
from mil2onnx.graph.nodes import F32, I64, Node, Tensor
from mil2onnx.graph.schemas import element_type

if TYPE_CHECKING:
    from mil2onnx.graph.graph_builder import GraphBuilder

# Edits the node, or returns its result if it needs no node of its own.
_Step: TypeAlias = "Callable[[GraphBuilder, Node], Tensor | None]"


def complete(b: GraphBuilder, node: Node) -> Tensor | None:
    """Completes a new node in place. Returns its result instead, if the op has a plainer spelling."""
    step = _STEPS.get(node.op)
    return step(b, node) if step else None


def _set_input(node: Node, index: int, tensor: Tensor) -> None:
    node.inputs += [None] * (index + 1 - len(node.inputs))
    node.inputs[index] = tensor


def _cast(_: GraphBuilder, node: Node) -> None:
    if isinstance(node.attributes["to"], int):
        node.attributes["to"] = element_type(node.attributes["to"])


def _constant(b: GraphBuilder, node: Node) -> Tensor:
    if len(node.attributes) != 1 or "sparse_value" in node.attributes:
        raise Mil2OnnxError("Constant takes one dense value")
    ((name, value),) = node.attributes.items()
    types: dict[str, Any] = {"value_float": F32, "value_floats": F32, "value_int": I64, "value_ints": I64}
    return b.constant(value, types.get(name))


def _constant_of_shape(_: GraphBuilder, node: Node) -> None:
    node.attributes["value"] = np.reshape(node.attributes.get("value", np.float32(0)), [1])


def _pad(b: GraphBuilder, node: Node) -> None:
    """Casts the axes to int64: the schema allows int32, but ONNX's checker fails on it."""
    if axes := node.optional(3):
        node.inputs[3] = b.cast(axes, I64)


def _resize(_: GraphBuilder, node: Node) -> None:
    """Drops empty inputs, which are an older way to leave an input out."""
    for index, x in enumerate(node.inputs[1:], 1):
        if x and x.shape == (0,):
            node.inputs[index] = None


def _slice(b: GraphBuilder, node: Node) -> None:
    if node.optional(4) and not node.optional(3):
        _set_input(node, 3, b.constant(range(len(items(node[1]))), node[1].dtype))


def _split(b: GraphBuilder, node: Node) -> None:
    if node.optional(1):
        return
    count = node.attributes.pop("num_outputs", 0)
    if count < 1:
        raise Mil2OnnxError("Split needs its sizes, or num_outputs")
    whole = node[0].shape[axis_index(node.attributes["axis"], node[0].rank)]
    part = dims.ceil_div(whole, count)
    _set_input(node, 1, b.ints([part] * (count - 1) + [whole - part * (count - 1)]))


def _squeeze(b: GraphBuilder, node: Node) -> Tensor | None:
    if node.optional(1):
        return None
    x = node[0]
    if any(size != 1 and dims.low(size) <= 1 <= dims.high(size) for size in x.shape):
        raise Mil2OnnxError(f"Squeeze needs its axes, as a flexible size of {x} may or may not be 1")
    return b.reshape(x, [size for size in x.shape if size != 1])


def _transpose(_: GraphBuilder, node: Node) -> None:
    node.attributes.setdefault("perm", tuple(reversed(range(node[0].rank))))


def _windows(_: GraphBuilder, node: Node) -> None:
    """Drops an `auto_pad` that does not pad."""
    if node.attributes["auto_pad"] in ("NOTSET", "VALID"):
        node.attributes.pop("auto_pad", None)


_STEPS: dict[str, _Step] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"), _windows),
    "Cast": _cast,
    "CastLike": lambda b, node: b.cast(node[0], node[1].dtype),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Pad": _pad,
    "Resize": _resize,
    "Size": lambda b, node: b.tensor(node[0].size, I64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
}
