"""What a MIL variable stands for while a function is lowered."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.program import Blob, Literal, Operation
from mil2onnx.mil.types import Array, Type
from mil2onnx.opsets.builder import StateHandle
from mil2onnx.opsets.registry import Parameter

Value: TypeAlias = Tensor | StateHandle | Literal | Blob


@dataclass(frozen=True, slots=True)
class Binding:
    name: str
    type: Type
    value: Value  # A list is a tensor with one more axis, in front.
    is_stand_in: bool = False  # For the result of an op that failed.
    producer: Operation | None = None


_KINDS = {int: ("iu", "integers"), float: ("iuf", "numbers"), bool: ("b", "booleans"), str: ("O", "strings")}


def as_python(array: Array, parameter: Parameter) -> Any:
    """A constant in the form that a lowering's parameter asks for."""
    if parameter.kind is np.ndarray:
        return array
    kinds, plural = _KINDS[parameter.kind]
    if array.size and array.dtype.kind not in kinds:
        raise Mil2OnnxError(f"it takes {plural}, not {'strings' if array.dtype == object else array.dtype}")
    if array.size > 4096 or (array.size != 1 and not parameter.is_list):
        raise Mil2OnnxError(
            f"it takes {'a short list' if parameter.is_list else 'one value'}, not {array.size}"
        )
    values = [parameter.kind(value) for value in array.ravel().tolist()]
    return values if parameter.is_list else values[0]
