"""Lets a model of a fixed length take a shorter text or sound, and gives results for that alone.

The file pads its inputs, so it computes just what the model would. The rules for padding then skip the work.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Graph, Node
from mil2onnx.graph.rewrite import rewrite
from mil2onnx.interface import Interface, Port
from mil2onnx.length.fills import hiding_fills, probes
from mil2onnx.length.frames import cut_to_heard, find_window, sound_layout
from mil2onnx.length.tracing import output_axes
from mil2onnx.length.wrapping import Layout, wrapped
from mil2onnx.lowering.pipeline import Lowered
from mil2onnx.mil.shapes import shape_text
from mil2onnx.passes.hidden_keys import masks_of
from mil2onnx.passes.token_axes import weighing
from mil2onnx.targets.sweeps import normal_form

Shapes: TypeAlias = Mapping[str, Sequence[int]]


def lower_any_length(lower: Callable[[Shapes], Lowered], shapes: Shapes) -> Lowered:
    """Lowers a model to take shorter inputs. `lower` takes shapes to pin; `shapes` may be shorter."""
    declared = lower({})
    if states := [port.name for port in declared.interface.states]:
        raise Mil2OnnxError(f"`length` does not go with a model that has state ({listing(states)})")
    listed, ranged = _longest_listed(declared.interface), _ranged(declared.interface)
    if any(_has_ranged_length(port) for port in declared.interface.inputs):
        lowered = lower(shapes) if shapes else declared
        return replace(lowered, notices=[*lowered.notices, "`length` has no effect: it is flexible already"])
    layout, is_sound = _layout(lower(listed | ranged) if listed or ranged else declared)
    count, whole = _pinned_length(layout, shapes)
    lowered = lower(listed | whole) if listed or whole else declared
    graph, interface = lowered.graph, lowered.interface
    if is_sound and (window := find_window(graph)):
        graph, interface = cut_to_heard(graph, interface, window)
    return Lowered(*wrapped(graph, interface, layout, count), lowered.notices)


def _longest_listed(interface: Interface) -> dict[str, Sequence[int]]:
    """For inputs with a list of shapes, the largest of those with the smallest batch."""
    return {
        port.name: min(
            listed, key=lambda shape: (shape[0] * (len(shape) > 1), -dims.high(dims.product(shape)))
        )
        for port in interface.inputs
        if (listed := port.flexible.enumerated)
    }


def _has_ranged_length(port: Port) -> bool:
    return not port.flexible.enumerated and str in map(type, port.shape[1:] or port.shape)


def _ranged(interface: Interface) -> dict[str, Sequence[int]]:
    """The smallest shape of each input with a flexible batch."""
    return {
        port.name: [n if isinstance(n, int) else max(port.flexible.bounds(0)[0], 1) for n in port.shape]
        for port in interface.inputs
        if str in map(type, port.shape) and not port.flexible.enumerated
    }


def _masked(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if weighing(node) is node and masks_of(node)]


def _layout(lowered: Lowered) -> tuple[Layout, bool]:
    """The layout, and whether it is a sound's. A text comes first, as its model may take a count too."""
    try:
        return _text_layout(lowered), False
    except Mil2OnnxError:
        if (window := find_window(lowered.graph)) is None:
            raise
        return sound_layout(lowered.graph, lowered.interface, window), True


def _text_layout(lowered: Lowered) -> Layout:
    """Finds the tokens in a model's ports. Its length is that of the keys of its first masked attention."""
    graph, interface = rewrite(lowered.graph, (s.purposes() for s in normal_form())), lowered.interface
    masked = _masked(graph)
    length = masks_of(masked[0])[0].shape[-1] if masked else 0
    found = {x: tuple(axis for axis in range(-x.rank, 0) if x.shape[axis] == length) for x in graph.inputs}
    token_axes = {x: axes for x, axes in found.items() if axes}
    if not isinstance(length, int) or length < 2 or not token_axes:
        raise Mil2OnnxError(
            "`length` needs a text model or a speech encoder, and this one has no masked attention over an "
            "input's places, nor a mask of its frames that is made from a count"
        )
    fills = hiding_fills(graph, masked, token_axes, length)
    outputs = output_axes(graph, token_axes, fills, length, probes(fills, token_axes, length))
    names = {x: port.name for x, port in zip(graph.inputs, interface.inputs)}
    return Layout(
        length=length,
        inputs={names[x]: axes for x, axes in token_axes.items()},
        outputs={port.name: axes for port, axes in zip(interface.outputs, outputs)},
        fills={names[x]: fill.padding for x, fill in fills.items()},
    )


def _pinned_length(layout: Layout, shapes: Shapes) -> tuple[int | None, dict[str, Sequence[int]]]:
    """The number of tokens that the shapes fix, if they do, and the same shapes at the model's length."""
    count, whole = None, dict(shapes)
    for name in (name for name in shapes if name in layout.inputs):
        whole[name] = shape = list(shapes[name])
        for axis in (axis for axis in layout.inputs[name] if len(shape) >= -axis):
            count = count or shape[axis]
            if shape[axis] != count or not 1 <= count <= layout.length:
                raise Mil2OnnxError(
                    f"'{printable(name)}' cannot have the shape {shape_text(shapes[name])}: "
                    f"all inputs must have one length, from 1 to {layout.length}"
                )
            shape[axis] = layout.length
    return count, whole
