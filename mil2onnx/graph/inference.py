"""The type and symbolic shape of a node's results."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.nodes import BOOL, I8, I64, U8, ElementType, Node, Tensor
from mil2onnx.graph.onnx_inference import infer_with_onnx
from mil2onnx.graph.schemas import element_type
from mil2onnx.mil.shapes import shape_text

TensorInfo: TypeAlias = tuple[ElementType, Shape]
Ranges: TypeAlias = dict[int, tuple[Dim, Dim, int]]  # Start, end and step, for the axes not taken whole.
ShapeRule: TypeAlias = Callable[[Node], Sequence[Dim]]

_UNARY = """Abs Acos Asin Atan Atanh BitwiseNot Cast Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid Identity
    IsInf IsNaN LeakyRelu Log Neg Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan
    Tanh ThresholdedRelu"""
_ARITHMETIC = "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Min Mod Mul Or Pow Sub Where Xor"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_SAME_SHAPE = """BatchNormalization Clip CumSum Dequantize InstanceNormalization LayerNormalization LogSoftmax
    LRN MeanVarianceNormalization PRelu RMSNorm ScatterElements ScatterND Softmax Trilu"""
UNARY = frozenset(_UNARY.split())
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
BROADCASTING = COMPARISONS | frozenset(_ARITHMETIC.split())
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in _REDUCTIONS.split())
_KEEP_SHAPE = UNARY | frozenset(_SAME_SHAPE.split())
_RULES: dict[str, ShapeRule] = {}


def infer(node: Node, count: int) -> list[TensorInfo]:
    if node.op == "Split":
        return _split(node, count)
    if node.op == "TopK":
        shape = _replaced(node[0].shape, node.attributes["axis"], _size(items(node[1])[0]))
        return [(node[0].dtype, shape), (I64, shape)]
    if count > 1 or node.op not in _RULES:
        return infer_with_onnx(node, count)
    return [(_element_type(node), tuple(_RULES[node.op](node)))]


def axis_index(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Mil2OnnxError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axis_indices(axes: Sequence[int], rank: int) -> list[int]:
    indices = [axis_index(axis, rank) for axis in axes]
    if len(set(indices)) < len(indices):
        raise Mil2OnnxError(f"axes {shape_text(axes)} repeat one")
    return indices


def items(tensor: Tensor) -> tuple[Dim, ...]:
    """The elements of an integer tensor that says what shape a result has."""
    if tensor.items is not None:
        return tensor.items
    if tensor.load and tensor.dtype.kind in "iu":
        return tuple(tensor.load().ravel().tolist())
    raise Mil2OnnxError(f"a rank or size depends on a {tensor} tensor, and not on a short integer list")


def fixed_items(tensor: Tensor) -> tuple[int, ...]:
    if (known := dims.static(items(tensor))) is None:
        raise Mil2OnnxError("axes and strides must be constant")
    return known


def slice_operands(ranges: Ranges) -> list[list[Dim]]:
    starts, ends, steps = ([bounds[i] for bounds in ranges.values()] for i in range(3))
    return [starts, ends, list(ranges), steps]


def slice_ranges(node: Node) -> Ranges:
    """Start, end and step for each axis that a Slice or SliceUpdate names."""
    starts, ends = items(node[1]), items(node[2])
    axes = fixed_items(node[3]) if node.optional(3) else range(len(starts))
    steps = fixed_items(node[4]) if node.optional(4) else [1] * len(starts)
    return dict(zip(axis_indices(axes, node[0].rank), zip(starts, ends, steps, strict=True), strict=True))


def reduced_axes(node: Node) -> list[int]:
    if node.op in ("ArgMax", "ArgMin"):
        return [axis_index(node.attributes["axis"], node[0].rank)]
    axes = fixed_items(node[1]) if node.optional(1) else ()
    if axes:
        return axis_indices(axes, node[0].rank)
    return [] if node.attributes["noop_with_empty_axes"] else list(range(node[0].rank))


def _element_type(node: Node) -> ElementType:
    op = node.op
    if op in COMPARISONS or op in ("IsNaN", "IsInf"):
        return BOOL
    if op in ("Shape", "ArgMax", "ArgMin"):
        return I64
    if op.endswith("Window") or op == "MelWeightMatrix":
        return element_type(node.attributes["output_datatype"])
    if op == "Unpack":
        return I8 if node.attributes["signed"] else U8
    if op in ("Cast", "ConstantOfShape"):
        dtype: ElementType = node.attributes["to"] if op == "Cast" else node.attributes["value"].dtype
        return dtype
    return node[1 if op in ("Where", "Dequantize") else 0].dtype


def _rule(*ops: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    axis = axis_index(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])


def _size(dim: Dim) -> Dim:
    """`dim`, or an error if it is sure to be negative."""
    if dims.high(dim) < 0:
        raise Mil2OnnxError(f"a size of {dim} would result: is the input too small?")
    return dim


_rule(*_KEEP_SHAPE)(lambda node: node[0].shape)
_rule(*BROADCASTING)(lambda node: dims.broadcast(*(tensor.shape for tensor in node.operands)))
_rule("Mean", "Sum")(lambda node: dims.broadcast(*(tensor.shape for tensor in node.operands)))
_rule("BlackmanWindow", "HammingWindow", "HannWindow")(lambda node: [_size(items(node[0])[0])])
_rule("MelWeightMatrix")(lambda node: [items(node[1])[0] // 2 + 1, _size(items(node[0])[0])])
_rule("MaxUnpool")(lambda node: items(node[2]) if node.optional(2) else infer_with_onnx(node, 1)[0][1])
_rule("GatherElements")(lambda node: node[1].shape)
_rule("Unpack")(lambda node: node.attributes["shape"])
_rule("ConstantOfShape")(lambda node: [_size(dim) for dim in items(node[0])])
_rule("Expand")(lambda node: dims.broadcast(node[0].shape, tuple(map(_size, items(node[1])))))
_rule("Shape")(lambda node: [len(node[0].shape[node.attributes["start"] : node.attributes.get("end")])])


@_rule("Reshape")
def _reshape(node: Node) -> Sequence[Dim]:
    source, target = node[0].shape, list(items(node[1]))
    if not node.attributes["allowzero"]:
        if 0 in target[len(source) :]:
            raise Mil2OnnxError(f"a 0 in {shape_text(target)} has no dim of {shape_text(source)} to copy")
        target = [source[i] if dim == 0 else dim for i, dim in enumerate(target)]
        target = [dim if isinstance(dim, int) or dims.is_size(dim) else dims.unknown() for dim in target]
    return resolve_reshape(source, target)


def resolve_reshape(source: Shape, target: Sequence[Dim]) -> Shape:
    """`target` with its -1, if it has one, worked out."""
    misfit = Mil2OnnxError(f"cannot reshape {shape_text(source)} to {shape_text(target)}")
    if list(target).count(-1) > 1 or any(dims.high(dim) < -1 for dim in target):
        raise misfit
    have, want = list(source), []
    for dim in target:
        if not isinstance(dim, int) and dim in have:
            have.remove(dim)
        elif dim != -1:
            want.append(dim)
    total, known = dims.product(have), dims.product(want)
    if -1 not in target:
        if isinstance(total, int) and isinstance(known, int) and total != known:
            raise misfit
        dims.same(total, known, "element counts")
        return tuple(target)
    if known == 0 or (isinstance(total, int) and isinstance(known, int) and total % known):
        raise misfit
    return tuple(total // known if dim == -1 else dim for dim in target)


@_rule("Transpose")
def _transpose(node: Node) -> Sequence[Dim]:
    perm = node.attributes["perm"]
    if sorted(perm) != list(range(node[0].rank)):
        raise Mil2OnnxError(f"{shape_text(perm)} is not a permutation of {node[0].rank} axes")
    return [node[0].shape[axis] for axis in perm]


@_rule("Squeeze")
def _squeeze(node: Node) -> Sequence[Dim]:
    axes = axis_indices(fixed_items(node[1]), node[0].rank)
    for axis in axes:
        dims.same(node[0].shape[axis], 1, "a squeezed dim and 1")
    return [dim for axis, dim in enumerate(node[0].shape) if axis not in axes]


@_rule("Unsqueeze")
def _unsqueeze(node: Node) -> Sequence[Dim]:
    shape, axes = list(node[0].shape), fixed_items(node[1])
    for axis in sorted(axis_indices(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return shape


@_rule("Concat")
def _concat(node: Node) -> Sequence[Dim]:
    shape = list(node[0].shape)
    axis = axis_index(node.attributes["axis"], len(shape))
    for part in node.operands[1:]:
        if part.rank != len(shape):
            raise Mil2OnnxError(f"cannot join {node[0]} and {part}: their ranks differ")
        for i, dim in enumerate(part.shape):
            shape[i] = shape[i] + dim if i == axis else dims.same(shape[i], dim, f"sizes on axis {i}")
    return shape


def _split(node: Node, count: int) -> list[TensorInfo]:
    axis, sizes = axis_index(node.attributes["axis"], node[0].rank), items(node[1])
    if count not in (1, len(sizes)):  # `b.Split` asks for the first alone.
        raise Mil2OnnxError(f"{len(sizes)} sizes for {count} results")
    dims.same(sum(sizes), node[0].shape[axis], "the sum of the parts and the whole")
    return [(node[0].dtype, _replaced(node[0].shape, axis, _size(size))) for size in sizes]


@_rule("Slice")
def sliced_shape(node: Node) -> Sequence[Dim]:
    shape = list(node[0].shape)
    if node.optional(4) and dims.static(items(node[4])) is None:
        axes = axis_indices(fixed_items(node[3]), len(shape))
        return [dims.unknown(0, dims.high(dim)) if i in axes else dim for i, dim in enumerate(shape)]
    for axis, (start, end, step) in slice_ranges(node).items():
        shape[axis] = dims.slice_length(shape[axis], start, end, step)
    return shape


_rule("SliceUpdate")(lambda node: node[0].shape)


@_rule("Gather")
def _gather(node: Node) -> Sequence[Dim]:
    shape = node[0].shape
    axis = axis_index(node.attributes["axis"], len(shape))
    return (*shape[:axis], *node[1].shape, *shape[axis + 1 :])


@_rule("Tile")
def _tile(node: Node) -> Sequence[Dim]:
    repeats = items(node[1])
    if len(repeats) != node[0].rank:
        raise Mil2OnnxError(f"{len(repeats)} repeats for rank {node[0].rank}")
    return [dim * _size(count) for dim, count in zip(node[0].shape, repeats)]


@_rule("Pad")
def _pad(node: Node) -> Sequence[Dim]:
    shape, pads = list(node[0].shape), items(node[1])
    axes = fixed_items(node[3]) if node.optional(3) else range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = _size(shape[axis] + before + after)
    return shape


@_rule("Range")
def _range(node: Node) -> Sequence[Dim]:
    if node[0].is_float:
        first, last, stride = (tensor.scalar() for tensor in node.operands)
        if first is None or last is None or stride is None:
            return [dims.unknown()]
        if not stride or not math.isfinite((last - first) / stride):
            raise Mil2OnnxError("the range has no end")
        # The span is rounded to the element type, as in ONNX's own inference.
        return [max(math.ceil(float(node[0].dtype.type(last - first)) / stride), 0)]
    start, limit, step = (items(tensor)[0] for tensor in node.operands)
    if step == 0:
        raise Mil2OnnxError("the step is 0")
    return [dims.maximum(-((start - limit) // step), 0)]


@_rule("ArgMax", "ArgMin", *REDUCTIONS)
def _reduce(node: Node) -> Sequence[Dim]:
    axes, keep = reduced_axes(node), node.attributes["keepdims"]
    return [1 if axis in axes else dim for axis, dim in enumerate(node[0].shape) if keep or axis not in axes]


def _matrix_product(left: Shape, right: Shape) -> Shape:
    if not left or not right:
        raise Mil2OnnxError("a scalar cannot be multiplied as a matrix")
    dims.same(left[-1], right[-2 if len(right) > 1 else 0], "the inner sizes of a matrix product")
    rows = left[-2:-1]  # A vector has no rows or columns, so it adds no axis to the result.
    columns = right[-1:] if len(right) > 1 else ()
    return (*dims.broadcast(left[:-2], right[:-2]), *rows, *columns)


_rule("MatMul")(lambda node: _matrix_product(node[0].shape, node[1].shape))


@_rule("Linear")
def _linear(node: Node) -> Sequence[Dim]:
    if node[1].rank != 2:
        raise Mil2OnnxError(f"the weight must have rank 2, not {node[1].rank}")
    if (bias := node.optional(2)) and bias.shape != node[1].shape[:1]:
        raise Mil2OnnxError(f"a bias of {bias} does not suit a weight of {node[1]}")
    return _matrix_product(node[0].shape, node[1].shape[::-1])


@_rule("Attention")
def _attention(node: Node) -> Sequence[Dim]:
    query, key, value = (node[i].shape for i in range(3))
    if min(map(len, (query, key, value))) < 2:
        raise Mil2OnnxError("query, key and value need a rank of at least 2")
    scores = _matrix_product(query, (*key[:-2], key[-1], key[-2]))
    return _matrix_product(dims.broadcast(scores, node[3].shape) if node.optional(3) else scores, value)


def _windows(node: Node, kernel: Shape) -> list[tuple[Dim, Dim, int, int]]:
    """For each spatial axis: size, reach of the kernel, stride and total padding."""
    count, get = len(kernel), node.attributes.get
    if node[0].rank != count + 2:
        raise Mil2OnnxError(f"a {count}-D kernel does not suit an input of {node[0]}")
    if 0 in kernel:
        raise Mil2OnnxError(f"the kernel {shape_text(kernel)} is empty")
    pads = get("pads", [0] * 2 * count)
    reach = [(size - 1) * step + 1 for size, step in zip(kernel, get("dilations", [1] * count), strict=True)]
    totals = [before + after for before, after in zip(pads[:count], pads[count:], strict=True)]
    return list(zip(node[0].shape[2:], reach, get("strides", [1] * count), totals, strict=True))


def _window_counts(node: Node, kernel: Shape) -> list[Dim]:
    windows = _windows(node, kernel)
    if node.attributes["auto_pad"].startswith("SAME"):
        return [dims.ceil_div(size, stride) for size, _, stride, _ in windows]
    if any(dims.high(size + pad - reach) < 0 for size, reach, _, pad in windows):
        raise Mil2OnnxError(f"the kernel {shape_text(kernel)} is larger than the padded input {node[0]}")
    return [(size + pad - reach) // stride + 1 for size, reach, stride, pad in windows]


@_rule("Conv")
def _conv(node: Node) -> Sequence[Dim]:
    x, weight = node[0].shape, node[1].shape
    spatial = _window_counts(node, weight[2:])
    dims.same(x[1], weight[1] * node.attributes["group"], "the channels of the input and the weight")
    return (x[0], weight[0], *spatial)


@_rule("ConvTranspose")
def _conv_transpose(node: Node) -> Sequence[Dim]:
    x, weight = node[0].shape, node[1].shape
    windows = _windows(node, weight[2:])
    dims.same(x[1], weight[0], "the channels of the input and the weight")
    extra = node.attributes.get("output_padding", [0] * len(windows))
    spatial = [
        (size - 1) * stride + reach - pad + more for (size, reach, stride, pad), more in zip(windows, extra)
    ]
    if "output_shape" in node.attributes:
        spatial = node.attributes["output_shape"]
    elif "auto_pad" in node.attributes:
        spatial = [size * stride for size, _, stride, _ in windows]
    return (x[0], weight[1] * node.attributes["group"], *map(_size, spatial))


@_rule("AveragePool", "MaxPool", "LpPool")
def _pool(node: Node) -> Sequence[Dim]:
    kernel = node.attributes["kernel_shape"]
    if not node.attributes["ceil_mode"]:
        return (*node[0].shape[:2], *_window_counts(node, kernel))
    shape = infer_with_onnx(node, 1)[0][1]
    before = node.attributes.get("pads", [0] * len(kernel))
    for count, (size, _, stride, _), pad in zip(shape[2:], _windows(node, kernel), before):
        if dims.low((count - 1) * stride - size - pad) >= 0:
            raise Mil2OnnxError("the last window starts in the padding, where runtimes differ from opset 18")
    return shape


@_rule("Resize")
def _resize(node: Node) -> Sequence[Dim]:
    if "axes" in node.attributes or node.attributes["keep_aspect_ratio_policy"] != "stretch":
        return infer_with_onnx(node, 1)[0][1]
    scales = node.optional(2)
    if node.optional(3):
        return [_size(dim) for dim in items(node[3])]
    if scales and scales.load and not (scales.load() % 1).any():
        return [dim * int(scale) for dim, scale in zip(node[0].shape, scales.load(), strict=True)]
    return infer_with_onnx(node, 1)[0][1]
