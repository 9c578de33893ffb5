"""Gives a batch to the graph of a model that takes one sample. Each sample gets what it would get alone."""

from dataclasses import replace

from mil2onnx import limits
from mil2onnx.batching import ports
from mil2onnx.batching.builder import BatchBuilder, starts_with_one
from mil2onnx.batching.ports import Batch
from mil2onnx.batching.walk import Walk
from mil2onnx.errors import Mil2OnnxError, counted, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Graph, Origin, Tensor
from mil2onnx.interface import Interface

_MOST_NAMED_CAUSES = 5


def with_batch(graph: Graph, interface: Interface, batch: Batch) -> tuple[Graph, Interface, list[str]]:
    """A new graph, its interface, and notices. The inputs of `batch` have a first size of 1 in `graph`."""
    b = BatchBuilder(batch.size or dims.unknown(1, limits.DIMENSION, "input", ports.BATCH))
    inputs = _define_inputs(b, graph, interface, batch)
    walk = Walk(b, graph)
    walk.run()
    outputs = []
    for port, y in zip(interface.outputs, graph.outputs):
        b.origin = Origin(f"{port.name}/output", "reshape")
        outputs.append(_output(b, y, is_padded=y in walk.padded))
        if inputs.get(port.name, outputs[-1]) is not outputs[-1]:
            raise Mil2OnnxError(
                f"'{printable(port.name)}' is both an input and an output, "
                "and with --batch the two would differ in shape"
            )
    notices = _loop_notices(walk.causes) + [
        f"the size of '{printable(port.name)}' depends on the values, "
        "so each sample's result is padded with zeros to the longest in its batch"
        for port, y in zip(interface.outputs, graph.outputs)
        if y in walk.padded and port.role is None
    ]
    interface = replace(
        interface,
        inputs=tuple(ports.input_port(port, batch) for port in interface.inputs),
        outputs=tuple(ports.output_port(port, batch) for port in interface.outputs),
    )
    return b.finish(list(inputs.values()), outputs), interface, notices


def _define_inputs(b: BatchBuilder, graph: Graph, interface: Interface, batch: Batch) -> dict[str, Tensor]:
    sources = {port.name: x for port, x in zip(interface.inputs, graph.inputs)}
    inputs = {}
    for name, x in sources.items():
        if name in batch.optional_inputs:
            rows = dims.unknown(1, limits.DIMENSION, "input", f"{name}_dim0")
            inputs[name] = b.input(x.dtype, (rows, *x.shape[1:]), x.name)
        elif name in batch.inputs:
            inputs[name] = b.input(x.dtype, (b.size, *x.shape[1:]), x.name)
        else:
            inputs[name] = b.input(x.dtype, x.shape, x.name)
    for name, x in sources.items():
        tensor = inputs[name]
        if name in batch.optional_inputs:
            b.origin = Origin(f"{name}/input", "tile")
            repeated = b.Expand(tensor, [b.size, *[1] * (x.rank - 1)])
            # The split fails the run if there are more rows than samples, which broadcasting lets pass.
            (tensor,) = b.emit("Split", [repeated, [b.size]], {}, [(x.dtype, (b.size, *x.shape[1:]))])
        varies = b.size != 1 and name in batch.all_inputs
        b.define(x, tensor if varies else b.standing_for(x, tensor), varies)
    return inputs


def _output(b: BatchBuilder, y: Tensor, is_padded: bool) -> Tensor:
    if not is_padded:
        return b.view(y, stacked=not starts_with_one(y))
    stack = b.values[y].tensor
    return b.Squeeze(stack, [1]) if starts_with_one(y) else stack


def _loop_notices(causes: dict[Origin, str]) -> list[str]:
    notices = [
        f"{printable(origin.kind)} '{printable(origin.name)}' runs in a loop over the samples: {reason}"
        for origin, reason in causes.items()
    ]
    if (rest := len(notices) - _MOST_NAMED_CAUSES) > 1:
        notices[_MOST_NAMED_CAUSES:] = [f"{counted(rest, 'more op')} run in loops over the samples"]
    return notices
