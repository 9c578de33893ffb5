"""What suits ONNX Runtime's CPU kernels. docs/performance.md has the measurements."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule

_LEAST_ROWS, _LEAST_WIDTH, _BLOCK = 32, 128, 16


def linear_as_convolution(decodes: bool) -> Rule:
    """A model that `decodes` token by token is judged by its fewest rows, and others by their most."""

    @rule("Linear")
    def apply(b: Rewriter, node: Node) -> Tensor | None:
        x, weight, rows = node[0], node[1], dims.product(node[0].shape[:-1])
        if x.dtype != F32 or x.is_constant or not all(y.is_constant for y in node.operands[1:]):
            return None
        if (dims.low(rows) if decodes else dims.high(rows)) < _LEAST_ROWS or dims.low(rows) < 1:
            return None
        if min(map(dims.low, weight.shape)) < _LEAST_WIDTH or weight.shape[1] % _BLOCK != 0:
            return None
        # The runtime merges these transposes with its own changes of layout.
        image = b.transpose(b.reshape(x, [1, 1, rows, weight.shape[1]]), [0, 3, 1, 2])
        result = b.Conv(image, b.Unsqueeze(weight, [2, 3]), node.optional(2), kernel_shape=[1, 1])
        return b.reshape(b.transpose(result, [0, 2, 3, 1]), node.output.shape)

    return apply


@rule("Gelu", "Relu")
def activation_before_transpose(b: Rewriter, node: Node) -> Tensor | None:
    """Between two linear layers that have become convolutions, the transposes then cancel."""
    reshape = b.private(node[0], "Reshape")
    transpose = reshape[0].made_by("Transpose") if reshape else None
    if not (transpose and transpose[0].made_by("Conv")):
        return None
    (active,) = b.emit(node.op, [transpose[0]], node.attributes)
    return b.reshape(b.Transpose(active, **transpose.attributes), node.output.shape)


@rule("Add")
def unfused_residual(b: Rewriter, node: Node) -> Tensor | None:
    """The runtime would fuse an Add into SkipLayerNormalization, whose CPU kernel is slower than the pair."""
    is_normalized = any(user and user.op == "LayerNormalization" for user in b.users(node.output))
    if not is_normalized or node.output.rank != 3 or node.output.dtype != F32:
        return None
    return b.emit("Sum", node.inputs, {}, [(F32, node.output.shape)])[0]
