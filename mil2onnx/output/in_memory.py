"""Gives a graph as a checked `onnx_ir.Model`, whose large weights are read only when they are used."""

from functools import partial

import onnx
import onnx_ir as ir

from mil2onnx.graph.nodes import Graph, Tensor
from mil2onnx.interface import Interface
from mil2onnx.onnx_format import outline
from mil2onnx.output import writer
from mil2onnx.output.export import to_proto

_IN_MEMORY = "#"  # The checker looks for no file where a location starts with this.


def to_ir(graph: Graph, interface: Interface, owner: object) -> ir.Model:
    """The graph as a checked model. `owner` holds the weights' files, and lives while any weight does."""
    large: dict[str, Tensor] = {}

    def store(tensor: Tensor, proto: onnx.TensorProto) -> None:
        if writer.is_large(tensor):
            large[proto.name] = tensor
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=_IN_MEMORY)
        else:
            writer.store_inline(tensor, proto)

    skeleton = to_proto(graph, interface, store)
    outline.record_nodes(skeleton)
    writer.check(skeleton)
    model = ir.serde.deserialize_model(skeleton)
    stored = {proto.name: proto for proto in skeleton.graph.initializer}
    for name, tensor in large.items():
        value = model.graph.initializers[name]
        read, shape = partial(_read, tensor, name, owner), ir.Shape(stored[name].dims)
        value.const_value = ir.LazyTensor(read, ir.DataType(stored[name].data_type), shape, name=name)
    return model


def _read(tensor: Tensor, name: str, _owner: object) -> ir.Tensor:  # type: ignore[type-arg]
    assert tensor.load is not None
    return ir.Tensor(tensor.load(), name=name)
