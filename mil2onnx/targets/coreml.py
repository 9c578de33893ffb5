"""The forms that ONNX Runtime's CoreML provider claims. Each node that it leaves splits the graph."""

import numpy as np

from mil2onnx import limits
from mil2onnx.graph import dims
from mil2onnx.graph.inference import reduced_axes
from mil2onnx.graph.nodes import I32, I64, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.passes import attention
from mil2onnx.passes.convolution import cropped_afterwards
from mil2onnx.passes.index_checks import may_be_negative
from mil2onnx.passes.layout import as_two_dimensional
from mil2onnx.passes.matching import either_way
from mil2onnx.placement import coreml_facts
from mil2onnx.targets import coreml_fences, coreml_flexible, coreml_half
from mil2onnx.targets.target import Purpose, Sweep, Target

_MOST_INT = 2**31 - 1


def _absolute(b: Rewriter, x: Tensor) -> Tensor:
    larger = b.Max(x, b.Mul(x, -1))
    # The larger of 0 and -0 may be either. Runtimes drop an addition of 0, but keep a subtraction from it.
    return b.Sub(0, b.Mul(larger, -1)) if x.is_float else larger


@rule("Abs", "Floor", "Min", "Neg", "Reciprocal", "Softsign")
def arithmetic(b: Rewriter, node: Node) -> Tensor | None:
    """Writes ops that Core ML's provider lacks, or that it shifts by 1e-4 as Reciprocal, with others."""
    x = node[0]
    if node.output.is_constant or x.dtype.kind not in "if":
        return None
    match node.op:
        case "Neg":
            return b.Mul(x, -1)
        case "Abs":
            return _absolute(b, x)
        case "Floor":
            return b.Mul(b.Ceil(b.Mul(x, -1)), -1)
        case "Min":  # The lowest integer has no negative.
            return b.Mul(b.Max(*(b.Mul(y, -1) for y in node.operands)), -1) if x.is_float else None
        case "Softsign":
            return b.Div(x, b.Add(_absolute(b, x), 1))
    return b.Div(1, x)


@rule("Pow")
def power_of_two(b: Rewriter, node: Node) -> Tensor | None:
    """Writes 2 ** y as exp(y ln 2), as Core ML is reported to compute it as y squared."""
    base, power = node.operands
    if not (base.is_float and _is_two(base)) or power.is_constant:
        return None
    return b.Exp(b.Mul(b.cast(power, base.dtype), b.Log(base)))


def _is_two(x: Tensor) -> bool:
    return x.load is not None and bool((x.load() == 2).all())


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare")
def norm_as_sum(b: Rewriter, node: Node) -> Tensor:
    """Writes a reduction to a norm as a plain sum, which Core ML's provider takes."""
    x = node[0]
    terms = _absolute(b, x) if node.op == "ReduceL1" else b.Mul(x, x)
    total = b.ReduceSum(terms, reduced_axes(node), **node.attributes)
    return b.Sqrt(total) if node.op == "ReduceL2" else total


@rule("LogSoftmax")
def log_softmax_as_sum(b: Rewriter, node: Node) -> Tensor:
    """Writes LogSoftmax out, so that only one logarithm for each row is left to the CPU."""
    axes = [node.attributes["axis"]]
    shifted = b.Sub(node[0], b.ReduceMax(node[0], axes))
    return b.Sub(shifted, b.Log(b.ReduceSum(b.Exp(shifted), axes)))


@rule("Expand")
def expand_as_tile(b: Rewriter, node: Node) -> Tensor | None:
    """Writes Expand, which Core ML's provider lacks, as Tile."""
    x, shape = node[0], node.output.shape
    added = list(range(len(shape) - x.rank))
    pairs = list(zip((1,) * len(added) + x.shape, shape))
    if not shape or 0 in shape or node.output.is_constant:
        return None
    if not all(old == new or (old == 1 and isinstance(new, int)) for old, new in pairs):
        return None
    repeats = b.ints([1 if old == new else new for old, new in pairs])
    return b.unsimplified("Tile", [b.Unsqueeze(x, added) if added else x, repeats], node.output)


@rule("AveragePool", "BatchNormalization", "MaxPool")
def four_dimensional(b: Rewriter, node: Node) -> Tensor | None:
    """Gives pools and batch norms the rank of 4 that Core ML's provider needs."""
    x = node[0]
    if len(node.outputs) > 1:
        return None
    if node.op != "BatchNormalization" or x.rank == 4:
        return as_two_dimensional(b, node) if x.rank == 3 else None
    images = b.reshape(x, [*x.shape[:2], 1, dims.product(x.shape[2:])])
    return b.reshape(b.BatchNormalization(images, *node.inputs[1:], **node.attributes), x.shape)


@rule("ConvTranspose")
def evenly_padded(b: Rewriter, node: Node) -> Tensor | None:
    """Crops a transposed convolution afterwards, as Core ML's provider crops all edges alike."""
    if node.attributes.keys() & {"auto_pad", "output_shape"}:
        return None
    is_even = len(set(node.attributes.get("pads", ()))) == 1 and not any(
        node.attributes.get("output_padding", ())
    )
    return None if is_even else cropped_afterwards(b, node)


@rule("Gemm", "MatMul")
def matrices(b: Rewriter, node: Node) -> Tensor | None:
    """Avoids Gemm, and MatMul with a lone vector. Core ML's provider takes few forms of either well."""
    x, y, bias = node[0], node[1], node.optional(2)
    if node.op == "MatMul":
        return b.Squeeze(b.MatMul(b.Unsqueeze(x, [0]), y), [-2]) if x.rank == 1 < y.rank else None
    if node.attributes["transA"] or node.attributes["alpha"] != 1 or node.attributes["beta"] != 1:
        return None
    product = b.MatMul(x, b.transpose(y, [1, 0]) if node.attributes["transB"] else y)
    return b.Add(product, bias) if bias else product


@rule("Add", "MatMul")
def no_fused_gemm(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps MatMul from being fused into a Gemm, whose weights Core ML's provider would write out as text.

    That takes many times the memory: https://github.com/microsoft/onnxruntime/issues/32212
    A product of two matrices is fused with nearly any sum, and one of higher rank only with a vector.
    """
    if not node.output.is_float or node.output.is_constant:
        return None
    if node.op == "MatMul":
        x, y = node.operands
        return b.Squeeze(b.MatMul(b.Unsqueeze(x, [0]), y), [0]) if x.rank == y.rank == 2 else None
    for x, bias in either_way(node):
        if (
            x.rank > 2 and bias.shape == x.shape[-1:]
        ):  # Nodes between `x` and a product may be optimised away.
            return b.Add(x, b.Unsqueeze(bias, list(range(x.rank - 1))))
    return None


@rule("Gather")
def indices_from_start(b: Rewriter, node: Node) -> Tensor | None:
    """Counts negative indices from the start, as Core ML leaves a gather at one undefined."""
    x, size = node[0], node[0].shape[node.attributes["axis"]]
    if node.output.is_constant or not may_be_negative(node[1]):
        return None
    indices = b.cast(node[1], I64)
    # One that lies before the start goes past the end, so that it stays out of range.
    counted = b.Where(b.Less(indices, -size), size, b.Add(indices, size))
    return b.Gather(x, b.Where(b.Less(indices, 0), counted, indices), **node.attributes)


@rule("Concat")
def bounds_in_32_bits(b: Rewriter, node: Node) -> Tensor | None:
    """Clamps a slice's endless bounds to 32 bits, in which Core ML's provider holds all integers."""
    if node.output.dtype != I64 or not all(user and user.op == "Slice" for user in b.users(node.output)):
        return None
    parts = [np.clip(x.load(), -_MOST_INT, _MOST_INT) if x.load else x for x in node.operands]
    return b.Concat(*parts, **node.attributes)


# The provider's integer Div may round down where ONNX's rounds to zero, so int32 keeps it on the CPU.
@rule(*sorted(coreml_facts.INTEGER_OPS - {"Cast", "Div", "Gemm", "Resize", "Shape"}))
def int32_as_int64(b: Rewriter, node: Node) -> Replacement:
    """Computes in int64, which Core ML's provider takes and narrows itself, in place of int32."""
    if node[0].dtype != I32 or node.output.is_constant or node.op in ("ArgMax", "Clip", "GatherND", "Tile"):
        return None
    if node.op == "Pow" and _is_two(node[0]):  # See power_of_two.
        return None
    return [b.narrowed(y, I32) for y in b.retyped(node, I64)]


TARGET = Target(
    precision="source",
    before_fp16=[
        Sweep(Purpose.SPEED, [coreml_flexible.never_empty_past, coreml_flexible.read_as_gather]),
        Sweep(Purpose.SPEED, [coreml_flexible.write_as_gather]),
    ],
    fusions=[Sweep(Purpose.SPEED, [attention.grouped_queries], when=lambda context: context.has_state)],
    forms=[
        Sweep(Purpose.SAFETY, [power_of_two, indices_from_start, bounds_in_32_bits]),
        Sweep(
            Purpose.SPEED,
            [arithmetic, norm_as_sum, log_softmax_as_sum, four_dimensional, evenly_padded, matrices],
        ),
        Sweep(Purpose.SPEED, coreml_flexible.RULES),
        Sweep(Purpose.SPEED, [int32_as_int64]),
        Sweep(Purpose.SAFETY, coreml_half.RULES),
    ],
    after_guards=[Sweep(Purpose.SAFETY, [no_fused_gemm], for_speed=[expand_as_tile])],
    fenced=coreml_fences.fenced,
    suits_neural_engine_layout=True,
    norms_accumulate_in_fp32=True,  # An instance norm becomes the very op that the source has.
    kernels_compute_in_fp32=True,  # Or as Core ML would. `coreml_half` widens the CPU's nodes.
    inline_weight_bytes=limits.ONNX_FILE_WEIGHTS,  # Some releases of the provider fail on external data.
    content_hash_key="COREML_CACHE_KEY",  # Without it, the provider keys its cache by the file's path.
    claimed_ops=coreml_facts.OPS,
    objections=coreml_facts.objections,
)
