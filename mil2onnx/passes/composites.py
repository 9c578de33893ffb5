"""Expands composites into standard ops. They stay whole until here so that targets can treat them as one."""

from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.opsets.onnx_scripts import formula


@rule("Linear")
def linear(b: Rewriter, node: Node) -> Tensor:
    """x @ weight.T + bias. The runtime transposes the weight once, as it loads the model."""
    x, weight, bias = node[0], node[1], node.optional(2)
    if x.rank == 2 and x.is_float:
        return b.emit("Gemm", [x, weight, bias], {"transB": 1}, [(x.dtype, node.output.shape)])[0]
    product = b.MatMul(x, b.transpose(weight, [1, 0]))
    return b.Add(product, bias) if bias else product


def _formula(b: Rewriter, name: str, *inputs: Tensor, **attributes: float) -> Tensor:
    (result,) = formula(name).inline(b, inputs, attributes)
    return result


@rule("Attention")
def attention(b: Rewriter, node: Node) -> Tensor:
    query, key, value, mask = node[0], b.move_axis(node[1], -1, -2), node[2], node.optional(3)
    if mask is None:
        return _formula(b, "attention", query, key, value, scale=node.attributes["scale"])
    return _formula(b, "masked_attention", query, key, value, mask, scale=node.attributes["scale"])


@rule("Gelu")
def gelu(b: Rewriter, node: Node) -> Tensor:
    return _formula(b, "tanh_gelu" if node.attributes["approximate"] == "tanh" else "gelu", node[0])


@rule("RMSNorm")
def rms_norm(b: Rewriter, node: Node) -> Tensor:
    return _formula(b, "rms_norm", node[0], node[1], epsilon=node.attributes["epsilon"])


def slice_positions(b: Rewriter, node: Node) -> dict[int, Tensor]:
    """The indices that a SliceUpdate writes to, for each axis that it names."""
    positions = {}
    for axis, (start, end, step) in slice_ranges(node).items():
        indices = b.slice(b.arange(node[0].shape[axis]), 0, start, end, step)
        # Backwards from before the first element, ONNX takes one where the update has none.
        positions[axis] = b.Expand(indices, [node[5].shape[axis]]) if step < 0 else indices
    return positions


def scattered(b: Rewriter, x: Tensor, positions: dict[int, Tensor], update: Tensor) -> Tensor:
    """`x` with `update` written at these positions. Whole trailing axes are copied in one piece."""
    depth = max(positions) + 1
    indices = [positions.get(axis) or b.arange(x.shape[axis]) for axis in range(depth)]
    # The slice's own sizes, so that an update that does not fit it fails the run.
    shape = [*(each.size for each in indices), 1]
    columns = [
        b.Expand(b.Unsqueeze(each, [i for i in range(depth + 1) if i != axis]), shape)
        for axis, each in enumerate(indices)
    ]
    return b.ScatterND(x, b.Concat(*columns, axis=depth), update)


@rule("SliceUpdate")
def slice_update(b: Rewriter, node: Node) -> Tensor:
    """Writes a SliceUpdate as ScatterND. Its inputs are Slice's, and then the new values."""
    return scattered(b, node[0], slice_positions(b, node), node[5])


ARITHMETIC = (linear, attention, gelu, rms_norm, slice_update)
