"""Pads a graph's inputs up to its length, and cuts its outputs back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F32, I32, Graph, Origin, Tensor
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.passes.token_axes import Axes

LENGTH = "length"  # The name of the flexible size.
Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a model's ports have their tokens or frames, by name, and what pads each input."""

    length: int
    inputs: Mapping[str, Axes]
    outputs: Mapping[str, Axes]
    fills: Mapping[str, float]


def wrapped(graph: Graph, interface: Interface, layout: Layout, count: int | None) -> tuple[Graph, Interface]:
    """The graph for texts of `count` tokens or, with None, of any number up to the model's length."""
    graph, b = graph.copy(), GraphBuilder()
    size = count or dims.unknown(1, layout.length, "input", LENGTH)
    inputs, stand_ins = [], {}
    for port, x in zip(interface.inputs, graph.inputs):
        axes = layout.inputs.get(port.name, ())
        b.origin = Origin(f"{port.name}/input", "pad")
        inputs.append(b.input(x.dtype, resized(x.shape, axes, size), x.name))
        stand_ins[x] = _padded(b, inputs[-1], axes, layout.length - size, layout.fills.get(port.name, 0))
    for inner in (each for node in graph.walk() for each in node.subgraphs):
        inner.outputs = [stand_ins.get(x, x) for x in inner.outputs]
    for node in graph.walk():
        node.inputs = [x and stand_ins.get(x, x) for x in node.inputs]
    padding = b.finish(inputs, list(stand_ins.values())).nodes

    b, outputs, given = GraphBuilder(), [], dict(zip((port.name for port in interface.inputs), inputs))
    for x in inputs:
        b.note_sizes(x)
    for port, y in zip(interface.outputs, graph.outputs):
        b.origin, y = Origin(f"{port.name}/output", "slice_by_index"), stand_ins.get(y, y)
        for axis in layout.outputs[port.name]:
            y = b.slice(y, y.rank + axis, 0, size)
        outputs.append(given.get(port.name, y))
    graph = Graph(inputs, [*padding, *graph.nodes, *b.finish([], outputs).nodes], outputs)
    graph.prune()
    label = count or LENGTH
    return graph, replace(
        interface,
        inputs=tuple(_input_port(port, layout, count) for port in interface.inputs),
        outputs=tuple(
            replace(port, shape=resized(port.shape, layout.outputs[port.name], label))
            for port in interface.outputs
        ),
    )


def _padded(b: GraphBuilder, x: Tensor, axes: Axes, missing: Dim, fill: float) -> Tensor:
    """Pads an input. A mask's new queries repeat the last, as a row that hides every key gives NaN."""
    if not axes:
        return x
    wide = b.cast(x, F32 if x.is_float else I32) if x.dtype.itemsize < 4 else x  # Not all runtimes pad these.
    for axis in reversed(axes):
        amounts = [missing if end == axis else 0 for end in range(-2 * x.rank, 0)]
        wide = b.Pad(wide, amounts, fill) if axis == axes[-1] else b.Pad(wide, amounts, mode="edge")
    return b.cast(wide, x.dtype)


def resized(shape: Sequence[Size], axes: Axes, size: Size) -> tuple[Size, ...]:
    return tuple(size if axis in axes else old for axis, old in enumerate(shape, -len(shape)))


def _input_port(port: Port, layout: Layout, count: int | None) -> Port:
    if not (axes := layout.inputs.get(port.name)):
        return port
    bounds = [(n, n) if isinstance(n, int) else port.flexible.bounds(i) for i, n in enumerate(port.shape)]
    default = [n if isinstance(n, int) else max(low, 1) for n, (low, _) in zip(port.shape, bounds)]
    shape = resized(port.shape, axes, count or LENGTH)
    flexible = FlexibleShape(
        resized(port.flexible.default or default, axes, count or layout.length),
        resized(bounds, axes, (count or 1, count or layout.length)),
    )
    return replace(port, shape=shape, flexible=flexible if str in map(type, shape) else FlexibleShape())
