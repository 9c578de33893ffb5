"""A custom layer or a custom model, as an op that its user registers a lowering for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.model import Stage
from mil2onnx.mil.network import float_values
from mil2onnx.mil.program import Arguments, Literal, Operation, literal
from mil2onnx.mil.types import DType
from mil2onnx.opsets.registry import LOWERINGS
from mil2onnx.readers.one_op import OneOpStage, described_results, tensor_description

_PARAMETER_TYPES = {
    "doubleValue": DType.fp64,
    "stringValue": DType.string,
    "intValue": DType.int32,
    "longValue": DType.int64,
    "boolValue": DType.bool,
    "bytesValue": DType.uint8,
}


def is_registered(class_name: str) -> bool:
    return op_kind(class_name) in LOWERINGS


def custom_stage(model: Any, filename: str) -> Stage:
    place, about = f"{filename}, custom model", tensor_description(model.description)
    kind, arguments = custom_op(model.customModel, (), lambda reason: Mil2OnnxError(f"{place}: {reason}"))
    if inputs := about.signature("").inputs:
        arguments["x"] = tuple(feature.name for feature in inputs)
    operation = Operation(kind, arguments, described_results(about), name=kind, place=place)
    return OneOpStage("customModel", about, operation)


def custom_op(
    params: Any, weights: Sequence[Any], refusal: Callable[[str], Mil2OnnxError]
) -> tuple[str, Arguments]:
    """A custom layer's op: its kind, and its arguments other than its inputs."""
    arguments: Arguments = {}
    for name, parameter in sorted(params.parameters.items()):
        form = parameter.WhichOneof("value")
        if form is None or name == "x" or (name == "weights" and weights):
            raise refusal(f"the custom parameter '{printable(name)}' has no value, or a name that is taken")
        value = getattr(parameter, form)
        value = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        arguments[name] = (literal(value, _PARAMETER_TYPES[form]),)
    if any(len(stored.float16Value) % 2 for stored in weights):
        raise refusal("a float16Value of its weights has an odd number of bytes")
    if weights:
        arguments["weights"] = tuple(map(_weight, weights))
    return op_kind(params.className), arguments


def op_kind(class_name: str) -> str:
    """The kind of a custom class's op: its name, with a prefix if one of our ops has that name too."""
    is_ours = any(lowering.is_built_in for lowering in LOWERINGS.get(class_name, {}).values())
    return f"custom.{class_name}" if is_ours or class_name in ("", "const", "custom_layer") else class_name


def _weight(stored: Any) -> Literal:
    """A custom layer's weight: flat, and raw bytes as they are, as only the app knows their meaning."""
    if stored.float16Value:
        return literal(np.frombuffer(stored.float16Value, np.float16), DType.fp16)
    if stored.rawValue:
        return literal(np.frombuffer(stored.rawValue, np.uint8), DType.uint8)
    if stored.int8RawValue:
        return literal(np.frombuffer(stored.int8RawValue, np.int8), DType.int8)
    return literal(float_values(stored, "floatValue"), DType.fp32)
