"""Fused kernels for ONNX Runtime's CUDA provider, and stand-ins for those that it lacks."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, F64, I32, I64, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes import normalization
from mil2onnx.passes.attention import key_may_stretch
from mil2onnx.passes.kernels import holding
from mil2onnx.passes.layout import stretched
from mil2onnx.placement import cuda_facts
from mil2onnx.targets.target import Purpose, Sweep, Target


@rule("Attention")
def fused_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Runs attention as one MultiHeadAttention node."""
    query, key, value, mask = node[0], node[1], node[2], node.optional(3)
    if any(x.rank != 4 or x.shape[:2] != query.shape[:2] for x in (query, key, value)):
        return None
    batch, heads, _, width = query.shape
    if dims.static([heads, width, value.shape[3]]) is None or not node.attributes["scale"]:
        return None
    if node.output.rank != 4 or node.output.shape[:2] != (batch, heads):
        return None
    # The op broadcasts only the first two axes of the mask, and neither the query nor the key.
    query = stretched(b, query, -2, node.output.shape[2])
    key = stretched(b, key, -2, value.shape[2]) if key_may_stretch(node) else key
    operands, length = (query, key, value), query.shape[2]
    if mask:
        mask = b.Expand(mask, [1, 1, length, key.shape[2]])
    flat = [b.reshape(b.move_axis(x, 1, 2), [batch, x.shape[2], heads * x.shape[3]]) for x in operands]
    (mixed,) = b.emit(
        "com.microsoft.MultiHeadAttention",
        [*flat, None, None, mask],
        {"num_heads": heads, "scale": float(node.attributes["scale"])},
        [(query.dtype, (batch, length, heads * value.shape[3]))],
    )
    return b.move_axis(b.reshape(mixed, [batch, length, heads, value.shape[3]]), 2, 1)


@rule("LayerNormalization", "RMSNorm")
def fused_residual_norm(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a sum and its layer or RMS norm as one node, where nothing else needs the sum."""
    added = b.private(node[0], "Add")
    if added is None or node[0].rank != 3 or node.attributes.get("axis", -1) != -1:
        return None
    if not added[0].shape == added[1].shape == node[0].shape:
        return None
    if len(node.outputs) > 1 or any(weight.shape != node[0].shape[-1:] for weight in node.operands[1:]):
        return None
    op = "SkipLayerNormalization" if node.op == "LayerNormalization" else "SkipSimplifiedLayerNormalization"
    inputs, epsilon = [*added.inputs, *node.inputs[1:]], float(node.attributes["epsilon"])
    return b.emit(f"com.microsoft.{op}", inputs, {"epsilon": epsilon}, [(node[0].dtype, node[0].shape)])[0]


@rule("Gelu")
def fused_gelu(b: Rewriter, node: Node) -> Tensor:
    """Runs GELU as one node."""
    op = "FastGelu" if node.attributes["approximate"] == "tanh" else "Gelu"
    return b.emit(f"com.microsoft.{op}", node.inputs, {}, [(node[0].dtype, node[0].shape)])[0]


@rule("Cosh", "Sinh", "Tan")
def from_other_functions(b: Rewriter, node: Node) -> Tensor:
    """Computes tan, sinh and cosh, which have no CUDA kernel, from functions that have one."""
    x = b.cast(node[0], F32)
    if node.op == "Tan":
        return b.cast(b.Div(b.Sin(x), b.Cos(x)), node.output.dtype)
    cosh = b.Mul(b.Add(b.Exp(x), b.Exp(b.Neg(x))), 0.5)
    # The difference of the exponentials would cancel near 0.
    return b.cast(cosh if node.op == "Cosh" else b.Mul(b.Tanh(x), cosh), node.output.dtype)


@rule("ArgMax", "ArgMin", "Clip", "GatherND", "MatMul", "Pad", "ReduceSumSquare", "Relu", "Tile")
def type_with_a_kernel(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Computes in a wider type where CUDA has no kernel for an op's integers or booleans."""
    dtype, available = node[0].dtype, cuda_facts.KERNELS[node.op]
    if dtype.name in available or dtype.kind not in "biu" or dtype.itemsize == 8 or node.output.is_constant:
        return None
    wider = holding(dtype, [each for each in (I32, I64) if each.name in available])
    if wider == F32 and node.op in ("MatMul", "ReduceSumSquare"):
        wider = F64  # Products and sums of integers stay exact only there.
    return b.computed_in(node, wider)


TARGET = Target(
    precision="source",
    before_fp16=[Sweep(Purpose.SPEED, [normalization.adaptive_instance_norm])],
    fusions=[Sweep(Purpose.SPEED, [fused_attention, fused_residual_norm, fused_gelu])],
    forms=[Sweep(Purpose.SPEED, [from_other_functions, type_with_a_kernel])],
    objections=cuda_facts.objections,
)
