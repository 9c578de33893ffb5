"""Reads an ONNX file's graph and interface, leaving external weights where they are."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf.message import DecodeError

from mil2onnx.disk.staging import file_names
from mil2onnx.errors import Mil2OnnxError, listing, printable, system_errors, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.onnx_format import seal
from mil2onnx.onnx_format.messages import ModelProto, ValueInfoProto, all_nodes, dtype_of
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

    def read(self) -> ModelProto:
        return ModelProto.FromString(self.edited) if self.edited else read_onnx(self.path)

    def edited_to(self, model: ModelProto) -> "OnnxFile":
        ports = ascii([value.name for value in (*model.graph.input, *model.graph.output)])
        for entry in model.metadata_props:
            if entry.key == "COREML_CACHE_KEY":  # Or that provider would reuse what it compiled for the file.
                entry.value = hashlib.sha256(ascii((entry.value, ports)).encode()).hexdigest()[:32]
        return replace(self, edited=model.SerializeToString())

    def with_other_functions(self) -> "list[OnnxFile]":
        """This file, and those of its source's other functions, which were written beside it."""
        function, functions = self.interface.function, self.interface.functions
        endings = {name: ending for ending, name in file_names("", functions or [function], ".onnx").items()}
        is_one_of_a_set = self.path.name.endswith(endings.get(function, "/"))
        if is_one_of_a_set and not functions:
            warn(f"{self.path} does not record its source's other functions: convert it again to run them")
        files = [self]
        for name in (name for name in functions if name != function):
            path = self.path.with_name(self.path.name.removesuffix(endings.get(function, "")) + endings[name])
            other = OnnxFile.at(path) if is_one_of_a_set and path.exists() else None
            if other is None or (other.interface.function, other.interface.functions) != (name, functions):
                raise Mil2OnnxError(
                    f"{self.path} has no file of the function '{printable(name)}' beside it: "
                    "convert the source with `all_functions`, and keep the files together"
                )
            if other.data_paths and self.data_paths and other.data_paths != self.data_paths:
                raise Mil2OnnxError(f"{path} is from another conversion than {self.path}: convert them again")
            files.append(other)
        return files

    def also_giving(self, names: Sequence[str]) -> "OnnxFile":
        """The same model and interface, whose graph also has these values as outputs."""
        if not names:
            return self
        model = self.read()
        typed = {value.name: value for value in model.graph.value_info}
        outputs = {value.name for value in model.graph.output}
        added = (name for name in names if name not in outputs)
        model.graph.output.extend(typed.get(name) or ValueInfoProto(name=name) for name in added)
        return self.edited_to(model)

    def probed(self, names: Sequence[str]) -> "OnnxFile":
        """The same model, whose outputs are these values of its graph."""
        interface = replace(self.interface, outputs=tuple(Port(name=n, dtype="", shape=()) for n in names))
        return replace(self.also_giving(names), interface=interface)

    def taking(self, values: Mapping[str, Array]) -> "OnnxFile":
        """The same model, which takes these values of its graph as inputs, in place of computing them."""
        from onnx import helper

        model = self.read()
        for node in model.graph.node:
            node.output[:] = [f"{name}/replaced" if name in values else name for name in node.output]
        for name, array in values.items():
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, [None] * array.ndim))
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


def read_onnx(path: Path) -> ModelProto:
    with system_errors():
        data = path.read_bytes()
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph") or not model.opset_import:
        raise Mil2OnnxError(f"{path} is not an ONNX model, or is damaged or truncated")
    return model


def _texts(model: ModelProto) -> Iterator[object]:
    """The strings of a model that we read. Protobuf gives one that is not UTF-8 as bytes."""
    for node in all_nodes(model.graph):
        yield from (node.name, node.op_type, node.domain, node.doc_string, *node.input, *node.output)
    for value in (*model.graph.input, *model.graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for tensor in model.graph.initializer:
        yield from (tensor.name, *(entry.value for entry in tensor.external_data))
    for entry in model.metadata_props:
        yield from (entry.key, entry.value)
    yield from (each.domain for each in model.opset_import)


def weight_sizes(model: ModelProto) -> dict[str, int]:
    """The bytes of a model's weights, by element type."""
    sizes: Counter[str] = Counter()
    for tensor in model.graph.initializer:
        if (dtype := dtype_of(tensor.data_type)) is not None:
            sizes[dtype.name] += math.prod(tensor.dims) * dtype.itemsize // (2 if "int4" in dtype.name else 1)
    return dict(sizes.most_common())


def narrowed(interface: Interface, shapes: Mapping[str, Sequence[int]]) -> Interface:
    """The interface with these shapes pinned, which says what inputs to take and to make up."""
    ports = {port.name: port for port in interface.inputs}
    for name, shape in shapes.items():
        if name not in ports:
            raise Mil2OnnxError(f"`shapes` names {printable(name)}, but the inputs are {listing(ports)}")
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
