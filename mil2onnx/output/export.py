"""Turns a graph into an ONNX protobuf, giving everything a name that leads back to the MIL."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import onnx

from mil2onnx.graph import schemas
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.footprint import stored_tensors
from mil2onnx.graph.nodes import Graph, Node, Origin, Tensor
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.version import __version__

_LARGEST_STORED_DEFAULT = 1 << 16  # In elements.


class _Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def to_proto(
    graph: Graph, interface: Interface, store: Callable[[Tensor, onnx.TensorProto], None]
) -> onnx.ModelProto:
    """The graph as an ONNX model. `store` puts a constant's data in its proto, or notes where it is."""
    model = onnx.ModelProto(
        ir_version=schemas.IR_VERSION, producer_name="mil2onnx", producer_version=__version__
    )
    model.graph.name = interface.function or "main"
    domains = _Exporter(graph, interface, model.graph, store).domains
    for domain in sorted(domains):
        model.opset_import.add(domain=domain, version=1 if domain else schemas.OPSET)
    for key, value in interface.to_metadata().items():
        model.metadata_props.add(key=key, value=value)
    return model


class _Exporter:
    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        proto: onnx.GraphProto,
        store: Callable[[Tensor, onnx.TensorProto], None],
    ) -> None:
        inputs = [(port.name, port) for port in (*interface.inputs, *interface.state_ports)]
        outputs = [(port.name, port) for port in interface.outputs]
        outputs += [(port.name + STATE_SUFFIX, port) for port in interface.state_ports]
        self.domains = {""}
        self._value_names, self._node_names = _Names(name for name, _ in inputs + outputs), _Names()
        self._size_names = _Names(d for _, port in inputs + outputs for d in port.shape if isinstance(d, str))
        self._names = {tensor: name for tensor, (name, _) in zip(graph.inputs, inputs, strict=True)}
        self._sizes: dict[Dim, str] = {}
        self._last_of_op: dict[Origin, Node] = {node.origin: node for node in graph.walk()}
        for tensor, (_, port) in zip(graph.inputs + graph.outputs, inputs + outputs, strict=True):
            for size, symbol in zip(tensor.shape, port.shape, strict=True):
                if isinstance(symbol, str) and not isinstance(size, int):
                    self._sizes.setdefault(size, symbol)
        for name, port in inputs:
            _declare_port(proto.input.add(), name, port)
            _store_default(proto, port)
        for tensor in stored_tensors(graph):
            initializer = proto.initializer.add(
                name=self._name(tensor), data_type=schemas.type_code(tensor.dtype)
            )
            initializer.dims.extend(size for size in tensor.shape if isinstance(size, int))
            store(tensor, initializer)
        self._body(graph, proto, [name for name, _ in outputs])
        for name, port in outputs:
            _declare_port(proto.output.add(), name, port)

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            node = tensor.node
            fallback = f"{node.origin.name}/{node.op.rpartition('.')[2]}" if node else "value"
            self._names[tensor] = self._value_names.claim(tensor.name or fallback)
        return self._names[tensor]

    def _body(self, graph: Graph, proto: onnx.GraphProto, results: list[str]) -> None:
        own = {tensor for node in graph.nodes for tensor in node.outputs}
        for tensor, name in zip(graph.outputs, results, strict=True):
            if tensor in own:
                self._names.setdefault(tensor, name)
        for node in graph.nodes:
            self._node(node, proto.node.add())
            for tensor in node.outputs:
                if self._names[tensor] not in results:
                    self._declare(proto.value_info.add(), self._names[tensor], tensor)
        for tensor, name in zip(graph.outputs, results):
            if self._name(tensor) != name:
                copy = self._node_names.claim(f"{name}/Identity")
                proto.node.add(op_type="Identity", name=copy, input=[self._name(tensor)], output=[name])

    def _node(self, node: Node, proto: onnx.NodeProto) -> None:
        domain, _, proto.op_type = node.op.rpartition(".")
        if domain:
            proto.domain = domain
            self.domains.add(domain)
        is_result = self._last_of_op[node.origin] is node and node.origin.name
        proto.name = self._node_names.claim(
            node.origin.name if is_result else f"{node.origin.name}/{proto.op_type}"
        )
        proto.doc_string = node.origin.kind
        proto.input.extend(self._name(tensor) if tensor else "" for tensor in node.inputs)
        proto.output.extend(map(self._name, node.outputs))
        for name, value in sorted(node.attributes.items()):
            if isinstance(value, Graph):
                self._subgraph(value, proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g, name)
            else:
                proto.attribute.append(schemas.attribute(name, value))

    def _subgraph(self, graph: Graph, proto: onnx.GraphProto, name: str) -> None:
        proto.name = name
        for tensor in graph.inputs:
            self._declare(proto.input.add(), self._name(tensor), tensor)
        results = [self._value_names.claim(f"{name}/result") for _ in graph.outputs]
        self._body(graph, proto, results)
        for tensor, result in zip(graph.outputs, results):
            self._declare(proto.output.add(), result, tensor)

    def _declare(self, proto: onnx.ValueInfoProto, name: str, tensor: Tensor) -> None:
        for size in tensor.shape:
            if not isinstance(size, int) and size not in self._sizes:
                self._sizes[size] = self._size_names.claim("size")
        shape = [size if isinstance(size, int) else self._sizes[size] for size in tensor.shape]
        _set_type(proto, name, schemas.type_code(tensor.dtype), shape)


def _declare_port(proto: onnx.ValueInfoProto, name: str, port: Port) -> None:
    _set_type(proto, name, schemas.type_code(np.dtype(port.dtype)), port.shape)
    if port.description:
        proto.doc_string = port.description


def _set_type(proto: onnx.ValueInfoProto, name: str, code: int, shape: Iterable[int | str]) -> None:
    proto.name = name
    tensor = proto.type.tensor_type
    tensor.elem_type = code
    tensor.shape.SetInParent()
    for size in shape:
        if isinstance(size, int):
            tensor.shape.dim.add(dim_value=size)
        else:
            tensor.shape.dim.add(dim_param=size)


def _store_default(graph: onnx.GraphProto, port: Port) -> None:
    """Stores a small default as an initializer, which makes the input optional in ONNX."""
    shape = port.flexible.default or port.shape
    sizes = [size for size in shape if isinstance(size, int)]
    if (
        port.default is not None
        and len(sizes) == len(shape)
        and np.prod(sizes, dtype=float) <= _LARGEST_STORED_DEFAULT
    ):
        graph.initializer.append(
            onnx.numpy_helper.from_array(np.full(sizes, port.default, port.dtype), port.name)
        )
