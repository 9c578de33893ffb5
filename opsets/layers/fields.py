"""Reading a layer's parameters, which are one of Apple's protobuf messages."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.enums import enum_name

Params: TypeAlias = Any


def set_fields(message: Params) -> Iterator[tuple[Any, Sequence[Any]]]:
    """The descriptor and the values of each field that is set."""
    for field, value in message.ListFields():
        yield field, [value] if isinstance(value, Message | int | float | str | bytes) else value


def check_fields(message: Params) -> None:
    """Refuses what the specification does not define, and sizes that no tensor can have."""
    name = message.DESCRIPTOR.name
    if unknown := UnknownFieldSet(message):
        raise Mil2OnnxError(f"{name} has field {unknown[0].field_number}, which the specification lacks")
    # Listing these fields would copy the weights. They are checked as they are read.
    if name == "WeightParams":
        return
    for field, values in set_fields(message):
        for value in values:
            if field.message_type:
                check_fields(value)
            elif field.enum_type and value not in field.enum_type.values_by_number:
                raise Mil2OnnxError(f"{field.name} is {value}, which the specification does not define")
            elif field.type == field.TYPE_UINT64 and value > limits.DIMENSION:
                raise Mil2OnnxError(f"{field.name} is {value}, over the limit of {limits.DIMENSION}")


def one_of(message: Params, group: str) -> str:
    """Which of a group of alternative fields is set."""
    name: str | None = message.WhichOneof(group)
    if name is None:
        raise Mil2OnnxError(f"it has no {group}")
    return name


def pair(message: Params, field: str, default: int) -> list[int]:
    """The height and the width in a field."""
    values = list(getattr(message, field)) or [default, default]
    if len(values) != 2:
        raise Mil2OnnxError(f"{field} must be 2 numbers, not {len(values)}")
    return values


def borders(amounts: Params) -> list[int]:
    """Top, bottom, left and right, from a BorderAmounts."""
    edges = amounts.borderAmounts
    if len(edges) not in (0, 2):
        raise Mil2OnnxError(f"borderAmounts must be for 2 axes, not {len(edges)}")
    return [size for edge in edges for size in (edge.startEdgeSize, edge.endEdgeSize)] or [0] * 4


def volume(message: Params, prefix: str) -> list[int]:
    """A depth, a height and a width, which the 3-D layers have as three fields."""
    return [getattr(message, prefix + axis) for axis in ("Depth", "Height", "Width")]


def window_padding(params: Params, group: str) -> tuple[str, list[int]]:
    """MIL's `pad_type` and `pad` for a 2-D convolution or pooling."""
    if one_of(params, group) == "valid":
        return "custom", borders(params.valid.paddingAmounts)
    return "same_lower" if enum_name(params.same, "asymmetryMode") == "TOP_LEFT_HEAVY" else "same", [0] * 4


def volume_padding(params: Params) -> tuple[str, list[int]]:
    """MIL's `pad_type` and `pad` for a 3-D convolution or pooling."""
    sides = "Front", "Back", "Top", "Bottom", "Left", "Right"
    return enum_name(params, "paddingType").lower(), [
        getattr(params, f"customPadding{side}") for side in sides
    ]
