"""Computes with 4-bit and 8-bit weights as they are stored, so that they are never expanded."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.passes.block_matrix import BlockMatrix, dequantization, stored_integers
from mil2onnx.passes.convolution import is_pointwise

_MOST_ROWS = 32  # With more at once, dense weights are faster than the 4-bit kernel in fp32.


def _held(b: Rewriter, weight: Tensor, width: int, rounds_activations: bool) -> BlockMatrix | None:
    """A weight of `width` bits. Every use in a sweep gets the same tensors, so a tied table is held once."""
    made: dict[Tensor, BlockMatrix] = b.survey(_no_matrices)
    matrix = stored_integers(weight)
    if matrix is None or matrix.bits != width:
        return None
    if weight not in made:
        # The 8-bit kernel has no fp32 form: it expands the whole weight on every call.
        made[weight] = BlockMatrix(b, matrix, is_in_halves=width == 8 and not rounds_activations)
    return made[weight]


def _no_matrices(_: object) -> dict[Tensor, BlockMatrix]:
    return {}


def _product(b: Rewriter, node: Node, width: int, rounds_activations: bool) -> Tensor | None:
    matrix = _held(b, node[1], width, rounds_activations) if node[0].dtype == F32 else None
    return matrix.product(node, rounds_activations) if matrix else None


def _rows(node: Node) -> dims.Dim:
    return dims.product(node[0].shape[:-1])


@rule("Conv")
def one_token_as_linear(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a quantised 1x1 convolution of one token as a linear layer, which has kernels for it."""
    x, weight = node[0], node[1]
    if set(x.shape[2:]) != {1} or not is_pointwise(node):
        return None
    matrix = b.reshape(weight, weight.shape[:2])
    if not dequantization(matrix):
        return None
    return b.reshape(b.Linear(b.reshape(x, x.shape[:2]), matrix, node.optional(2)), node.output.shape)


def rules(*, decodes: bool, rounds_activations: bool) -> list[Rule]:
    """For one sweep. A model that `decodes` runs mostly on one row, whatever its largest input."""

    @rule("Linear")
    def four_bit_matmul_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by 4-bit weights as they are stored, with the activations rounded to 8 bits."""
        return _product(b, node, 4, rounds_activations=True)

    @rule("Linear")
    def eight_bit_matmul_in_int8(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by 8-bit weights as they are stored, with the activations rounded to 8 bits."""
        return _product(b, node, 8, rounds_activations=True)

    @rule("Linear")
    def four_bit_matmul(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies by 4-bit weights as they are stored, in fp32."""
        rows = _rows(node)
        pays = decodes or not isinstance(rows, int) or rows <= _MOST_ROWS
        return _product(b, node, 4, rounds_activations=False) if pays else None

    @rule("Linear")
    def eight_bit_matmul(b: Rewriter, node: Node) -> Tensor | None:
        """Multiplies one row at a time by 8-bit weights without expanding them, in fp32."""
        pays = _rows(node) == 1 or (decodes and dims.low(_rows(node)) <= 1)
        return _product(b, node, 8, rounds_activations=False) if pays else None

    @rule("Gather")
    def quantized_embedding(b: Rewriter, node: Node) -> Tensor | None:
        """Looks rows up in a 4-bit or 8-bit table as it is stored, and expands only those."""
        if node.attributes.get("axis", 0) != 0 or node.output.is_constant:
            return None
        matrix = _held(b, node[0], 4, rounds_activations) or _held(b, node[0], 8, rounds_activations)
        return matrix.rows(node) if matrix else None

    if rounds_activations:
        return [four_bit_matmul_in_int8, eight_bit_matmul_in_int8, four_bit_matmul, quantized_embedding]
    return [four_bit_matmul, eight_bit_matmul, quantized_embedding]
