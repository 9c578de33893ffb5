"""Where each input and output gets the batch, and what it then looks like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import FlexibleShape

BATCH = "batch"  # The name of the flexible size.


@dataclass(frozen=True, kw_only=True)
class Batch:
    size: int | str  # A number of samples, or `BATCH`.
    # The first size of each input: `size`, or one of its own where a single row may serve all samples.
    rows: Mapping[str, int | str]
    new_axis: frozenset[str]  # The inputs and outputs that have no first size of 1 for the batch to replace.

    @classmethod
    def of(cls, interface: Interface, size: int | str) -> "Batch":
        inputs = interface.inputs
        if size == BATCH and not inputs:
            raise Mil2OnnxError('`batch="any"` takes its size from the inputs, and the model has none')
        has_required = any(port.default is None for port in inputs)
        rows = {p.name: f"{p.name}_rows" if has_required and p.default is not None else size for p in inputs}
        new_axis = frozenset(port.name for port in inputs + interface.outputs if port.shape[:1] != (1,))
        return cls(size=size, rows=rows, new_axis=new_axis)

    def pinned(self, call_shapes: Mapping[str, Sequence[int]]) -> "Batch":
        """This batch, with its sizes fixed at those of one call's inputs."""
        size = next(call_shapes[name][0] for name, rows in self.rows.items() if rows == self.size)
        return replace(self, size=size, rows={name: call_shapes[name][0] for name in self.rows})

    def sample_shape(self, name: str, call_shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(call_shape[1:]) if name in self.new_axis else (1, *call_shape[1:])

    def input_port(self, port: Port) -> Port:
        shape, flexible, first = port.shape, port.flexible, self.rows[port.name]
        if port.name in self.new_axis:
            shape, flexible = (1, *shape), _under_new_axis(flexible)
        if isinstance(first, int):
            flexible = flexible.with_first(first)
        else:
            fixed = tuple(size for size in shape if isinstance(size, int))
            flexible = replace(flexible, default=fixed if fixed == shape else flexible.default, batched=True)
        made_up = port.made_up_shape and (1, *port.made_up_shape[port.name not in self.new_axis :])
        return replace(port, shape=(first, *shape[1:]), flexible=flexible, made_up_shape=made_up)

    def output_port(self, port: Port) -> Port:
        return replace(
            port, shape=(self.size, *(port.shape if port.name in self.new_axis else port.shape[1:]))
        )


def _under_new_axis(flexible: FlexibleShape) -> FlexibleShape:
    return FlexibleShape(
        (1, *flexible.default) if flexible.default else None,
        ((1, 1), *flexible.ranges) if flexible.ranges else (),
        tuple((1, *shape) for shape in flexible.enumerated),
    )


def with_flexible_batch(inputs: Sequence[Port]) -> list[str]:
    """The inputs whose flexible first size is taken for a batch that the model has already.

    Beside an input with a first size of 1, such a size is more likely a length.
    """
    if any(port.shape[:1] == (1,) and port.default is None for port in inputs):
        return []
    return [port.name for port in inputs if _may_have_one_row(port)]


def _may_have_one_row(port: Port) -> bool:
    if not port.shape or isinstance(port.shape[0], int):
        return False
    if port.flexible.enumerated:
        return any(shape[0] == 1 for shape in port.flexible.enumerated)
    low, high = port.flexible.bounds(0)
    return low <= 1 and high != 0
