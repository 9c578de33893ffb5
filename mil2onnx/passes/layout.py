"""The same work in another arrangement of axes."""

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter


def as_two_dimensional(b: Rewriter, node: Node) -> Tensor:
    """A 1-D convolution or pool, as one over images that are one pixel high."""
    attributes = dict(node.attributes)
    for name in attributes.keys() & {"dilations", "kernel_shape", "strides"}:
        attributes[name] = (1, *attributes[name])
    if "pads" in attributes:
        attributes["pads"] = (0, attributes["pads"][0], 0, attributes["pads"][1])
    inputs = [b.Unsqueeze(x, [2]) if x.rank == 3 else x for x in node.operands]
    return b.Squeeze(b.emit(node.op, inputs, attributes)[0], [2])


def stretched(b: Rewriter, x: Tensor, axis: int, size: Dim) -> Tensor:
    """`x` broadcast to `size` on an axis counted from the end, for an op that would not broadcast it.

    A flexible size can be 1 in any run. Once stretched it is known to fit, so later layers copy nothing.
    """
    if not dims.may_stretch(x.shape[axis], size):
        return x
    return b.Expand(x, [size] + [1] * (-axis - 1))


def joined_heads(b: Rewriter, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return b.reshape(b.move_axis(x, 1, 2), [batch, length, heads * width])


def parted_heads(b: Rewriter, x: Tensor, heads: Dim) -> Tensor:
    batch, length, width = x.shape
    return b.move_axis(b.reshape(x, [batch, length, heads, width // heads]), 2, 1)


def before_head_swap(x: Tensor) -> Tensor | None:
    """What `x` is, with its axes of heads and of positions the other way round."""
    swap = x.made_by("Transpose")
    return swap[0] if swap and tuple(swap.attributes["perm"]) == (0, 2, 1, 3) else None
