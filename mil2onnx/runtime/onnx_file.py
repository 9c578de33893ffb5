"""Reads an ONNX file's graph and interface, leaving external weights where they are."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mil2onnx.errors import Mil2OnnxError, listing, printable, system_errors
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.onnx_format import seal
from mil2onnx.runtime.declared import interface_of


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    interface: Interface
    edited: bytes | None = None  # A changed graph to load in place of the file's, with the file's weights.
    data_paths: tuple[Path, ...] = ()

    @classmethod
    def at(cls, path: Path) -> "OnnxFile":
        model = read_onnx(path)
        if bytes in map(type, _texts(model)):
            raise Mil2OnnxError(f"{path} is damaged: it holds a name or a text that is not valid UTF-8")
        with system_errors():
            seal.require_own_weights(model, path)
        data_paths = tuple(path.parent / name for name in seal.data_files(model))
        return cls(path, interface_of(model), data_paths=data_paths)

    def read(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.edited) if self.edited else read_onnx(self.path)

    def edited_to(self, model: onnx.ModelProto) -> "OnnxFile":
        ports = ascii([value.name for value in (*model.graph.input, *model.graph.output)])
        for entry in model.metadata_props:
            if entry.key == "COREML_CACHE_KEY":  # Or that provider would reuse what it compiled for the file.
                entry.value = hashlib.sha256(ascii((entry.value, ports)).encode()).hexdigest()[:32]
        return replace(self, edited=model.SerializeToString())

    def probed(self, names: Sequence[str]) -> "OnnxFile":
        """The same model, whose outputs are these values of its graph."""
        model = self.read()
        typed = {value.name: value for value in model.graph.value_info}
        outputs = {value.name for value in model.graph.output}
        added = (name for name in names if name not in outputs)
        model.graph.output.extend(typed.get(name) or onnx.ValueInfoProto(name=name) for name in added)
        interface = replace(self.interface, outputs=tuple(Port(name=n, dtype="", shape=()) for n in names))
        return replace(self.edited_to(model), interface=interface)

    def taking(self, values: Mapping[str, Array]) -> "OnnxFile":
        """The same model, which takes these values of its graph as inputs, in place of computing them."""
        model = self.read()
        for node in model.graph.node:
            node.output[:] = [f"{name}/replaced" if name in values else name for name in node.output]
        for name, array in values.items():
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, [None] * array.ndim))
        return self.edited_to(model)

    def content_key(self) -> str:
        digest = hashlib.sha256(self.edited or b"")
        for file in (self.path, *self.data_paths):
            if sealed := seal.sealed_digest(file):
                digest.update(sealed.encode())
            else:
                with file.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()[:32]


def read_onnx(path: Path) -> onnx.ModelProto:
    with system_errors():
        data = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not model.opset_import:
        raise Mil2OnnxError(f"{path} is not an ONNX model, or is damaged or truncated")
    return model


def _texts(model: onnx.ModelProto) -> Iterator[object]:
    """Those that we read. Protobuf gives one that is not UTF-8 as bytes."""
    for node in all_nodes(model.graph):
        yield from (node.name, node.op_type, node.domain, node.doc_string, *node.input, *node.output)
    for value in (*model.graph.input, *model.graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for tensor in model.graph.initializer:
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))
    for entry in model.metadata_props:
        yield from (entry.key, entry.value)
    yield from (each.domain for each in model.opset_import)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def weight_sizes(model: onnx.ModelProto) -> dict[str, int]:
    """Bytes, by element type."""
    sizes: Counter[str] = Counter()
    for tensor in model.graph.initializer:
        if tensor.data_type in onnx.helper.get_all_tensor_dtypes():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            sizes[dtype.name] += math.prod(tensor.dims) * dtype.itemsize // (2 if "int4" in dtype.name else 1)
    return dict(sizes.most_common())


def narrowed(interface: Interface, shapes: Mapping[str, Sequence[int]]) -> Interface:
    """An ONNX file stays as it is, but pinned shapes still say which inputs to take and to make up."""
    ports = {port.name: port for port in interface.inputs}
    for name, shape in shapes.items():
        if name not in ports:
            raise Mil2OnnxError(f"--shape names {printable(name)}, but the inputs are {listing(ports)}")
        if objection := ports[name].objection(tuple(shape)):
            raise Mil2OnnxError(f"'{printable(name)}' cannot have the shape {shape_text(shape)}: {objection}")
    symbols = {
        s: n for name, shape in shapes.items() for s, n in zip(ports[name].shape, shape) if isinstance(s, str)
    }
    inputs = (
        replace(p, shape=tuple(symbols.get(s, s) if isinstance(s, str) else s for s in p.shape))
        for p in interface.inputs
    )
    return replace(interface, inputs=tuple(inputs))
