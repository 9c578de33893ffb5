"""The same work in another arrangement of axes."""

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
