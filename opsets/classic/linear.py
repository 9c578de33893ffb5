"""Generalised linear models."""

import math

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import F32, F64, Tensor
from mil2onnx.mil.enums import enum_name

from ..builder import Builder
from ..registry import lowers
from .classes import class_labels, classified, logistic, of_two_classes, softmax_with_reference
from .values import as_result, dot_rows, feature_vector, matrix, vector


def _scores(b: Builder, inputs: list[Tensor]) -> Tensor:
    params = b.operation.params
    weights = matrix([row.value for row in params.weights], "weights")
    offsets = vector(params.offset, len(weights), "offsets")
    return b.Add(dot_rows(b, weights, feature_vector(b, inputs)), offsets)


def _probit(b: Builder, x: Tensor) -> Tensor:
    """The normal distribution function, with erf in fp32, as ONNX Runtime has none for doubles."""
    erf = b.cast(b.Erf(b.cast(b.Mul(x, math.sqrt(0.5)), F32)), F64)
    return b.Mul(b.Add(erf, 1), 0.5)


_LINKS = {"NoTransform": lambda b, x: x, "Logit": logistic, "Probit": _probit}


@lowers("classic.glmRegressor")
def glm_regressor(b: Builder, inputs: list[Tensor]) -> Tensor:
    link = _LINKS[enum_name(b.operation.params, "postEvaluationTransform")]
    return as_result(b, link(b, _scores(b, inputs)))


@lowers("classic.glmClassifier")
def glm_classifier(b: Builder, inputs: list[Tensor]) -> list[Tensor]:
    params = b.operation.params
    labels, scores = class_labels(params), _scores(b, inputs)
    link, encoding = enum_name(params, "postEvaluationTransform"), enum_name(params, "classEncoding")
    if len(labels) == 2 and scores.size == 1:
        return classified(b, labels, of_two_classes(b, _LINKS[link](b, scores)))
    if link == "Probit":
        raise Mil2OnnxError("Core ML has the probit only for two classes and one row of weights")
    if encoding == "ReferenceClass":
        return classified(b, labels, softmax_with_reference(b, scores))
    # Each class's logistic over the sum of them all, through logarithms so that the sum cannot be 0.
    log_logistic = b.Sub(b.Min(scores, 0), b.Log(b.Add(b.Exp(b.Neg(b.Abs(scores))), 1)))
    return classified(b, labels, b.Softmax(log_logistic, axis=0))
