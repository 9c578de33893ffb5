"""Gives GroupQueryAttention its query, key and value from one product, and lets it rotate them itself.

Each node costs a token several microseconds, which adds up over a small decoder's layers.
"""

from dataclasses import dataclass

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.block_matrix import stored_integers
from mil2onnx.passes.cache_writes import known_ranges
from mil2onnx.passes.cached_attention import GROUP_QUERY_ATTENTION, written_rows
from mil2onnx.passes.layout import before_head_swap
from mil2onnx.passes.rotary import half_table, rotation

_ROTARY_WIDTH_STEP = 16  # The op rotates only heads that are a multiple of this wide.


@dataclass(frozen=True)
class _Projection:
    linear: Node
    angles: tuple[Tensor, Tensor] | None  # The cosines and sines that rotate its result.


def _unreshaped(x: Tensor) -> Tensor:
    while step := x.made_by(*RESHAPES):
        x = step[0]
    return x


def _length_check(operand: Tensor) -> Node | None:
    split = operand.made_by("Split")
    return split if split and len(split.outputs) == 1 else None


def _projection(operand: Tensor, width: int) -> _Projection | None:
    """The layer that makes an operand of [1, positions, heads * width], with at most a rotation after it."""
    check, angles = _length_check(operand), None
    x = _unreshaped(check[0] if check else operand)
    if (rotated := before_head_swap(x)) and (found := rotation(rotated)):
        parted = before_head_swap(found.x)
        if parted is None or (parted.shape[0], *parted.shape[2:]) != (1, operand.shape[2] // width, width):
            return None
        x, angles = _unreshaped(parted), (found.cosines, found.sines)
    linear = x.made_by("Linear")
    is_whole = x.rank == 3 and (x.shape[0], x.shape[2]) == (1, operand.shape[2])
    return _Projection(linear, angles) if linear and is_whole else None


def _can_stack(b: Rewriter, linears: list[Node]) -> bool:
    """Whether they are layers of one input, with biases alike, whose weights nothing else needs."""
    if len({(linear[0], len(linear.inputs)) for linear in linears}) > 1:
        return False
    biases = [(linear[2], linear[1].shape[:1]) for linear in linears if linear.optional(2)]
    has_plain_biases = all(bias.is_constant and bias.shape == shape for bias, shape in biases)
    return has_plain_biases and all(len(b.users(linear[1])) == 1 for linear in linears)


def _table(b: Rewriter, angles: Tensor, rows: tuple[Dim, Dim], capacity: Dim, width: int) -> Tensor | None:
    """The constant table of which `angles` are just these rows, as [capacity or more, width / 2]."""
    cut = _unreshaped(angles).made_by("Slice")
    if cut is None or not cut[0].is_constant or cut.output.shape[-2:] != angles.shape[-2:]:
        return None
    table = cut[0]
    if known_ranges(cut) != {table.rank - 2: (*rows, 1)} or dims.low(table.shape[-2]) < dims.high(capacity):
        return None
    return half_table(b, table, width)


@rule(GROUP_QUERY_ATTENTION)
def packed_projections(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Makes a decoder's quantised query, key and value in one product, and rotates them inside attention."""
    operands, (_, _, capacity, width) = node.operands[:3], node[3].shape
    # A query that is also read elsewhere would be computed twice.
    if not isinstance(width, int) or width % _ROTARY_WIDTH_STEP or len(b.users(operands[0])) > 1:
        return None
    query, key, value = (_projection(x, width) for x in operands)
    if not (query and key and value) or query.angles != key.angles or value.angles:
        return None
    linears = [query.linear, key.linear, value.linear]
    tables = [_table(b, angles, written_rows(node), capacity, width) for angles in query.angles or ()]
    if None in tables or not _can_stack(b, linears):
        return None
    weight = b.Concat(*(linear[1] for linear in linears), axis=0)
    if stored_integers(weight) is None:  # They are dense, or in different forms.
        return None

    bias = b.Concat(*(linear[2] for linear in linears), axis=0) if query.linear.optional(2) else None
    packed = b.Linear(query.linear[0], weight, bias)
    if check := next(filter(None, map(_length_check, operands)), None):
        (packed,) = b.split(packed, [check.output.shape[1]], 1)
    return b.emit(
        node.op,
        [packed, None, None, *node.inputs[3:7], *(tables or [None, None]), *node.inputs[9:]],
        {**node.attributes, "do_rotary": int(bool(tables))},
        [(F32, y.shape) for y in node.outputs],
    )
