"""Cuts a speech encoder's results to the frames that were heard, which its own masks tell."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F32, Graph, Node, Origin, Tensor
from mil2onnx.interface import HEARD_FRAMES, Interface, Port
from mil2onnx.length.probe import MEANT_TO_HIDE
from mil2onnx.length.wrapping import Layout, resized
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.passes.flow import reached
from mil2onnx.passes.gates import Gate, from_counts, gate_of
from mil2onnx.passes.poolings import count_to_last
from mil2onnx.passes.prefixes import reaches
from mil2onnx.passes.token_axes import Axes, key_axes

_Place: TypeAlias = tuple[Tensor, int]  # An axis of a tensor, counted from the end.


class Window(NamedTuple):
    """Where a model has the frames of its window."""

    frames: int
    along: set[_Place]  # The axes that run along the window, at any rate of frames.
    masks: list[tuple[Gate | Tensor, int]]  # Each gate or added mask that hides frames, with its axis.

    def axes(self, x: Tensor) -> Axes:
        return tuple(axis for axis in range(-x.rank, 0) if (x, axis) in self.along)


def find_window(graph: Graph) -> Window | None:
    """The window, if masks that are made from a count hide frames that an output has.

    Where outputs have several rates of frames, the lowest is that of the costly layers.
    """
    return min(_windows(graph), key=lambda window: window.frames, default=None)


def _windows(graph: Graph) -> Iterator[Window]:
    counted, links = from_counts(graph), _links(graph)
    masks = [found for node in graph.nodes for found in _masks_of(node, counted)]
    samples = reached([(x, -x.rank) for x in graph.inputs if x in counted], links)
    places = ((y, axis) for y in graph.outputs if masks and y not in counted for axis in range(-y.rank, 0))
    for y, axis in (place for place in places if place not in samples):
        if isinstance(frames := y.shape[axis], int) and frames > 1:
            along = reached([(y, axis)], links)
            own = [(by, at) for by, mask, at in masks if (mask, at) in along and mask.shape[at] == frames]
            if own:
                yield Window(frames, along, own)


def _masks_of(node: Node, counted: set[Tensor]) -> Iterator[tuple[Gate | Tensor, Tensor, int]]:
    """For each axis of a mask that the node applies to other values: what hides, the mask and the axis."""
    if gate := gate_of(node, counted):
        yield from ((gate, gate.mask, axis) for axis in range(-gate.mask.rank, 0))
    elif node.op in ("Add", "Attention") and node.output.is_float and node.output not in counted:
        added = node.operands[3:] if node.op == "Attention" else node.operands
        yield from ((mask, mask, -1) for mask in added if mask in counted and mask.rank)


def _links(graph: Graph) -> dict[_Place, list[_Place]]:
    """For each axis, those that a node computes it from, computes from it, or sums over with it."""
    links: dict[_Place, list[_Place]] = defaultdict(list)
    for node in (node for node in graph.nodes if not node.output.is_constant):
        groups = [
            [(y, axis) for y in node.outputs] + [(node[index], own) for index, (own, _) in found.items()]
            for axis in range(-node.output.rank, 0)
            if node.output.shape[axis] != 1 and (found := reaches(node, axis))
        ]
        if node.op == "Attention" or (node.op == "MatMul" and min(x.rank for x in node.operands) >= 2):
            groups.append([(node[index], axis) for index, axis in key_axes(node).items()])
        for group in groups:
            # A constant may serve for axes that have nothing else in common.
            varying = [place for place in group if not place[0].is_constant]
            for place in varying:
                links[place] += varying
    return links


def sound_layout(graph: Graph, interface: Interface, window: Window) -> Layout:
    """The inputs that hold the window's sound, and so may be shorter. Zeros fill them up."""
    found = {
        port.name: (axes, size)
        for port, x in zip(interface.inputs, graph.inputs)
        if x.is_float and len(axes := window.axes(x)) == 1 and isinstance(size := x.shape[axes[0]], int)
    }
    length = max((size for _, size in found.values()), default=1)
    return Layout(
        length=length,
        inputs={name: axes for name, (axes, size) in found.items() if size == length},
        outputs={port.name: () for port in interface.outputs},
        fills={},
    )


def cut_to_heard(graph: Graph, interface: Interface, window: Window) -> tuple[Graph, Interface]:
    """The same graph, with its outputs cut after the last frame that a mask lets through."""
    b = GraphBuilder()
    b.origin = Origin(f"{HEARD_FRAMES}/output", "slice_by_index")
    flags = [
        (mask.is_open(b) if isinstance(mask, Gate) else b.Greater(b.cast(mask, F32), -MEANT_TO_HIDE), axis)
        for mask, axis in window.masks
    ]
    heard, outputs, ports = count_to_last(b, flags, window.frames), [], []
    for port, whole in zip(interface.outputs, graph.outputs):
        y, axes = whole, tuple(axis for axis in window.axes(whole) if whole.shape[axis] == window.frames)
        for axis in axes:
            y = b.slice(y, y.rank + axis, 0, heard)
        outputs.append(y)
        ports.append(_cut_port(port, axes, window.frames) if axes else port)
    cut = Graph(graph.inputs, [*graph.nodes, *b.finish([], outputs).nodes], outputs)
    return cut, replace(interface, outputs=tuple(ports))


def _cut_port(port: Port, axes: Axes, frames: int) -> Port:
    bounds = [(n, n) if isinstance(n, int) else (0, None) for n in port.shape]
    flexible = FlexibleShape(None, resized(bounds, axes, (1, frames)))
    return replace(port, shape=resized(port.shape, axes, HEARD_FRAMES), flexible=flexible)
