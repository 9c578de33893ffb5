"""A NeuralNetwork as a stage: its inputs and their preprocessing, its layers, and its outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil import network
from mil2onnx.mil.enums import enum_name
from mil2onnx.mil.model import Feature, NoWeights
from mil2onnx.mil.program import NO_OPSET, Arguments, Block, Function, Operand, Operation, Variable, literal
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, TensorType, Undeclared
from mil2onnx.readers import description
from mil2onnx.readers.network.blocks import BlobShapes, BlockWriter
from mil2onnx.readers.network.sequences import sequence_blobs
from mil2onnx.readers.network.steps import StepReader

NETWORK_TYPES = ("neuralNetwork", "neuralNetworkClassifier", "neuralNetworkRegressor")
_BIASES = {
    "RGB": ("redBias", "greenBias", "blueBias"),
    "BGR": ("blueBias", "greenBias", "redBias"),
    "GRAY": ("grayBias",),
}


class NetworkStage:
    kind = "neural network"
    weights = NoWeights()

    def __init__(self, model: Any, filename: str, blob_shapes: BlobShapes | None = None) -> None:
        """Reads `model`, Apple's message. The blobs in `blob_shapes` are checked against those shapes."""
        self.description = description.from_proto(model.description)
        self._filename, self._network = filename, getattr(model, model.WhichOneof("Type"))
        self._arrays_are_rank_5 = enum_name(self._network, "arrayInputShapeMapping") == "RANK5_ARRAY_MAPPING"
        self._images_are_rank_5 = enum_name(self._network, "imageInputShapeMapping") == "RANK5_IMAGE_MAPPING"
        signature = self.description.signature("")
        self._inputs, outputs = signature.inputs, signature.outputs
        self._number_outputs = {
            each.name for each in model.description.output if not each.type.HasField("multiArrayType")
        }
        self._writer = BlockWriter((feature.name for feature in self._inputs + outputs), blob_shapes or {})

        steps = StepReader(filename).steps(self._network)
        self._sequence_blobs = sequence_blobs(self._network.layers)
        is_classifier = model.HasField("neuralNetworkClassifier")
        predictions = _prediction_names(model.description) if is_classifier else []
        blobs = [feature for feature in outputs if feature.name not in predictions]
        scores = [self._scores_name()] if is_classifier else []
        operations = [operation for feature in self._inputs for operation in self._entering(feature)]
        operations += self._writer.operations(steps, {*scores, *(feature.name for feature in blobs)})
        operations += map(self._leaving, blobs)
        if is_classifier:
            operations.append(self._classifying(scores[0], predictions))
        variables = [Variable(feature.name, Undeclared()) for feature in self._inputs]
        body = Block(variables, operations, [feature.name for feature in outputs])
        self.functions = {"main": Function("main", NO_OPSET, body)}

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        found = []
        for own in self._inputs:
            feature = described.get(own.name, own)
            declared = TensorType(feature.dtype or DType.fp32, _declared_shape(feature))
            is_rank_5 = self._is_rank_5(feature)
            feature = replace(
                feature, takes_sequences=is_rank_5, is_sequence=is_rank_5 and self._is_sequence(feature)
            )
            found.append((Variable(own.name, declared), feature))
        return found

    def _is_sequence(self, feature: Feature) -> bool:
        """Whether an input is a sequence. A permuted [C, H, W] is not: it is a picture read by columns."""
        shape = _declared_shape(feature)
        if feature.color or feature.optional or len(shape) not in (1, 3) or not all(shape):
            return False
        recurring, laid_out = self._sequence_blobs
        return feature.name in recurring or (feature.name in laid_out and len(shape) == 1)

    def _is_rank_5(self, feature: Feature) -> bool:
        return self._images_are_rank_5 if feature.color else self._arrays_are_rank_5

    def _entering(self, feature: Feature) -> Iterator[Operation]:
        """The ops that turn an input into its blob."""
        name, place = feature.name, f"{self._filename}, input"
        if feature.dtype not in (DType.fp16, DType.fp32, DType.fp64, DType.int8, DType.int32, DType.int64):
            raise Mil2OnnxError(f"{place} '{printable(name)}': a network takes only arrays and images")
        source: Operand = name
        if preprocessing := self._preprocessing(feature):
            result = self._writer.write(name)
            yield Operation(
                network.PREPROCESS, {"x": (name,), **preprocessing}, [result], name=name, place=place
            )
            source = result.name
        arguments: Arguments = {
            "x": (source,),
            "declared": (_shape_literal(_declared_shape(feature)),),
            "is_rank_5": (literal(self._is_rank_5(feature), DType.bool),),
            "is_optional": (literal(feature.optional, DType.bool),),
        }
        yield Operation(network.INPUT, arguments, [self._writer.write(name)], name=name, place=place)

    def _preprocessing(self, feature: Feature) -> Arguments:
        """The arguments of the op that preprocesses this input, if it needs one."""
        if feature.color is None:
            return {}
        scalers, means = [], []
        for entry in self._network.preprocessing:
            if self._preprocessed_name(entry) == feature.name:
                scalers += [entry.scaler] if entry.HasField("scaler") else []
                means += [entry.meanImage] if entry.HasField("meanImage") else []
        # A scale of 0 is one that was never set.
        scale = (scalers[0].channelScale or 1) if scalers else 1
        if len(scalers) > 1 or len(means) > 1 or (means and scale != 1):
            raise Mil2OnnxError(
                f"{self._filename}: '{printable(feature.name)}' has several kinds of preprocessing, "
                "and the specification does not give their order"
            )
        if not scalers and not means:
            return {}
        bias = [getattr(scalers[0], color) if scalers else 0 for color in _BIASES[feature.color]]
        arguments: Arguments = {
            "scale": (literal(scale, DType.fp32),),
            "bias": (literal(bias, DType.fp32),),
        }
        if means:
            arguments["mean"] = (literal(network.float_values(means[0], "meanImage"), DType.fp32),)
        return arguments

    def _preprocessed_name(self, entry: Any) -> str:
        images = [feature.name for feature in self._inputs if feature.color]
        name: str = entry.featureName or (images[0] if len(images) == 1 else "")
        if all(feature.name != name for feature in self._inputs):
            raise Mil2OnnxError(f"{self._filename}: it preprocesses '{printable(name)}', which is no input")
        return name

    def _leaving(self, feature: Feature) -> Operation:
        is_declared = feature.shape != FlexibleShape() or feature.name in self._number_outputs
        arguments: Arguments = {
            "x": (self._writer.value(feature.name),),
            "declared": (_shape_literal(_declared_shape(feature) if is_declared else ()),),
            "is_rank_5": (literal(self._arrays_are_rank_5, DType.bool),),
            "is_image": (literal(feature.color is not None, DType.bool),),
        }
        result = Variable(feature.name, Undeclared())
        return Operation(network.OUTPUT, arguments, [result], place=f"{self._filename}, output")

    def _scores_name(self) -> str:
        layers = self._network.layers
        return str(
            self._network.labelProbabilityLayerName or next(iter(layers[-1].output if layers else ()), "")
        )

    def _classifying(self, scores: str, predictions: list[str]) -> Operation:
        strings, integers = self._network.stringClassLabels.vector, self._network.int64ClassLabels.vector
        classes = literal(list(strings), DType.string) if strings else literal(list(integers), DType.int64)
        return Operation(
            network.CLASSIFY,
            {"scores": (self._writer.value(scores),), "classes": (classes,)},
            [Variable(name, Undeclared()) for name in predictions],
            place=f"{self._filename}, classifier",
        )


def _prediction_names(proto: Any) -> list[str]:
    """The outputs for a classifier's label and its probabilities. It need not have the second."""
    dictionaries = [each.name for each in proto.output if each.type.HasField("dictionaryType")]
    label = proto.predictedFeatureName
    return [label, proto.predictedProbabilitiesName or next(iter(dictionaries), f"{label}/probabilities")]


def _declared_shape(feature: Feature) -> tuple[int | None, ...]:
    """A feature's shape, with None for a size that may vary. A number is a vector of one."""
    shape = feature.shape
    rank = len(shape.default or shape.ranges or next(iter(shape.enumerated), ()))
    if not (rank and shape.has_rank(rank) and (shape.ranges or shape.enumerated)):
        return shape.default or (1,)
    return tuple(low if low == high else None for low, high in map(shape.bounds, range(rank)))


def _shape_literal(shape: tuple[int | None, ...]) -> Operand:
    return literal([-1 if size is None else size for size in shape], DType.int64)
