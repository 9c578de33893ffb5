"""Convolutions that ONNX Runtime's WebGPU provider gets wrong, in forms that it gets right.

In its default layout, its kernels take the channels four at a time, and misplace them for some counts.
"""

import math

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule

_VECTOR = 4


def _filled(b: Rewriter, x: Tensor, axis: int) -> Tensor:
    missing = -x.shape[axis] % _VECTOR
    if x.is_constant:  # In this form it can be stored whole.
        return b.Concat(x, b.full([*x.shape[:axis], missing, *x.shape[axis + 1 :]], 0, x.dtype), axis=axis)
    pads: list[Dim] = [0] * (2 * x.rank)
    pads[x.rank + axis] = missing
    return b.Pad(x, pads)


def _is_read_in_threes(node: Node) -> bool:
    """Whether WebGPU would pick its kernel for 3 channels for a larger multiple of 3, and be wrong."""
    sizes = dims.static(node[1].shape[:2])
    if sizes is None or node.attributes["group"] != 1 or node[0].rank > 4:
        return False
    outputs, inputs = sizes
    return inputs > 3 and inputs % 3 == 0 and inputs % _VECTOR != 0 and outputs % _VECTOR == 0


@rule("Conv", concerns=_is_read_in_threes)
def input_channels_in_fours(b: Rewriter, node: Node) -> Tensor:
    """Pads 6, 9, 15 or 18 input channels and the like to a multiple of 4, as WebGPU misreads them."""
    x, weight = (_filled(b, each, 1) for each in node.operands[:2])
    return b.Conv(x, weight, node.optional(2), **node.attributes)


def _has_vectors_across_groups(node: Node) -> bool:
    sizes, groups = dims.static(node[1].shape[:2]), int(node.attributes["group"])
    if sizes is None or groups == 1 or node[0].rank > 4:
        return False
    if node.op == "ConvTranspose":
        inputs, outputs = sizes[0] // groups, sizes[1]
        return outputs == 1 and inputs > 1
    outputs = sizes[0] // groups
    return outputs > _VECTOR and outputs % math.gcd(sizes[0], _VECTOR) != 0


@rule("Conv", "ConvTranspose", concerns=_has_vectors_across_groups)
def group_channels_in_fours(b: Rewriter, node: Node) -> Tensor:
    """Pads each group's output channels to a multiple of 4, where WebGPU would mix two groups."""
    groups, (batch, channels, *space) = node.attributes["group"], node.output.shape

    def filled_groups(x: Tensor) -> Tensor:
        by_group = _filled(b, b.reshape(x, [groups, channels // groups, *x.shape[1:]]), 1)
        return b.reshape(by_group, [groups * by_group.shape[1], *x.shape[1:]])

    weight = filled_groups(node[1]) if node.op == "Conv" else _filled(b, node[1], 1)
    bias = filled_groups(node[2]) if node.optional(2) else None
    (wide,) = b.emit(node.op, [node[0], weight, bias], node.attributes)
    by_group = b.reshape(wide, [batch, groups, wide.shape[1] // groups, *space])
    return b.reshape(b.slice(by_group, 2, 0, channels // groups), node.output.shape)


@rule("Conv", "Pad")
def padded_beforehand(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps padding at the end apart from a convolution that WebGPU would take for a plain matrix product."""
    x, rank = node[0], node[0].rank
    if node.op == "Pad":
        pads, readers = dims.static(node[1].items or ()) or (), b.users(node.output)
    else:
        own = node.attributes.get("pads", ())
        pads, readers = (0, 0, *own[: rank - 2], 0, 0, *own[rank - 2 :]), [node]
    is_only_at_end = len(pads) == 2 * rank and any(pads[rank + 2 :]) and not any(pads[: rank + 2])
    if not (is_only_at_end and any(_may_pass_for_product(x, reader) for reader in readers)):
        return None
    axes = list(range(rank))  # The runtime merges no Pad that names its axes.
    if node.op == "Pad":
        return b.Pad(x, node[1], node.optional(2), node.optional(3) or axes, **node.attributes)
    attributes = {name: value for name, value in node.attributes.items() if name != "pads"}
    return b.Conv(b.Pad(x, list(pads), None, axes), *node.inputs[1:], **attributes)


def _may_pass_for_product(x: Tensor, reader: Node | None) -> bool:
    """Whether the reader is a convolution whose kernel is one pixel, or may be as large as `x`."""
    if reader is None or reader.op != "Conv":
        return False
    kernel = reader[1].shape[2:]
    gaps = [size - taps for size, taps in zip(x.shape[2:], kernel)]
    return all(taps == 1 for taps in kernel) or all(dims.low(gap) <= 0 <= dims.high(gap) for gap in gaps)


SWEEPS = ([padded_beforehand], [input_channels_in_fours, group_channels_in_fours])
