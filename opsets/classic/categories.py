"""The models that look values up in a list of categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.assertions import fail_if
from mil2onnx.graph.nodes import F64, I64, Tensor
from mil2onnx.mil.enums import enum_name

from ..builder import Builder
from ..registry import lowers
from .values import as_result, only


def positions(b: Builder, x: Tensor, known: Sequence[Any]) -> Tensor:
    """The place in `known` of each element of `x`, as a vector. An unknown one gets `len(known)`."""
    if not known or len(set(known)) < len(known):
        raise Mil2OnnxError("its categories are missing or repeated")
    if isinstance(known[0], str) != (x.dtype == object):
        raise Mil2OnnxError(f"its categories do not have the type of its input, {x}")
    x, places = b.reshape(x, [x.size]), range(len(known))
    if x.dtype == object:  # Opset 18 cannot compare strings.
        table = {"cats_strings": list(known), "cats_int64s": places, "default_int64": len(known)}
        return b.emit("ai.onnx.ml.CategoryMapper", [x], table, [(I64, x.shape)])[0]
    dtype = F64 if x.is_float else I64
    matches = b.Equal(b.Unsqueeze(b.cast(x, dtype), [1]), np.array(known, dtype))
    return b.cast(
        b.ReduceMin(b.Where(matches, np.array(places, np.int32), np.int32(len(known))), [1], keepdims=0), I64
    )


def _known_positions(b: Builder, x: Tensor, known: Sequence[Any]) -> Tensor:
    found = positions(b, x, known)
    return fail_if(b, b.Equal(found, len(known)), f"'{x.name}' is not a category that the model knows", found)


@lowers("classic.oneHotEncoder")
def one_hot_encoder(b: Builder, inputs: list[Tensor]) -> Tensor:
    params, x = b.operation.params, only(inputs)
    dims.same(x.size, 1, "the size of its input and 1")
    known = list(params.stringCategories.vector or params.int64Categories.vector)
    look_up = positions if enum_name(params, "handleUnknown") == "IgnoreUnknown" else _known_positions
    return as_result(b, b.cast(b.Equal(look_up(b, x, known), np.arange(len(known))), F64))


@lowers("classic.categoricalMapping")
def categorical_mapping(b: Builder, inputs: list[Tensor]) -> Tensor:
    params, x = b.operation.params, only(inputs)
    mapping = params.stringToInt64Map.map or params.int64ToStringMap.map
    known = sorted(mapping)
    values = [mapping[key] for key in known]
    otherwise = params.WhichOneof("ValueOnUnknown")
    if otherwise is None:
        found = _known_positions(b, x, known)
    elif (otherwise == "strValue") == params.HasField("int64ToStringMap"):
        found = positions(b, x, known)
        values.append(getattr(params, otherwise))
    else:
        raise Mil2OnnxError("its value for an unknown input does not have the type of its other values")
    return as_result(b, b.Gather(b.constant(values), found))
