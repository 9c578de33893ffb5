"""How each op computes a whole batch at once. An op that has no rule here runs in a loop over the samples."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mil2onnx.batching.builder import BatchBuilder, starts_with_one
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.inference import (
    BROADCASTING,
    REDUCTIONS,
    UNARY,
    axis_index,
    fixed_items,
    items,
    reduced_axes,
)
from mil2onnx.graph.nodes import F32, I64, Node, Tensor

# Returns the node's results in either layout, or raises `Mil2OnnxError` with the reason why it cannot.
Apply: TypeAlias = Callable[[BatchBuilder, Node], Sequence[Tensor]]

EVERY_OPERAND = range(2**31)


@dataclass(frozen=True)
class Rule:
    apply: Apply
    varying: Container[int]  # The operands that may differ between samples. The rest are sizes or weights.


RULES: dict[str, Rule] = {}


def _rule(*ops: str, varying: Container[int] = (0,)) -> Callable[[Apply], Apply]:
    def register(apply: Apply) -> Apply:
        RULES.update(dict.fromkeys(ops, Rule(apply, varying)))
        return apply

    return register


def _shifted(axis: int, stacked: bool) -> int:
    return axis + 1 if stacked and axis >= 0 else axis


def _views(b: BatchBuilder, node: Node, stacked: bool) -> dict[int, Tensor]:
    """Every operand that may vary, with the batch in it."""
    varying = RULES[node.op].varying
    return {i: b.view(x, stacked) for i, x in enumerate(node.inputs) if x is not None and i in varying}


# Elements and matrices


@_rule(*UNARY, "Clip", "ai.onnx.ml.CategoryMapper")
@_rule("Bernoulli", "RandomNormalLike", "RandomUniformLike")
def _each_element(b: BatchBuilder, node: Node) -> list[Tensor]:
    stacked = b.must_stack(node[0])
    return b.redo(node, stacked, _views(b, node, stacked))


def _broadcast(b: BatchBuilder, node: Node, matrix_axes: int) -> list[Tensor]:
    """Batches an op that broadcasts. A shared operand stays as it is, and broadcasts over the batch."""
    y = node.output

    def can_fold(x: Tensor) -> bool:
        if b.varies(x):
            return x.rank == y.rank and x.shape[0] == y.shape[0] and not b.must_stack(x)
        return x.rank < y.rank or starts_with_one(x)

    stacked = y.rank <= matrix_axes or not (starts_with_one(y) or all(map(can_fold, node.operands)))
    varying = {i: x for i, x in enumerate(node.inputs) if x is not None and b.varies(x)}
    return b.redo(node, stacked, {i: b.view(x, stacked, y.rank) for i, x in varying.items()})


@_rule("PRelu")
@_rule(*BROADCASTING, "Mean", "Sum", varying=EVERY_OPERAND)
def _arithmetic(b: BatchBuilder, node: Node) -> list[Tensor]:
    return _broadcast(b, node, matrix_axes=0)


@_rule("Attention", varying=EVERY_OPERAND)
def _attention(b: BatchBuilder, node: Node) -> list[Tensor]:
    return _broadcast(b, node, matrix_axes=2)


@_rule("MatMul", varying=EVERY_OPERAND)
def _matrix_product(b: BatchBuilder, node: Node) -> list[Tensor]:
    left, right = node.operands
    if min(left.rank, right.rank) > 1:
        return _broadcast(b, node, matrix_axes=2)
    # With a batch, a vector would pass for a matrix, so it is written as the row or column that it means.
    rank = max(left.rank, right.rank, 2)

    def matrix(x: Tensor, vector_shape: Shape) -> Tensor:
        shape = x.shape if x.rank > 1 else vector_shape
        if not b.varies(x):
            return b.regroup(b.shared(x), shape)
        return b.regroup(b.view(x, True), (b.size, *[1] * (rank - len(shape)), *shape))

    product = b.MatMul(matrix(left, (1, *left.shape)), matrix(right, (*right.shape, 1)))
    return [b.regroup(product, (b.size, *node.output.shape))]


@_rule("Gemm")
def _rows_times_matrix(b: BatchBuilder, node: Node) -> list[Tensor]:
    bias = node.optional(2)
    if node.attributes["transA"] or (bias and bias.rank == 2 and not starts_with_one(bias)):
        raise Mil2OnnxError("it does not treat each row of its first operand alike")
    return b.redo(node, False, _views(b, node, False))


@_rule("Linear", "RMSNorm", "Trilu")
def _on_last_axes(b: BatchBuilder, node: Node) -> list[Tensor]:
    stacked = b.must_stack(node[0], [-2] if node.op == "Trilu" else [-1])
    return b.redo(node, stacked, _views(b, node, stacked))


# Along some axes


@_rule("ArgMax", "ArgMin", "Hardmax", "LayerNormalization", "LogSoftmax", "Softmax", "Split", "TopK")
@_rule("Concat", "GatherElements", "ScatterElements", varying=EVERY_OPERAND)
def _along_axis(b: BatchBuilder, node: Node) -> list[Tensor]:
    axis, varying = node.attributes["axis"], RULES[node.op].varying
    data = [x for index, x in enumerate(node.operands) if index in varying]
    # Indices may be shorter than their data, and folded rows would then not line up.
    is_aligned = all(x.shape[:1] == data[0].shape[:1] for x in data)
    stacked = not is_aligned or b.must_stack(next(filter(b.varies, data)), [axis])
    return b.redo(node, stacked, _views(b, node, stacked), axis=_shifted(axis, stacked))


@_rule(*REDUCTIONS)
def _reduction(b: BatchBuilder, node: Node) -> list[Tensor]:
    axes = reduced_axes(node)
    if not axes:
        raise Mil2OnnxError("it reduces no axis")
    axes = list(fixed_items(node[1]) if node.optional(1) else ()) or axes
    stacked = b.must_stack(node[0], axes)
    return b.redo(node, stacked, {0: b.view(node[0], stacked), 1: [_shifted(a, stacked) for a in axes]})


@_rule("CumSum")
def _running_sum(b: BatchBuilder, node: Node) -> list[Tensor]:
    (axis,) = fixed_items(node[1])
    stacked = b.must_stack(node[0], [axis])
    return b.redo(node, stacked, {0: b.view(node[0], stacked), 1: _shifted(axis, stacked)})


@_rule("Slice")
@_rule("SliceUpdate", varying=(0, 5))
def _slice(b: BatchBuilder, node: Node) -> list[Tensor]:
    axes = fixed_items(node[3]) if node.optional(3) else range(len(items(node[1])))
    stacked = b.must_stack(node[0], axes)
    return b.redo(node, stacked, {**_views(b, node, stacked), 3: [_shifted(a, stacked) for a in axes]})


@_rule("Pad")
def _pad(b: BatchBuilder, node: Node) -> list[Tensor]:
    x, amounts = node[0], items(node[1])
    axes = fixed_items(node[3]) if node.optional(3) else range(x.rank)
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for index, axis in enumerate(axes):
        before[axis], after[axis] = amounts[index], amounts[len(axes) + index]
    stacked = b.must_stack(x, [axis for axis in axes if (before[axis], after[axis]) != (0, 0)])
    pads = [0, *before, 0, *after] if stacked else before + after
    return b.redo(node, stacked, {0: b.view(x, stacked), 1: pads, 3: None})


@_rule("Tile")
def _tile(b: BatchBuilder, node: Node) -> list[Tensor]:
    repeats = list(items(node[1]))
    stacked = b.must_stack(node[0], [axis for axis, count in enumerate(repeats) if count != 1])
    return b.redo(node, stacked, {0: b.view(node[0], stacked), 1: [1, *repeats] if stacked else repeats})


# Shapes


def _usual_shape(b: BatchBuilder, node: Node, y: Tensor) -> Shape:
    """The layout that later ops are most likely to want, for a result that could have either.

    Providers want rank 4 for images and attention, so that gets no new axis. Nor does a tensor of rank 3 that
    comes from it, whose first axis is mostly a batch of windows or heads already.
    """
    from_rank_four = y.rank == 3 and any(x.rank >= 4 for x in node.operands[:1])
    return b.batch_shape(y.shape, stacked=not (starts_with_one(y) or y.rank >= 4 or from_rank_four))


@_rule("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(b: BatchBuilder, node: Node) -> list[Tensor]:
    # The samples lie one after another, so no reshape of one sample reaches into the next.
    x, y = node[0], node.output
    if node.op == "Reshape" and not b.is_common(y.shape):  # It has a 0 or a -1 that only a run will show.
        return b.redo(node, True, {0: b.view(x, True), 1: [b.size, *items(node[1])]})
    return [b.regroup(b.values[x].tensor, _usual_shape(b, node, y))]


@_rule("Transpose")
def _transpose(b: BatchBuilder, node: Node) -> list[Tensor]:
    x, perm = node[0], node.attributes["perm"]
    # Where an axis of size 1 goes changes nothing in memory, so the batch stays first.
    if starts_with_one(x):
        moved = b.transpose(b.view(x, False), [0, *(axis for axis in perm if axis != 0)])
        return [b.regroup(moved, _usual_shape(b, node, node.output))]
    if perm[0] == 0 and not b.must_stack(x):
        return b.redo(node, False, {0: b.view(x, False)})
    return b.redo(node, True, {0: b.view(x, True)}, perm=[0, *(axis + 1 for axis in perm)])


@_rule("Expand")
def _expand(b: BatchBuilder, node: Node) -> list[Tensor]:
    stacked = not starts_with_one(node.output)
    return b.redo(node, stacked, {0: b.view(node[0], stacked, node.output.rank)})


# Ops that have a batch of their own


@_rule("AveragePool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool", "MaxPool")
@_rule("BatchNormalization", "InstanceNormalization", "LRN")
@_rule("Conv", "ConvTranspose", "DepthToSpace", "Multinomial", "SpaceToDepth")
@_rule("GridSample", varying=EVERY_OPERAND)
def _with_batch_first(b: BatchBuilder, node: Node) -> list[Tensor]:
    if len(node.outputs) > 1:
        raise Mil2OnnxError("its further results are taken over its whole first axis")
    return b.redo(node, False, _views(b, node, False))


@_rule("Resize")
def _resize(b: BatchBuilder, node: Node) -> list[Tensor]:
    x, sizes = node[0], node.optional(3)
    is_plain = "axes" not in node.attributes and node.attributes["keep_aspect_ratio_policy"] == "stretch"
    scales = node.optional(2)
    if sizes:
        keeps_first = items(sizes)[0] == x.shape[0]
    else:
        keeps_first = scales is not None and scales.load is not None and scales.load()[0] == 1
    if not (is_plain and keeps_first) or node.optional(1):
        raise Mil2OnnxError("it may resize its first axis")
    new_sizes = list(b.batch_shape(items(sizes), False)) if sizes else None
    return b.redo(node, False, {0: b.view(x, False), 3: new_sizes})


def _merged_into(b: BatchBuilder, x: Tensor, axis: int) -> Tensor:
    """`x` with the batch folded into `axis` in place of the first."""
    before, (own, *after) = x.shape[:axis], x.shape[axis:]
    apart = b.regroup(b.view(x, True), (b.size, *before, *([] if own == 1 else [own]), *after))
    return b.regroup(b.move_axis(apart, 0, axis), (*before, b.size * own, *after))


def _with_batch_at(b: BatchBuilder, node: Node, operands: dict[int, int], results: list[int]) -> list[Tensor]:
    """Batches an op that has a batch of its own, at these axes of its operands and of its results."""
    merged = {i: _merged_into(b, node[i], axis) for i, axis in operands.items() if node.optional(i)}
    types = [
        (y.dtype, (*y.shape[:axis], b.size * y.shape[axis], *y.shape[axis + 1 :]))
        for y, axis in zip(node.outputs, results)
    ]
    outputs = b.emit(node.op, b.operands(node, merged), node.attributes, types)
    stacks = []
    for y, axis, output in zip(node.outputs, results, outputs):
        before, (own, *after) = y.shape[:axis], y.shape[axis:]
        apart = b.regroup(output, (*before, b.size, *([] if own == 1 else [own]), *after))
        stacks.append(b.regroup(b.move_axis(apart, axis, 0), _usual_shape(b, node, y)))
    return stacks


@_rule("GRU", "LSTM", "RNN", varying=(0, 4, 5, 6))
def _recurrent(b: BatchBuilder, node: Node) -> list[Tensor]:
    if node.attributes["layout"]:
        raise Mil2OnnxError("its own batch comes first")
    # The operands are the sequence, the lengths and the states; the results are the sequence and the states.
    return _with_batch_at(b, node, {0: 1, 4: 0, 5: 1, 6: 1}, [2, 1, 1])


@_rule("ReverseSequence", varying=EVERY_OPERAND)
def _reverse_sequence(b: BatchBuilder, node: Node) -> list[Tensor]:
    axis = node.attributes["batch_axis"]
    return _with_batch_at(b, node, {0: axis, 1: 0}, [axis])


# Indices


@_rule("Gather", varying=EVERY_OPERAND)
def _gather(b: BatchBuilder, node: Node) -> list[Tensor]:
    data, indices = node.operands
    axis = axis_index(node.attributes["axis"], data.rank)
    if not b.varies(indices):
        stacked = b.must_stack(data, [axis])
        return b.redo(node, stacked, {0: b.view(data, stacked)}, axis=_shifted(axis, stacked))
    if not b.varies(data):
        if axis == 0:
            stacked = b.must_stack(indices)
            return b.redo(node, stacked, {1: b.view(indices, stacked)})
        return [b.move_axis(b.Gather(b.shared(data), b.view(indices, True), axis=axis), axis, 0)]
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    operands = [
        b.move_axis(b.view(data, True), axis + 1, 1),
        b.Unsqueeze(b.cast(b.view(indices, True), I64), [indices.rank + 1]),
    ]
    shape = (b.size, *indices.shape, *before, *after)
    (rows,) = b.emit("GatherND", operands, {"batch_dims": 1}, [(data.dtype, shape)])
    # The axes of the indices now come first, and go back behind those that were before `axis`.
    of_indices = range(1, 1 + indices.rank)
    earlier = range(of_indices.stop, of_indices.stop + axis)
    return [b.transpose(rows, [0, *earlier, *of_indices, *range(earlier.stop, rows.rank)])]


@_rule("GatherND", varying=EVERY_OPERAND)
def _gather_by_coordinates(b: BatchBuilder, node: Node) -> list[Tensor]:
    batch_dims = node.attributes["batch_dims"]
    if not b.varies(node[0]) and batch_dims == 0:
        return b.redo(node, True, {1: b.view(node[1], True)})
    return b.redo(node, True, _views(b, node, True), batch_dims=batch_dims + 1)


@_rule("ScatterND", varying=EVERY_OPERAND)
def _scatter_by_coordinates(b: BatchBuilder, node: Node) -> list[Tensor]:
    # Each row of coordinates gets the number of its sample in front.
    views, rank = _views(b, node, True), node[1].rank
    samples = b.Unsqueeze(b.arange(b.size), list(range(1, rank + 1)))
    column = b.Expand(samples, [b.size, *node[1].shape[:-1], 1])
    return b.redo(node, True, {**views, 1: b.Concat(column, views[1], axis=rank)})


# Random ops


@_rule("RandomNormal", "RandomUniform")
def _draw(b: BatchBuilder, node: Node) -> list[Tensor]:
    y = node.output
    shape = _usual_shape(b, node, y)
    if dims.static(shape) is not None:
        return b.emit(node.op, [], node.attributes | {"shape": shape}, [(y.dtype, shape)])
    attributes = {name: value for name, value in node.attributes.items() if name != "shape"}
    return b.emit(
        f"{node.op}Like", [b.full(shape, 0, F32)], attributes | {"dtype": y.dtype}, [(y.dtype, shape)]
    )
