"""Computes only the first places of a long axis, where each call finds how many of them matter.

A plan goes back through the graph, and notes how many places of each value are needed. A convolution needs a
few more than it gives, and a softmax needs all, but an attention needs no key that its mask hides.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.inference import items
from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter
from mil2onnx.passes.gates import Gate
from mil2onnx.passes.token_axes import aligned_axes, key_axes
from mil2onnx.passes.token_steps import with_shapes


class Reach(NamedTuple):
    """The first `times * n + plus` places of an axis, for some count n of 1 or more."""

    times: int = 1
    plus: int = 0

    def of(self, count: "Reach") -> "Reach":
        times = self.times * count.times
        return Reach(times, max(self.times * count.plus + self.plus, 1 - times))


COUNTED = Reach()
Needs: TypeAlias = dict[int, Reach]  # By axis, counted from the end. The other axes are needed whole.


def reaches(node: Node, axis: int) -> dict[int, tuple[int, Reach]] | None:
    """By operand, the axis and the reach on it that the first n places of the result's axis read."""
    spatial = node.output.rank + axis - 2
    if node.op == "Conv" and spatial >= 0 and node.attributes["auto_pad"] == "NOTSET":
        stride, dilation, before = (
            node.attributes[name][spatial] if name in node.attributes else default
            for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
        )
        width = (node[1].shape[axis] - 1) * dilation + 1
        return {0: (axis, Reach(stride, width - stride - before))} if isinstance(width, int) else None
    if node.op == "Pad" and node.attributes["mode"] == "constant" and not node.optional(3):
        amounts = dims.static(items(node[1]))
        return {0: (axis, Reach(1, -amounts[axis - node[0].rank]))} if amounts and min(amounts) >= 0 else None
    if node.op == "BatchNormalization" and spatial >= 0:
        return {0: (axis, Reach())}
    aligned = aligned_axes(node, axis)
    return None if aligned is None else {index: (each, Reach()) for index, each in aligned.items()}


def narrow_keys(attention: Node, reads: list[Needs], places: int) -> bool:
    """Reads only the counted keys of an attention, if it has this many and a mask for each."""
    keys = key_axes(attention)
    if 3 not in keys or any(attention[index].shape[axis] != places for index, axis in keys.items()):
        return False
    for index, axis in keys.items():
        reads[index][axis] = COUNTED
    return True


@dataclass(frozen=True)
class _Step:
    gives: Needs
    reads: list[Needs]  # By operand.
    gate: Gate | None  # Its operand is read no further than the count, and is then filled up with zeros.


class Plan(ABC):
    """What each node up to `last` has to compute. A subclass says which nodes drop places."""

    def __init__(self, graph: Graph, last: Node | None) -> None:
        # The nodes are added again after the last, and those of a subgraph cannot be.
        self.last = None if any(node.subgraphs for node in graph.nodes) else last
        self._needs: dict[Tensor, Needs] = {y: {} for y in graph.outputs}
        self._steps: list[tuple[Node, _Step]] = []
        for node in reversed(graph.nodes if self.last else ()):
            is_planned = (self._steps or node is last) and not node.output.is_constant
            step = self._step(node) if is_planned else None
            self._steps += [(node, step)] if step else []
            for index, x in enumerate(node.inputs):
                if x is not None:
                    needs = step.reads[index] if step else {}
                    self._needs[x] = _either(self._needs.get(x, needs), needs)

    @abstractmethod
    def narrow(self, node: Node, reads: list[Needs]) -> Gate | None:
        """Takes out of `reads` the places that the node drops, and gives the node's gate if it is one."""

    def _step(self, node: Node) -> _Step:
        wanted = reduce(_either, (self._needs[y] for y in node.outputs if y in self._needs))
        gives: Needs = {}
        reads: list[Needs] = [{} for _ in node.inputs]
        for axis, count in wanted.items():
            size, found = node.output.shape[axis], reaches(node, axis)
            if found is not None and isinstance(size, int) and sum(count) < size:
                gives[axis] = count
                for index, (own_axis, reach) in found.items():
                    reads[index][own_axis] = reach.of(count)
        return _Step(gives, reads, self.narrow(node, reads))

    def carried_out(self, b: Rewriter, count: Dim) -> dict[Tensor, Tensor]:
        """Adds the nodes for this count, and gives what stands for each result that is still whole."""
        shortener = _Shortener(b, count)
        for node, step in reversed(self._steps):
            shortener.add(node, step)
        whole = (y for node, step in self._steps if not step.gives for y in node.outputs)
        return {y: shortener.results[y] for y in whole if y in shortener.results}


def _either(first: Needs, second: Needs) -> Needs:
    return {axis: Reach(*map(max, first[axis], second[axis])) for axis in first if axis in second}


class _Shortener:
    """Adds the steps of a plan, for a number of places that is known at run time."""

    def __init__(self, b: Rewriter, count: Dim) -> None:
        self._b, self._count = b, count
        self.results: dict[Tensor, Tensor] = {}

    def add(self, node: Node, step: _Step) -> None:
        if not (step.gives or any(step.reads) or any(x in self.results for x in node.operands)):
            return
        b, shapes = self._b, [self._shape(y, step.gives) for y in node.outputs]
        b.origin = node.origin
        inputs = [
            x and self._first(self.results.get(x, x), self._shape(x, step.reads[index]))
            for index, x in enumerate(node.inputs)
        ]
        if step.gate and (gated := inputs[step.gate.index]):
            inputs[step.gate.index] = self._filled_up(gated, node[step.gate.index], shapes[0])
        if node.op in ("Conv", "Pad"):  # The last of their results lack their true neighbours.
            made = [self._first(b.emit(node.op, inputs, node.attributes)[0], shapes[0])]
        elif step.gives:
            made = with_shapes(b, node, inputs, shapes)
        else:
            made = b.emit(node.op, inputs, node.attributes, [(y.dtype, y.shape) for y in node.outputs])
        self.results.update(zip(node.outputs, made))

    def _shape(self, x: Tensor, needs: Mapping[int, Reach]) -> Shape:
        return tuple(
            dims.minimum(needs[axis].times * self._count + needs[axis].plus, size) if axis in needs else size
            for axis, size in enumerate(x.shape, -x.rank)
        )

    def _first(self, x: Tensor, shape: Shape) -> Tensor:
        """The first places of `x`, which has at least this shape even where no formula shows it."""
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        bounds = [[0] * len(axes), [shape[axis] for axis in axes], axes, [1] * len(axes)]
        return self._b.emit("Slice", [x, *bounds], {}, [(x.dtype, shape)])[0] if axes else x

    def _filled_up(self, part: Tensor, whole: Tensor, result: Shape) -> Tensor:
        sizes = zip(whole.shape, result[len(result) - whole.rank :])
        wanted = tuple(1 if own == 1 else size for own, size in sizes)
        amounts = [0] * part.rank + [size - own for size, own in zip(wanted, part.shape)]
        return self._b.Pad(part, amounts, 0)
