"""The models that rearrange, scale and repair numbers."""

import math
from collections.abc import Sequence

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.assertions import fail_if
from mil2onnx.graph.nodes import F64, I64, Tensor
from mil2onnx.mil.enums import enum_name
from mil2onnx.mil.types import Array

from ..builder import Builder
from ..registry import lowers
from .categories import positions
from .values import as_result, doubles, feature_vector, only


@lowers("classic.identity", "classic.dictVectorizer")
def unchanged(b: Builder, inputs: list[Tensor]) -> list[Tensor]:
    """Passes the inputs on. A dictionary arrives as a vector already, so a vectoriser has no work."""
    return [as_result(b, x, index) for index, x in enumerate(inputs)]


@lowers("classic.featureVectorizer")
def feature_vectorizer(b: Builder, inputs: list[Tensor]) -> Tensor:
    for x, column in zip(inputs, b.operation.params.inputList):
        what = f"the size of '{printable(column.inputColumn)}' and its room in the vector"
        dims.same(x.size, column.inputDimensions, what)
    return as_result(b, feature_vector(b, inputs))


@lowers("classic.arrayFeatureExtractor")
def array_feature_extractor(b: Builder, inputs: list[Tensor]) -> Tensor:
    x, indices = only(inputs), list(b.operation.params.extractIndex)
    if not indices or max(indices) >= min(dims.high(x.size), limits.DIMENSION):
        raise Mil2OnnxError(f"its indices are missing, or lie outside its input, {x}")
    return as_result(b, b.Gather(b.reshape(x, [x.size]), np.array(indices, I64)))


def _for_each_element(values: Sequence[float], x: Tensor, what: str) -> Array:
    """A parameter with a value for each element of `x`, or with one value for them all."""
    if len(values) != 1:
        dims.same(x.size, len(values), f"the numbers of inputs and of {what}")
    return np.array(values)


@lowers("classic.scaler")
def scaler(b: Builder, inputs: list[Tensor]) -> Tensor:
    params, given = b.operation.params, only(inputs)
    x = feature_vector(b, inputs)
    if params.shiftValue:
        x = b.Add(x, _for_each_element(params.shiftValue, x, "shifts"))
    if params.scaleValue:
        x = b.Mul(x, _for_each_element(params.scaleValue, x, "scales"))
    if (dtype := b.result_dtype()).kind == "i":
        is_lost = b.Not(b.Equal(b.cast(b.cast(x, dtype), F64), x))
        x = fail_if(b, is_lost, f"the result of '{b.origin.name}' is not an integer", x)
    return as_result(b, b.reshape(x, given.shape))


@lowers("classic.normalizer")
def normalizer(b: Builder, inputs: list[Tensor]) -> Tensor:
    """Divides a vector by its norm. One whose norm is 0 stays as it is."""
    x = doubles(b, only(inputs))
    reduce = {"LMax": b.ReduceMax, "L1": b.ReduceL1, "L2": b.ReduceL2}
    norm = reduce[enum_name(b.operation.params, "normType")](x, keepdims=1)
    return as_result(b, b.Div(x, b.Where(b.Equal(norm, 0), 1, norm)))


@lowers("classic.imputer")
def imputer(b: Builder, inputs: list[Tensor]) -> Tensor:
    params, given = b.operation.params, only(inputs)
    x = b.reshape(given, [given.size])
    kind, replaced_kind = params.WhichOneof("ImputedValue"), params.WhichOneof("ReplaceValue")
    if kind is None or kind.endswith("Dictionary"):
        raise Mil2OnnxError("it has no number, string or array to impute")
    if any(("String" in each) != (x.dtype == object) for each in (kind, replaced_kind) if each):
        raise Mil2OnnxError(f"its values do not have the type of its input, {given}")
    if replaced_kind is None and not x.is_float:  # Only floats have a value that means "missing".
        return as_result(b, given)
    imputed = getattr(params, kind).vector if kind.endswith("Array") else [getattr(params, kind)]
    replaced = getattr(params, replaced_kind) if replaced_kind else math.nan
    if x.dtype == object:
        dims.same(x.size, 1, "the size of its input and 1")
        return as_result(b, b.Gather(b.Concat(b.constant(imputed), x, axis=0), positions(b, x, [replaced])))
    if replaced_kind == "replaceInt64Value" and "Int64" in kind and not x.is_float:
        x = b.cast(x, I64)
        is_missing = b.Equal(x, replaced)
    else:
        # An array of floats holds the value to replace as a float.
        floats = x if x.is_float else doubles(b, x)
        is_missing = b.IsNaN(floats) if math.isnan(replaced) else b.Equal(floats, replaced)
        x = doubles(b, x)
    values = b.constant(_for_each_element(imputed, x, "imputed values"), x.dtype)
    return as_result(b, b.reshape(b.Where(is_missing, values, x), given.shape))
