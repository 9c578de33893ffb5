"""Core ML's protobuf messages, from the descriptor that scripts/apple_schema.py generates."""

from functools import cache
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from mil2onnx.errors import Mil2OnnxError


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    """Apple's descriptors, in a pool of our own, as coremltools puts the same names in the default one."""
    data = resources.files("mil2onnx.readers").joinpath("apple/schema.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool


@cache
def message_class(name: str) -> Any:
    """The class of a message by Apple's name, such as "NeuralNetworkLayer" or "MILSpec.Program"."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"CoreML.Specification.{name}"))


def parse(name: str, data: bytes, filename: str) -> Any:
    try:
        return message_class(name).FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Mil2OnnxError(
            f"{filename} is not a valid Core ML protobuf: it is damaged, truncated or nested too deeply"
        ) from None


def model_type(field_number: int) -> str | None:
    """The type of model that this field of `Model` holds."""
    fields = message_class("Model").DESCRIPTOR.oneofs_by_name["Type"].fields
    return next((field.name for field in fields if field.number == field_number), None)
