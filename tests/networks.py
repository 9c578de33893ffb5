"""NeuralNetwork models, written with Apple's own messages, and a way to convert and run them."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from coremltools.proto import FeatureTypes_pb2, Model_pb2, NeuralNetwork_pb2

import mil2onnx


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def floats(values):
    return {"floatValue": np.ravel(values).tolist()}


def edges(top, bottom, left, right):
    sides = ((top, bottom), (left, right))
    return {"borderAmounts": [{"startEdgeSize": start, "endEdgeSize": end} for start, end in sides]}


def layer(kind, inputs="x", outputs="y", /, **params):
    """Blobs are named in one string, with spaces between them."""
    message = NeuralNetwork_pb2.NeuralNetworkLayer(
        name=f"my_{kind}", input=inputs.split(), output=outputs.split(), **{kind: params}
    )
    getattr(message, kind).SetInParent()
    return message


def constant(name, value):
    value = np.atleast_1d(value)
    return layer("loadConstantND", "", name, shape=value.shape, data=floats(value))


def array(*shape, optional=False, **more):
    return FeatureTypes_pb2.FeatureType(
        multiArrayType={"shape": shape, "dataType": "FLOAT32", **more}, isOptional=optional
    )


def flexible(*ranges):
    """Each size is a number, or its least and greatest."""
    bounds = [size if isinstance(size, tuple) else (size, size) for size in ranges]
    sizes = [{"lowerBound": low, "upperBound": high} for low, high in bounds]
    return array(*(low for low, _ in bounds), shapeRange={"sizeRanges": sizes})


def image(height, width, color="RGB", **more):
    return FeatureTypes_pb2.FeatureType(
        imageType={"height": height, "width": width, "colorSpace": color, **more}
    )


def network(layers, inputs, outputs="y", *, rank5=False, kind="neuralNetwork", **fields):
    """`outputs` are names in one string, or types by name."""
    if not rank5:
        fields |= {"arrayInputShapeMapping": 1, "imageInputShapeMapping": 1}
    outputs = dict.fromkeys(outputs.split(), array()) if isinstance(outputs, str) else outputs
    description = {
        "input": [{"name": name, "type": declared} for name, declared in inputs.items()],
        "output": [{"name": name, "type": declared} for name, declared in outputs.items()],
    }
    return Model_pb2.Model(
        specificationVersion=4, description=description, **{kind: {"layers": layers, **fields}}
    )


def saved(model, folder):
    path = Path(folder, "model.mlmodel")
    path.write_bytes(model.SerializeToString())
    return path


def converted(model, **options):
    """The bytes of the ONNX file."""
    with tempfile.TemporaryDirectory() as folder:
        mil2onnx.convert(saved(model, folder), Path(folder, "model.onnx"), **options)
        return Path(folder, "model.onnx").read_bytes()


def runner(model, **options):
    """A function from inputs to outputs, both by name, in plain ONNX Runtime."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(converted(model, **options), settings, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_outputs()]

    def run(**inputs):
        feeds = {name: np.atleast_1d(np.asarray(value, np.float32)) for name, value in inputs.items()}
        return dict(zip(names, session.run(None, feeds)))

    return run


def assert_close(actual, expected):
    expected = np.atleast_1d(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=2e-4, atol=2e-5)


def check(layers, expected, **inputs):
    """The layers, with inputs of exactly these shapes, give `expected`: the blob y, or blobs by name."""
    expected = expected if isinstance(expected, dict) else {"y": expected}
    types = {name: array(*np.atleast_1d(value).shape) for name, value in inputs.items()}
    model = network(layers if isinstance(layers, list) else [layers], types, " ".join(expected))
    for name, actual in runner(model)(**inputs).items():
        assert_close(actual, expected[name])


def check_each(cases, **inputs):
    """One model for all, which is quicker. A case is a layer's type, inputs, fields and result."""
    layers = [layer(kind, blobs, f"y{i}", **fields) for i, (kind, blobs, fields, _) in enumerate(cases)]
    check(layers, {f"y{i}": np.asarray(case[3], np.float32) for i, case in enumerate(cases)}, **inputs)
