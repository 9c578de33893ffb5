"""A model's description, from its protobuf form or from a compiled model's metadata.json."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Description, Feature, Signature
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType

_GRAY_FP16 = 40
_COLOR_CODES = {10: "GRAY", 20: "RGB", 30: "BGR", _GRAY_FP16: "GRAY"}
_ARRAY_CODES = {
    65552: DType.fp16,
    65568: DType.fp32,
    65600: DType.fp64,
    131080: DType.int8,
    131104: DType.int32,
}
_ARRAY_NAMES = {
    "Float16": DType.fp16,
    "Float32": DType.fp32,
    "Double": DType.fp64,
    "Int8": DType.int8,
    "Int32": DType.int32,
}
_SCALARS = {"doubleType": DType.fp64, "Double": DType.fp64, "int64Type": DType.int64, "Int64": DType.int64}


def from_proto(proto: Any) -> Description:
    def signature(part: Any) -> Signature:
        return Signature(list(map(_proto_feature, part.input)), list(map(_proto_feature, part.output)))

    metadata = proto.metadata
    return Description(
        {function.name: signature(function) for function in proto.functions} or {"": signature(proto)},
        proto.defaultFunctionName or None,
        _about(metadata.author, metadata.license, metadata.versionString, metadata.shortDescription),
        dict(sorted(metadata.userDefined.items())),
    )


def _about(author: str, licence: str, version: str, description: str) -> dict[str, str]:
    about = {"author": author, "license": licence, "version": version, "description": description}
    return {key: value for key, value in about.items() if value}


def _flexible(
    default: Iterable[int], ranges: Iterable[Iterable[int]] = (), enumerated: Iterable[Iterable[int]] = ()
) -> FlexibleShape:
    return FlexibleShape(
        tuple(map(int, default)) or None,
        tuple((int(low), None if high < 0 else int(high)) for low, high in ranges),
        tuple(tuple(map(int, shape)) for shape in enumerated),
    )


def _proto_feature(proto: Any) -> Feature:
    feature = Feature(proto.name, optional=proto.type.isOptional, description=proto.shortDescription)
    kind = proto.type.WhichOneof("Type")
    if kind == "multiArrayType":
        array = proto.type.multiArrayType
        ranges = [(size.lowerBound, size.upperBound) for size in array.shapeRange.sizeRanges]
        shape = _flexible(array.shape, ranges, [choice.shape for choice in array.enumeratedShapes.shapes])
        default = getattr(array, array.WhichOneof("defaultOptionalValue") or "intDefaultValue")
        return replace(feature, dtype=_ARRAY_CODES.get(array.dataType), shape=shape, default=float(default))
    if kind == "imageType":
        image = proto.type.imageType
        color = _COLOR_CODES.get(image.colorSpace, "RGB")
        front = (1, 1 if color == "GRAY" else 3)
        sides = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
        ranges = [(size, size) for size in front] + [(side.lowerBound, side.upperBound) for side in sides]
        shape = _flexible(
            (*front, image.height, image.width),
            ranges if image.HasField("imageSizeRange") else (),
            [(*front, size.height, size.width) for size in image.enumeratedSizes.sizes],
        )
        is_8_bit = image.colorSpace != _GRAY_FP16
        return replace(feature, dtype=DType.fp32, shape=shape, color=color, has_8_bit_pixels=is_8_bit)
    return replace(feature, dtype=_SCALARS.get(kind))


def from_json(document: Any, filename: str) -> Description:
    def signature(part: Any) -> Signature:
        return Signature(
            *(list(map(_json_feature, part.get(key, []))) for key in ("inputSchema", "outputSchema"))
        )

    try:
        (model,) = document if isinstance(document, list) else [document]
        return Description(
            {_text(part["name"]): signature(part) for part in model.get("functions", [])}
            or {"": signature(model)},
            _text(model.get("defaultFunctionName", "")) or None,
            _about(
                *(_text(model.get(key, "")) for key in ("author", "license", "version", "shortDescription"))
            ),
            {_text(key): _text(value) for key, value in model.get("userDefinedMetadata", {}).items()},
        )
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise Mil2OnnxError(f"{filename} is not a compiled model's description ({error!r})") from None


def _text(value: object) -> str:
    """Replaces lone surrogates, which JSON can hold but UTF-8 cannot. A null is no text."""
    return "" if value is None else str(value).encode(errors="replace").decode()


def _json_feature(entry: Any) -> Feature:
    optional = str(entry.get("isOptional")).lower() in ("1", "true")
    feature = Feature(
        _text(entry["name"]), optional=optional, description=_text(entry.get("shortDescription", ""))
    )
    if entry.get("type") == "Image":
        space = str(entry.get("colorspace", "RGB")).upper()
        color = space if space in ("RGB", "BGR") else "GRAY"
        size = (1, 1 if color == "GRAY" else 3, entry["height"], entry["width"])
        is_8_bit = "16" not in space  # Apple calls the other kind Grayscale16Half.
        return replace(
            feature, dtype=DType.fp32, shape=_flexible(size), color=color, has_8_bit_pixels=is_8_bit
        )
    if entry.get("type") == "MultiArray":
        lists = (
            json.loads(str(entry.get(key) or "[]")) for key in ("shape", "shapeRange", "enumeratedShapes")
        )
        return replace(feature, dtype=_ARRAY_NAMES.get(entry.get("dataType")), shape=_flexible(*lists))
    return replace(feature, dtype=_SCALARS.get(entry.get("type")))


def with_defaults(description: Description, other: Description) -> Description:
    """`description` with the inputs' defaults from `other`, as only the protobuf has them, not the JSON."""
    for function, signature in description.signatures.items():
        defaults = {feature.name: feature.default for feature in other.signature(function).inputs}
        signature.inputs = [replace(f, default=defaults.get(f.name, f.default)) for f in signature.inputs]
    return description
