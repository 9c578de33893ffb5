"""Changes that a user asks for in a lowered model's inputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import Interface, Port


def without_unread_inputs(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    read = set(graph.outputs)
    for node in graph.walk():
        read.update(node.operands, *(subgraph.outputs for subgraph in node.subgraphs))
    count = len(interface.inputs)
    kept = {tensor: port for tensor, port in zip(graph.inputs, interface.inputs) if tensor in read}
    return (
        replace(graph, inputs=[*kept, *graph.inputs[count:]]),
        replace(interface, inputs=tuple(kept.values())),
    )


def with_defaults(interface: Interface, defaults: Mapping[str, float]) -> Interface:
    optional = [port.name for port in interface.inputs if port.default is not None]
    if others := [name for name in defaults if name not in optional]:
        raise Mil2OnnxError(
            f"--default names {listing(others)}, but the optional inputs are: {listing(optional)}"
        )
    inputs = [_filled_with(p, defaults[p.name]) if p.name in defaults else p for p in interface.inputs]
    return replace(interface, inputs=tuple(inputs))


def _filled_with(port: Port, value: float) -> Port:
    with np.errstate(all="ignore"):
        held = np.array(value).astype(port.dtype)
    fits = np.isfinite(held) == np.isfinite(value) if held.dtype.kind == "f" else held == value
    if not fits:
        raise Mil2OnnxError(f"--default gives '{printable(port.name)}' {value:g}, which is no {port.dtype}")
    return replace(port, default=value)
