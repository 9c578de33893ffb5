"""Takes shape arithmetic out of the run."""

from collections.abc import Sequence

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule


@rule("Reshape")
def constant_reshape(b: Rewriter, node: Node) -> Tensor | None:
    """Makes a flexible Reshape's shape a constant, using 0 for sizes that stay and a single -1."""
    x, shape = node[0], node.output.shape
    if node[1].load or any(dims.low(size) < 1 for size in shape):
        return None
    copied = [
        0 if x.shape[i : i + 1] == (size,) and not isinstance(size, int) else size
        for i, size in enumerate(shape)
    ]
    target: Sequence[Dim] = [size if isinstance(size, int) else -1 for size in copied]
    if target.count(-1) > 1:
        return None
    return b.emit("Reshape", [x, target], {}, [(x.dtype, shape)])[0]


@rule("Transpose")
def transpose_as_reshape(b: Rewriter, node: Node) -> Tensor | None:
    """Reshapes where a transpose only moves axes of size 1, as it does around a single token's heads."""
    moved = [axis for axis in node.attributes["perm"] if node[0].shape[axis] != 1]
    is_fixed = dims.static(node[0].shape) is not None and not node.output.is_constant
    return b.reshape(node[0], node.output.shape) if is_fixed and moved == sorted(moved) else None
