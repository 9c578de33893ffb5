"""Gives a batch to the graph of a model that takes one sample. Each sample gets what it would get alone."""

from dataclasses import replace

from mil2onnx import limits
from mil2onnx.batching.builder import BatchBuilder
from mil2onnx.batching.ports import Batch
from mil2onnx.batching.walk import Walk
from mil2onnx.errors import Mil2OnnxError, counted, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Graph, Origin, Tensor
from mil2onnx.interface import Interface

_MOST_NAMED_CAUSES = 5


def with_batch(graph: Graph, interface: Interface, batch: Batch) -> tuple[Graph, Interface, list[str]]:
    """Rebuilds a graph to take a batch. Returns the new graph, its interface, and notices."""
    b = BatchBuilder(_dim(batch.size))
    inputs = _define_inputs(b, graph, interface, batch)
    walk = Walk(b, graph)
    walk.run()
    outputs = []
    for port, y in zip(interface.outputs, graph.outputs):
        b.origin = Origin(f"{port.name}/output", "reshape")
        outputs.append(_output(b, y, port.name in batch.new_axis, is_padded=y in walk.padded))
        if inputs.get(port.name, outputs[-1]) is not outputs[-1]:
            raise Mil2OnnxError(
                f"'{printable(port.name)}' is both an input and an output, "
                "and with `batch` the two would differ in shape"
            )
    notices = _loop_notices(walk.causes) + [
        f"the size of '{printable(port.name)}' depends on the values, "
        "so each sample's result is padded with zeros to the longest in its batch"
        for port, y in zip(interface.outputs, graph.outputs)
        if y in walk.padded and port.role is None
    ]
    interface = replace(
        interface,
        inputs=tuple(map(batch.input_port, interface.inputs)),
        outputs=tuple(map(batch.output_port, interface.outputs)),
    )
    return b.finish(list(inputs.values()), outputs), interface, notices


def _dim(size: int | str) -> Dim:
    return size if isinstance(size, int) else dims.unknown(1, limits.DIMENSION, "input", size)


def _define_inputs(b: BatchBuilder, graph: Graph, interface: Interface, batch: Batch) -> dict[str, Tensor]:
    sources = {port.name: x for port, x in zip(interface.inputs, graph.inputs)}
    inputs = {}
    for name, x in sources.items():
        rows = b.size if batch.rows[name] == batch.size else _dim(batch.rows[name])
        inputs[name] = b.input(x.dtype, (rows, *(x.shape if name in batch.new_axis else x.shape[1:])), x.name)
    for name, x in sources.items():
        b.origin = Origin(f"{name}/input", "reshape")
        tensor = _for_each_sample(b, inputs[name])
        if b.size == 1:  # With one sample the input counts as shared, so its nodes stay as they were.
            b.define(x, b.standing_for(x, b.regroup(tensor, x.shape)), varies=False)
        else:
            b.define(x, tensor, varies=True)
    return inputs


def _for_each_sample(b: BatchBuilder, rows: Tensor) -> Tensor:
    """`rows` with a row for each sample: a single row is repeated."""
    if rows.shape[0] == b.size:
        return rows
    repeated = b.Expand(rows, [b.size, *[1] * (rows.rank - 1)])
    # The split fails the run if there are more rows than samples, which broadcasting lets pass.
    return b.emit("Split", [repeated, [b.size]], {}, [(rows.dtype, (b.size, *rows.shape[1:]))])[0]


def _output(b: BatchBuilder, y: Tensor, has_new_axis: bool, is_padded: bool) -> Tensor:
    if not is_padded:
        return b.view(y, stacked=has_new_axis)
    stack = b.values[y].tensor
    return stack if has_new_axis else b.Squeeze(stack, [1])


def _loop_notices(causes: dict[Origin, str]) -> list[str]:
    notices = [
        f"{printable(origin.kind)} '{printable(origin.name)}' runs in a loop over the samples: {reason}"
        for origin, reason in causes.items()
    ]
    if (rest := len(notices) - _MOST_NAMED_CAUSES) > 1:
        notices[_MOST_NAMED_CAUSES:] = [f"{counted(rest, 'more op')} run in loops over the samples"]
    return notices
