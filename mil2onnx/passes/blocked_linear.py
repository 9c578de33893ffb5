"""Linear layers as 1x1 convolutions, which reach ONNX Runtime's blocked kernels on x86.

The changes of layout that this needs take about a tenth of a model's time. The kernels save as much or more.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I64, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.mil.types import Array

_LEAST_ROWS, _LEAST_WIDTH, _BLOCK = 32, 128, 16
_LEAST_BAND, _MOST_BANDS = 512, 16
_MOST_LISTED_ROWS = 16384


def _band_counts(rows: Array) -> Array:
    """For each number of rows, the most bands of equal length that it can be cut into."""
    counts = np.arange(1, _MOST_BANDS + 1)[:, None]
    fits = (rows % counts == 0) & (rows >= counts * _LEAST_BAND)
    return np.asarray(np.where(fits, counts, 1).max(0), I64)


@cache
def _band_table() -> Array:
    """A table of `_band_counts` by the number of rows. The last entry stands for any more."""
    return np.append(_band_counts(np.arange(_MOST_LISTED_ROWS + 1)), 1)


def _in_bands(b: Rewriter, x: Tensor, width: Dim) -> Tensor:
    """The rows of `x` as images of [bands, 1, rows in a band, width].

    The kernel reads an image again for each few channels of its result, so a long one would leave the cache.
    """
    rows = dims.product(x.shape[:-1])
    if dims.high(rows) < 2 * _LEAST_BAND:
        return b.reshape(x, [1, 1, rows, width])
    if isinstance(rows, int):
        bands = _band_counts(np.array([rows])).item()
        return b.reshape(x, [bands, 1, rows // bands, width])
    # A table, as the nodes that would work the count out slow a short call by a tenth.
    table = _band_table()
    count = b.Gather(b.shared_constant(table), b.Min(b.ints([rows]), len(table) - 1))
    (bands,) = b.items(count)
    target = b.Concat(count, [1, -1, width], axis=0)
    return b.emit("Reshape", [x, target], {}, [(x.dtype, (bands, 1, rows // bands, width))])[0]


def _as_convolution(b: Rewriter, node: Node, expected_rows: Callable[[Dim], float]) -> Tensor | None:
    x, weight, rows = node[0], node[1], dims.product(node[0].shape[:-1])
    if x.dtype != F32 or x.is_constant or not all(y.is_constant for y in node.operands[1:]):
        return None
    if expected_rows(rows) < _LEAST_ROWS or dims.low(rows) < 1:
        return None
    if min(map(dims.low, weight.shape)) < _LEAST_WIDTH or weight.shape[1] % _BLOCK != 0:
        return None
    # The runtime merges these transposes with its own changes of layout.
    image = b.transpose(_in_bands(b, x, weight.shape[1]), [0, 3, 1, 2])
    result = b.Conv(image, b.Unsqueeze(weight, [2, 3]), node.optional(2), kernel_shape=[1, 1])
    return b.reshape(b.transpose(result, [0, 2, 3, 1]), node.output.shape)


def convolution_rule(expected_rows: Callable[[Dim], float]) -> Rule:
    @rule("Linear")
    def linear_as_convolution(b: Rewriter, node: Node) -> Tensor | None:
        """Runs a linear layer of many rows as a 1x1 convolution, which has a blocked kernel on x86."""
        return _as_convolution(b, node, expected_rows)

    return linear_as_convolution


@rule("Gelu", "Relu")
def activation_before_transpose(b: Rewriter, node: Node) -> Tensor | None:
    """Moves an activation, so that the transposes between two layers run as convolutions cancel."""
    reshape = b.private(node[0], "Reshape")
    transpose = reshape[0].made_by("Transpose") if reshape else None
    if not (transpose and transpose[0].made_by("Conv")):
        return None
    (active,) = b.emit(node.op, [transpose[0]], node.attributes)
    return b.reshape(b.Transpose(active, **transpose.attributes), node.output.shape)
