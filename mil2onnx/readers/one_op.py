"""A model that one op stands for, such as a tree ensemble or a spectrogram.

A number or a string is a tensor of one element, a sequence is a vector, and a dictionary is a vector with
an element for each key that the model knows.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.mil.model import Description, Feature, NoWeights, Signature
from mil2onnx.mil.program import NO_OPSET, Block, Function, Operation, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, TensorType, Undeclared
from mil2onnx.readers import description

SCALARS = {"doubleType": DType.fp64, "int64Type": DType.int64, "stringType": DType.string}
_EMPTY_BY_DEFAULT = FlexibleShape((0,), ((0, None),))


class OneOpStage:
    weights = NoWeights()

    def __init__(self, kind: str, about: Description, operation: Operation) -> None:
        self.kind, self.description = kind, about
        # An earlier stage may give any shape that has the right number of elements.
        taken = [Variable(feature.name, Undeclared()) for feature in about.signature("").inputs]
        body = Block(taken, [operation], [result.name for result in operation.outputs])
        self.functions = {"main": Function("main", NO_OPSET, body)}

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        found = []
        for own in self.description.signature("").inputs:
            feature = replace(own, description=described.get(own.name, own).description)
            found.append((Variable(own.name, _input_type(own)), feature))
        return found


def tensor_description(proto: Any) -> Description:
    """A `ModelDescription` in which every input and output is a tensor."""
    about = description.from_proto(proto)
    signature = about.signature("")
    inputs = [_as_tensor(feature, entry.type) for feature, entry in zip(signature.inputs, proto.input)]
    outputs = [_as_tensor(feature, entry.type) for feature, entry in zip(signature.outputs, proto.output)]
    return replace(about, signatures={"": Signature(inputs, outputs)})


def described_results(about: Description) -> list[Variable]:
    """A variable for each output, with the type that the description gives it."""
    return [Variable(feature.name, _result_type(feature)) for feature in about.signature("").outputs]


def _as_tensor(feature: Feature, proto: Any) -> Feature:
    kind = proto.WhichOneof("Type")
    if kind == "doubleType":  # NaN is how trees and imputers know a missing value.
        return replace(feature, shape=FlexibleShape((1,)), default=math.nan)
    if kind in SCALARS:  # Nothing can stand for a missing integer or string.
        return replace(feature, dtype=SCALARS[kind], shape=FlexibleShape((1,)), optional=False)
    if kind == "sequenceType":
        dtype = DType.string if proto.sequenceType.HasField("stringType") else DType.int64
        return replace(feature, dtype=dtype, shape=_EMPTY_BY_DEFAULT if feature.optional else FlexibleShape())
    if kind == "dictionaryType":
        return replace(feature, dtype=DType.fp64)
    return feature


def _input_type(feature: Feature) -> TensorType:
    """An input's type. An array that declares no shape is a vector of any length."""
    shape, dtype = feature.shape, feature.dtype or DType.fp64
    if shape.ranges or shape.enumerated:
        return TensorType(dtype, (None,) * len(shape.ranges or shape.enumerated[0]))
    return TensorType(dtype, shape.default or (None,))


def _result_type(feature: Feature) -> TensorType:
    declared = _input_type(feature)
    return TensorType(declared.dtype, variadic=True) if None in declared.shape else declared
