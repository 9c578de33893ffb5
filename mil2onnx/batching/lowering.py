"""Lowers a model for one sample, and gives that a batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from mil2onnx.batching import with_batch
from mil2onnx.batching.ports import BATCH, Batch, with_flexible_batch
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.lowering.pipeline import Lowered
from mil2onnx.options import ANY_BATCH

Shapes: TypeAlias = Mapping[str, Sequence[int]]
# Takes the pinned shapes, and the inputs whose flexible first size is to be 1.
Lower: TypeAlias = Callable[[Shapes, Collection[str]], Lowered]


def lower_batched(
    lower: Lower, size: int | str, sample_shapes: Shapes, call_shapes: Shapes | None
) -> Lowered:
    """A user pins the shapes of one sample. A provider that needs every size fixed pins those of a call."""
    single = lower(sample_shapes, ())
    if states := [port.name for port in single.interface.states]:
        raise Mil2OnnxError(
            f"--batch does not go with a model that has state ({listing(states)}): a state holds the "
            "history of one sample, so give each sample a session of its own"
        )
    notices = []
    if flexible := with_flexible_batch(single.interface.inputs):
        single = lower(sample_shapes, flexible)
        notices.append(
            f"the flexible first size of {listing(flexible)} is now the batch: "
            "each row gives what a call with that row alone gives"
        )
    batch = Batch.of(single.interface, BATCH if size == ANY_BATCH else size)
    if longer := [port.name for port in single.interface.inputs if port.name in batch.new_axis]:
        notices.append(f"the batch is a new first axis of {listing(longer)}, for want of a first size of 1")
    if call_shapes is not None:
        batch = batch.pinned(call_shapes)
        single = lower({name: batch.sample_shape(name, shape) for name, shape in call_shapes.items()}, ())
    graph, interface, found = with_batch(single.graph, single.interface, batch)
    return Lowered(graph, interface, single.notices + notices + found)
