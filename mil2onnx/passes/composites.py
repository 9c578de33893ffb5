"""Expands composites into standard ops. They stay whole until here so that targets can treat them as one."""

import math

from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule


@rule("Linear")
def linear(b: Rewriter, node: Node) -> Tensor:
    """x @ weight.T + bias. The runtime transposes the weight once, as it loads the model."""
    x, weight, bias = node[0], node[1], node.optional(2)
    if x.rank == 2 and x.is_float:
        return b.emit("Gemm", [x, weight, bias], {"transB": 1}, [(x.dtype, node.output.shape)])[0]
    product = b.MatMul(x, b.transpose(weight, [1, 0]))
    return b.Add(product, bias) if bias else product


@rule("Attention")
def attention(b: Rewriter, node: Node) -> Tensor:
    """softmax(scale * query @ key.T + mask) @ value."""
    query, key, value, mask = node[0], node[1], node[2], node.optional(3)
    # Scaling the query is less work than scaling the scores, and keeps fp16 scores from overflowing.
    if node.attributes["scale"] != 1:
        query = b.Mul(query, node.attributes["scale"])
    scores = b.MatMul(query, b.move_axis(key, -1, -2))
    return b.MatMul(b.Softmax(b.Add(scores, mask) if mask else scores, axis=-1), value)


@rule("Gelu")
def gelu(b: Rewriter, node: Node) -> Tensor:
    """In the arrangements that ONNX Runtime fuses."""
    x = node[0]
    if node.attributes["approximate"] == "tanh":
        inner = b.Mul(b.Add(x, b.Mul(b.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
        return b.Mul(b.Mul(x, 0.5), b.Add(b.Tanh(inner), 1))
    return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, math.sqrt(2))), 1)), 0.5)


@rule("RMSNorm")
def rms_norm(b: Rewriter, node: Node) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * scale over the last axis, as ONNX Runtime fuses it."""
    x = b.cast(node[0], F32)
    root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2), [-1]), node.attributes["epsilon"]))
    return b.Mul(b.cast(b.Div(x, root), node.output.dtype), node[1])


def slice_positions(b: Rewriter, node: Node) -> dict[int, Tensor]:
    """The indices that a SliceUpdate writes to, for each axis that it names."""
    positions = {}
    for axis, (start, end, step) in slice_ranges(node).items():
        indices = b.slice(b.arange(node[0].shape[axis]), 0, start, end, step)
        # Backwards from before the first element, ONNX takes one where the update has none.
        positions[axis] = b.Expand(indices, [node[5].shape[axis]]) if step < 0 else indices
    return positions


def scattered(b: Rewriter, x: Tensor, positions: dict[int, Tensor], update: Tensor) -> Tensor:
    """Whole trailing axes are copied in one piece."""
    depth = max(positions) + 1
    indices = [positions.get(axis) or b.arange(x.shape[axis]) for axis in range(depth)]
    # The slice's own sizes, so that an update that does not fit it fails the run.
    shape = [*(each.size for each in indices), 1]
    columns = [
        b.Expand(b.Unsqueeze(each, [i for i in range(depth + 1) if i != axis]), shape)
        for axis, each in enumerate(indices)
    ]
    return b.ScatterND(x, b.Concat(*columns, axis=depth), update)


@rule("SliceUpdate")
def slice_update(b: Rewriter, node: Node) -> Tensor:
    """Inputs as Slice's, then the new values."""
    return scattered(b, node[0], slice_positions(b, node), node[5])


ARITHMETIC = (linear, attention, gelu, rms_norm, slice_update)
