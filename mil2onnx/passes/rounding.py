"""Rounds float weights to 8 bits, for `quantize`. Each is computed only as it is written."""

from collections.abc import Callable

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import F32, I8, U8, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter
from mil2onnx.mil.types import Array
from mil2onnx.passes.block_matrix import IntegerMatrix

_LEAST_WIDTH = 32  # A narrower matrix has too little to save.
_BLOCK_SIZES = (32, 16)
# Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which saturate if weights use all 8 bits.
LARGEST_IN_INTEGER_PRODUCT = 63


def roundable_shape(weight: Tensor) -> tuple[int, ...] | None:
    shape = dims.static(weight.shape)
    if not (shape and len(shape) == 2 and min(shape) >= _LEAST_WIDTH and weight.dtype == F32):
        return None
    return shape if weight.load or folding.steps_to(weight) else None


def _rounded(weight: Tensor, block: int, largest: int) -> tuple[Callable[[], Array], Callable[[], Array]]:
    """Two lazy functions: one for the int8 values, and one for the scale of each block of a row."""
    known_scales: list[Array] = []

    def blocks() -> Array:
        values = folding.value_of(weight)
        return values.reshape(len(values), -1, block)

    def scales_of(values: Array) -> Array:
        return np.asarray(np.maximum(values.max(-1), -values.min(-1)) / np.float32(largest))

    def integers() -> Array:
        values = blocks()
        known_scales[:] = [scales_of(values)]
        with np.errstate(invalid="ignore"):
            steps = values / np.where(known_scales[0] > 0, known_scales[0], np.float32(1))[..., None]
            np.clip(np.rint(steps, out=steps), -largest, largest, out=steps)
            return np.asarray(steps.astype(I8).reshape(len(values), -1))

    return integers, lambda: known_scales.pop() if known_scales else scales_of(blocks())


def in_blocks(weight: Tensor) -> IntegerMatrix | None:
    """A weight in 8 bits, with a scale for each short block, which keeps a language model accurate."""
    if (shape := roundable_shape(weight)) is None:
        return None
    outputs, inputs = shape
    if (block := next((size for size in _BLOCK_SIZES if inputs % size == 0), None)) is None:
        return None
    integers, scales = _rounded(weight, block, 127)
    return IntegerMatrix(
        shape=(outputs, inputs),
        bits=8,
        block=block,
        codes=lambda: integers().view(U8) + np.uint8(128),
        scales=scales,
        zeros=None,
    )


def integer_product(b: Rewriter, linear: Node) -> Tensor | None:
    """A linear layer in integers, with a scale for each output channel and one for the activations."""
    x, weight, bias = linear[0], linear[1], linear.optional(2)
    if (shape := roundable_shape(weight)) is None or x.rank < 2:
        return None
    outputs, inputs = shape
    integers, scales = _rounded(weight, inputs, LARGEST_IN_INTEGER_PRODUCT)
    own_bias = bias if bias and bias.shape == (outputs,) else None
    data = b.stored(I8, (inputs, outputs), lambda: integers().T)
    (product,) = b.emit(
        "com.microsoft.DynamicQuantizeMatMul",
        [x, data, b.stored(F32, (outputs,), lambda: scales().ravel()), None, own_bias],
        {},
        [(F32, linear.output.shape)],
    )
    return b.Add(product, bias) if bias and not own_bias else product
