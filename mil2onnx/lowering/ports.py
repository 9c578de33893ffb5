"""Describes a lowered model's inputs and outputs, with the changes that a user asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Graph, Tensor
from mil2onnx.graph.usage import safe_integers
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.lowering.signature import Input
from mil2onnx.mil.model import Feature


def of_inputs(inputs: Sequence[Input], graph: Graph) -> tuple[Port, ...]:
    largest = safe_integers(graph)
    return tuple(
        replace(
            each.port,
            dtype=tensor.dtype.name,
            float_pixels=each.port.color == "GRAY" and each.port.dtype == "float16",
            safe_integer=largest.get(tensor, each.port.safe_integer),
        )
        for each, tensor in zip(inputs, graph.inputs)
        if not each.is_state
    )


def of_states(inputs: Sequence[Input], graph: Graph) -> tuple[Port, ...]:
    return tuple(
        replace(each.port, dtype=x.dtype.name) for each, x in zip(inputs, graph.inputs) if each.is_state
    )


def of_output(feature: Feature, tensor: Tensor, role: str | None, symbols: dict[Dim, int | str]) -> Port:
    shape = tuple(
        size if isinstance(size, int) else symbols.setdefault(size, f"{feature.name}_dim{axis}")
        for axis, size in enumerate(tensor.shape)
    )
    return Port(
        name=feature.name,
        dtype=tensor.dtype.name,
        shape=shape,
        color=feature.color,
        role=role,
        description=feature.description,
        keys=feature.keys,
        absent_is_nan=feature.absent_is_nan,
        step=feature.step,
    )


def required_sizes(inputs: Sequence[Input]) -> dict[str, int]:
    atoms = (atom for each in inputs for size in each.shape for atom in dims.atoms(size))
    return {atom.name: atom.required for atom in atoms if atom.required is not None}


def check_names(graph: Graph, interface: Interface) -> None:
    """ONNX has one namespace for inputs and outputs."""
    owners = dict(zip((port.name for port in (*interface.inputs, *interface.states)), graph.inputs))
    outputs = [port.name for port in interface.outputs] + [
        port.name + STATE_SUFFIX for port in interface.states
    ]
    for name, tensor in zip(outputs, graph.outputs):
        if owners.setdefault(name, tensor) is not tensor:
            raise Mil2OnnxError(
                f"'{printable(name)}' names two of the model's inputs and outputs, which ONNX forbids"
            )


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
            f"`default` names {listing(others)}, but the optional inputs are: {listing(optional)}"
        )
    inputs = [_filled_with(p, defaults[p.name]) if p.name in defaults else p for p in interface.inputs]
    return replace(interface, inputs=tuple(inputs))


def _filled_with(port: Port, value: float) -> Port:
    with np.errstate(all="ignore"):
        held = np.array(value).astype(port.dtype)
    fits = np.isfinite(held) == np.isfinite(value) if held.dtype.kind == "f" else held == value
    if not fits:
        raise Mil2OnnxError(f"`default` gives '{printable(port.name)}' {value:g}, which is no {port.dtype}")
    return replace(port, default=value)
