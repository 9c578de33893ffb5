"""Describes a lowered model's inputs and outputs, with the changes that a user asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Atom, Dim
from mil2onnx.graph.least_sizes import workable_sizes
from mil2onnx.graph.nodes import Graph, Tensor
from mil2onnx.graph.usage import safe_integers, table_rows
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.lowering.signature import Input
from mil2onnx.mil.model import Feature


def of_inputs(inputs: Sequence[Input], graph: Graph) -> tuple[Port, ...]:
    largest, rows = safe_integers(graph), table_rows(graph)
    made_up = _made_up_shapes(inputs, graph)
    return tuple(
        replace(
            each.port,
            dtype=tensor.dtype.name,
            float_pixels=each.port.color == "GRAY" and each.port.dtype == "float16",
            safe_integer=largest.get(tensor, each.port.safe_integer),
            made_up_shape=made_up.get(each.port.name),
            table_rows=rows.get(tensor),
        )
        for each, tensor in zip(inputs, graph.inputs)
        if not each.is_state
    )


def _made_up_shapes(inputs: Sequence[Input], graph: Graph) -> dict[str, tuple[int, ...]]:
    """For the inputs with ranges whose default shapes the graph cannot run on."""
    defaults: dict[Atom, int] = {}
    ranged = [each for each in inputs if not each.port.flexible.enumerated]
    for each in ranged:
        default = each.port.flexible.default
        for axis, size in enumerate(each.shape):
            defaults |= {x: default[axis] if default else int(max(x.low, 1)) for x in dims.atoms(size)}
    grown = workable_sizes(graph, defaults)
    sizes = {dims.of_atom(atom): size for atom, size in (defaults | grown).items()}
    return {
        each.port.name: tuple(size if isinstance(size, int) else sizes[size] for size in each.shape)
        for each in ranged
        if any(atom in grown for size in each.shape for atom in dims.atoms(size))
    }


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
    """Refuses two inputs or outputs of one name, as ONNX has one namespace for both."""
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
