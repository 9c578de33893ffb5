"""Which nodes ONNX Runtime 1.32's CoreML provider claims in its MLProgram format."""

from collections.abc import Iterator, Sequence

from mil2onnx.placement.forecast import partitions
from mil2onnx.placement.views import NodeView

_FLOAT_ONLY = """AveragePool BatchNormalization Ceil Conv ConvTranspose Cos Elu Erf Exp GlobalAveragePool
    GlobalMaxPool GridSample HardSigmoid InstanceNormalization LayerNormalization LeakyRelu MaxPool PRelu Pad
    Reciprocal Relu Round Sigmoid Sin Softmax Softplus Sqrt Tanh Where"""
_INT64_TOO = """Add ArgMax Clip Concat DepthToSpace Div Gather Gemm Identity MatMul Max Mul Pow ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum Reshape Resize Slice Split Squeeze Sub Transpose Unsqueeze"""
_FLOATS = frozenset({"float16", "float32"})
_TYPES = {
    **dict.fromkeys(_FLOAT_ONLY.split(), _FLOATS),
    **dict.fromkeys(_INT64_TOO.split(), _FLOATS | {"int64"}),
    **dict.fromkeys(("Cast", "GatherND", "Tile"), _FLOATS | {"int32", "int64", "bool"}),
    "Shape": _FLOATS | {"int32", "int64"},
    "And": frozenset({"bool"}),
}
OPS = frozenset(_TYPES)
INTEGER_OPS = frozenset(op for op, types in _TYPES.items() if "int64" in types)
_OPERANDS_CONSTANT = """BatchNormalization Clip ConvTranspose GatherND Gemm InstanceNormalization
    LayerNormalization PRelu Pad ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reshape Resize Slice
    Split Squeeze Unsqueeze"""
# The first input from which on all must be constants.
_FIRST_CONSTANT = {**dict.fromkeys(_OPERANDS_CONSTANT.split(), 1), "Conv": 2}
_IMAGES_ONLY = (
    "AveragePool",
    "BatchNormalization",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "GridSample",
    "MaxPool",
)
_LARGEST_CONVOLVED = 16384
_TRIVIAL_OPS = ("Cast", "Ceil", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze")
FENCE = "fence"  # The source op of a Loop that the target adds to keep nodes from the provider.
TRIVIAL_PARTITION = "its partition has only trivial ops, which are not worth a call to Core ML"


def objections(nodes: list[NodeView]) -> list[str | None]:
    reasons = [_objection(node) for node in nodes]
    for partition in partitions(nodes, reasons):
        if all(nodes[index].op in _TRIVIAL_OPS for index in partition):
            for index in partition:
                reasons[index] = TRIVIAL_PARTITION
    return reasons


def always_refuses(op: str, dtype: str, run_time_inputs: Sequence[int]) -> bool:
    """Whether it leaves such a node to the CPU whatever the shapes are."""
    lacks_constant = op in _FIRST_CONSTANT and max(run_time_inputs, default=0) >= _FIRST_CONSTANT[op]
    return lacks_constant or dtype not in _TYPES.get(op, ())


def _objection(node: NodeView) -> str | None:
    if node.source_op == FENCE:
        return "it holds arithmetic on sizes and indices, or tensors that can be empty"
    if node.op not in _TYPES:
        return "the provider lacks this op"
    if node.data.dtype not in _TYPES[node.op]:
        return f"it does not take {node.data.dtype}"
    return next((reason for applies, reason in _limits(node) if applies), None)


def _limits(node: NodeView) -> Iterator[tuple[object, str]]:
    """Yields each limit as (whether it applies, why). Each assumes that those before it do not apply."""
    op, x, given = node.op, node.data, [value for value in node.inputs if value]
    yield (
        any(v.shape is None or len(v.shape) > 5 for v in (*given, node.result)),
        "a rank is over 5 or unknown",
    )
    yield op != "Resize" and any(0 in v.sizes for v in given), "a tensor is empty"
    yield op in ("Reshape", "Slice") and None in x.sizes, "its input has a flexible shape"
    parameters = node.inputs[_FIRST_CONSTANT.get(op, len(node.inputs)) :]
    yield any(v and not v.is_constant for v in parameters), "its parameters are not constant"
    yield op in _IMAGES_ONLY and x.rank != 4, "it takes only rank 4"
    get = node.attributes.get
    match op:
        case "Cast":
            yield node.result.dtype not in _TYPES[op], f"it does not give {node.result.dtype}"
        case "Clip" | "Pow":
            yield any(v.dtype != x.dtype for v in given), "its operands differ in type"
            yield op == "Clip" and len(given) > 1 and x.dtype not in _FLOATS, "its bounds are not floats"
        case "Conv" | "ConvTranspose":
            sizes = (*x.sizes, *given[1].sizes, *(node.result.sizes if op == "Conv" else ()))
            yield any((size or 0) > _LARGEST_CONVOLVED for size in sizes), "a size is over 16384"
            yield op == "Conv" and x.rank > 4, "it is 3-D"
            is_even = len(set(get("pads", ()))) == 1 and not any(get("output_padding", ()))
            yield op == "ConvTranspose" and not is_even, "its padding is uneven"
        case "Gather":
            yield not given[1].rank and (None in x.sizes or x.rank > 4), "a scalar index needs a fixed shape"
        case "GatherND":
            yield get("batch_dims"), "it has batch dims"
        case "Gemm":
            yield get("transA") or (get("alpha", 1), get("beta", 1)) != (1, 1), "it transposes or scales"
            yield len(given) > 2 and given[2].sizes[:-1] not in ((), (1,)), "its bias differs by row"
        case "GridSample":
            yield get("mode", b"bilinear") != b"bilinear", "it is not bilinear"
        case "MatMul":
            yield [v.rank for v in given].count(1) == 1, "one operand is a vector"
        case "Pad":
            amounts = given[1].items or ()
            yield get("mode") == b"edge" or min(amounts, default=0) < 0, "it repeats the edge, or crops"
            leading = amounts[: x.rank - 2] + amounts[x.rank : -2]
            yield get("mode") == b"reflect" and any(leading), "it reflects other axes than the last two"
        case "PRelu":
            slope = given[1].sizes
            yield x.rank not in (3, 4) or set(slope[-2:]) - {1}, "its slope is not one for each channel"
        case "Reshape":
            yield not x.rank or not node.result.rank, "it takes or gives a scalar"
        case "Resize":
            yield not 3 <= x.rank <= 5 or x.sizes[:-2] != node.result.sizes[:-2], "it changes leading axes"
            is_scaled = len(node.inputs) < 4
            yield is_scaled and None in x.sizes[-2:], "its input has a flexible shape"
            how = get("mode", b"nearest"), get("coordinate_transformation_mode") == b"asymmetric"
            floors = how == (b"nearest", True) and get("nearest_mode") == b"floor"
            yield not (floors or (how[0] == b"linear" and not (how[1] and is_scaled))), "it lacks this mode"
        case "Slice":
            yield 0 in node.result.sizes, "the slice is empty"
        case "Split":
            yield x.sizes[get("axis", 0)] is None, "its axis has a flexible size"
