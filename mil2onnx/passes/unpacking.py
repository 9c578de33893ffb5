"""Expands `Unpack` and `Dequantize` into standard ops, which the runtime folds as it loads the model.

ONNX Runtime keeps every step in memory while it loads, so the steps are few and narrow.
"""

import math
from functools import reduce

import numpy as np

from mil2onnx.graph.nodes import F32, I32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.mil import bits


@rule("Unpack")
def unpack(b: Rewriter, node: Node) -> Tensor:
    """Expands bytes to sub-byte elements."""
    width, count = node.attributes["bits"], math.prod(node.attributes["shape"])
    period = math.lcm(width, 8)
    group_bytes, group_values = period // 8, period // width
    groups = -(-count // group_values)
    data = b.slice(b.reshape(node[0], [-1]), 0, 0, groups * group_bytes)
    data = b.Pad(data, [0, groups * group_bytes - data.size])
    if group_bytes == 1:
        values = _looked_up(b, data, width, node.attributes["signed"])
    else:
        assert not node.attributes["signed"], "MIL's only signed sub-byte type is int4"
        columns = b.split(b.reshape(data, [groups, group_bytes]), [1] * group_bytes, 1)
        values = b.Concat(*(_field(b, columns, start, width) for start in range(0, period, width)), axis=1)
    if count % group_values:
        values = b.slice(b.reshape(values, [-1]), 0, 0, count)
    return b.reshape(values, node.output.shape)


def _looked_up(b: Rewriter, data: Tensor, width: int, signed: bool) -> Tensor:
    """Unpacks bytes through a table that has, for each value of a byte, the elements that it holds."""
    table = bits.unpack(np.arange(256, dtype=np.uint8), width, 256 * 8 // width, signed).reshape(256, -1)
    return b.Gather(b.shared_constant(table), b.cast(data, I32))


def _field(b: Rewriter, columns: list[Tensor], start: int, width: int) -> Tensor:
    """The `width` bits from bit `start` on, of each row of bytes.

    OpenVINO shifts by multiplying or dividing, which saturates and rounds, so the bits that a shift would
    drop are cleared first. OpenCV shifts only by a scalar.
    """
    parts = []
    for index, column in enumerate(columns):
        mask = (((1 << width) - 1) << start >> 8 * index) & 0xFF
        if mask:
            part, shift = b.BitwiseAnd(column, mask), start - 8 * index
            parts.append(
                b.BitShift(part, abs(shift), direction="RIGHT" if shift > 0 else "LEFT") if shift else part
            )
    return reduce(b.BitwiseOr, parts)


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


RULES = (unpack, dequantize)
