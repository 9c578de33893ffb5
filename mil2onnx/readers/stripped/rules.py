"""What each op requires of shapes. A rule relates operands and results, so it works in both directions."""

import math
from collections.abc import Callable, Sequence

from mil2onnx import limits
from mil2onnx.mil.program import Literal
from mil2onnx.readers.stripped.network import Call, Value
from mil2onnx.readers.stripped.solver import (
    Conflict,
    Pending,
    Unknown,
    bound_sum,
    equate_all,
    equate_products,
)

COMPARISONS = ("equal", "not_equal", "less", "greater_equal")
ELEMENTWISE = ("add", "sub", "mul", "real_div", "maximum", "select", *COMPARISONS)
RULES: dict[str, Callable[[Call], None]] = {}
_SHAPE_ARITHMETIC_DEPTH = 8


def _rule(*kinds: str) -> Callable[[Callable[[Call], None]], Callable[[Call], None]]:
    def register(rule: Callable[[Call], None]) -> Callable[[Call], None]:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _of_rank(value: Value, rank: int) -> list[Unknown]:
    value.rank.fix(rank)
    return value.dims


def _add_rank(call: Call, added: int) -> None:
    bound_sum([(1, call.out.rank), (-1, call.one("x").rank)], added, added)


def _axes(axes: Sequence[int], value: Value) -> list[int]:
    for axis in axes:
        value.rank.narrow(axis + 1 if axis >= 0 else -axis, limits.RANK)
    positions = [axis % value.rank.require() for axis in axes]
    if len(set(positions)) < len(positions):
        raise Conflict
    return positions


def _without(dims: Sequence[Unknown], axes: Sequence[int]) -> list[Unknown]:
    return [dim for axis, dim in enumerate(dims) if axis not in axes]


def _elements(value: Value, depth: int = 0) -> list[Unknown | None] | None:
    """The contents of a short integer vector or scalar, followed through shape arithmetic."""
    call, constant = value.producer, value.constant
    if isinstance(constant, Literal) and constant.data.dtype.kind == "i":
        is_short = constant.data.ndim <= 1 and constant.data.size <= limits.RANK
        return [value.solver.known(int(n)) for n in constant.data.flat] if is_short else None
    if call and depth < _SHAPE_ARITHMETIC_DEPTH and value.rank.high <= 1:
        if call.kind == "shape" and call.one("x").shape is not None:
            return list(call.one("x").dims)
        if call.kind == "cast" and value.dtype.numpy.kind in "iu" and value.dtype.bits >= 16:
            return _elements(call.one("x"), depth + 1)
        if call.kind == "gather":
            source, indices = (_elements(call.one(name), depth + 1) for name in ("x", "indices"))
            picks = [index.number if index else None for index in indices or ()]
            if source and picks:
                return [source[i] if i is not None and 0 <= i < len(source) else None for i in picks]
        if call.kind == "concat" and not call.literal("interleave", "b", False):
            parts = [_elements(part, depth + 1) for part in call.given("values")]
            joined = [element for part in parts for element in part or ()]
            if None not in parts and len(joined) <= limits.RANK:
                return joined
    return [None] if value.shape in ((), (1,)) else None


def _per_axis(call: Call, name: str, value: Value) -> list[Unknown | None]:
    """An argument that has an element for each axis of `value`, and may be computed."""
    vector = call.one(name)
    if vector.rank.number == 0:
        value.rank.fix(1)
    else:
        _of_rank(vector, 1)[0].equate(value.rank)
    rank = value.rank.require()
    elements = _elements(vector)
    return elements if elements and len(elements) == rank else [None] * rank


def _broadcast(shapes: Sequence[Sequence[Unknown]], result: Sequence[Unknown], all_of_them: bool) -> None:
    for axis in range(-len(result), 0):
        out, dims = result[axis], [shape[axis] for shape in shapes if len(shape) >= -axis]
        for dim in dims:
            dim.narrow(0, max(1, out.high))
            if dim.low > 1:
                dim.equate(out)
            elif not dim.may_equal(out):
                dim.fix(1)
            elif dim.flexible:
                out.make_flexible()
        sources = {dim.root for dim in dims if dim.number != 1}
        if all_of_them and not sources:
            out.fix(1)
        elif all_of_them and len(sources) == 1:
            out.equate(sources.pop())


@_rule("const")
def _const(call: Call) -> None:
    """Requires nothing, as a constant's result is its operand."""


@_rule("cast", "clip", "cumsum", "gelu", "leaky_relu", "log", "relu", "softmax")
def _same_shape(call: Call) -> None:
    call.out.rank.equate(call.one("x").rank)
    equate_all(call.out.dims, call.one("x").dims)


@_rule(*ELEMENTWISE)
def _elementwise(call: Call) -> None:
    operands = [call.one(name) for name in (("cond", "a", "b") if call.kind == "select" else ("x", "y"))]
    rank = call.out.rank
    rank.narrow(max(v.rank.low for v in operands), max(v.rank.high for v in operands))
    for value in operands:
        value.rank.narrow(0, rank.high)
    for value in operands:
        others = [v.rank for v in operands if v.rank.root is not value.rank.root]
        if all(other.high <= value.rank.low or other.high < rank.low for other in others):
            rank.equate(value.rank)
    shapes = [value.dims for value in operands if value.rank.number is not None]
    _broadcast(shapes, call.out.dims, len(shapes) == len(operands))


@_rule("layer_norm")
def _layer_norm(call: Call) -> None:
    x = call.one("x")
    _same_shape(call)
    axes = _axes(call.literals("axes", "i", list(range(len(x.dims)))), x)
    for parameter in call.given("gamma", "beta"):
        if axes != sorted(axes) and parameter.weight:
            raise call.refusal("lists its axes out of order, which leaves the shape of its weights open")
        equate_all(_of_rank(parameter, len(axes)), [x.dims[axis] for axis in sorted(axes)])


@_rule("instance_norm")
def _instance_norm(call: Call) -> None:
    call.one("x").rank.narrow(3, 5)
    _same_shape(call)
    for parameter in call.given("gamma", "beta"):
        _of_rank(parameter, 1)[0].equate(call.out.dims[1])


@_rule("reduce_sum", "reduce_l2_norm")
def _reduce(call: Call) -> None:
    x, keep = call.one("x"), call.literal("keep_dims", "b", False)
    listed = call.literals("axes", "i", []) or list(range(x.rank.require()))
    _add_rank(call, 0 if keep else -len(listed))
    axes = _axes(listed, x)
    kept_as_ones = axes if keep else []
    for axis in kept_as_ones:
        call.out.dims[axis].fix(1)
    equate_all(_without(call.out.dims, kept_as_ones), _without(x.dims, axes))


@_rule("linear")
def _linear(call: Call) -> None:
    x, (outputs, inputs) = call.one("x"), _of_rank(call.one("weight"), 2)
    for bias in call.given("bias"):
        _of_rank(bias, 1)[0].equate(outputs)
    x.rank.narrow(1, limits.RANK)
    call.out.rank.equate(x.rank)
    x.dims[-1].equate(inputs)
    equate_all(call.out.dims, [*x.dims[:-1], outputs])


@_rule("matmul")
def _matmul(call: Call) -> None:
    def matrices(name: str) -> list[Unknown]:
        dims = call.one(name).dims
        if len(dims) < 2:
            raise call.refusal("multiplies by a vector, which type recovery does not cover")
        return [*dims[:-2], dims[-1], dims[-2]] if call.literal(f"transpose_{name}", "b", False) else dims

    x, y = matrices("x"), matrices("y")
    out = _of_rank(call.out, max(len(x), len(y)))
    equate_all([x[-1], *out[-2:]], [y[-2], x[-2], y[-1]])
    _broadcast([x[:-2], y[:-2]], out[:-2], True)


@_rule("scaled_dot_product_attention")
def _attention(call: Call) -> None:
    operands = [call.one(name) for name in ("query", "key", "value")]
    call.out.rank.narrow(3, limits.RANK)
    for operand in operands:
        operand.rank.equate(call.out.rank)
    query, key, value = (operand.dims for operand in operands)
    equate_all(key, [*query[:-2], value[-2], query[-1]])
    equate_all(value[:-2], query[:-2])
    equate_all(call.out.dims, [*query[:-1], value[-1]])
    for mask in call.given("attn_mask"):
        mask.rank.narrow(0, len(query))
        _broadcast([mask.dims], attention_scores(call), False)


def attention_scores(call: Call) -> list[Unknown]:
    return [*call.one("query").dims[:-1], call.one("key").dims[-2]]


@_rule("conv", "conv_transpose")
def _conv(call: Call) -> None:
    rank = call.out.rank
    rank.narrow(3, 5)
    for name in "x", "weight":
        call.one(name).rank.equate(rank)
    for name in {"strides", "dilations"} & call.arguments.keys():
        rank.fix(2 + len(call.literals(name, "i")))
    x, weight, out = call.one("x").dims, call.one("weight").dims, call.out.dims
    spatial, groups = len(x) - 2, call.literal("groups", "i", 1)
    strides, dilations = (call.literals(name, "i", [1] * spatial) for name in ("strides", "dilations"))
    pad_type = call.literal("pad_type", "O", "valid").lower()
    pads = call.literals("pad", "i", [0] * 2 * spatial) if pad_type == "custom" else [0] * 2 * spatial
    if len(pads) != 2 * spatial or min(groups, *strides, *dilations) < 1:
        raise Conflict
    out[0].equate(x[0])
    for bias in call.given("bias"):
        _of_rank(bias, 1)[0].equate(out[1])
    wide, narrow = (x, out) if call.kind == "conv" else (out, x)
    weight[0].equate(narrow[1])
    bound_sum([(groups, weight[1]), (-1, wide[1])], 0, 0)
    if sized := "output_shape" in call.arguments:
        equate_all(out, [call.out.solver.known(size) for size in call.literals("output_shape", "i")])
    for axis, (stride, dilation) in enumerate(zip(strides, dilations)):
        terms = [(1, wide[2 + axis]), (-stride, narrow[2 + axis])]
        # With a stride, several input lengths give the same output length. A transposed convolution
        # gives the shortest of them, unless `output_shape` names another.
        slack = stride - 1 if call.kind == "conv" or sized else 0
        if pad_type in ("same", "same_lower"):
            bound_sum(terms, -slack, 0)
        else:
            least = 1 - stride - dilation - pads[2 * axis] - pads[2 * axis + 1]
            bound_sum([*terms, (-dilation, weight[2 + axis])], least, least + slack)


@_rule("upsample_nearest_neighbor")
def _upsample(call: Call) -> None:
    call.out.rank.narrow(3, limits.RANK)
    _add_rank(call, 0)
    x, out = call.one("x").dims, call.out.dims
    equate_all(x[:-2], out[:-2])
    for axis, name in (-2, "scale_factor_height"), (-1, "scale_factor_width"):
        scale = call.literal(name, "if", 1)
        if not 0 < scale <= limits.DIMENSION:
            raise Conflict
        if scale == int(scale):
            bound_sum([(int(scale), x[axis]), (-1, out[axis])], 0, 0)
        elif (size := x[axis].number) is not None:
            out[axis].fix(math.floor(size * scale))


@_rule("shape")
def _shape(call: Call) -> None:
    _of_rank(call.out, 1)[0].equate(call.one("x").rank)


@_rule("reshape")
def _reshape(call: Call) -> None:
    sizes = _per_axis(call, "shape", call.out)
    x, out = call.one("x"), call.out.dims
    for size, dim in zip(sizes, out):
        if size and size.low > 0:
            dim.equate(size)
    for axis, size in enumerate(sizes, -len(sizes)):
        if size and size.number == 0:
            out[axis].equate(x.dims[axis] if len(x.dims) >= -axis else x.solver.known(1))
    equate_products(x.dims, out)


@_rule("transpose")
def _transpose(call: Call) -> None:
    perm = call.literals("perm", "i")
    x = _of_rank(call.one("x"), len(perm))
    equate_all(_of_rank(call.out, len(perm)), [x[axis] for axis in _axes(perm, call.out)])


@_rule("expand_dims", "squeeze")
def _ones(call: Call) -> None:
    x, expands = call.one("x"), call.kind == "expand_dims"
    if expands or "axes" in call.arguments:
        listed = call.literals("axes", "i")
    else:
        listed = [axis for axis, dim in enumerate(x.dims) if dim.low <= 1 and dim.require() == 1]
    _add_rank(call, len(listed) if expands else -len(listed))
    longer, shorter = (call.out, x) if expands else (x, call.out)
    axes = _axes(listed, longer)
    for axis in axes:
        longer.dims[axis].fix(1)
    equate_all(_without(longer.dims, axes), shorter.dims)


@_rule("tile")
def _tile(call: Call) -> None:
    _add_rank(call, 0)
    for times, dim, out in zip(_per_axis(call, "reps", call.out), call.one("x").dims, call.out.dims):
        if times and times.low > 0:
            equate_products([times, dim], [out])


def _joined(whole: Value, parts: Sequence[Value], listed_axis: int) -> list[Unknown]:
    """The lengths of the parts along the axis."""
    for part in parts:
        part.rank.equate(whole.rank)
    (axis,) = _axes([listed_axis], whole)
    for part in parts:
        equate_all(_without(part.dims, [axis]), _without(whole.dims, [axis]))
    lengths = [part.dims[axis] for part in parts]
    bound_sum([(-1, whole.dims[axis]), *((1, length) for length in lengths)], 0, 0)
    return lengths


@_rule("concat")
def _concat(call: Call) -> None:
    parts = call.given("values")
    call.out.rank.narrow(1, limits.RANK)
    if any(part.rank.high <= 1 for part in parts):  # A scalar counts as a vector of one element.
        lengths = [(1, part.dims[0] if part.dims else part.solver.known(1)) for part in parts]
        bound_sum([(-1, _of_rank(call.out, 1)[0]), *lengths], 0, 0)
    elif call.out.rank.low > 1 or any(part.rank.low > 1 for part in parts):
        _joined(call.out, parts, call.literal("axis", "i"))


@_rule("split")
def _split(call: Call) -> None:
    lengths = _joined(call.one("x"), call.outputs, call.literal("axis", "i"))
    if "split_sizes" in call.arguments:
        equate_all(lengths, [call.out.solver.known(size) for size in call.literals("split_sizes", "i")])
    else:
        equate_all(lengths[1:], lengths[:-1])


@_rule("gather")
def _gather(call: Call) -> None:
    x, indices, batch = call.one("x"), call.one("indices"), call.literal("batch_dims", "i", 0)
    bound_sum([(1, x.rank), (1, indices.rank), (-1, call.out.rank)], 1 + batch, 1 + batch)
    (axis,) = _axes([call.literal("axis", "i", 0)], x)
    equate_all(x.dims[:batch], indices.dims[:batch])
    equate_all(call.out.dims, [*x.dims[:axis], *indices.dims[batch:], *x.dims[axis + 1 :]])


@_rule("slice_by_index")
def _slice(call: Call) -> None:
    x = call.one("x")
    begins, ends = (_per_axis(call, name, x) for name in ("begin", "end"))
    rank = len(x.dims)
    strides = call.literals("stride", "i", [1] * rank)
    masks = [call.literals(f"{name}_mask", "b", [False] * rank) for name in ("begin", "end", "squeeze")]
    from_edge, to_edge, is_index = masks
    if any(len(listed) != rank for listed in (strides, *masks)) or 0 in strides:
        raise Conflict
    kept = [axis for axis in range(rank) if not is_index[axis]]
    for axis, out in zip(kept, _of_rank(call.out, len(kept))):
        try:
            begin, end = _bound(begins[axis], from_edge[axis]), _bound(ends[axis], to_edge[axis])
        except Pending:
            continue
        dim, stride = x.dims[axis], strides[axis]
        reach = max(abs(begin or 0), abs(end or 0))
        if dim.number is not None or (stride > 0 and end and min(begin or 0, end) >= 0 and dim.low >= reach):
            out.fix(len(range(dim.low)[begin:end:stride]))
        elif stride > 0 and (begin or 0) >= 0 and (end is None or end < 0):
            dropped = (begin or 0) - (end or 0)
            bound_sum([(1, dim), (-stride, out)], dropped - stride + 1, dropped)


def _bound(position: Unknown | None, masked: bool) -> int | None:
    if masked:
        return None
    if position is None:
        raise Pending
    return position.require()
