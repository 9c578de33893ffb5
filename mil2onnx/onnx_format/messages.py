"""ONNX's protobuf messages. Importing the `onnx` package for them would take longer than a small run."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from mil2onnx.mil.types import Array

__all__ = ["GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]


def _generated_module() -> ModuleType:
    """Runs protoc's file alone. Protobuf gives `onnx` the very same classes if that is imported later."""
    package = importlib.util.find_spec("onnx")
    assert package and package.origin
    file = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto = map(
        vars(_generated_module()).get, __all__
    )

# NumPy's own types, in the order of ONNX's codes for them.
_DTYPES = "float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64"
_DTYPE_BY_CODE = dict(enumerate(map(np.dtype, _DTYPES.split()), 1))


def dtype_of(code: int) -> np.dtype[np.generic] | None:
    """The type of a tensor's elements, or None if ONNX has no such code."""
    if code in _DTYPE_BY_CODE or not code:
        return _DTYPE_BY_CODE.get(code)
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def elements_of(tensor: TensorProto) -> Array:
    """The elements that a tensor holds itself, in one axis."""
    if tensor.HasField("raw_data") and tensor.data_type in _DTYPE_BY_CODE:
        return np.frombuffer(tensor.raw_data, _DTYPE_BY_CODE[tensor.data_type])
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor).ravel()


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """The graph's nodes, with those of its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)
