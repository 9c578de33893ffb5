"""A compiled model's coremldata.bin: its type, then its description or its whole specification."""

import struct
from dataclasses import dataclass
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Description
from mil2onnx.readers import description, schema

_TAG_LENGTH_AT, _TAG_AT, _TAG_TO_BODY = 28, 36, 32


@dataclass(frozen=True)
class CompiledData:
    kind: str
    description: Description
    specification: Any = None  # The whole Model message, for the types that are not compiled further.
    description_message: Any = None  # For the others, the ModelDescription message and what follows it.
    rest: bytes = b""


def model_type(data: bytes) -> str | None:
    kind = schema.model_type(int.from_bytes(data[:4], "little"))
    return "pipeline" if kind in ("pipelineClassifier", "pipelineRegressor") else kind


def read_coremldata(data: bytes, filename: str) -> CompiledData:
    damaged = Mil2OnnxError(f"{filename} is damaged, or in a layout that this mil2onnx does not know")
    kind = model_type(data)
    if kind is None or len(data) < _TAG_AT:
        raise damaged
    (tag_length,) = struct.unpack_from("<Q", data, _TAG_LENGTH_AT)
    tag, body = data[_TAG_AT : _TAG_AT + tag_length], data[_TAG_AT + tag_length + _TAG_TO_BODY :]
    if tag == b"spec":
        specification = schema.parse("Model", body, filename)
        return CompiledData(kind, description.from_proto(specification.description), specification)
    length = int.from_bytes(body[:8], "little")
    if not tag.startswith(b"generic") or len(body) < 8 + length:
        raise damaged
    message = schema.parse("ModelDescription", body[8 : 8 + length], filename)
    return CompiledData(
        kind, description.from_proto(message), description_message=message, rest=body[8 + length :]
    )
