"""An ONNX model's interface. The graph says what it takes and gives, and our metadata only adds to that.

A user may have edited the graph since the conversion, so what the metadata says of a port is kept only
as far as it still fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.onnx_format.messages import (
    GraphProto,
    ModelProto,
    TensorProto,
    ValueInfoProto,
    dtype_of,
    elements_of,
)
from mil2onnx.onnx_format.outline import has_recorded_nodes

_Shape = tuple[int | str, ...]


def interface_of(model: ModelProto) -> Interface:
    """A model's interface. One that we did not make gets only what its graph declares."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    recorded = Interface.from_metadata(metadata) or Interface(inputs=(), outputs=())
    inputs = _inputs(model, [*recorded.inputs, *recorded.state_ports])
    new_states = [replace(port, name=port.name + STATE_SUFFIX) for port in recorded.state_ports]
    outputs = _outputs(model, [*recorded.outputs, *new_states])

    states = [port for port in recorded.whole_states if _is_carried(port.name, inputs, outputs)]
    layers = recorded.cache_layers
    if not all(_is_carried(layer.name, inputs, outputs) for layer in layers):
        layers = ()
    state_by_name = {port.name: inputs[port.name] for port in states}
    state_by_name |= {p.name: p for p in recorded.states if any(each.state == p.name for each in layers)}
    for name in [port.name for port in states] + [layer.name for layer in layers]:
        del inputs[name], outputs[name + STATE_SUFFIX]

    symbols = {size for port in inputs.values() for size in port.shape}
    found = replace(
        recorded,
        inputs=tuple(inputs.values()),
        outputs=tuple(outputs.values()),
        states=tuple(state_by_name[port.name] for port in recorded.states if port.name in state_by_name),
        required_sizes={name: size for name, size in recorded.required_sizes.items() if name in symbols},
        cache_layers=layers,
    )
    takes_the_same = (found.inputs, found.states) == (recorded.inputs, recorded.states)
    return found if takes_the_same else replace(found, state_writes=())


def _is_carried(name: str, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> bool:
    """Whether an input still has an output that can take its place in the next call."""
    old, new = inputs.get(name), outputs.get(name + STATE_SUFFIX)
    if old is None or new is None:
        return False
    return (old.dtype, old.shape) == (new.dtype, new.shape) and str not in map(type, old.shape)


def _inputs(model: ModelProto, recorded: Sequence[Port]) -> dict[str, Port]:
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    origins = _origins(model, model.graph.input, recorded)
    ports = {}
    for value in model.graph.input:
        origin = origins.get(value.name)
        if value.name not in stored:
            ports[value.name] = _port(value, origin)
        elif origin and (default := _filling(stored[value.name], origin)) is not None:
            ports[value.name] = replace(_port(value, origin), default=default)
        # Any other input that has an initializer is a weight, as some exporters list those as inputs.
    return ports


def _outputs(model: ModelProto, recorded: Sequence[Port]) -> dict[str, Port]:
    origins = _origins(model, model.graph.output, recorded)
    return {
        # ONNX Runtime takes an output that has only a name, and that is how people look into a graph.
        value.name: _port(value, origins.get(value.name))
        if value.type.WhichOneof("value") or value.name in origins
        else Port(name=value.name, dtype="", shape=())
        for value in model.graph.output
    }


def _filling(initializer: TensorProto, origin: Port) -> float | None:
    """The one number that an optional input's initializer consists of, if it does."""
    if initializer.external_data or initializer.data_type == TensorProto.STRING:
        return None
    try:
        numbers = np.unique(elements_of(initializer))
    except (LookupError, TypeError, ValueError):
        return None  # ONNX Runtime will say what is wrong with it.
    if origin.default is not None and (numbers == np.array(origin.default).astype(numbers.dtype)).all():
        return origin.default
    return float(numbers[0]) if numbers.size == 1 else None


def _origins(
    model: ModelProto, values: Sequence[ValueInfoProto], recorded: Sequence[Port]
) -> dict[str, Port]:
    """The recorded port that each value is, under its old name or a new one."""
    lost = {port.name: port for port in recorded}
    origins = {value.name: lost.pop(value.name) for value in values if value.name in lost}
    if not lost:
        return origins
    copies = _copies(model.graph)
    for value in values:
        if value.name not in origins and (old := copies.get(value.name)) in lost:
            origins[value.name] = lost.pop(old)
    # A cut can give a value of the same type and another meaning, such as scores before their softmax.
    if has_recorded_nodes(model):
        in_use = {name for node in model.graph.node for name in (*node.input, *node.output)}
        gone = [port for port in lost.values() if port.name not in in_use]
        new = [value for value in values if value.name not in origins]
        for port in gone:
            heirs = [value for value in new if _has_type_of(value, port)]
            if len(heirs) == 1 and sum(_has_type_of(heirs[0], other) for other in gone) == 1:
                origins[heirs[0].name] = port
    return origins


def _copies(graph: GraphProto) -> dict[str, str]:
    """Maps each end of an Identity to the other."""
    pairs = [(*node.input, *node.output) for node in graph.node if node.op_type == "Identity"]
    return {pair[end]: pair[1 - end] for end in (0, 1) for pair in pairs if len(pair) == 2}


def _has_type_of(value: ValueInfoProto, port: Port) -> bool:
    return (_dtype(value), _shape(value, port)) == (port.dtype, port.shape)


def _port(value: ValueInfoProto, origin: Port | None) -> Port:
    if origin and not value.type.WhichOneof("value"):
        return replace(origin, name=value.name)
    dtype, shape = _dtype(value), _shape(value, origin)
    if dtype is None:
        raise Mil2OnnxError(f"'{printable(value.name)}' is not a tensor, and only tensors are supported")
    if origin is None or len(shape) != len(origin.shape):
        return Port(name=value.name, dtype=dtype, shape=shape)
    port = replace(origin, name=value.name, dtype=dtype)
    if shape == origin.shape:
        return port
    has_same_channels = shape[1:2] == origin.shape[1:2]
    has_same_classes = shape[-1] == origin.shape[-1]
    return replace(
        port,
        shape=shape,
        flexible=_flexibility(shape, origin),
        made_up_shape=None,
        color=origin.color if has_same_channels else None,
        role=origin.role if has_same_classes else None,
    )


def _dtype(value: ValueInfoProto) -> str | None:
    dtype = dtype_of(value.type.tensor_type.elem_type)
    return None if dtype is None else dtype.name


def _shape(value: ValueInfoProto, origin: Port | None) -> _Shape:
    tensor, recorded = value.type.tensor_type, origin.shape if origin else ()
    if not tensor.HasField("shape"):
        return recorded
    shape: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif recorded[axis : axis + 1] == (dim.dim_param,):
            shape.append(dim.dim_param)
        else:
            shape.append(f"{value.name}_dim{axis}")  # Exporters reuse a symbol for dims that differ.
    return tuple(shape)


def _flexibility(shape: _Shape, origin: Port) -> FlexibleShape:
    """The shapes that an input may take. The graph relies on the recorded bounds, so those still hold."""
    if str not in map(type, shape):
        return FlexibleShape()
    ranges: list[tuple[int, int | None]] = []
    default = []
    for axis, (size, before) in enumerate(zip(shape, origin.shape)):
        if isinstance(size, int):
            ranges.append((size, size))
            default.append(size)
        elif isinstance(before, int):
            ranges.append((0, None))
            default.append(before)
        else:
            ranges.append(origin.flexible.bounds(axis))
            default.append(
                origin.flexible.default[axis] if origin.flexible.default else max(ranges[-1][0], 1)
            )
    is_freed = any(isinstance(size, str) and isinstance(old, int) for size, old in zip(shape, origin.shape))
    ranged = FlexibleShape(tuple(default), tuple(ranges))
    listed = tuple(each for each in origin.flexible.enumerated if not ranged.objection(each))
    if listed and not is_freed:
        return FlexibleShape(ranged.default if ranged.default in listed else listed[0], enumerated=listed)
    return ranged
