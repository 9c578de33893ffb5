"""Joins attentions that a model computes head by head, or for a few queries at a time."""

from dataclasses import dataclass, replace

from mil2onnx.graph import dims
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges, sliced
from mil2onnx.passes.layout import joined_heads, parted_heads


@dataclass(frozen=True)
class _Piece:
    """A block of a tensor: `source.transpose(perm)[ranges]`."""

    source: Tensor
    perm: tuple[int, ...]
    ranges: dict[int, range]


def _cut(x: Tensor) -> dict[int, range] | None:
    """The block of its node's operand that `x` is, if that node takes a fixed one."""
    if split := x.made_by("Split"):
        axis = axis_index(split.attributes["axis"], x.rank)
        sizes = dims.static([part.shape[axis] for part in split.outputs[: split.outputs.index(x) + 1]])
        return {axis: range(sum(sizes[:-1]), sum(sizes))} if sizes and len(split.outputs) > 1 else None
    node = x.made_by("Slice")
    if node is None or (ranges := known_ranges(node)) is None:
        return None
    fixed = fixed_ranges(node[0], ranges)
    return fixed if len(fixed) == len(ranges) and all(each.step == 1 for each in fixed.values()) else None


def _piece(x: Tensor) -> _Piece:
    perm, ranges = tuple(range(x.rank)), dict[int, range]()
    while node := x.node:
        if node.op == "Transpose":
            perm = tuple(node.attributes["perm"][axis] for axis in perm)
        elif (cut := _cut(x)) is not None:
            for axis, outer in ((perm.index(axis), outer) for axis, outer in cut.items()):
                inner = ranges.get(axis, range(len(outer)))
                ranges[axis] = outer[inner.start : inner.stop]
        else:
            break
        x = node[0]
    return _Piece(x, perm, ranges)


def _rejoined(b: Rewriter, parts: list[Tensor], axis: int) -> Tensor | None:
    """The parts side by side, if they lie like that in the tensor that they were cut from."""
    pieces = list(map(_piece, parts))
    first, axis = pieces[0], axis % parts[0].rank
    if axis not in first.ranges:
        return None
    end = first.ranges[axis].start
    for piece in pieces:
        own = piece.ranges.get(axis)
        if not own or own.start != end or piece != replace(first, ranges=first.ranges | {axis: own}):
            return None
        end = own.stop
    ranges = first.ranges | {axis: range(first.ranges[axis].start, end)}
    whole = sliced(b, first.source, {first.perm[i]: (each.start, each.stop, 1) for i, each in ranges.items()})
    return b.transpose(whole, first.perm)


def _for_all_queries(b: Rewriter, parts: list[Node]) -> Tensor | None:
    first, masks = parts[0], [part[3] for part in parts if part.optional(3)]
    if any(part.operands[1:3] != first.operands[1:3] for part in parts):
        return None
    if any(part[0].shape[-2] != part.output.shape[-2] for part in parts):
        return None
    query, mask = _rejoined(b, [part[0] for part in parts], -2), first.optional(3)
    if any(x.shape[-2:-1] not in ((), (1,)) or x is not mask for x in masks):
        has_own_rows = all(x.shape[-2:-1] == part[0].shape[-2:-1] for x, part in zip(masks, parts))
        if not has_own_rows or (mask := _rejoined(b, masks, -2)) is None:
            return None
    return query and b.Attention(query, first[1], first[2], mask, **first.attributes)


def _for_all_heads(b: Rewriter, parts: list[Node], axis: int) -> Tensor | None:
    """One attention for all heads, which lie along the last axis or on their own before the tokens."""
    first, mask = parts[0], parts[0].optional(3)
    lead = first.output.shape[:-2]
    if not lead or lead[1:] not in ((), (1,)) or any(x.shape[:-2] != lead for x in first.operands[:3]):
        return None
    shapes = [x.shape for x in first.operands]
    if any(part.optional(3) is not mask or [x.shape for x in part.operands] != shapes for part in parts):
        return None
    operands = [x for i in range(3) if (x := _rejoined(b, [part[i] for part in parts], axis))]
    if len(operands) < 3:
        return None
    if axis == -3:
        return b.Attention(*operands, mask, **first.attributes)
    heads = [parted_heads(b, b.reshape(x, [lead[0], *x.shape[-2:]]), len(parts)) for x in operands]
    if mask and mask.rank == 3 and len(lead) == 1:
        mask = b.Unsqueeze(mask, [1])
    mixed = joined_heads(b, b.Attention(*heads, mask, **first.attributes))
    return b.reshape(mixed, [*lead, *mixed.shape[1:]])


@rule("Concat")
def joined_attention(b: Rewriter, node: Node) -> Tensor | None:
    """Computes as one the attentions that a model has for each head, or for each few queries."""
    if not all(x.made_by("Attention", "Transpose") and len(b.users(x)) == 1 for x in node.operands):
        return None
    pieces, rank = list(map(_piece, node.operands)), node.output.rank
    perm = pieces[0].perm
    parts = [part for x in pieces if (part := b.private(x.source, "Attention")) and not x.ranges]
    if len(parts) < len(pieces) or any(piece.perm != perm for piece in pieces):
        return None
    if len({(part.attributes["scale"], len(part.inputs)) for part in parts}) > 1:
        return None
    axis = perm[node.attributes["axis"]] - rank
    if axis == -2:
        whole = _for_all_queries(b, parts)
    else:
        whole = _for_all_heads(b, parts, axis) if axis == -1 or (axis, rank) == (-3, 4) else None
    return whole and b.transpose(whole, perm)
