"""Splits a decoder's 4-bit products, so that the kernel reads short rows of weights.

For one token, the fp32 kernel reads four rows side by side. Short rows are as good as one stream of bytes,
and long ones have a page each. In between, an AMD EPYC's prefetcher loses track, which costs 10 to 20%.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.mil.types import Array
from mil2onnx.passes.block_matrix import IN_FP32, MATMUL_N_BITS

_SLOW_WIDTHS, _MOST_IN_A_PART = range(1024, 2560 + 1), 768


def _is_slow(node: Node) -> bool:
    is_in_fp32 = (node.attributes["bits"], node.attributes["accuracy_level"]) == (4, IN_FP32)
    takes_one_token = dims.low(dims.product(node[0].shape[:-1])) <= 1
    return is_in_fp32 and takes_one_token and node.attributes["K"] in _SLOW_WIDTHS


def _columns(b: Rewriter, x: Tensor, start: int, end: int) -> Tensor:
    """Part of a stored tensor's second axis. The parts are written in turn, so the whole is made once."""
    # The cache holds one layer's codes, scales and zero points.
    loaded: Callable[[Tensor], Array] = b.memo.setdefault(_columns, lru_cache(3)(lambda whole: whole.load()))
    shape = (x.shape[0], len(range(int(dims.high(x.shape[1])))[start:end]), *x.shape[2:])
    return b.stored(x.dtype, shape, lambda: np.ascontiguousarray(loaded(x)[:, start:end]))


@rule(MATMUL_N_BITS, concerns=_is_slow)
def short_weight_rows(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a decoder's 4-bit product of 1,024 to 2,560 inputs as the sum of a few shorter ones."""
    data, scales, zeros = node[1], node[2], node.optional(3)
    if len(b.users(data)) > 1:  # A table that is also looked up would be stored twice.
        return None
    width, block = node.attributes["K"], node.attributes["block_size"]
    blocks, count = width // block, -(-width // _MOST_IN_A_PART)
    # Two blocks share a byte of zero points, so each part starts at an even one.
    starts = [blocks * index // count // 2 * 2 for index in range(count)]
    bounds = list(zip(starts, [*starts[1:], blocks]))
    products = []
    parts = b.split(node[0], [(end - start) * block for start, end in bounds], -1)
    for x, (start, end) in zip(parts, bounds):
        weights = [_columns(b, each, start, end) for each in (data, scales)]
        own_zeros = zeros and _columns(b, zeros, start // 2, (end + 1) // 2)
        bias = node.optional(5) if start == 0 else None
        inputs, attributes = [x, *weights, own_zeros, None, bias], {**node.attributes, "K": x.shape[-1]}
        products += b.emit(node.op, inputs, attributes, [(F32, node.output.shape)])
    return b.Sum(*products)
