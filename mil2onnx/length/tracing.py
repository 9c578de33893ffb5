"""Follows the padded places from a model's inputs to its outputs, and makes sure that they stay apart.

What a tokenizer pads with is not in the model. So no result for the text may depend on it.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.length.probe import Probe
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges
from mil2onnx.passes.token_axes import Axes, aligned_axes, key_axes, weighing


class _Padded(NamedTuple):
    axes: Axes
    is_arbitrary: bool  # Whether the values at the padded places depend on what the text is padded with.


def _refuse(node: Node) -> NoReturn:
    origin = node.origin
    place = f" ({printable(origin.place)})" if origin.place else ""
    raise Mil2OnnxError(
        f"`length` does not go with this model: {printable(origin.kind)} '{printable(origin.name)}'{place} "
        "reads the padding, so the results for a shorter text would depend on what it is padded with"
    )


def output_axes(
    graph: Graph,
    token_axes: Mapping[Tensor, Axes],
    masks: Collection[Tensor],
    length: int,
    probes: list[Probe],
) -> list[Axes]:
    """Where each output has its tokens. `masks` are the inputs whose values for padding are known."""
    padded = {x: _Padded(axes, x not in masks) for x, axes in token_axes.items()}
    for node in graph.nodes:
        inner = [x for each in node.subgraphs for x in (*each.outputs, *_read_in(each))]
        if any(x in padded and padded[x].is_arbitrary for x in inner):
            _refuse(node)
        given = {index: padded[x] for index, x in enumerate(node.inputs) if x and x in padded}
        if given and node.op != "Shape" and (result := _after(node, given, length, probes)).axes:
            padded |= dict.fromkeys(node.outputs, result)
    return [padded[y].axes if y in padded else () for y in graph.outputs]


def _read_in(graph: Graph) -> list[Tensor]:
    return [x for node in graph.walk() for x in node.operands]


def _after(node: Node, given: dict[int, _Padded], length: int, probes: list[Probe]) -> _Padded:
    places = {(index, axis) for index, each in given.items() for axis in each.axes}
    arbitrary = {(index, axis) for index, axis in places if given[index].is_arbitrary}
    arbitrary = {place for place in arbitrary if not all(_is_unread(node, *place, p) for p in probes)}
    carried = {
        axis: places & (_carried(node, axis) or {}).items()
        for axis in range(-node.output.rank, 0)
        if node.output.shape[axis] == length
    }
    axes, unaccounted = [axis for axis in carried if carried[axis]], arbitrary.difference(*carried.values())
    masked = weighing(node)
    if unaccounted and masked and all(probe.hides_padding(masked) for probe in probes):
        unaccounted -= key_axes(node).items()
        axes += [-1] if node.op == "Softmax" else []
    if unaccounted:
        _refuse(node)
    # Ids may make the mask too, but what they look up is for the tokenizer to say.
    is_embedding = node.op == "Gather" and node[0].is_constant and node[0].is_float and node[0].rank > 1
    return _Padded(tuple(axes), bool(arbitrary) or is_embedding)


def _carried(node: Node, axis: int) -> dict[int, int] | None:
    """The operands' axes as `aligned_axes` gives them, but a place may also read those before it."""
    if node.op != "CumSum":
        return aligned_axes(node, axis)
    along = node[1].scalar()
    is_other = along is not None and axis_index(int(along), node[0].rank) != node[0].rank + axis
    return {0: axis} if is_other or not node.attributes["reverse"] else None


def _is_unread(node: Node, index: int, axis: int, probe: Probe) -> bool:
    """Whether the node picks none of this operand's padded places, or gives them all no weight."""
    x = node[index]
    if node.op == "Slice" and index == 0:
        taken = fixed_ranges(x, known_ranges(node) or {}).get(x.rank + axis)
        return taken is not None and taken.stop <= probe.count
    if node.op == "Gather" and index == 0:
        indices = (
            probe.value(node[1]) if axis_index(node.attributes["axis"], x.rank) == x.rank + axis else None
        )
        return indices is not None and bool(((indices >= 0) & (indices < probe.count)).all())
    if node.op == "MatMul" and min(each.rank for each in node.operands) >= 2 and axis == (-1, -2)[index]:
        weights, axis = probe.value(node[1 - index]), (-2, -1)[index]
    elif node.op == "Mul":
        weights = probe.value(node[1 - index])
    elif node.op == "Where" and index and (flags := probe.value(node[0])) is not None:
        weights = flags if index == 1 else ~flags
    else:
        return False
    if weights is None or weights.ndim < -axis or weights.shape[axis] == 1:
        return False
    return not np.moveaxis(weights, axis, 0)[probe.count :].any()
