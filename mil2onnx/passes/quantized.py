"""Computes with 4-bit and 8-bit weights, so that they are never expanded."""

from dataclasses import dataclass

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.passes import rounding
from mil2onnx.passes.block_matrix import BlockMatrix, dequantization, stored_integers
from mil2onnx.passes.convolution import as_linear, is_one_token, is_pointwise

_MOST_ROWS = 32  # With more at once, dense weights are faster than the 4-bit kernel in fp32.
_LEAST_CHANNELS = 256  # Below this, the transposes around a product cost more than integers save.
# A smaller table is likely to hold positions or angles, which deserve their precision.
_LEAST_WORDS, _LEAST_EMBEDDING_WIDTH = 4096, 256


@dataclass(frozen=True, kw_only=True)
class Mode:
    has_state: bool
    has_batch: bool
    rounds_activations: bool
    rounds_weights: bool


MODES = [
    Mode(has_state=has_state, has_batch=has_batch, rounds_activations=activations, rounds_weights=weights)
    for has_state, has_batch in ((False, False), (True, False), (False, True))
    for activations, weights in ((False, False), (True, False), (True, True))
]


def _kernel_matrix(
    b: Rewriter, weight: Tensor, width: int | None, rounds_activations: bool
) -> BlockMatrix | None:
    """The kernel's tensors for a weight stored in `width` bits or, with None, one rounded to 8.

    Every use in a sweep gets the same tensors, so a tied table is held once.
    """
    matrices: dict[Tensor, BlockMatrix] = b.memo.setdefault(BlockMatrix, {})
    matrix = stored_integers(weight) if width else rounding.in_blocks(weight)
    if matrix is None or width not in (None, matrix.bits):
        return None
    if weight not in matrices:
        # The 8-bit kernel has no fp32 form: it expands the whole weight on every call.
        matrices[weight] = BlockMatrix(b, matrix, is_in_halves=matrix.bits == 8 and not rounds_activations)
    return matrices[weight]


def _product(b: Rewriter, node: Node, width: int | None, rounds_activations: bool) -> Tensor | None:
    matrix = _kernel_matrix(b, node[1], width, rounds_activations) if _runs_in_fp32(node) else None
    return matrix.product(node, rounds_activations) if matrix else None


def _runs_in_fp32(node: Node) -> bool:
    return node.output.dtype == F32 and not node.output.is_constant


def _rows(node: Node) -> dims.Dim:
    return dims.product(node[0].shape[:-1])


def _is_lookup(node: Node) -> bool:
    return _runs_in_fp32(node) and node[0].rank == 2 and node.attributes.get("axis", 0) in (0, -2)


def _is_embedding(b: Rewriter, table: Tensor) -> bool:
    if (shape := rounding.roundable_shape(table)) is None:
        return False
    is_tied = any(user and user.op == "Linear" for user in b.users(table))
    is_large = shape[0] >= _LEAST_WORDS and shape[1] >= _LEAST_EMBEDDING_WIDTH
    return (is_tied or is_large) and bool(np.isfinite(folding.value_of(table)).all())  # A mask is not finite.


def convolution_rules(mode: Mode) -> list[Rule]:
    """Rules that turn convolutions into linear layers, for a sweep before that of `kernel_rules`."""

    @rule("Conv")
    def quantized_convolution_as_linear(b: Rewriter, node: Node) -> Tensor | None:
        """Runs a decoder's quantised 1x1 convolution as a linear layer, which has kernels for it."""
        if not (is_pointwise(node) and (mode.has_state or is_one_token(node))):
            return None
        return as_linear(b, node) if dequantization(b.reshape(node[1], node[1].shape[:2])) else None

    @rule("Conv")
    def convolution_as_linear_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """Runs a 1x1 convolution over tokens as a linear layer, so that `quantize` reaches it."""
        if not (is_pointwise(node) and _runs_in_fp32(node)):
            return None
        shape = rounding.roundable_shape(b.reshape(node[1], node[1].shape[:2]))
        is_sequence = sum(size != 1 for size in node[0].shape[2:]) == 1
        pays = shape and (is_one_token(node) or (is_sequence and min(shape) >= _LEAST_CHANNELS))
        return as_linear(b, node) if pays else None

    if mode.rounds_weights:
        return [quantized_convolution_as_linear, convolution_as_linear_in_int8]
    return [quantized_convolution_as_linear]


def kernel_rules(mode: Mode) -> list[Rule]:
    """The rules that use quantised kernels, for one sweep, in order of preference."""

    def decodes(node: Node) -> bool:
        """Whether a layer mostly runs on one token, as it does with state whatever its largest input."""
        return _rows(node) == 1 or (mode.has_state and dims.low(_rows(node)) <= 1)

    @rule("Linear")
    def four_bit_matmul_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by 4-bit weights as they are stored, with the activations rounded to 8 bits."""
        return _product(b, node, 4, rounds_activations=True)

    @rule("Linear")
    def eight_bit_matmul_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by a decoder's 8-bit weights as they are stored, with 8-bit activations."""
        return _product(b, node, 8, rounds_activations=True) if mode.has_state or decodes(node) else None

    @rule("Linear")
    def four_bit_matmul(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by 4-bit weights as they are stored, in fp32."""
        rows = _rows(node)
        pays = mode.has_state or not isinstance(rows, int) or rows <= _MOST_ROWS
        return _product(b, node, 4, rounds_activations=False) if pays else None

    @rule("Linear")
    def eight_bit_matmul(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by a decoder's 8-bit weights without expanding them, in fp32."""
        return _product(b, node, 8, rounds_activations=False) if decodes(node) else None

    @rule("Gather")
    def quantized_embedding(b: Rewriter, node: Node) -> Tensor | None:
        """Looks rows up in a 4-bit or 8-bit table as it is stored, and expands only those."""
        if not _is_lookup(node):
            return None
        matrix = _kernel_matrix(b, node[0], 4, mode.rounds_activations)
        matrix = matrix or _kernel_matrix(b, node[0], 8, mode.rounds_activations)
        return matrix.rows(node) if matrix else None

    @rule("Linear")
    def decoder_weights_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """For `quantize`, rounds the weights and activations of a decoder or a batch in short blocks."""
        suits = mode.has_state or mode.has_batch or decodes(node)
        return _product(b, node, None, rounds_activations=True) if suits else None

    @rule("Linear")
    def encoder_weights_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """For `quantize`, rounds weights by channel and multiplies many rows in integers."""
        if mode.has_batch:  # All rows share one scale, so a sample would change how the others are rounded.
            return None
        return rounding.integer_product(b, node) if _runs_in_fp32(node) else None

    @rule("Gather")
    def embedding_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """For `quantize`, rounds a table of embeddings to 8 bits, in short blocks."""
        if not (_is_lookup(node) and _is_embedding(b, node[0])):
            return None
        matrix = _kernel_matrix(b, node[0], None, rounds_activations=True)
        return matrix.rows(node) if matrix else None

    if not mode.rounds_activations:
        return [four_bit_matmul, eight_bit_matmul, quantized_embedding]
    rules = [four_bit_matmul_in_int8, eight_bit_matmul_in_int8, four_bit_matmul, quantized_embedding]
    if mode.rounds_weights:
        rules += [decoder_weights_in_int8, encoder_weights_in_int8, embedding_in_int8]
    return rules
