"""Runs a model whose state is in the host's memory, without copying that state.

A file gives each new state as a whole new tensor. Where that is the old one with a few rows replaced, the
file is loaded without its scatter, gives the rows, and they are written here once the call has succeeded.
The layers of a cache that the file itself updates in place have their rows put back if the call fails.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from mil2onnx.errors import RunError, printable
from mil2onnx.interface import STATE_SUFFIX, Interface
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.onnx_format.messages import GraphProto, NodeProto, ValueInfoProto, all_nodes
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.state_buffers import HOST, StateBuffers


def overflow(interface: Interface, inputs: Mapping[str, Any]) -> RunError | None:
    """The error for inputs that would write past the end of a state. They need not have been checked."""
    shapes = {port.name: port.shape for port in interface.states}
    for write in interface.state_writes:
        try:
            arrays = {
                term.input: np.asarray(inputs[term.input]) for term in write.start.terms + write.end.terms
            }
            start, end = write.start.value(arrays), write.end.value(arrays)
            size = int(shapes[write.state][write.axis])
        except (ArithmeticError, LookupError, TypeError, ValueError):
            continue  # Such inputs have a fault of their own to report.
        if end > size:
            where = f"position {start}" if end - start == 1 else f"positions {start} to {end - 1}"
            return RunError(
                f"the call writes to {where} of the state '{printable(write.state)}', "
                f"whose size on axis {write.axis} is {size}: reset the state, or feed fewer positions"
            )
    return None


class InPlace:
    file: OnnxFile  # The one to load.

    def __init__(self, file: OnnxFile) -> None:
        self._interface, model = file.interface, file.read()
        outputs = {port.name for port in file.interface.outputs}  # A probe may ask for a whole new state.
        states = [
            port.name for port in file.interface.whole_states if port.name + STATE_SUFFIX not in outputs
        ]
        # For each state: the names of the indices and the rows of each of its scatters, in order.
        self._scatters = _take_scatters_out(model.graph, states)
        self.file = file.edited_to(model) if self._scatters else file
        self._replaced = [
            port.name for port in file.interface.whole_states if port.name not in self._scatters
        ]
        written = [name + STATE_SUFFIX for name in self._replaced]
        written += [name for scatters in self._scatters.values() for pair in scatters for name in pair]
        self._written, self._whole = written, [port.name for port in file.interface.whole_states]
        layered = {layer.state for layer in file.interface.cache_layers}
        self._layered_writes = [write for write in file.interface.state_writes if write.state in layered]
        self._binding: Any = None
        self._bound: dict[str, Array] = {}  # The states that `_binding` has views of.

    def call(
        self,
        session: Any,
        options: Any,
        names: Sequence[str],
        feeds: Mapping[str, Array],
        state: StateBuffers,
    ) -> list[Array]:
        """The outputs `names`. The caller commits the changes to `state`."""
        wanted, arrays = list(dict.fromkeys([*names, *self._written])), state.on_host()
        given = {**feeds, **{name: arrays[name] for name in self._whole}} if self._whole else feeds
        for rows in self._rows_in_danger(feeds, arrays):
            state.will_write(rows, ...)
        values = dict(zip(wanted, self._run(session, options, wanted, given, arrays)))
        for name, scatters in self._scatters.items():
            for indices, update in scatters:
                places = _places(arrays[name], values[indices], values[update])
                state.will_write(arrays[name], places)
                arrays[name][places] = values[update]
        if self._replaced:
            state.replace({name: values[name + STATE_SUFFIX] for name in self._replaced})
        return [values[name] for name in names]

    def _rows_in_danger(self, feeds: Mapping[str, Array], state: Mapping[str, Array]) -> list[Array]:
        """Views of the rows that the file will overwrite as it runs."""
        views = []
        for write in self._layered_writes:
            array, start, end = state[write.state], write.start.value(feeds), write.end.value(feeds)
            if not 0 <= start <= end <= array.shape[write.axis]:
                raise ValueError(f"rows {start} to {end - 1} are outside the state '{write.state}'")
            views.append(array.swapaxes(0, write.axis)[start:end])
        return views

    def _run(
        self,
        session: Any,
        options: Any,
        wanted: list[str],
        given: Mapping[str, Array],
        state: Mapping[str, Array],
    ) -> list[Array]:
        layers = self._interface.cache_layers
        if not layers:
            return list(session.run(wanted, dict(given), options))
        # Binding every layer takes a noticeable part of a token's time, so it is done once.
        is_bound = bool(self._bound) and all(state[name] is array for name, array in self._bound.items())
        if not is_bound:
            self._binding = session.io_binding()
        for name, array in given.items():
            self._binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name in wanted:
            self._binding.bind_output(name, *HOST)
        if not is_bound:
            for layer in layers:
                view = state[layer.state].reshape(-1, *layer.shape)[layer.index]
                value = ort.OrtValue.ortvalue_from_numpy(view)
                self._binding.bind_ortvalue_input(layer.name, value)
                self._binding.bind_ortvalue_output(layer.name + STATE_SUFFIX, value)
            self._bound = {layer.state: state[layer.state] for layer in layers}
        session.run_with_iobinding(self._binding, options)
        outputs = self._binding.get_outputs_as_ortvaluevector()  # get_outputs would wrap every layer.
        return [outputs[index].numpy() for index in range(len(wanted))]


def _take_scatters_out(graph: GraphProto, states: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """Makes outputs of the indices and rows, for each state whose new value is only scatters into the old."""
    makers = {name: node for node in graph.node for name in node.output}
    found: dict[str, list[tuple[str, str]]] = {}
    chains: list[NodeProto] = []
    for state in states:
        name, chain = state + STATE_SUFFIX, []
        while (node := makers.pop(name, None)) and _is_plain_write(node):
            chain.append(node)
            name = node.input[0]
        if name == state:
            found[state] = [(n.input[1], n.input[2]) for n in reversed(chain) if n.op_type == "ScatterND"]
            chains += chain

    outputs = {value.name: value for value in graph.output}
    typed = {value.name: value for value in (*graph.input, *graph.value_info)}
    for state, scatters in found.items():
        del outputs[state + STATE_SUFFIX]
        for name in (name for pair in scatters for name in pair):
            outputs.setdefault(name, typed.get(name) or ValueInfoProto(name=name))
    kept = [ValueInfoProto.FromString(value.SerializeToString()) for value in outputs.values()]
    del graph.output[:]
    graph.output.extend(kept)

    readers = Counter(name for node in all_nodes(graph) for name in node.input) + Counter(outputs.keys())
    for node in chains:  # From the last write of each state to its first.
        if not readers[node.output[0]]:
            readers.subtract(node.input)
            graph.node.remove(node)
    return found


def _is_plain_write(node: NodeProto) -> bool:
    return node.op_type in ("Identity", "ScatterND") and not node.attribute and not node.domain


def _places(state: Array, indices: Array, rows: Array) -> tuple[Array, ...]:
    """ScatterND's indices as NumPy's, checked as that op would have checked them."""
    sizes = np.array(state.shape[: indices.shape[-1]])
    fitting = indices.shape[:-1] + state.shape[len(sizes) :]
    if rows.shape != fitting:
        raise ValueError(
            f"an update of {shape_text(rows.shape)} does not fit its slice, {shape_text(fitting)}"
        )
    if ((indices < -sizes) | (indices >= sizes)).any():
        raise ValueError(f"an index is outside the state's shape, {shape_text(state.shape)}")
    return tuple(np.moveaxis(indices, -1, 0))
