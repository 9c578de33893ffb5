"""Lowers a model for one sample, and gives that a batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from mil2onnx.batching import ports, with_batch
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.lowering.pipeline import Lowered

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
    inputs = single.interface.inputs
    batch = ports.choose_inputs(inputs, size if isinstance(size, int) else None)
    notices, chosen = ports.notices_about(inputs, batch), batch.all_inputs
    if call_shapes is not None:
        batch = batch.pinned(call_shapes)
        single = lower({name: (1, *s[1:]) if name in chosen else s for name, s in call_shapes.items()}, ())
    elif flexible := ports.flexible_inputs(inputs, batch):
        single = lower(sample_shapes, flexible)
    graph, interface, found = with_batch(single.graph, single.interface, batch)
    return Lowered(graph, interface, single.notices + notices + found)
