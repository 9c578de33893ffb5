"""Computes only the first frames of a window, where a model's results are cut to those that were heard.

It goes back from the cuts, and notes how many frames of each value are needed. A convolution needs a few more
than it gives, and an attention needs all, but a gate needs none that it drops. Each call finds the last frame
that is cut out or passes a gate, so the results are the same whatever the masks hold.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.inference import items
from mil2onnx.graph.nodes import CONTROL_FLOW, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.cache_writes import known_ranges
from mil2onnx.passes.gates import Gate, count_to_last, from_counts, gate_of
from mil2onnx.passes.hidden_keys import visible_keys
from mil2onnx.passes.poolings import LEAST_TOKENS
from mil2onnx.passes.token_axes import aligned_axes, key_axes


class Reach(NamedTuple):
    """The first `times * n + plus` places of an axis, for some count n of 1 or more."""

    times: int = 1
    plus: int = 0

    def of(self, count: "Reach") -> "Reach":
        times = self.times * count.times
        return Reach(times, max(self.times * count.plus + self.plus, 1 - times))


_HEARD = Reach()
_Needs: TypeAlias = dict[int, Reach]  # By axis, counted from the end. The other axes are needed whole.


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


def _cut(node: Node) -> tuple[int, Dim] | None:
    """The axis and the count, if the node takes a varying number of a long axis's first places."""
    ranges = known_ranges(node) if node.op == "Slice" and not node[0].is_constant else None
    if ranges is None or len(ranges) != 1:
        return None
    ((axis, (start, end, step)),) = ranges.items()
    size = node[0].shape[axis]
    is_long = isinstance(size, int) and size >= LEAST_TOKENS
    is_count = not isinstance(end, int) and dims.low(end) >= 1 and dims.high(end) <= dims.low(size)
    return (axis - node[0].rank, end) if (start, step) == (0, 1) and is_long and is_count else None


@dataclass(frozen=True)
class _Step:
    """A node that gives only some frames, or reads only some."""

    gives: _Needs
    reads: dict[int, _Needs]  # By operand.
    gate: Gate | None  # Its operand is read no further than was heard, and is then filled up with zeros.


class _Plan:
    """What each node before the last cut has to compute."""

    def __init__(self, graph: Graph) -> None:
        cuts = {node: cut for node in graph.nodes if (cut := _cut(node))}
        self.steps: dict[Node, _Step] = {}  # In the graph's order.
        self.openings: list[tuple[Gate | Node, int]] = []  # Each gate or attention that is relied on.
        self.last_cut = next(reversed(cuts), None)
        if self.last_cut is None or any(node.op in CONTROL_FLOW for node in graph.nodes):
            return
        axis, self.cut_count = cuts[self.last_cut]
        self.frames = int(dims.high(self.last_cut[0].shape[axis]))
        self._cuts, self._masks = cuts, from_counts(graph)
        self._needs: dict[Tensor, _Needs] = {y: {} for y in graph.outputs}
        steps, is_before_cut = [], False
        for node in reversed(graph.nodes):
            is_before_cut = is_before_cut or node is self.last_cut
            step = self._step(node) if is_before_cut and not node.output.is_constant else None
            steps += [(node, step)] if step else []
            for index, x in enumerate(node.inputs):
                if x is not None:
                    needs = step.reads.get(index, {}) if step else {}
                    self._needs[x] = _either(self._needs.get(x, needs), needs)
        self.steps = dict(reversed(steps))

    def _step(self, node: Node) -> _Step:
        first, *others = (self._needs[y] for y in node.outputs if y in self._needs)
        for needs in others:
            first = _either(first, needs)
        gives: _Needs = {}
        reads: dict[int, _Needs] = {index: {} for index in range(len(node.inputs))}
        for axis, count in first.items():
            size, found = node.output.shape[axis], reaches(node, axis)
            if found is not None and isinstance(size, int) and sum(count) < size:
                gives[axis] = count
                for index, (own_axis, reach) in found.items():
                    reads[index][own_axis] = reach.of(count)
        return _Step(gives, reads, self._narrow(node, reads))

    def _narrow(self, node: Node, reads: dict[int, _Needs]) -> Gate | None:
        """Takes out of `reads` the frames that the node drops, and gives the node's gate if it is one."""
        if node in self._cuts:
            axis, count = self._cuts[node]
            if count == self.cut_count and node[0].shape[axis] == self.frames:
                reads[0][axis] = _HEARD
        elif node.op == "MatMul" and min(x.rank for x in node.operands) >= 2:
            for x, axis in zip(node.operands, (-1, -2)):
                gate = gate_of(x.node, self._masks) if x.node else None
                if gate and gate.gives_zeros and gate.is_along(axis, self.frames):
                    reads[0][-1] = reads[1][-2] = _HEARD
                    self.openings.append((gate, axis))
                    break
        elif node.op == "Attention" and node.optional(3) in self._masks:
            keys = key_axes(node)
            if 3 in keys and all(node[index].shape[axis] == self.frames for index, axis in keys.items()):
                for index, axis in keys.items():
                    reads[index][axis] = _HEARD
                self.openings.append((node, -1))
        elif gate := gate_of(node, self._masks):
            for axis in range(-node.output.rank, 0):
                if gate.is_along(axis, self.frames) and reads[gate.index].get(axis) != _HEARD:
                    reads[gate.index][axis] = _HEARD
                    self.openings.append((gate, axis))
            return gate
        return None


def _either(first: _Needs, second: _Needs) -> _Needs:
    return {axis: Reach(*map(max, first[axis], second[axis])) for axis in first if axis in second}


class _Shortener:
    """Adds the steps of a plan, for a number of frames that is known at run time."""

    def __init__(self, b: Rewriter, heard: Dim) -> None:
        self._b, self._heard = b, heard
        self.results: dict[Tensor, Tensor] = {}

    def add(self, node: Node, step: _Step) -> None:
        if not (step.gives or any(step.reads.values()) or any(x in self.results for x in node.operands)):
            return
        b, shapes = self._b, [self._shape(y, step.gives) for y in node.outputs]
        b.origin = node.origin
        inputs = [
            x and self._first(self.results.get(x, x), self._shape(x, step.reads[index]))
            for index, x in enumerate(node.inputs)
        ]
        if step.gate and (gated := inputs[step.gate.index]):
            inputs[step.gate.index] = self._filled_up(gated, node[step.gate.index], shapes[0])
        if node.op in RESHAPES and step.gives and inputs[0]:
            made = [b.reshape(inputs[0], shapes[0])]
        elif node.op in ("Conv", "Pad"):  # The last of their results lack their true neighbours.
            made = [self._first(b.emit(node.op, inputs, node.attributes)[0], shapes[0])]
        else:
            sizes = [list(shapes[0])] if node.op == "Expand" and step.gives else inputs[1:]
            types = [(y.dtype, shape) for y, shape in zip(node.outputs, shapes)]
            made = b.emit(node.op, [*inputs[:1], *sizes], node.attributes, types)
        self.results.update(zip(node.outputs, made))

    def _shape(self, x: Tensor, needs: Mapping[int, Reach]) -> Shape:
        return tuple(
            dims.minimum(needs[axis].times * self._heard + needs[axis].plus, size) if axis in needs else size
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


@rule("Slice", concerns=lambda node: _cut(node) is not None)
def heard_frames_only(b: Rewriter, node: Node) -> Replacement:
    """Runs a speech encoder on the frames that were heard, where `length` has cut its results to those."""
    plan = b.analysis(_Plan)
    if node is not plan.last_cut or not plan.openings:
        return None
    flags = [
        (opening.is_open(b) if isinstance(opening, Gate) else visible_keys(b, opening), axis)
        for opening, axis in plan.openings
    ]
    flags.append((b.Less(b.arange(plan.frames), plan.cut_count), -1))
    shortener = _Shortener(b, count_to_last(b, flags, plan.frames))
    for each, step in plan.steps.items():
        shortener.add(each, step)
    whole = (y for each, step in plan.steps.items() if not step.gives for y in each.outputs)
    return {y: shortener.results[y] for y in whole if y in shortener.results}
