"""Forms that ONNX Runtime's optimiser cannot mistake. Each guard names the fusion that it avoids.

Users load the file with the default optimiser, so the guards run last for every target. Each gives the same
values in another form, and leaves alone the pattern that the fusion was made for.

One guard is elsewhere: `opsets/quantization.py` writes plain arithmetic, because QuantizeLinear and
DequantizeLinear would be fused into inexact kernels.
"""

import math
from collections.abc import Callable, Iterator

from mil2onnx.graph import dims, folding
from mil2onnx.graph.inference import BROADCASTING, UNARY, items, reduced_axes
from mil2onnx.graph.nodes import F16, F32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.passes.matching import either_way, with_scalar

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# The runtime may move a transpose from before one of these to after it.
_PASS_TRANSPOSES = UNARY | BROADCASTING | {"Clip", "Concat", "Pad", "Slice", "Softmax", "Split", "Transpose"}
_MOST_LOOKED_AT = 32  # Nodes, for one question, which keeps the work linear.
_MOST_STEPS_TO_SOFTMAX = 6
_MODERATE_SCALE, _INVERTIBLE = 256, 1e30


def _may_be(x: Tensor, number: float) -> bool:
    """Whether the runtime may fold `x` into a constant that holds just this number."""
    if not x.is_constant or x.size != 1:
        return False
    value = folding.evaluate(x)
    return value is None or bool(value.item() == number)


def _may_vanish(node: Node) -> bool:
    """Whether the runtime may drop or move the node before it fuses: a no-op, a cast or a transpose."""
    if node.op in _NEUTRAL:
        return any(_may_be(operand, _NEUTRAL[node.op]) for operand in node.operands)
    return node.op in ("Cast", "Transpose")


def _makers(x: Tensor, op: str, passes: Callable[[Node], bool] = _may_vanish) -> Iterator[Node]:
    """The nodes of one kind that make `x`, directly or through nodes that the search `passes`."""
    waiting = [x]
    for _ in range(_MOST_LOOKED_AT):
        if waiting and (node := waiting.pop(0).node):
            if node.op == op:
                yield node
            if passes(node):
                waiting += [operand for operand in node.operands if not operand.is_constant]


def _transposes_that_may_reach(x: Tensor) -> Iterator[Node]:
    """The transposes that the runtime may move forwards until they make `x`."""
    return _makers(x, "Transpose", lambda node: node.op in _PASS_TRANSPOSES)


def _hidden(b: Rewriter, x: Tensor) -> Tensor:
    """`x`, behind nodes that the runtime neither removes nor fuses."""
    return b.Neg(b.Neg(x))


def _only_reader(b: Rewriter, node: Node | None, op: str) -> Node | None:
    users = b.users(node.output) if node else []
    return users[0] if len(users) == 1 and users[0] and users[0].op == op else None


def _is_rms_norm(b: Rewriter, add: Node) -> bool:
    """Whether `add` is the epsilon's in x / sqrt(mean(x ** 2) + epsilon) * scale, over the last axis."""
    mean = add[0].made_by("ReduceMean")
    power = with_scalar(mean[0], "Pow") if mean else None
    if mean is None or power is None or power[1] != 2 or add[1].scalar() is None:
        return False
    x = power[0]
    if x.dtype != F32 or reduced_axes(mean) != [x.rank - 1] or add.output.shape != (*x.shape[:-1], 1):
        return False
    # LayerNormFusion would take any difference from a mean for centring. On CUDA, any cast is dropped.
    is_centred = any(any(_makers(y, "ReduceMean")) for sub in _makers(x, "Sub") for y in sub.operands)
    if is_centred or ((cast := x.made_by("Cast")) and not cast[0].is_float):
        return False
    quotient = _only_reader(b, _only_reader(b, add, "Sqrt"), "Div")
    if quotient is None or b.current(quotient[0]) is not x:
        return False
    return _is_scaled_along_last_axis(b, _only_reader(b, quotient, "Cast") or quotient)


def _is_scaled_along_last_axis(b: Rewriter, node: Node) -> bool:
    """Whether the result goes only into a product with one factor for each index of its last axis."""
    product = _only_reader(b, node, "Mul")
    if product and product[1].scalar() == 1:  # The runtime drops this, and takes the next for the scale.
        node, product = product, _only_reader(b, product, "Mul")
    x = node.output
    if product is None or dims.low(x.shape[-1]) < 2:
        return False
    # The fusion takes the last operand of rank 1 for the scale.
    scale = product[1] if product[1].rank == 1 else product[0]
    return scale is not x and scale.shape == x.shape[-1:]


@rule("Add")
def norm_near_miss(b: Rewriter, node: Node) -> Tensor | None:
    """Writes the epsilon's Add as a Sub, where ops that only resemble a norm would be fused into one.

    LayerNormFusion and SimplifiedLayerNormFusion check neither the power, the order of operands, the kept
    axes, the epsilon nor the scale's shape. Both need an Add after the mean. True layer norms are one node by
    now, so only RMS norms need to match.
    """
    for variance, epsilon in either_way(node):
        is_like_norm = any(any(_makers(mean[0], "Pow")) for mean in _makers(variance, "ReduceMean"))
        if is_like_norm and variance.is_float and not _is_rms_norm(b, node):
            return b.Sub(variance, b.Mul(epsilon, -1))
    return None


@rule("LayerNormalization")
def norm_of_sum_over_several_axes(b: Rewriter, node: Node) -> Tensor | None:
    """Adds an axis, as at rank 3 SkipLayerNormFusion in ONNX Runtime 1.24 assumes the last axis alone."""
    x, axis = node[0], node.attributes.get("axis", -1)
    if x.rank != 3 or axis % 3 == 2 or not any(_makers(x, "Add")):
        return None
    attributes = node.attributes | {"axis": axis % 3 + 1}
    return b.Squeeze(b.LayerNormalization(b.Unsqueeze(x, [0]), *node.inputs[1:], **attributes), [0])


def _is_inverse(x: Tensor) -> bool:
    """Whether `x` is 1 / y. A cast ends the search, as casts are merged only after DivMulFusion."""
    quotients = _makers(x, "Div", lambda node: node.op != "Cast" and _may_vanish(node))
    return any(_may_be(div[0], 1) for div in quotients)


@rule("Mul")
def product_with_inverse(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps (1 / x) * y from DivMulFusion, and writes it as y / x itself where that is valid.

    The fusion does so even for integers or where the 1 adds axes. It also loses the edge from y, so that
    another fusion may remove y.
    """
    if not any(map(_is_inverse, node.operands)):
        return None
    for inverse, y in either_way(node):
        div = inverse.made_by("Div")
        if div and inverse.is_float and div[0].scalar() == 1 and div[1].shape == inverse.shape:
            return b.Div(y, div[1])
    return b.Mul(*(_hidden(b, x) if _is_inverse(x) else x for x in node.operands))


@rule("Add", "Div", "Mul", "Pow")
def constant_that_adds_axes(b: Rewriter, node: Node) -> Tensor | None:
    """Adds the axes that a one-element constant would, as QuickGeluFusion and MatMulScaleFusion lose them."""
    rank = node.output.rank
    x, constant = sorted(node.operands, key=lambda operand: operand.rank)
    if not x.is_float or x.rank == rank or x.is_constant or not (constant.is_constant and constant.size == 1):
        return None
    lifted = b.Unsqueeze(x, list(range(rank - x.rank)))
    return b.emit(node.op, [lifted if operand is x else operand for operand in node.operands])[0]


def _is_scaling(node: Node) -> bool:
    factors = node.operands if node.op == "Mul" else node.operands[1:] if node.op == "Div" else []
    return any(factor.is_constant and factor.size == 1 for factor in factors)


def _may_scale_product(b: Rewriter, node: Node) -> bool:
    """Whether the runtime may merge this scaling into a MatMul that follows it."""
    waiting = [node]
    for _ in range(_MOST_LOOKED_AT):
        users = [user for user in b.users(waiting.pop(0).output) if user] if waiting else []
        if any(user.op == "MatMul" for user in users):
            return True
        waiting += [user for user in users if _is_scaling(user) or _may_vanish(user)]
    return False


@rule("Div", "Mul")
def scaling_of_shared_scaling(b: Rewriter, node: Node) -> Tensor | None:
    """Hides what is scaled if it is a shared scaling too, which MatMulScaleFusion may lose and remove."""
    if node.output.is_constant or not node.output.is_float or not _is_scaling(node):
        return None
    x = node[1] if node[0].is_constant else node[0]
    earlier = [maker.output for op in ("Div", "Mul") for maker in _makers(x, op) if _is_scaling(maker)]
    is_shared = any(len(b.users(each)) > 1 for each in (x, *earlier))
    if not (earlier and is_shared and _may_scale_product(b, node)):
        return None
    return b.emit(node.op, [_hidden(b, x) if operand is x else operand for operand in node.operands])[0]


def _leads_to_softmax(b: Rewriter, x: Tensor) -> bool:
    """Whether `x` is an attention's query or key, which a product and a few more steps turn into weights."""
    readers = [x]
    for _ in range(_MOST_STEPS_TO_SOFTMAX):
        users = [user for each in readers for user in b.users(each) if user][:_MOST_LOOKED_AT]
        if any(user.op == "Softmax" for user in users):
            return True
        readers = [user.output for user in users]
    return False


@rule("Div", "Mul")
def scaling_next_to_product(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps a scale from MatMulScaleFusion, which applies it after a product that may then overflow.

    The fusion also inverts a divisor. An attention's scale is left to it. That is close to 1, and a softmax
    has no use for scores near 1e38.
    """
    if node.output.is_constant or not node.output.is_float or not _is_scaling(node):
        return None
    x, factor = sorted(node.operands, key=lambda operand: operand.is_constant)
    value = folding.evaluate(factor)
    size = math.inf if value is None else abs(float(value.item()))
    is_moderate = 1 / _MODERATE_SCALE <= size <= _MODERATE_SCALE
    is_moved = _may_scale_product(b, node) and not (is_moderate and _leads_to_softmax(b, node.output))
    is_inverted = (
        node.op == "Div" and not 1 / _INVERTIBLE <= size <= _INVERTIBLE and any(_makers(x, "MatMul"))
    )
    if not (is_moved or is_inverted):
        return None
    # The fusion takes only a factor of one element.
    if x.rank and isinstance(x.shape[-1], int) and x.shape[-1] > 1:
        factors = b.Expand(factor, x.shape[-1:])
        return b.emit(node.op, [factors if operand is factor else x for operand in node.operands])[0]
    return _hidden(b, b.emit(node.op, [_hidden(b, x) if each is x else each for each in node.operands])[0])


@rule("Expand")
def expansion_to_nothing(b: Rewriter, node: Node) -> Tensor | None:
    """Empties an axis by a slice, as ExpandElimination drops an Expand that makes no axis longer."""
    x, shape = node[0], node.output.shape
    emptied = [axis for axis in range(-x.rank, 0) if shape[axis] == 0 and x.shape[axis] != 0]
    if not emptied:
        return None
    return b.Expand(b.Slice(x, [0] * len(emptied), [0] * len(emptied), emptied), node[1])


def _is_slice(b: Rewriter, indices: Node) -> bool:
    """Whether a slice with the bounds of this Range takes the same elements, and can stand in for it."""
    if indices.output.is_float or None in b.users(indices.output):
        return False
    start, limit, step = (dims.low(items(operand)[0]) for operand in indices.operands)
    return start >= 0 and limit >= 0 and step > 0


@rule("Gather")
def gather_by_range(b: Rewriter, node: Node) -> Tensor | None:
    """Hides a Range from GatherToSliceFusion, whose Slice would count negative bounds from the end."""
    if node[1].is_constant or all(_is_slice(b, indices) for indices in _makers(node[1], "Range")):
        return None
    return b.Gather(node[0], _hidden(b, node[1]), **node.attributes)


def _is_cast_after_batch_moved(x: Tensor) -> bool:
    """Whether a cast lies between `x` and a transpose of the first axis. The CPU provider casts all fp16."""
    if x.is_constant or x.rank < 3:
        return False
    is_cast = x.dtype == F16 or any(_makers(x, "Cast", lambda node: node.op in _PASS_TRANSPOSES))
    return any(
        transpose.attributes["perm"][0] != 0 and (is_cast or transpose[0].dtype != x.dtype)
        for transpose in _transposes_that_may_reach(x)
    )


@rule("MatMul")
def transposed_operand(b: Rewriter, node: Node) -> Tensor | None:
    """Adds axes to a product's operands where MatmulTransposeFusion would be wrong, or would crash.

    It is wrong where the second operand is a vector, so that becomes a column. It crashes on a cast after a
    transpose that moves the batch, if the operands differ in rank. Under one more axis, the transpose no
    longer moves the first.
    """
    x, y = node.operands
    added_axes = []
    if y.rank == 1 < x.rank:
        y, added_axes = b.Unsqueeze(y, [1]), [-1]
    if x.rank != y.rank:
        rank = max(x.rank, y.rank)
        x, y = (b.Unsqueeze(each, [0]) if _is_cast_after_batch_moved(each) else each for each in (x, y))
        if max(x.rank, y.rank) > rank:
            added_axes.append(0)
    if [x, y] == node.operands:
        return None
    return b.Squeeze(b.MatMul(x, y), added_axes) if added_axes else b.MatMul(x, y)


@rule("Add")
def bias_next_to_product(b: Rewriter, node: Node) -> Tensor | None:
    """Drops the axis that `transposed_operand` adds after the bias, so that MatMulAddFusion still works."""
    squeeze = b.private(node[0], "Squeeze")
    if not (squeeze and squeeze[0].made_by("MatMul") and node[1].rank == 1 <= node[0].rank):
        return None
    return b.Squeeze(b.Add(squeeze[0], node[1]), [0]) if squeeze[0].shape == (1, *node[0].shape) else None


@rule("Gemm")
def returned_product(b: Rewriter, node: Node) -> Tensor | None:
    """Hides a product that is also an output, as GemmTransposeFusion would merge transposes into it."""
    users = b.users(node.output)
    is_returned_and_read = None in users and any(users)
    if not (is_returned_and_read and any(any(_transposes_that_may_reach(x)) for x in node.operands)):
        return None
    return _hidden(b, b.Gemm(*node.inputs, **node.attributes))


@rule("Pad")
def pad_with_axes(b: Rewriter, node: Node) -> Tensor | None:
    """Names a Pad's axes, which keeps it from PadFusion.

    That merges zeros into a pool's padding, which is ignored, and pads a Conv's data for its weight. All axes
    are named, as TransposeOptimizer fails on a Pad that has only some.
    """
    is_safe = all(
        user and user.op in ("Conv", "Reshape") and node.output not in user.inputs[1:]
        for user in b.users(node.output)
    )
    if is_safe or node.optional(3):
        return None
    inputs = [node[0], node[1], node.optional(2), list(range(node[0].rank))]
    return b.emit("Pad", inputs, node.attributes, [(node.output.dtype, node.output.shape)])[0]


@rule("Resize")
def resize_of_transposed(b: Rewriter, node: Node) -> Tensor | None:
    """Puts a pool of one element before a linear Resize, as TransposeOptimizer moves nothing past a pool.

    It would move a transpose to channels-last past the Resize, whose kernel then fails.
    """
    x = node[0]
    if x.rank != 4 or not x.is_float or node.attributes["mode"] == "nearest":
        return None
    orders = [list(transpose.attributes["perm"]) for transpose in _transposes_that_may_reach(x)]
    if len(orders) < 2 and [0, 2, 3, 1] not in orders:  # Several may add up to that order.
        return None
    inputs = [b.AveragePool(x, kernel_shape=[1, 1]), *node.inputs[1:]]
    return b.emit("Resize", inputs, node.attributes, [(x.dtype, node.output.shape)])[0]


@rule("Relu")
def integer_relu(b: Rewriter, node: Node) -> Tensor | None:
    """Writes a ReLU of integers as Max, as FuseReluClip fails to load the model if a Clip follows."""
    return None if node[0].is_float else b.Max(node[0], 0)


def _multiplies_shared_half(b: Rewriter, tanh: Node) -> bool:
    """Whether it may be GELU's tanh, where something else also reads GELU's `0.5 * x`."""
    sums = [user for user in b.users(tanh.output) if user and user.op == "Add"]
    products = [user for each in sums for user in b.users(each.output) if user and user.op == "Mul"]
    return any(
        len(b.users(factor)) > 1 or len(b.users(half.output)) > 1
        for product in products
        for factor in product.operands
        for half in _makers(factor, "Mul")
        if any(_may_be(operand, 0.5) for operand in half.operands)
    )


@rule("Tanh")
def unfusable_gelu(b: Rewriter, node: Node) -> Tensor | None:
    """Gives a tanh an axis where FastGeluFusion would fail: on a scalar, or by removing a shared half."""
    x = node[0]
    if x.is_constant or not any(_makers(x, "Mul")) or (x.rank and not _multiplies_shared_half(b, node)):
        return None
    return b.Squeeze(b.Tanh(b.Unsqueeze(x, [0])), [0])


def _casts_read_by_subgraphs(graph: Graph) -> set[Node]:
    """The casts whose results a branch or a loop body reads from outside itself."""
    casts: set[Node] = set()
    for subgraph in (each for node in graph.walk() for each in node.subgraphs):
        read = {*subgraph.outputs, *(x for node in subgraph.nodes for x in node.operands)}
        for x in read.difference(*(node.outputs for node in subgraph.nodes)):
            casts.update(_makers(x, "Cast"))
    return casts


@rule("Cast")
def cast_read_by_subgraph(b: Rewriter, node: Node) -> Tensor | None:
    """Hides a cast that a subgraph reads, as RemoveDuplicateCastTransformer drops it with its reverse."""
    x = node[0]
    if x.is_constant or not any(_makers(x, "Cast")) or node not in b.analysis(_casts_read_by_subgraphs):
        return None
    return b.Squeeze(b.cast(b.Unsqueeze(x, [0]), node.output.dtype), [0])


GUARDS: tuple[Rule, ...] = (
    norm_near_miss,
    norm_of_sum_over_several_axes,
    product_with_inverse,
    scaling_next_to_product,
    constant_that_adds_axes,
    scaling_of_shared_scaling,
    expansion_to_nothing,
    gather_by_range,
    transposed_operand,
    bias_next_to_product,
    returned_product,
    pad_with_axes,
    resize_of_transposed,
    integer_relu,
    unfusable_gelu,
    cast_read_by_subgraph,
)
