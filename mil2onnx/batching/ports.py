"""Which inputs get the batch, and what the inputs and outputs then look like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Port
from mil2onnx.mil.shapes import FlexibleShape, shape_text

BATCH = "batch"  # The name of the flexible size.


@dataclass(frozen=True, kw_only=True)
class Batch:
    size: int | None  # None for any.
    inputs: tuple[str, ...]  # These have a row for each sample.
    optional_inputs: tuple[str, ...] = ()  # These have that too, or else one row for all samples.

    @property
    def all_inputs(self) -> tuple[str, ...]:
        return self.inputs + self.optional_inputs

    @property
    def label(self) -> int | str:
        return self.size or BATCH

    def pinned(self, shapes: Mapping[str, Sequence[int]]) -> "Batch":
        """The batch that inputs of just these shapes are."""
        size = shapes[self.inputs[0]][0]
        given_in_full = [name for name in self.optional_inputs if shapes[name][0] != 1]
        return Batch(size=size, inputs=(*self.inputs, *given_in_full))


def choose_inputs(ports: Sequence[Port], size: int | None) -> Batch:
    """Those with a first size of 1. Failing any, those with a flexible first size that may be 1."""
    for is_chosen in (_starts_with_one, _may_start_with_one):
        required = tuple(port.name for port in ports if is_chosen(port) and port.default is None)
        optional = tuple(port.name for port in ports if is_chosen(port) and port.default is not None)
        if required:
            return Batch(size=size, inputs=required, optional_inputs=optional)
    described = [_described(port) for port in ports if port.default is None]
    raise Mil2OnnxError(
        f"--batch needs a required input whose first size is 1, and the model has {listing(described)}"
    )


def _starts_with_one(port: Port) -> bool:
    return port.shape[:1] == (1,)


def _may_start_with_one(port: Port) -> bool:
    if not port.shape or isinstance(port.shape[0], int):
        return _starts_with_one(port)
    if port.flexible.enumerated:
        return any(shape[0] == 1 for shape in port.flexible.enumerated)
    low, high = port.flexible.bounds(0)
    return low <= 1 and high != 0


def notices_about(ports: Sequence[Port], batch: Batch) -> list[str]:
    """For the inputs that are not simply given a batch. `ports` are those of the source."""
    notices = []
    if flexible := flexible_inputs(ports, batch):
        notices.append(
            f"the flexible first size of {listing(flexible)} is now the batch: "
            "each row gives what a call with that row alone gives"
        )
    for port in ports:
        if port.name not in batch.all_inputs and port.default is None:
            notice = f"input {printable(_described(port))} has no first size of 1, so all samples share it"
            if _may_start_with_one(port):
                notice += "; to give each its own, pin that size to 1 with --shape"
            notices.append(notice)
    return notices


def flexible_inputs(ports: Sequence[Port], batch: Batch) -> list[str]:
    return [port.name for port in ports if port.name in batch.all_inputs and not _starts_with_one(port)]


def _described(port: Port) -> str:
    return f"'{port.name}' {shape_text(port.shape)}"


def input_port(port: Port, batch: Batch) -> Port:
    if port.name in batch.optional_inputs:
        first: int | str = f"{port.name}_dim0"
    elif port.name in batch.inputs:
        first = batch.label
    else:
        return port
    return replace(port, shape=(first, *port.shape[1:]), flexible=_flexible(port, first))


def _flexible(port: Port, first: int | str) -> FlexibleShape:
    if isinstance(first, int):
        return port.flexible.with_first(first)
    fixed = tuple(size for size in port.shape if isinstance(size, int))
    return replace(
        port.flexible, default=fixed if fixed == port.shape else port.flexible.default, batched=True
    )


def output_port(port: Port, batch: Batch) -> Port:
    return replace(port, shape=(batch.label, *(port.shape[1:] if _starts_with_one(port) else port.shape)))
