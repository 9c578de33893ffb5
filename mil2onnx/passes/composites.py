"""Expands composites into standard ops. They stay whole until here so that targets can treat them as one."""

import math

import numpy as np

from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import F32, I8, Node, Tensor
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


@rule("Unpack")
def unpack(b: Rewriter, node: Node) -> Tensor:
    """Bytes to sub-byte elements. The runtime keeps every step while it loads, so they are few and narrow."""
    width, count = node.attributes["bits"], math.prod(node.attributes["shape"])
    period = math.lcm(width, 8)
    group_bytes, group_values = period // 8, period // width
    groups = -(-count // group_values)
    data = b.slice(b.reshape(node[0], [-1]), 0, 0, groups * group_bytes)
    data = b.reshape(b.Pad(data, [0, groups * group_bytes - data.size]), [groups, group_bytes])
    first, shift = np.divmod(np.arange(group_values) * width, 8)
    if group_bytes == 1:
        values = b.BitShift(data, shift, direction="RIGHT")
    else:
        # An element that starts late in one byte ends in the next. For the others, the mask drops that part.
        spills = shift + width > 8
        low = b.BitShift(b.Gather(data, first, axis=1), shift, direction="RIGHT")
        high = b.BitShift(
            b.Gather(data, first + spills, axis=1), np.where(spills, 8 - shift, 7), direction="LEFT"
        )
        values = b.BitwiseOr(low, high)
    values = b.BitwiseAnd(values, (1 << width) - 1)
    if node.attributes["signed"]:
        # Flipping the sign bit gives the value plus half the range.
        half = 1 << width - 1
        values = b.Sub(b.cast(b.BitwiseXor(values, half), I8), half)
    return b.reshape(
        b.slice(b.reshape(values, [-1]), 0, 0, count) if count % group_values else values, node.output.shape
    )


@rule("Dequantize")
def dequantize(b: Rewriter, node: Node) -> Tensor:
    """scale * (data - offset), with one scale and offset for each block. All have the same rank."""
    data, scale, offset = node[0], node[1], node.optional(2)
    blocks, spread = [], []
    for size, count in zip(data.shape, scale.shape):
        is_blocked = count not in (1, size)
        blocks += [count, size // count] if is_blocked else [size]
        spread += [count, 1] if is_blocked else [count]
    # In fp32, as the CPU provider, which does the folding for all providers, has no fp16 arithmetic.
    values = b.cast(b.reshape(data, blocks), F32)
    if offset:
        values = b.Sub(values, b.cast(b.reshape(offset, spread), F32))
    values = b.Mul(values, b.reshape(b.cast(scale, F32), spread))
    return b.cast(b.reshape(values, data.shape), node.output.dtype)


ARITHMETIC = (linear, attention, gelu, rms_norm, slice_update)
WEIGHTS = (unpack, dequantize)
