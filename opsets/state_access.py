"""State. In the graph it is an input, and what was last written to it is an output."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Tensor

from .builder import Builder, StateHandle
from .registry import lowers


@lowers("read_state", since="ios18")
def read_state(b: Builder, input: StateHandle) -> Tensor:
    return b.states[input.name]


@lowers("write_state", since="ios18")
def write_state(b: Builder, input: StateHandle, data: Tensor) -> None:
    held = b.states[input.name]
    if data.dtype.kind != held.dtype.kind or (data.rank != held.rank and {data.size, held.size} != {1}):
        raise Mil2OnnxError(f"the state is {held}, and cannot hold {data}")
    for size, given in zip(held.shape, data.shape):
        dims.same(size, given, "the sizes of the state and the data")
    b.states[input.name] = b.reshape(b.cast(data, held.dtype), held.shape)
