"""The non-maximum-suppression model that ends a detector's pipeline, as a function of one op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.mil.model import Feature, NoWeights, Signature
from mil2onnx.mil.program import (
    NO_OPSET,
    SUPPRESSION_STAGE,
    Block,
    Function,
    Operand,
    Operation,
    Variable,
    literal,
)
from mil2onnx.mil.types import DType, TensorType, Undeclared
from mil2onnx.readers import description


class SuppressionStage:
    kind = "non-maximum suppression"
    weights = NoWeights()

    def __init__(self, model: Any) -> None:
        proto, about = model.nonMaximumSuppression, description.from_proto(model.description)
        signature = about.signature("")
        own = {feature.name: feature for feature in signature.inputs}
        self._described_names = set(own)
        labels = list(proto.stringClassLabels.vector) or list(proto.int64ClassLabels.vector)
        self._columns = {
            proto.confidenceInputFeatureName: len(labels) or None,
            proto.coordinatesInputFeatureName: 4,
        }
        least_rows, most_rows = _row_limits(signature.outputs)
        arguments: dict[str, Operand] = {
            "confidence": proto.confidenceInputFeatureName,
            "coordinates": proto.coordinatesInputFeatureName,
            "per_class": literal(proto.pickTop.perClass, DType.bool),
            "labels": literal(labels, DType.string if proto.stringClassLabels.vector else DType.int64),
            "least_rows": literal(least_rows, DType.int64),
        }
        if most_rows is not None:
            arguments["most_rows"] = literal(most_rows, DType.int64)
        for argument, name, stored in (
            ("iou_threshold", proto.iouThresholdInputFeatureName, proto.iouThreshold),
            ("confidence_threshold", proto.confidenceThresholdInputFeatureName, proto.confidenceThreshold),
        ):
            arguments[argument] = name or literal([stored], DType.fp32)
            if name:
                own[name] = replace(own.get(name) or Feature(name), optional=True, default=stored)
        self.description = replace(about, signatures={"": Signature(list(own.values()), signature.outputs)})

        taken = dict.fromkeys(operand for operand in arguments.values() if isinstance(operand, str))
        given = [proto.confidenceOutputFeatureName, proto.coordinatesOutputFeatureName]
        operation = Operation(
            SUPPRESSION_STAGE,
            {name: (operand,) for name, operand in arguments.items()},
            [Variable(name, Undeclared()) for name in given],
            name="non_maximum_suppression",
            place="the pipeline's suppression stage",
        )
        body = Block([Variable(name, Undeclared()) for name in taken], [operation], given)
        self.functions = {"main": Function("main", NO_OPSET, body)}

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        own = {feature.name: feature for feature in self.description.signature("").inputs}
        found = []
        for name in (variable.name for variable in function.body.inputs):
            feature = own.get(name) or Feature(name)
            if name in self._columns:
                is_flexible = feature.shape.ranges or feature.shape.enumerated
                shape: tuple[int | None, ...] = (None, self._columns[name])
                if feature.shape.default and not is_flexible:
                    shape = feature.shape.default
                found.append((Variable(name, TensorType(feature.dtype or DType.fp64, shape)), feature))
            elif name in (described or self._described_names):
                threshold = replace(described.get(name, feature), optional=True, default=feature.default)
                found.append((Variable(name, TensorType(DType.fp64, (1,))), threshold))
        return found


def _row_limits(outputs: list[Feature]) -> tuple[int, int | None]:
    """The fewest and the most rows that the outputs may have. Missing rows are filled with zeros."""
    for feature in outputs:
        shape = feature.shape
        if shape.ranges or (shape.enumerated and all(shape.enumerated)):
            return shape.bounds(0)
        if shape.default and shape.default[0] > 0:
            return shape.default[0], shape.default[0]
    return 0, None
