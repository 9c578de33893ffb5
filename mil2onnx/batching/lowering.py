"""Lowers a model for one sample, and gives that a batch if one is asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from mil2onnx.batching import with_batch
from mil2onnx.batching.ports import BATCH, Batch, with_flexible_batch
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import HEARD_FRAMES
from mil2onnx.length import lower_any_length
from mil2onnx.lowering.pipeline import Lowered, lower_model
from mil2onnx.mil.model import Model
from mil2onnx.option_table import ANY_SIZE
from mil2onnx.options import Options


def lower_with_batch(model: Model, function: str, options: Options, precision: str) -> Lowered:
    """Lowers a function. The user's `shapes` are those of one sample, and `call_shapes` those of a call."""

    def lower(shapes: Mapping[str, Sequence[int]], single_rows: Collection[str] = ()) -> Lowered:
        def at_own_length(pinned: Mapping[str, Sequence[int]]) -> Lowered:
            return lower_model(model, function, replace(options, shapes=pinned), precision, single_rows)

        return lower_any_length(at_own_length, shapes) if options.length else at_own_length(shapes)

    if options.batch is None:
        return lower(options.call_shapes or options.shapes)
    single = lower(options.shapes)
    if states := [port.name for port in single.interface.states]:
        raise Mil2OnnxError(
            f"`batch` does not go with a model that has state ({listing(states)}): a state holds the "
            "history of one sample, so give each sample a session of its own"
        )
    if any(HEARD_FRAMES in port.shape for port in single.interface.outputs):
        raise Mil2OnnxError(
            "`batch` does not go with `length` here: each sample would give its own number of frames"
        )
    notices = []
    if flexible := with_flexible_batch(single.interface.inputs):
        single = lower(options.shapes, flexible)
        notices.append(
            f"the flexible first size of {listing(flexible)} is now the batch: "
            "each row gives what a call with that row alone gives"
        )
    batch = Batch.of(single.interface, BATCH if options.batch == ANY_SIZE else options.batch)
    if longer := [port.name for port in single.interface.inputs if port.name in batch.new_axis]:
        notices.append(f"the batch is a new first axis of {listing(longer)}, for want of a first size of 1")
    if options.call_shapes:
        batch = batch.pinned(options.call_shapes)
        single = lower({name: batch.sample_shape(name, shape) for name, shape in options.call_shapes.items()})
    graph, interface, found = with_batch(single.graph, single.interface, batch)
    return Lowered(graph, interface, single.notices + notices + found)
