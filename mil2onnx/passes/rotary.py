"""Finds rotary position embeddings, for ONNX Runtime's one-node form of them."""

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.layout import stretched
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


def _half_table(b: Rewriter, angles: Tensor, width: int) -> Tensor | None:
    """[positions, width / 2], if `angles` are rows of a constant table whose halves are the same."""
    if angles.rank < 2 or angles.shape[-1] != width or set(angles.shape[:-2]) - {1}:
        return None
    table = angles
    while not table.is_constant and (
        step := table.made_by("Cast", "Gather", "Slice", "Squeeze", "Unsqueeze")
    ):
        keeps_rows = step.op != "Gather" or step.attributes["axis"] % step[0].rank < step[0].rank - 1
        if (
            not keeps_rows
            or step[0].shape[-1:] != (width,)
            or (step.op == "Slice" and table.rank - 1 in slice_ranges(step))
        ):
            return None
        table = step[0]
    values = folding.evaluate(table)
    if values is None or not np.array_equal(values[..., : width // 2], values[..., width // 2 :]):
        return None
    return b.slice(b.reshape(angles, angles.shape[-2:]), 1, 0, width // 2)


@rule("Add")
def rotary_embedding(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a rotary position embedding, x * cos + turned(x) * sin, as one node."""
    products = [b.private(each, "Mul") for each in node.operands]
    if not (products[0] and products[1]) or node.output.rank != 4 or not node.output.is_float:
        return None
    for x, cosines in either_way(products[0]):
        for turned, sines in either_way(products[1]):
            width = x.shape[-1] if x.rank == 4 else None
            if (
                not isinstance(width, int)
                or width % 2
                or not _is_turned(turned, x)
                or cosines.shape != sines.shape
            ):
                continue
            tables = [_half_table(b, angles, width) for angles in (cosines, sines)]
            if tables[0] and tables[1] and dims.static(x.shape[1:2]):
                return _rotated(b, x, tables[0], tables[1])
    return None


def _rotated(b: Rewriter, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """The op broadcasts neither a single position nor a single row, as the products do."""

    def emit(x: Tensor, **attributes: Dim) -> Tensor:
        rows = [b.Expand(table, [x.shape[-2], 1]) for table in (cosines, sines)]
        return b.emit("com.microsoft.RotaryEmbedding", [x, [0], *rows], attributes, [(x.dtype, x.shape)])[0]

    transpose = x.made_by("Transpose")
    if transpose is None or tuple(transpose.attributes["perm"]) != (0, 2, 1, 3):
        return emit(stretched(b, x, -2, cosines.shape[0]))
    # Before the transpose that parts the heads, which then cancels if the attention takes them unparted.
    parted = stretched(b, transpose[0], -3, cosines.shape[0])
    batch, positions, heads, width = parted.shape
    result = emit(b.reshape(parted, [batch, positions, heads * width]), num_heads=heads)
    return b.move_axis(b.reshape(result, parted.shape), 2, 1)
