"""A classic model, such as a tree ensemble or a scaler, as a function of one op.

A number or a string is a tensor of one element, a sequence is a vector, and a dictionary is a vector with
an element for each key that the model knows.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil.keys import item_ids, require_few_keys
from mil2onnx.mil.model import Feature, NoWeights, Signature
from mil2onnx.mil.program import NO_OPSET, Block, Function, Operand, Operation, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, TensorType, Undeclared
from mil2onnx.readers import description

TYPES = (
    "arrayFeatureExtractor",
    "categoricalMapping",
    "dictVectorizer",
    "featureVectorizer",
    "glmClassifier",
    "glmRegressor",
    "identity",
    "imputer",
    "itemSimilarityRecommender",
    "kNearestNeighborsClassifier",
    "normalizer",
    "oneHotEncoder",
    "scaler",
    "supportVectorClassifier",
    "supportVectorRegressor",
    "treeEnsembleClassifier",
    "treeEnsembleRegressor",
)
_SCALARS = {"doubleType": DType.fp64, "int64Type": DType.int64, "stringType": DType.string}
_EMPTY_BY_DEFAULT = FlexibleShape((0,), ((0, None),))


class ClassicStage:
    weights = NoWeights()

    def __init__(self, model: Any, filename: str) -> None:
        self.kind: str = model.WhichOneof("Type")
        params, about = getattr(model, self.kind), description.from_proto(model.description)
        try:
            ports = _Ports(model.description, about.signature(""))
            if self.kind in _PORT_DETAILS:
                _PORT_DETAILS[self.kind](ports, params)
            ports.require_keys()
        except Mil2OnnxError as error:
            raise Mil2OnnxError(f"{filename} ({self.kind}): {error}") from None
        signature = Signature(list(ports.inputs.values()), list(ports.outputs.values()))
        self.description = replace(about, signatures={"": signature})
        results = [Variable(feature.name, _result_type(feature)) for feature in signature.outputs]
        operation = Operation(
            f"classic.{self.kind}", ports.arguments, results, name=self.kind, place=filename, params=params
        )
        # An earlier stage may give any shape that has the right number of elements.
        taken = [Variable(name, Undeclared()) for name in ports.inputs]
        self.functions = {"main": Function("main", NO_OPSET, Block(taken, [operation], list(ports.outputs)))}

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        found = []
        for own in self.description.signature("").inputs:
            feature = replace(own, description=described.get(own.name, own).description)
            found.append((Variable(own.name, _input_type(own)), feature))
        return found


def _input_type(feature: Feature) -> TensorType:
    """An array that declares no shape is a vector of any length."""
    shape, dtype = feature.shape, feature.dtype or DType.fp64
    if shape.ranges or shape.enumerated:
        return TensorType(dtype, (None,) * len(shape.ranges or shape.enumerated[0]))
    return TensorType(dtype, shape.default or (None,))


def _result_type(feature: Feature) -> TensorType:
    declared = _input_type(feature)
    return TensorType(declared.dtype, variadic=True) if None in declared.shape else declared


class _Ports:
    """A model's inputs and outputs. Its type adds what the description leaves out, such as keys."""

    def __init__(self, proto: Any, signature: Signature) -> None:
        if not signature.inputs or not signature.outputs or proto.functions:
            raise Mil2OnnxError("it describes no inputs, or no outputs")
        if not all(feature.name for feature in (*signature.inputs, *signature.outputs)):
            raise Mil2OnnxError("an input or an output has no name")
        self.proto = proto
        self.inputs = {f.name: _feature(f, entry.type) for f, entry in zip(signature.inputs, proto.input)}
        self.outputs = {f.name: _feature(f, entry.type) for f, entry in zip(signature.outputs, proto.output)}
        self.arguments: dict[str, tuple[Operand, ...]] = {"inputs": tuple(self.inputs)}
        self.dictionary_inputs = {x.name for x in proto.input if x.type.HasField("dictionaryType")}

    def input(self, name: str) -> Feature:
        if name not in self.inputs:
            raise Mil2OnnxError(f"it reads '{printable(name)}', but its inputs are {listing(self.inputs)}")
        return self.inputs[name]

    def single(self) -> tuple[Feature, Feature]:
        if len(self.inputs) != 1 or len(self.outputs) != 1:
            raise Mil2OnnxError("it must have one input and one output")
        (given,), (result,) = self.inputs.values(), self.outputs.values()
        return given, result

    def change_input(self, name: str, **changes: Any) -> None:
        self.inputs[name] = replace(self.input(name), **changes)

    def require_keys(self) -> None:
        if unknown := [name for name in sorted(self.dictionary_inputs) if not self.inputs[name].keys]:
            raise Mil2OnnxError(
                f"the specification does not say what it does with the dictionary {listing(unknown)}"
            )


def _feature(feature: Feature, proto: Any) -> Feature:
    kind = proto.WhichOneof("Type")
    if kind == "multiArrayType":
        return feature
    if kind == "doubleType":  # NaN is how trees and imputers know a missing value.
        return replace(feature, shape=FlexibleShape((1,)), default=math.nan)
    if kind in _SCALARS:  # Nothing can stand for a missing integer or string.
        return replace(feature, dtype=_SCALARS[kind], shape=FlexibleShape((1,)), optional=False)
    if kind == "sequenceType":
        dtype = DType.string if proto.sequenceType.HasField("stringType") else DType.int64
        return replace(feature, dtype=dtype, shape=_EMPTY_BY_DEFAULT if feature.optional else FlexibleShape())
    if kind == "dictionaryType":
        return replace(feature, dtype=DType.fp64)
    raise Mil2OnnxError(f"'{printable(feature.name)}' has the type {kind}, which it cannot have")


def _dictionary(feature: Feature, keys: Any, absent_is_nan: bool = False) -> Feature:
    keys = tuple(keys)
    if not keys or len(set(keys)) < len(keys):
        raise Mil2OnnxError(f"the keys of '{printable(feature.name)}' are missing or repeated")
    return replace(
        feature,
        dtype=DType.fp64,
        shape=FlexibleShape((len(keys),)),
        default=math.nan if absent_is_nan else 0.0,
        keys=keys,
        absent_is_nan=absent_is_nan,
    )


def _sparse_result(ports: _Ports, size: int) -> None:
    """Keys an output that is a dictionary by the places in the vector that it stands for."""
    _, result = ports.single()
    if ports.proto.output[0].type.HasField("dictionaryType"):
        ports.outputs[result.name] = _dictionary(result, range(size))


def _dict_vectorizer(ports: _Ports, params: Any) -> None:
    given, _ = ports.single()
    keys = params.stringToIndex.vector or params.int64ToIndex.vector
    ports.inputs[given.name] = _dictionary(given, keys)
    _sparse_result(ports, len(keys))


def _feature_vectorizer(ports: _Ports, params: Any) -> None:
    require_few_keys(
        sum(x.inputDimensions for x in params.inputList if x.inputColumn in ports.dictionary_inputs)
    )
    for column in params.inputList:
        given = ports.input(column.inputColumn)
        if given.name in ports.dictionary_inputs and not given.keys:
            ports.inputs[given.name] = _dictionary(given, range(column.inputDimensions))
    ports.arguments["inputs"] = tuple(column.inputColumn for column in params.inputList)


def _one_hot_encoder(ports: _Ports, params: Any) -> None:
    given, _ = ports.single()
    categories = tuple(params.stringCategories.vector or params.int64Categories.vector)
    ports.change_input(given.name, categories=categories)
    _sparse_result(ports, len(categories))


def _categorical_mapping(ports: _Ports, params: Any) -> None:
    given, _ = ports.single()
    mapping = params.stringToInt64Map.map or params.int64ToStringMap.map
    ports.change_input(given.name, categories=tuple(sorted(mapping)))


def _imputer(ports: _Ports, params: Any) -> None:
    """Gives an optional input a default, so that it gets the imputed value if it is left out."""
    given, _ = ports.single()
    if not ports.proto.input[0].type.isOptional:
        return
    imputed = params.WhichOneof("ImputedValue")
    if imputed in ("imputedDoubleValue", "imputedInt64Value"):
        ports.change_input(given.name, optional=True, default=float(getattr(params, imputed)))
    elif imputed in ("imputedDoubleArray", "imputedInt64Array"):
        replaced = params.WhichOneof("ReplaceValue")
        if replaced in ("replaceDoubleValue", "replaceInt64Value"):
            ports.change_input(given.name, default=float(getattr(params, replaced)))
        else:
            ports.change_input(given.name, optional=given.dtype != DType.int32, default=math.nan)


def _identity(ports: _Ports, params: Any) -> None:
    if ports.outputs.keys() <= ports.inputs.keys():
        ports.arguments["inputs"] = tuple(ports.outputs)
    elif len(ports.outputs) != len(ports.inputs):
        raise Mil2OnnxError("it must have an output for each input")


def _classifier(ports: _Ports, params: Any) -> None:
    """The label comes first, then any probabilities: one row of them, whatever their described type."""
    labels = [x.name for x in ports.proto.output if x.type.WhichOneof("Type") in _SCALARS]
    scores = [name for name in ports.outputs if name not in labels]
    if len(labels) != 1 or len(scores) > 1:
        raise Mil2OnnxError(f"its outputs, {listing(ports.outputs)}, are not a label and its probabilities")
    rows = {name: replace(ports.outputs[name], shape=FlexibleShape()) for name in scores}
    ports.outputs = {labels[0]: ports.outputs[labels[0]], **rows}


def _recommender(ports: _Ports, params: Any) -> None:
    items = item_ids(params)
    names = {
        "items": params.itemInputFeatureName,
        "count": params.numRecommendationsInputFeatureName,
        "restriction": params.itemRestrictionInputFeatureName,
        "exclusion": params.itemExclusionInputFeatureName,
    }
    types = {x.name: x.type for x in ports.proto.input}
    ports.arguments = {}
    for argument, name in names.items():
        if name not in types:
            continue
        if argument == "count":
            ports.change_input(name, optional=types[name].isOptional, default=float(len(items)))
        elif types[name].HasField("sequenceType"):
            ports.change_input(name, categories=items)
        elif argument == "items" and name in ports.dictionary_inputs:
            argument = "ratings"
            ports.inputs[name] = _dictionary(ports.inputs[name], items, absent_is_nan=True)
        else:
            raise Mil2OnnxError(f"'{printable(name)}' must be a sequence of items")
        ports.arguments[argument] = (name,)
    scores = params.recommendedItemScoreOutputFeatureName
    if scores in ports.outputs:
        ports.outputs[scores] = _dictionary(ports.outputs[scores], items, absent_is_nan=True)


_PORT_DETAILS: dict[str, Callable[[_Ports, Any], None]] = {
    **{kind: _classifier for kind in TYPES if kind.endswith("Classifier")},
    "categoricalMapping": _categorical_mapping,
    "dictVectorizer": _dict_vectorizer,
    "featureVectorizer": _feature_vectorizer,
    "identity": _identity,
    "imputer": _imputer,
    "itemSimilarityRecommender": _recommender,
    "oneHotEncoder": _one_hot_encoder,
}
