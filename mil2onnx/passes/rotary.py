"""Finds rotary position embeddings, for ONNX Runtime's one-node form of them."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.layout import before_head_swap, stretched
from mil2onnx.passes.matching import either_way, with_scalar


def _is_half(part: Tensor, x: Tensor, index: int) -> bool:
    """Whether `part` is the first or the second half of the last axis of `x`."""
    node, half = part.made_by("Slice", "Split"), x.shape[3] // 2
    if node is None or node[0] is not x or part.shape != (*x.shape[:3], half):
        return False
    if node.op == "Split":
        return len(node.outputs) == 2 and node.outputs[index] is part
    ranges = slice_ranges(node)
    return list(ranges) == [3] and ranges[3][::2] == (index * half, 1)


def _is_turned(turned: Tensor, x: Tensor) -> bool:
    """Whether `turned` is (-second half, first half) of `x`."""
    concat = turned.made_by("Concat")
    if concat is None or len(concat.inputs) != 2 or turned.shape != x.shape:
        return False
    back, factor = with_scalar(concat[0], "Mul") or (concat[0], 1)
    return factor == -1 and _is_half(back, x, 1) and _is_half(concat[1], x, 0)


def _repeats_its_half(angles: Tensor, width: int) -> bool:
    """Whether the halves of the last axis are the same: in a constant table, or as they are computed."""
    x = angles
    while not x.is_constant and (earlier := _before_step_on_rows(x)) and earlier.shape[-1:] == (width,):
        x = earlier
    if concat := x.made_by("Concat"):
        is_last_axis = concat.attributes["axis"] in (-1, x.rank - 1)
        if is_last_axis and len(concat.inputs) == 2 and concat[0] is concat[1]:
            return True
    values = folding.evaluate(x)
    return values is not None and np.array_equal(values[..., : width // 2], values[..., width // 2 :])


def _before_step_on_rows(x: Tensor) -> Tensor | None:
    """What `x` is made from, by a step that treats all elements of the last axis alike."""
    if scaled := with_scalar(x, "Mul"):
        return scaled[0]
    if gather := x.made_by("Gather"):
        return gather[0] if gather.attributes["axis"] not in (-1, gather[0].rank - 1) else None
    if cut := x.made_by("Slice"):
        return cut[0] if x.rank - 1 not in slice_ranges(cut) else None
    step = x.made_by("Cast", "Cos", "Sin", *RESHAPES)
    return step[0] if step else None


def _is_by_position(angles: Tensor, width: int) -> bool:
    """Whether they are [positions, width], the same for each head."""
    return angles.rank >= 2 and angles.shape[-1] == width and set(angles.shape[:-2]) <= {1}


def _head_width(x: Tensor) -> int | None:
    """That of [batch, heads, positions, width], if it is even and the heads are fixed."""
    sizes = dims.static(x.shape[1::2]) if x.rank == 4 and x.is_float else None
    return sizes[1] if sizes and sizes[1] % 2 == 0 else None


@dataclass(frozen=True)
class Rotation:
    """x * cosines + turned(x) * sines, where x is [batch, heads, positions, width].

    The angles are as wide as a head, with two equal halves, or as wide as one half.
    """

    x: Tensor
    cosines: Tensor
    sines: Tensor


def rotation(result: Tensor) -> Rotation | None:
    node = result.made_by("Add", "Concat") if result.rank == 4 else None
    if node is None or len(node.inputs) != 2:
        return None
    return _of_whole_heads(node) if node.op == "Add" else _of_halves(node)


def _of_whole_heads(total: Node) -> Rotation | None:
    straight, crossed = (each.made_by("Mul") for each in total.operands)
    if not (straight and crossed):
        return None
    for (x, cosines), (turned, sines) in product(either_way(straight), either_way(crossed)):
        if not ((width := _head_width(x)) and _is_turned(turned, x) and cosines.shape == sines.shape):
            continue
        if all(_is_by_position(y, width) and _repeats_its_half(y, width) for y in (cosines, sines)):
            return Rotation(x, cosines, sines)
    return None


def _of_halves(concat: Node) -> Rotation | None:
    """Finds (front * cos - back * sin, back * cos + front * sin), as ANEMLL's Llama has it."""
    first, second = concat[0].made_by("Sub"), concat[1].made_by("Add")
    terms = [
        x.node for half in (first, second) if half for x in half.operands if x.node and x.node.op == "Mul"
    ]
    if len(terms) < 4 or concat.attributes["axis"] not in (-1, 3):
        return None
    added = {frozenset(term.operands) for term in terms[2:]}
    for (front, cosines), (back, sines) in product(*map(either_way, terms[:2])):
        x = front.node[0] if front.node and front.node.inputs else front
        if (width := _head_width(x)) and _is_half(front, x, 0) and _is_half(back, x, 1):
            are_angles = cosines.shape == sines.shape and _is_by_position(cosines, width // 2)
            if are_angles and added == {frozenset((back, cosines)), frozenset((front, sines))}:
                return Rotation(x, cosines, sines)
    return None


@rule("Add", "Concat")
def rotary_embedding(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a rotary position embedding, x * cos + turned(x) * sin, as one node."""
    found = rotation(node.output) if all(len(b.users(each)) <= 1 for each in node.operands) else None
    if found is None:
        return None
    return _rotated(b, found.x, *(half_table(b, y, found.x.shape[3]) for y in (found.cosines, found.sines)))


def half_table(b: Rewriter, angles: Tensor, width: Dim) -> Tensor:
    """The angles of half a head, [positions, width / 2], which is all that the runtime's ops take."""
    return b.slice(b.reshape(angles, angles.shape[-2:]), 1, 0, width // 2)


def _rotated(b: Rewriter, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Adds a RotaryEmbedding, expanding a single position or row first, as the op broadcasts neither."""

    def emit(x: Tensor, **attributes: Dim) -> Tensor:
        rows = [b.Expand(table, [x.shape[-2], 1]) for table in (cosines, sines)]
        return b.emit("com.microsoft.RotaryEmbedding", [x, [0], *rows], attributes, [(x.dtype, x.shape)])[0]

    if (by_position := before_head_swap(x)) is None:
        return emit(stretched(b, x, -2, cosines.shape[0]))
    # Before the transpose that parts the heads, which then cancels if the attention takes them unparted.
    parted = stretched(b, by_position, -3, cosines.shape[0])
    batch, positions, heads, width = parted.shape
    result = emit(b.reshape(parted, [batch, positions, heads * width]), num_heads=heads)
    return b.move_axis(b.reshape(result, parted.shape), 2, 1)
