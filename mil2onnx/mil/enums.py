"""The enum fields of Apple's protobuf messages."""

from typing import Any

from mil2onnx.errors import Mil2OnnxError


def enum_name(message: Any, field: str) -> str:
    """Apple's name for the value of an enum field. A number that the schema lacks is refused."""
    number = getattr(message, field)
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    if value is None:
        raise Mil2OnnxError(f"{field} is {number}, which Core ML's specification does not define")
    return str(value.name)
