"""A classic model, such as a tree ensemble or a scaler, as a stage of one op."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil.keys import item_ids, require_few_keys
from mil2onnx.mil.model import Feature, Signature, Stage
from mil2onnx.mil.program import Operand, Operation
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType
from mil2onnx.readers.one_op import SCALARS, OneOpStage, described_results, tensor_description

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
_PORT_TYPES = (*SCALARS, "multiArrayType", "sequenceType", "dictionaryType")


def classic_stage(model: Any, filename: str) -> Stage:
    kind = model.WhichOneof("Type")
    params, about = getattr(model, kind), tensor_description(model.description)
    try:
        ports = _Ports(model.description, about.signature(""))
        if kind in _PORT_DETAILS:
            _PORT_DETAILS[kind](ports, params)
        ports.require_keys()
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{filename} ({kind}): {error}") from None
    about = replace(about, signatures={"": Signature([*ports.inputs.values()], [*ports.outputs.values()])})
    operation = Operation(
        f"classic.{kind}", ports.arguments, described_results(about), name=kind, place=filename, params=params
    )
    return OneOpStage(kind, about, operation)


class _Ports:
    """A model's inputs and outputs. Its type adds what the description leaves out, such as keys."""

    def __init__(self, proto: Any, signature: Signature) -> None:
        if not signature.inputs or not signature.outputs or proto.functions:
            raise Mil2OnnxError("it describes no inputs, or no outputs")
        if not all(feature.name for feature in (*signature.inputs, *signature.outputs)):
            raise Mil2OnnxError("an input or an output has no name")
        for entry in (*proto.input, *proto.output):
            if (kind := entry.type.WhichOneof("Type")) not in _PORT_TYPES:
                raise Mil2OnnxError(f"'{printable(entry.name)}' has the type {kind}, which it cannot have")
        self.proto = proto
        self.inputs = {feature.name: feature for feature in signature.inputs}
        self.outputs = {feature.name: feature for feature in signature.outputs}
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
    """Orders a classifier's outputs: the label, then one row of probabilities, whatever their type."""
    labels = [x.name for x in ports.proto.output if x.type.WhichOneof("Type") in SCALARS]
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
