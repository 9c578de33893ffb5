"""Whole networks: their inputs and outputs, classifiers, pipelines, custom layers, and the commands."""

import json

import numpy as np
import onnx
import pytest
import torch
from coremltools.models import datatypes
from coremltools.models.neural_network import NeuralNetworkBuilder
from coremltools.proto import FeatureTypes_pb2, Model_pb2, NeuralNetwork_pb2

import mil2onnx
from mil2onnx import Mil2OnnxError, Tensor
from mil2onnx.opsets.layers.registry import LAYERS
from scripts import layer_table
from scripts.fuzz_targets import TARGETS
from scripts.network_mutation import change_fields
from tests.detectors import IOU, LEAST, kept_by_stage, scene
from tests.examples import cli, edited
from tests.networks import (
    array,
    assert_close,
    converted,
    floats,
    image,
    layer,
    network,
    random,
    runner,
    saved,
)
from tests.programs import computing_ops

PIXELS = np.arange(3 * 4 * 6, dtype=np.float32).reshape(1, 3, 4, 6)
FILTERS, LABELS = random(3, 3, 3, 3) / 100, ["cat", "dog", "émeu"]
CONVOLUTION = {"outputChannels": 3, "kernelChannels": 3, "same": {}, "weights": floats(FILTERS)}


def convolved(x):
    return torch.conv2d(torch.as_tensor(x), torch.from_numpy(FILTERS), padding=1)


def classifier(labels=LABELS, scores=""):
    """As coremltools writes one."""
    builder = NeuralNetworkBuilder([("x", datatypes.Array(3, 4, 6))], [("scores", None)], mode="classifier")
    builder.spec.neuralNetworkClassifier.layers.extend(
        [
            layer("convolution", "x", "features", **CONVOLUTION),
            layer("pooling", "features", "logits", type="AVERAGE", globalPooling=True),
            layer("softmax", "logits", "scores"),
        ]
    )
    builder.set_pre_processing_parameters(["x"], image_scale=0.5, red_bias=-9)
    builder.set_class_labels(labels, "label", scores)
    return builder.spec


def logits(pixels):
    return convolved(pixels * 0.5 + np.float32([-9, 0, 0]).reshape(3, 1, 1)).mean((2, 3))


def pipeline(stages, inputs, outputs):
    description = network([], inputs, outputs).description
    return Model_pb2.Model(description=description, pipeline={"models": stages})


def test_every_layer_type_has_a_lowering():
    types = NeuralNetwork_pb2.NeuralNetworkLayer.DESCRIPTOR.oneofs_by_name["layer"].fields
    assert {each.name for each in types} == {*LAYERS, "custom"}
    assert layer_table.PAGE.read_text(encoding="utf-8") == layer_table.render(), "run: scripts.layer_table"


def test_a_network_with_changed_fields_raises_only_our_error(tmp_path):
    target, data = TARGETS["network"], classifier().SerializeToString()
    package, mutants = target.prepare(tmp_path), {change_fields(data, 10_000, seed) for seed in range(80)}
    assert len(mutants) > 40
    for mutant in mutants:
        target.attempt(package, mutant)


@pytest.mark.parametrize("rank5", [False, True])
@pytest.mark.parametrize(("color", "biases"), [("RGB", [1, 2, 3]), ("BGR", [3, 2, 1]), ("GRAYSCALE", [4])])
def test_image_scaler(color, biases, rank5):
    scaler = {"channelScale": 0.5, "redBias": 1, "greenBias": 2, "blueBias": 3, "grayBias": 4}
    preprocessing = [{"featureName": "x", "scaler": scaler}]
    ports = {"x": image(4, 6, color)}, {"y": image(4, 6, color)}
    pixels = PIXELS[:, : len(biases)]
    run = runner(network([layer("copy")], *ports, rank5=rank5, preprocessing=preprocessing))
    assert_close(run(x=pixels)["y"], pixels * 0.5 + np.reshape(biases, (-1, 1, 1)))


def test_mean_image():
    def model(mean, *more):
        preprocessing = [{"featureName": "x", "meanImage": {"meanImage": mean.ravel()}}, *more]
        ports = {"x": image(4, 6)}, {"y": array(3, 4, 6)}
        return network([layer("copy")], *ports, rank5=True, preprocessing=preprocessing)

    mean = random(3, 4, 6)
    assert_close(runner(model(mean))(x=PIXELS)["y"], PIXELS[0] - mean)
    with pytest.raises(Mil2OnnxError, match="meanImage of 24 values"):
        converted(model(mean[0]))
    with pytest.raises(Mil2OnnxError, match="does not give their order"):
        converted(model(mean, {"featureName": "x", "scaler": {"channelScale": 2}}))


@pytest.mark.parametrize(
    ("declared", "given", "output", "expected"),
    [
        ((6,), (6,), (6,), (6,)),
        ((6,), (6,), (), (1, 1, 6, 1, 1)),
        ((6,), (6,), (7,), (6,)),
        ((1, 2, 3), (1, 2, 3), (2, 3), (2, 3)),
        ((6,), (4, 2, 6), (6,), (4, 2, 6, 1, 1)),
        ((6,), (4, 1, 6, 1, 1), (6,), (4, 1, 6, 1, 1)),
        ((1, 2, 3), (5, 1, 2, 3), (1, 2, 3), (1, 5, 1, 2, 3)),
    ],
)
def test_rank_5_mapping(declared, given, output, expected):
    model = network([layer("copy")], {"x": array(*declared)}, {"y": array(*output)}, rank5=True)
    assert_close(runner(model, shapes={"x": given})(x=random(*given))["y"], random(*given).reshape(expected))


@pytest.mark.parametrize(("rank5", "shape"), [(True, (4, 2, 5)), (True, (4, 1, 6, 2, 1)), (False, (4, 2, 6))])
def test_shapes_that_no_mapping_allows(rank5, shape):
    with pytest.raises(Mil2OnnxError, match="cannot have the shape"):
        converted(network([layer("copy")], {"x": array(6)}, rank5=rank5), shapes={"x": shape})


def test_a_flexible_image_goes_through_layers_with_no_reshape_between_them():
    side = {"lowerBound": 2, "upperBound": -1}
    layers = [
        layer("convolution", "x", "a", **CONVOLUTION),
        layer("activation", "a", "b", ReLU={}),
        layer("add", "b x", "c"),
        layer("convolution", "c", "y", **CONVOLUTION),
    ]
    declared = image(4, 6, imageSizeRange={"heightRange": side, "widthRange": side})
    model = network(layers, {"x": declared}, {"y": image(4, 6)}, rank5=True)
    x = random(1, 3, 7, 5)
    assert_close(runner(model)(x=x)["y"], convolved(convolved(x).relu() + torch.from_numpy(x)))
    graph = onnx.load_from_string(converted(model)).graph
    assert computing_ops(graph) == ["Conv", "Relu", "Add", "Conv"]


@pytest.mark.parametrize(("labels", "blob"), [(LABELS, ""), ([7, 2**40, -1], "logits")])
def test_classifier(labels, blob):
    pixels = np.concatenate([PIXELS, -PIXELS])
    expected = logits(pixels) if blob else logits(pixels).softmax(1)
    for count in (1, 2):
        shapes = {"x": pixels.shape} if count > 1 else None
        outputs = runner(classifier(labels, blob), shapes=shapes)(x=pixels[:count])
        assert_close(outputs["scores"], expected[:count])
        assert outputs["label"].tolist() == [labels[index] for index in expected[:count].argmax(1)]


def test_a_classifier_with_too_few_labels_is_refused():
    with pytest.raises(Mil2OnnxError, match="do not suit 2 class labels"):
        converted(classifier(LABELS[:2]))


def test_regressor_gives_a_number():
    number = FeatureTypes_pb2.FeatureType(doubleType={})
    layers = [layer("reduce", mode="SUM")]
    model = network(layers, {"x": array(3)}, {"y": number}, rank5=True, kind="neuralNetworkRegressor")
    y = runner(model)(x=[1, 2, 4])["y"]
    assert (y.dtype, y.tolist()) == (np.float64, [7])


def test_commands_on_a_classifier_in_a_package(tmp_path):
    package = edited("classifier", tmp_path, lambda specification: specification.CopyFrom(classifier()))
    np.save(tmp_path / "x.npy", PIXELS)
    assert (
        LABELS[logits(PIXELS).argmax()]
        in cli("run", package, "--ep", "cpu", "-i", f"x={tmp_path / 'x.npy'}").stdout
    )
    (function,) = json.loads(cli("inspect", package, "--json").stdout)["functions"]
    assert (function["converts"], function["labels"], function["ops"]["layer.softmax"]) == (True, LABELS, 1)
    cli("verify", package, "--ep", "cpu", "--against", "lowering")


def test_a_pipeline_of_networks_with_both_mappings():
    first = network([layer("convolution", "x", "a", **CONVOLUTION)], {"x": image(4, 6)}, "a", rank5=True)
    inputs = {"a": array(3, 4, 6), "extra": array(6, optional=True, floatDefaultValue=2)}
    second = network([layer("addBroadcastable", "a extra", "b"), layer("reduceSum", "b", axes=[0])], inputs)
    run = runner(pipeline([first, second], {"x": image(4, 6)}, "y"))
    assert_close(run(x=PIXELS)["y"], (convolved(PIXELS)[0] + 2).sum(0))


@pytest.mark.parametrize("declares_outputs", [False, True])
def test_a_network_with_a_suppression_stage(declares_outputs):
    scores, boxes = scene("plain")
    layers = [
        layer("slice", "x", "s", axis="HEIGHT_AXIS", endIndex=2, stride=1),
        layer("slice", "x", "b", axis="HEIGHT_AXIS", startIndex=2, endIndex=6, stride=1),
    ]
    shapes = {"s": array(40, 2), "b": array(40, 4)}
    detector = network(layers, {"x": array(40, 6, 1)}, shapes if declares_outputs else "s b", rank5=True)
    settings = {
        "confidenceInputFeatureName": "s",
        "coordinatesInputFeatureName": "b",
        "confidenceOutputFeatureName": "confidence",
        "coordinatesOutputFeatureName": "coordinates",
        "iouThreshold": IOU,
        "confidenceThreshold": LEAST,
        "pickTop": {"perClass": True},
    }
    description = network([], shapes, "confidence coordinates").description
    stage = Model_pb2.Model(description=description, nonMaximumSuppression=settings)
    run = runner(pipeline([detector, stage], {"x": array(40, 6, 1)}, "confidence coordinates"))
    outputs, kept = run(x=np.hstack([scores, boxes])[..., None]), kept_by_stage(scores, boxes, True)
    assert_close(outputs["confidence"], scores[kept])
    assert_close(outputs["coordinates"], boxes[kept])


def test_an_image_that_was_an_array_with_its_channels_last():
    layers = [layer("transpose", "x", "hwc", axes=[1, 2, 0]), layer("reduceSum", "hwc", "y", axes=[0])]
    pixels = random(1, 3, 2, 4)
    assert_close(runner(network(layers, {"x": image(2, 4)}))(x=pixels)["y"], pixels[0].sum(1).T)


def with_custom_layer(name):
    parameters = {"power": {"intValue": 3}, "mode": {"stringValue": "fast"}}
    custom = layer("custom", "doubled x", className=name, parameters=parameters, weights=[floats([1, 2])])
    return network([layer("multiply", "x", "doubled", alpha=2), custom], {"x": array(2)})


@pytest.mark.usefixtures("own_registry")
def test_a_custom_layer_goes_through_lowers():
    with pytest.raises(Mil2OnnxError, match="Cube .*'my_custom' at model.mlmodel, custom layer 2.*lowers"):
        converted(with_custom_layer("Cube"))
    assert_close(runner(with_custom_layer("Cube"), outputs=["doubled"])(x=[1, 2])["doubled"], [2, 4])

    @mil2onnx.lowers("Cube")
    def cube(b, x: list[Tensor], weights: list[Tensor], power: int, mode: str):
        assert mode == "fast"
        return b.Mul(b.Pow(b.Add(*x), power), weights[0])

    assert_close(runner(with_custom_layer("Cube"))(x=[1, 2])["y"], [27, 432])


@pytest.mark.parametrize("name", ["relu", "layer.loop", "const"])
def test_a_custom_layer_is_not_taken_for_an_op_of_the_same_name(name):
    with pytest.raises(Mil2OnnxError, match=f"custom.{name} .*unsupported"):
        converted(with_custom_layer(name))


def test_problems_are_gathered(tmp_path):
    unknown_mode, unknown_field = layer("gelu", "x", "b", mode=9), layer("sin", "x", "c")
    unknown_field.sin.MergeFromString(b"\x08\x01")
    layers = [
        layer("softmax", "x x", "a"),
        unknown_mode,
        unknown_field,
        layer("cos", "a", "y"),
        layer("tan", "q", "d"),
    ]
    message = cli("convert", saved(network(layers, {"x": array(2)}), tmp_path), status=1).stderr
    assert "cannot convert 4 ops" in message
    for reason in ("takes 1 input, not 2", "mode is 9", "has field 1", "no earlier layer gives its input 1"):
        assert reason in " ".join(message.split())
