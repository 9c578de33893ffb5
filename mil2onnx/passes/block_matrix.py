"""A weight matrix in the layout of ONNX Runtime's MatMulNBits, and how a quantised source gets there."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import F32, I8, I32, U8, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter
from mil2onnx.mil import bits
from mil2onnx.mil.types import Array

MATMUL_N_BITS = "com.microsoft.MatMulNBits"
BLOCK_SIZES = (128, 64, 32, 16)
IN_FP32, IN_INT8 = 0, 4  # The kernel's accuracy levels.


@dataclass(frozen=True, kw_only=True)
class IntegerMatrix:
    """scales * (codes - zeros), with a scale and a zero for each block of a row. Codes are unsigned."""

    shape: tuple[int, int]
    bits: int
    block: int
    codes: Callable[[], Array]
    scales: Callable[[], Array]
    zeros: Array | None  # None where each is the middle of the range.

    @property
    def blocks(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1] // self.block

    def stated_zeros(self) -> Array:
        return np.full(self.blocks, 1 << (self.bits - 1), U8) if self.zeros is None else self.zeros


def dequantization(weight: Tensor) -> tuple[Node, bool] | None:
    """The node that makes a matrix from integers, and whether the matrix is its transpose."""
    transpose = weight.made_by("Transpose")
    matrix = transpose[0] if transpose else weight
    reshape = matrix.made_by("Reshape", "Squeeze")
    node = (reshape[0] if reshape else matrix).made_by("Dequantize")
    if not (node and weight.rank == 2 and weight.dtype == F32 and node[0].dtype in (I8, U8)):
        return None
    is_same_matrix = node.output.shape[:2] == matrix.shape
    return (node, transpose is not None) if is_same_matrix and folding.steps_to(weight) else None


def stored_integers(weight: Tensor) -> IntegerMatrix | None:
    """A quantised weight with exactly its values, if the kernel's layout can hold them."""
    if (concat := weight.made_by("Concat")) and weight.rank == 2 and concat.attributes["axis"] == 0:
        return _stacked([stored_integers(part) for part in concat.operands])
    if (found := dequantization(weight)) is None:
        return None
    node, is_transposed = found
    data, scale, offset = node[0], node[1], node.optional(2)
    outputs, inputs = dims.static(weight.shape) or ()
    groups = int(dims.high(scale.shape[0 if is_transposed else 1]))
    block = next((size for size in BLOCK_SIZES if inputs // groups % size == 0), None)
    if block is None or outputs * inputs == 0:
        return None
    unpack = data.made_by("Unpack")
    width = 4 if unpack and unpack.attributes["bits"] <= 4 else 8
    middle = 1 << (width - 1)
    shift = middle if data.dtype == I8 else 0

    def as_matrix(tensor: Tensor) -> Array:
        values = folding.value_of(tensor)
        values = values.reshape(values.shape[:2])
        return values.T if is_transposed else values

    def for_each_block(values: Array) -> Array:
        return values.repeat(outputs // len(values), 0).repeat(inputs // groups // block, 1)

    zeros = (as_matrix(offset).astype(F32) if offset else np.zeros((1, groups), F32)) + shift
    if not np.isin(zeros, range(1 << width)).all():
        return None
    return IntegerMatrix(
        shape=(outputs, inputs),
        bits=width,
        block=block,
        codes=lambda: as_matrix(data).view(U8) + np.uint8(shift),
        scales=lambda: for_each_block(as_matrix(scale)),
        zeros=None if (zeros == middle).all() else for_each_block(zeros.astype(U8)),
    )


def _stacked(matrices: list[IntegerMatrix | None]) -> IntegerMatrix | None:
    """One matrix with the rows of all, or None unless they have the same bits and block size."""
    parts = [matrix for matrix in matrices if matrix]
    if len(parts) < len(matrices) or len({(part.bits, part.block) for part in parts}) > 1:
        return None
    first, has_zeros = parts[0], any(part.zeros is not None for part in parts)
    return replace(
        first,
        shape=(sum(part.shape[0] for part in parts), first.shape[1]),
        codes=lambda: np.vstack([part.codes() for part in parts]),
        scales=lambda: np.vstack([part.scales() for part in parts]),
        zeros=np.vstack([part.stated_zeros() for part in parts]) if has_zeros else None,
    )


def in_halves(matrix: IntegerMatrix) -> IntegerMatrix:
    """An 8-bit matrix as the sum of two 4-bit ones, side by side: its high bits and its low bits."""

    def halves(values: Array) -> Array:
        return np.hstack([values >> 4, values & 15])

    def scales() -> Array:
        low = matrix.scales()
        return np.hstack([16 * low, low])

    return IntegerMatrix(
        shape=(matrix.shape[0], 2 * matrix.shape[1]),
        bits=4,
        block=matrix.block,
        codes=lambda: halves(matrix.codes()),
        scales=scales,
        zeros=halves(matrix.stated_zeros()),
    )


def _packed(values: Array, width: int) -> Array:
    """Each row as bytes, with the first of two 4-bit values in the low bits."""
    if width == 8:
        return values
    even = np.pad(values, [(0, 0), (0, 1)]) if values.shape[1] % 2 else values
    return np.asarray(even[:, ::2] | even[:, 1::2] << 4)


class BlockMatrix:
    """The tensors that a file holds for a matrix. They serve both products and look-ups of rows."""

    def __init__(self, b: Rewriter, matrix: IntegerMatrix, is_in_halves: bool = False) -> None:
        self._b, self._is_in_halves = b, is_in_halves
        self._matrix = held = in_halves(matrix) if is_in_halves else matrix
        shape = *held.blocks, held.block * held.bits // 8
        self._data = b.stored(U8, shape, lambda: _packed(held.codes(), held.bits).reshape(shape))
        self._scales = b.stored(F32, held.blocks, held.scales)
        self._zeros = None if held.zeros is None else b.constant(_packed(held.zeros, held.bits))

    def product(self, linear: Node, rounds_activations: bool) -> Tensor:
        b, x, bias = self._b, linear[0], linear.optional(2)
        outputs, inputs = self._matrix.shape
        own_bias = bias if bias and bias.is_constant and bias.shape == (outputs,) else None
        if self._is_in_halves:
            x = b.Concat(x, x, axis=-1)
        (product,) = b.emit(
            MATMUL_N_BITS,
            [x, self._data, self._scales, self._zeros, None, own_bias],
            {
                "K": inputs,
                "N": outputs,
                "bits": self._matrix.bits,
                "block_size": self._matrix.block,
                "accuracy_level": IN_INT8 if rounds_activations else IN_FP32,
            },
            [(F32, linear.output.shape)],
        )
        return b.Add(product, bias) if bias and not own_bias else product

    def rows(self, gather: Node) -> Tensor:
        """Looks rows up in standard ops, since GatherBlockQuantized gives zeros for an index out of range."""
        b, matrix = self._b, self._matrix
        indices, blocks = b.reshape(gather[1], [gather[1].size]), matrix.blocks[1]
        count = indices.size
        codes = b.reshape(self._numbers(self._data, indices), [count, blocks, matrix.block])
        zeros = b.tensor(1 << (matrix.bits - 1), F32)
        if self._zeros:
            padded = b.reshape(
                self._numbers(self._zeros, indices), [count, self._zeros.shape[1] * 8 // matrix.bits, 1]
            )
            zeros = b.slice(padded, 1, 0, blocks)
        values = b.Mul(b.Sub(codes, zeros), b.Unsqueeze(b.Gather(self._scales, indices), [2]))
        if self._is_in_halves:
            values = b.Add(*b.split(values, [blocks // 2] * 2, 1))
        return b.reshape(values, gather.output.shape)

    def _numbers(self, packed: Tensor, indices: Tensor) -> Tensor:
        b, rows = self._b, self._b.Gather(packed, indices)
        if self._matrix.bits == 8:
            return b.cast(rows, F32)
        pairs = bits.unpack(np.arange(256, dtype=U8), 4, 512).reshape(256, 2).astype(F32)
        return b.Gather(b.shared_constant(pairs), b.cast(rows, I32))
