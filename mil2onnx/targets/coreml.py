"""The forms that ONNX Runtime's CoreML provider claims. Each node that it leaves splits the graph."""

from mil2onnx.graph import dims
from mil2onnx.graph.inference import reduced_axes
from mil2onnx.graph.nodes import I32, I64, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, Rule, rule
from mil2onnx.graph.schemas import input_type_parameters
from mil2onnx.passes.layout import as_two_dimensional
from mil2onnx.targets.coreml_facts import INTEGER_OPS


def _absolute(b: Rewriter, x: Tensor) -> Tensor:
    larger = b.Max(x, b.Mul(x, -1))
    # The larger of 0 and -0 may be either. Runtimes drop an addition of 0, but keep a subtraction from it.
    return b.Sub(0, b.Mul(larger, -1)) if x.is_float else larger


@rule("Abs", "Floor", "Min", "Neg", "Reciprocal", "Softsign")
def arithmetic(b: Rewriter, node: Node) -> Tensor | None:
    """The provider lacks these, or for Reciprocal adds 1e-4 to the divisor."""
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


@rule("ReduceL1", "ReduceL2", "ReduceSumSquare")
def norm_as_sum(b: Rewriter, node: Node) -> Tensor:
    x = node[0]
    terms = _absolute(b, x) if node.op == "ReduceL1" else b.Mul(x, x)
    total = b.ReduceSum(terms, reduced_axes(node), **node.attributes)
    return b.Sqrt(total) if node.op == "ReduceL2" else total


@rule("LogSoftmax")
def log_softmax(b: Rewriter, node: Node) -> Tensor:
    """Leaves the CPU one logarithm for each row."""
    axes = [node.attributes["axis"]]
    shifted = b.Sub(node[0], b.ReduceMax(node[0], axes))
    return b.Sub(shifted, b.Log(b.ReduceSum(b.Exp(shifted), axes)))


@rule("Expand")
def expand_as_tile(b: Rewriter, node: Node) -> Tensor | None:
    x, shape = node[0], dims.static(node.output.shape)
    if not shape or 0 in shape or node.output.is_constant or dims.static(x.shape) is None:
        return None
    x = b.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    repeats = b.ints([new // old for new, old in zip(shape, x.shape)])
    return b.unsimplified("Tile", [x, repeats], node.output)


@rule("AveragePool", "BatchNormalization", "MaxPool")
def four_dimensional(b: Rewriter, node: Node) -> Tensor | None:
    x = node[0]
    if node.op != "BatchNormalization" or x.rank == 4:
        return as_two_dimensional(b, node) if x.rank == 3 else None
    images = b.reshape(x, [*x.shape[:2], 1, dims.product(x.shape[2:])])
    return b.reshape(b.BatchNormalization(images, *node.inputs[1:], **node.attributes), x.shape)


@rule("ConvTranspose")
def evenly_padded(b: Rewriter, node: Node) -> Tensor | None:
    """The provider crops every edge by the same amount, and extends none."""
    attributes, count = dict(node.attributes), node[0].rank - 2
    pads, extra = attributes.pop("pads", [0] * 2 * count), attributes.pop("output_padding", [0] * count)
    if len(set(pads)) == 1 and not any(extra):
        return None
    missing = [max(more - cut, 0) for more, cut in zip(extra, pads[count:])]
    bias = node.optional(2)
    result = b.ConvTranspose(
        node[0], node[1], None if any(missing) else bias, pads=[0] * 2 * count, **attributes
    )
    if any(missing):
        result = b.Pad(result, [0] * (count + 4) + missing)
        result = b.Add(result, b.reshape(bias, [-1] + [1] * count)) if bias else result
    ends = [start + size for start, size in zip(pads, node.output.shape[2:])]
    return b.Slice(result, list(pads[:count]), ends, list(range(2, count + 2)))


@rule("Gemm", "MatMul")
def matrices(b: Rewriter, node: Node) -> Tensor | None:
    """Gemm must have constant weights, and MatMul no lone vector."""
    x, y, bias = node[0], node[1], node.optional(2)
    if node.op == "MatMul":
        return b.Squeeze(b.MatMul(b.Unsqueeze(x, [0]), y), [-2]) if x.rank == 1 < y.rank else None
    if all(weight.is_constant for weight in node.operands[1:]):
        return None
    product = b.MatMul(x, b.transpose(y, [1, 0]) if node.attributes.get("transB") else y)
    return b.Add(product, bias) if bias else product


# The provider's integer Div may round down where ONNX's rounds to zero, so int32 keeps it on the CPU.
@rule(*sorted(INTEGER_OPS - {"Cast", "Div", "Gemm", "Resize", "Shape"}))
def int32_as_int64(b: Rewriter, node: Node) -> Replacement:
    """The provider refuses int32, but takes int64 and narrows it itself."""
    if node[0].dtype != I32 or node.output.is_constant or node.op in ("ArgMax", "Clip", "GatherND", "Tile"):
        return None
    parameters = input_type_parameters(node.op, len(node.inputs))
    inputs = [
        b.unnarrowed(x, I64) if x and name in ("T", "T1") else x for name, x in zip(parameters, node.inputs)
    ]
    results = b.add_node(node.op, inputs, node.attributes, [(I64, y.shape) for y in node.outputs])
    return [b.narrowed(y, I32) for y in results]


FORMS: tuple[Rule, ...] = (arithmetic, norm_as_sum, log_softmax, four_dimensional, evenly_padded, matrices)
