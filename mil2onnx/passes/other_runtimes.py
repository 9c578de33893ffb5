"""Forms in place of those that another runtime, or WebGPU in a browser, gets wrong with no error."""

import math

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.inference import items
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.matching import with_scalar


@rule("GatherND")
def coordinates_from_the_start(b: Rewriter, node: Node) -> Tensor | None:
    """Counts negative coordinates from the start, as OpenCV takes them for 0. Bad ones still fail."""
    x, coordinates, result = node[0], node[1], node.output
    known = folding.evaluate(coordinates)
    if known is not None and (known >= 0).all():
        return None
    slice_rank = result.rank - (coordinates.rank - 1)
    sizes = x.shape[node.attributes.get("batch_dims", 0) : x.rank - slice_rank]
    wrapped = b.Add(coordinates, list(sizes))
    is_from_end = b.And(b.Less(coordinates, 0), b.GreaterOrEqual(wrapped, 0))
    inputs = [x, b.Where(is_from_end, wrapped, coordinates)]
    return b.emit("GatherND", inputs, node.attributes, [(result.dtype, result.shape)])[0]


def _starts_back_inside(node: Node) -> bool:
    steps = items(node[4]) if node.optional(4) else ()
    return any(dims.low(step) < 0 and start != -1 for start, step in zip(items(node[1]), steps))


@rule("Slice", concerns=_starts_back_inside)
def backward_slice(b: Rewriter, node: Node) -> Tensor:
    """Reverses an axis and slices it forwards, as WebGPU starts any backward slice at the last element."""
    x, starts, ends, axes, steps = node.operands
    goes_back = b.Less(steps, 0)
    whole = [
        b.Where(goes_back, b.ints([back]), b.ints([forth])) for back, forth in ((-1, 0), (-END, END), (-1, 1))
    ]
    (turned,) = b.emit("Slice", [x, *whole[:2], axes, whole[2]], {}, [(x.dtype, x.shape)])
    starts, ends = (b.Where(goes_back, b.Sub(-1, bounds), bounds) for bounds in (starts, ends))
    return b.emit("Slice", [turned, starts, ends, axes, b.Abs(steps)], {}, [(x.dtype, node.output.shape)])[0]


@rule("Log")
def logarithm_of_zero(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps log(0 + epsilon) finite for MIL's default epsilon, which is so small that a GPU drops it."""
    x, epsilon = with_scalar(node[0], "Add") or (node[0], 0.0)
    if x.dtype != F32 or not 0 < epsilon < np.finfo(F32).tiny:
        return None
    return b.Where(b.Equal(x, 0), math.log(epsilon), b.Log(node[0]))
