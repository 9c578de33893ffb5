"""A custom layer, as an op that its user registers a lowering for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.network import float_values
from mil2onnx.mil.program import Arguments, Literal, literal
from mil2onnx.mil.types import DType
from mil2onnx.opsets.registry import LOWERINGS

_PARAMETER_TYPES = {
    "doubleValue": DType.fp64,
    "stringValue": DType.string,
    "intValue": DType.int32,
    "longValue": DType.int64,
    "boolValue": DType.bool,
}


def custom_op(params: Any, refusal: Callable[[str], Mil2OnnxError]) -> tuple[str, Arguments]:
    """Its kind, and its arguments other than its inputs."""
    arguments: Arguments = {}
    for name, parameter in sorted(params.parameters.items()):
        form = parameter.WhichOneof("value")
        if form is None or name in ("x", "weights"):
            raise refusal(f"the custom parameter '{printable(name)}' has no value, or a name that is taken")
        arguments[name] = (literal(getattr(parameter, form), _PARAMETER_TYPES[form]),)
    if any(len(stored.float16Value) % 2 for stored in params.weights):
        raise refusal("a float16Value of its weights has an odd number of bytes")
    if params.weights:
        arguments["weights"] = tuple(map(_weight, params.weights))
    return _kind(params.className), arguments


def _kind(class_name: str) -> str:
    """An app's class that shares the name of one of our ops need not share its meaning."""
    is_ours = any(lowering.is_built_in for lowering in LOWERINGS.get(class_name, {}).values())
    return f"custom.{class_name}" if is_ours or class_name in ("", "const", "custom_layer") else class_name


def _weight(stored: Any) -> Literal:
    """Flat, as the layer does not say their shape. What raw bytes mean is also the app's business."""
    if stored.float16Value:
        return literal(np.frombuffer(stored.float16Value, np.float16), DType.fp16)
    if stored.rawValue:
        return literal(np.frombuffer(stored.rawValue, np.uint8), DType.uint8)
    if stored.int8RawValue:
        return literal(np.frombuffer(stored.int8RawValue, np.int8), DType.int8)
    return literal(float_values(stored, "floatValue"), DType.fp32)
