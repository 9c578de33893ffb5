"""Keeps a token's cost from growing with the part of a cache that is not in use yet.

Models for the Neural Engine attend over their whole cache and mask the rest, and some write to it by blending
all its rows. A cache's rows are its last axis but one.
"""

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import Ranges
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges, past_other_writes, sliced
from mil2onnx.passes.composites import scattered, slice_positions
from mil2onnx.passes.hidden_keys import AS_GOOD_AS_INFINITE, hidden_keys
from mil2onnx.passes.layout import stretched
from mil2onnx.passes.matching import either_way, is_along
from mil2onnx.passes.poolings import count_to_last

_LEAST_ROWS = 128  # With fewer, finding the rows in use costs more than reading them all.
_MOST_STEPS = 12  # Between a state and its attention.
_ELEMENTWISE = ("Add", "Cast", "Mul", "Sub", "Where")


@rule("Attention")
def visible_keys_only(b: Rewriter, node: Node) -> Tensor | None:
    """Attends over a cache only up to the last key that the mask leaves visible."""
    query, key, value, mask = node[0], node[1], node[2], node.optional(3)
    rows = key.shape[-2]
    if mask is None or not isinstance(rows, int) or rows < _LEAST_ROWS:
        return None
    if mask.shape[-1:] != (rows,) or value.shape[-2] != rows:
        return None
    count = visible_count(b, mask, rows)
    keys, values = (_first_rows(b, x, count, {}, _MOST_STEPS) for x in (key, value))
    if keys is None or values is None:
        return None
    return b.Attention(query, keys, values, b.slice(mask, -1, 0, count), **node.attributes)


def visible_count(b: Rewriter, mask: Tensor, rows: int) -> Dim:
    """How many of a cache's rows there are up to the last that the mask leaves visible."""
    is_hidden = hidden_keys(b, mask, AS_GOOD_AS_INFINITE)  # Nothing limits the keys in a state.
    return count_to_last(b, [(b.Not(is_hidden), -1)], rows)


def _first_rows(b: Rewriter, x: Tensor, count: Dim, layer: Ranges, steps: int) -> Tensor | None:
    """The first `count` rows of `x[layer]` with no others computed, if `x` comes from a state."""
    x, axis = past_other_writes(x, fixed_ranges(x, layer)), x.rank - 2
    node = x.node
    if x in b.states:
        return sliced(b, x, layer | {axis: (0, count, 1)})
    if node is None or steps == 0:
        return None
    if node.op == "SliceUpdate":
        return _first_rows_after_write(b, node, count, layer, steps - 1)
    if layer:
        return None
    if node.op in _ELEMENTWISE:
        parts = [_first_rows(b, y, count, {}, steps - 1) if _has_rows(y) else None for y in node.operands]
        if not any(parts):
            return None
        operands = [
            part or (b.slice(y, -2, 0, count) if _has_rows(y) else y) for part, y in zip(parts, node.operands)
        ]
        return b.emit(node.op, operands, node.attributes)[0]
    if node.op not in ("Slice", "Expand", *RESHAPES) or node[0].shape[-2:] != x.shape[-2:]:
        return None
    if node.op == "Slice":
        ranges = known_ranges(node)
        is_layer = ranges is not None and all(each < axis for each in ranges)
        return _first_rows(b, node[0], count, ranges or {}, steps - 1) if is_layer else None
    if (part := _first_rows(b, node[0], count, {}, steps - 1)) is None:
        return None
    shape = [*x.shape[:-2], count, x.shape[-1]]
    return b.Expand(part, [*x.shape[:-2], 1, 1]) if node.op == "Expand" else b.reshape(part, shape)


def _has_rows(x: Tensor) -> bool:
    return x.rank >= 2 and x.shape[-2] != 1


def _first_rows_after_write(b: Rewriter, write: Node, count: Dim, layer: Ranges, steps: int) -> Tensor | None:
    x, update, axis, ranges = write[0], write[5], write[0].rank - 2, known_ranges(write) or {}
    written_layer = {each: bounds for each, bounds in ranges.items() if each != axis}
    fixed = fixed_ranges(x, layer)
    if len(fixed) < len(layer) or len(fixed) != len(written_layer) or fixed != fixed_ranges(x, written_layer):
        return None
    if axis not in ranges:
        return _first_rows(b, update, count, {}, steps)
    if (before := _first_rows(b, x, count, layer, steps)) is None:
        return None
    rows = slice_positions(b, write)[axis]
    wanted = b.Squeeze(b.NonZero(b.Less(rows, count)), [0])
    return scattered(b, before, {axis: b.Gather(rows, wanted)}, b.Gather(update, wanted, axis=axis))


@rule("Add", "Where")
def blend_as_write(b: Rewriter, node: Node) -> Tensor | None:
    """Writes only the chosen rows of a state that is updated as `state * (1 - chosen) + new * chosen`."""
    blend = _blend(node) if b.users(node.output) == [None] else None
    if blend is None:
        return None
    state, chosen, new = blend
    if state not in b.states or state.shape != node.output.shape or not is_along(chosen, state, -2):
        return None
    rows = b.Squeeze(b.NonZero(b.reshape(chosen, [-1])), [0])
    old = b.Gather(state, rows, axis=-2)
    chosen = b.Gather(chosen, rows, axis=-2)
    if _has_rows(new):  # A flexible number of rows may turn out to be one, which serves for all.
        new = b.Gather(stretched(b, new, -2, state.shape[-2]), rows, axis=-2)
    if node.op == "Where":
        update = b.Where(chosen, new, old)
    else:
        update = b.Add(b.Mul(old, b.Sub(1, chosen)), b.Mul(new, chosen))
    return scattered(b, state, {state.rank - 2: rows}, update)


def _blend(node: Node) -> tuple[Tensor, Tensor, Tensor] | None:
    """What is kept, the weights of what is new, and what is new."""
    if node.output.rank < 2 or dims.low(node.output.shape[-2]) < _LEAST_ROWS:
        return None
    if node.op == "Where":
        return node[2], node[0], node[1]
    for first, second in either_way(node):
        kept, added = first.made_by("Mul"), second.made_by("Mul")
        for state, rest in either_way(kept) if kept else ():
            complement = rest.made_by("Sub")
            for new, chosen in either_way(added) if added else ():
                if complement and complement[0].scalar() == 1 and complement[1] is chosen:
                    return state, chosen, new
    return None
