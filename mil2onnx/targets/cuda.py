"""Fused kernels for ONNX Runtime's CUDA provider, and stand-ins for those that it lacks."""

import math

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import F32, F64, I32, I64, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes import convolution, normalization
from mil2onnx.passes.attention import key_may_stretch
from mil2onnx.passes.kernels import holding
from mil2onnx.passes.layout import joined_heads, parted_heads, stretched
from mil2onnx.passes.multi_head import has_plain_heads, multi_head_attention
from mil2onnx.placement import cuda_facts
from mil2onnx.targets.sweeps import FOR_ANY_LENGTH
from mil2onnx.targets.target import Purpose, Sweep, Target

_KEY_ALIGNMENT = 8
_LONGEST_COPY, _PIECE = 256, 32  # The most elements that one thread may copy, and how many it gets instead.


@rule("Attention")
def fused_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Runs attention as one MultiHeadAttention node."""
    query, key, value, mask = node[0], node[1], node[2], node.optional(3)
    if not has_plain_heads(node) or node.output.shape[:2] != query.shape[:2]:
        return None
    # The op broadcasts only the first two axes of the mask, and neither the query nor the key.
    query = stretched(b, query, -2, node.output.shape[2])
    key = stretched(b, key, -2, value.shape[2]) if key_may_stretch(node) else key
    length = query.shape[2]
    if mask:
        mask = b.Expand(mask, [1, 1, length, key.shape[2]])
        extra = _keys_to_add(length, key.shape[2])
        key, value = (b.Pad(x, [0] * 6 + [extra, 0]) for x in (key, value))
        mask = b.Pad(mask, [0] * 7 + [extra], -math.inf)
    heads, joined = query.shape[1], [joined_heads(b, x) for x in (query, key, value)]
    mixed = multi_head_attention(b, joined, mask, heads=heads, scale=node.attributes["scale"])
    return parted_heads(b, mixed, heads)


def _keys_to_add(queries: Dim, keys: Dim) -> Dim:
    """How many keys to pad with: the kernel that aligned queries select needs the mask's keys aligned."""
    is_never_picked = isinstance(queries, int) and queries % 4 != 0
    return 0 if is_never_picked or queries == keys else -keys % _KEY_ALIGNMENT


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
def fused_gelu(b: Rewriter, node: Node) -> Tensor | None:
    """Runs GELU as one node."""
    if node[0].rank == 0:  # FastGelu takes no scalar.
        return None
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


@rule("ScatterND")
def scatter_in_pieces(b: Rewriter, node: Node) -> Tensor | None:
    """Splits a scatter's long slices, such as a cache's layers, as CUDA copies each with a single thread."""
    x, indices, update = node.operands
    depth = indices.shape[-1]
    if not isinstance(depth, int) or node.output.is_constant:
        return None
    width, places = dims.product(x.shape[depth:]), indices.shape[:-1]
    if dims.high(width) <= _LONGEST_COPY or update.shape[len(places) :] != x.shape[depth:]:
        return None
    piece = math.gcd(_PIECE, math.prod(size for size in x.shape[depth:] if isinstance(size, int)))
    count = width // piece
    wide_indices = b.Concat(
        b.Expand(b.Unsqueeze(indices, [-2]), [*places, count, depth]),
        b.Expand(b.Unsqueeze(b.arange(count), [1]), [*places, count, 1]),
        axis=-1,
    )
    # The update keeps its own sizes, so that one that does not fit still fails the run.
    pieces = b.reshape(update, [*update.shape[: len(places)], count, piece])
    result = b.ScatterND(
        b.reshape(x, [*x.shape[:depth], count, piece]), wide_indices, pieces, **node.attributes
    )
    return b.reshape(result, x.shape)


@rule("Slice")
def range_in_place_of_its_slice(b: Rewriter, node: Node) -> Tensor | None:
    """Makes only the wanted part of a range, as CUDA is reported to ignore a run-time bound in its slice."""
    x = node[0]
    if node.output.is_constant or not _counts_from_zero(x) or (node.optional(4) and node[4].scalar() != 1):
        return None
    ((start, _, _),) = slice_ranges(node).values()
    first = x.shape[0] - dims.slice_length(x.shape[0], start, END, 1)
    return b.Range(b.tensor(first, I64), b.tensor(first + node.output.shape[0], I64), 1)


def _counts_from_zero(x: Tensor) -> bool:
    if x.dtype != I64 or x.rank != 1:
        return False
    if made := x.made_by("Range"):
        return (made[0].scalar(), made[2].scalar()) == (0, 1)
    return x.load is not None and np.array_equal(x.load(), np.arange(x.load().size))


@rule("ConvTranspose")
def symmetrically_padded(b: Rewriter, node: Node) -> Tensor | None:
    """Crops a transposed convolution afterwards, as CUDA's takes only the same padding at both ends."""
    return None if cuda_facts.is_symmetric(node.attributes) else convolution.cropped_afterwards(b, node)


TARGET = Target(
    precision="source",
    before_fp16=[*FOR_ANY_LENGTH, Sweep(Purpose.SPEED, [normalization.adaptive_instance_norm])],
    fusions=[Sweep(Purpose.SPEED, [fused_attention, fused_residual_norm, fused_gelu])],
    forms=[
        Sweep(Purpose.SAFETY, [range_in_place_of_its_slice]),
        Sweep(Purpose.SPEED, [scatter_in_pieces, symmetrically_padded]),
        Sweep(Purpose.SPEED, [from_other_functions, type_with_a_kernel]),
    ],
    kernels_compute_in_fp32=True,
    objections=cuda_facts.objections,
)
