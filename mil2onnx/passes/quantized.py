"""Multiplies by 4-bit weights as they are stored, with ONNX Runtime's MatMulNBits."""

from collections.abc import Callable

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import F32, U8, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.mil.types import Array
from mil2onnx.passes.convolution import is_pointwise

_BLOCK_SIZES = (128, 64, 32, 16)
_MOST_ROWS = 32  # With more at once, expanded weights are as fast.
_FP32, _INT8 = 0, 4  # Its accuracy levels.


def _as_unsigned(load: Callable[[], Array], is_signed: bool, shape: tuple[int, ...]) -> Callable[[], Array]:
    """The op's values are offset by 8, which for two's complement means flipping each sign bit."""
    return lambda: (load() ^ np.uint8(0x88) if is_signed else load()).reshape(shape)


def _zero_points(offset: Tensor, is_signed: bool, repeats: int) -> Array | None:
    """Two to a byte, if they are 4-bit integers."""
    values = folding.evaluate(offset)
    if values is None:
        return None
    points = values.reshape(len(values), -1).astype(np.float32).repeat(repeats, 1) + 8 * is_signed
    if not np.isin(points, range(16)).all():
        return None
    nibbles = np.pad(points.astype(np.uint8), [(0, 0), (0, points.shape[1] % 2)])
    return np.asarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def _four_bit(weight: Tensor) -> tuple[Node, Node] | None:
    """The nodes that dequantise and unpack a 4-bit weight."""
    dequantize = weight.made_by("Dequantize")
    unpack = dequantize[0].made_by("Unpack") if dequantize else None
    return (dequantize, unpack) if dequantize and unpack and unpack.attributes["bits"] == 4 else None


@rule("Conv")
def one_token_as_linear(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a 4-bit 1x1 convolution of one token as a linear layer, which has a 4-bit kernel."""
    x, weight = node[0], node[1]
    if set(x.shape[2:]) != {1} or not is_pointwise(node) or not _four_bit(weight):
        return None
    product = b.Linear(b.reshape(x, x.shape[:2]), b.reshape(weight, weight.shape[:2]), node.optional(2))
    return b.reshape(product, node.output.shape)


@rule("Linear")
def four_bit_matmul(b: Rewriter, node: Node) -> Tensor | None:
    """Multiplies by 4-bit weights as they are stored, in fp32."""
    return _four_bit_product(b, node, int8_activations=False)


@rule("Linear")
def four_bit_matmul_in_int8(b: Rewriter, node: Node) -> Tensor | None:
    """Multiplies by 4-bit weights as they are stored, with the activations rounded to 8 bits."""
    return _four_bit_product(b, node, int8_activations=True)


def _four_bit_product(b: Rewriter, node: Node, int8_activations: bool) -> Tensor | None:
    x, reshape = node[0], node[1].made_by("Reshape")
    weight, packed = _four_bit(reshape[0] if reshape else node[1]) or (None, None)
    if not (weight and packed and packed[0].load and x.dtype == F32):
        return None
    sizes = dims.static([*weight[0].shape[:2], *weight[1].shape[:2]])
    is_few = int8_activations or dims.low(dims.product(x.shape[:-1])) <= _MOST_ROWS
    if not (sizes and is_few and weight.output.is_constant and weight[0].shape[:2] == node[1].shape):
        return None
    outputs, inputs, row_groups, groups = sizes
    block = next((size for size in _BLOCK_SIZES if inputs // groups % size == 0), None)
    if block is None or row_groups != outputs:
        return None
    is_signed, repeats, offset = (
        bool(packed.attributes["signed"]),
        inputs // groups // block,
        weight.optional(2),
    )
    zeros = None
    if offset or not is_signed:
        zeros = _zero_points(offset or b.full(weight[1].shape, 0, F32), is_signed, repeats)
        if zeros is None:
            return None
    shape = outputs, inputs // block, block // 2
    scales = b.Expand(b.reshape(weight[1], [outputs, groups, 1]), [outputs, groups, repeats])
    (product,) = b.emit(
        "com.microsoft.MatMulNBits",
        [
            x,
            b.stored(U8, shape, _as_unsigned(packed[0].load, is_signed, shape)),
            b.reshape(scales, [outputs, -1]),
            zeros,
        ],
        {
            "K": inputs,
            "N": outputs,
            "bits": 4,
            "block_size": block,
            "accuracy_level": _INT8 if int8_activations else _FP32,
        },
        [(F32, node.output.shape)],
    )
    return b.Add(product, node[2]) if node.optional(2) else product
