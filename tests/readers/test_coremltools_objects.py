"""An MLModel or its spec as a source."""

import gc
import tempfile
from types import SimpleNamespace

import coremltools as ct
import numpy as np
import onnx
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.examples import case, example, needs_native_coremltools

pytestmark = needs_native_coremltools


@pytest.fixture
def model():
    return ct.models.MLModel(str(example("classifier")), skip_model_load=True)


def test_a_model_converts_as_it_is_now(model, tmp_path):
    model.author = "Someone else"
    report = mil2onnx.convert(model, tmp_path)
    assert (report.path.name, report.notices) == ("classifier.onnx", [])
    assert mil2onnx.inspect(report.path).about["author"] == "Someone else"
    inputs, expected = case("classifier")
    assert mil2onnx.verify(report.path, "cpu", inputs=inputs, expected=expected).passed


def test_every_function_takes_a_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    inputs, expected = case("classifier")
    outputs = mil2onnx.Session(model, "cpu").run(inputs)
    np.testing.assert_allclose(outputs["classLabel_probs"], expected["classLabel_probs"], atol=2e-3)
    assert mil2onnx.verify(model, "cpu", inputs=inputs, expected=expected).passed
    assert mil2onnx.inspect(model).weights_problem is None
    assert mil2onnx.bench(model, "cpu", runs=1)[0].runs == 1
    gc.collect()
    assert not list(tmp_path.glob("mil2onnx-*"))
    assert not list(mil2onnx.cache_dir().rglob("*.onnx"))


def test_a_spec_needs_its_weights(model, tmp_path):
    spec = model.get_spec()
    with pytest.raises(Mil2OnnxError, match="weights=model.weights_dir"):
        mil2onnx.convert(spec, tmp_path)
    assert "weights=model.weights_dir" in mil2onnx.inspect(spec).weights_problem
    file = mil2onnx.convert(spec, tmp_path, weights=model.weights_dir).path
    assert file.name == "model.onnx"
    assert file.read_bytes() == mil2onnx.convert(example("classifier"), tmp_path).path.read_bytes()


def test_a_spec_that_holds_its_weights():
    features = [[(name, ct.models.datatypes.Array(2))] for name in "xy"]
    builder = ct.models.neural_network.NeuralNetworkBuilder(*features, disable_rank5_shape_mapping=True)
    builder.add_inner_product("dense", np.array([[1.0, 2.0], [3.0, 4.0]]), None, 2, 2, False, "x", "y")
    assert mil2onnx.Session(builder.spec, "cpu").run({"x": [1, 1]})["y"].tolist() == [3, 7]


def test_a_compiled_model_is_its_folder():
    """Only a Mac can make a real CompiledMLModel."""
    assert mil2onnx.inspect(SimpleNamespace(path_or_asset=str(example("joint")))).format == "compiled"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (5, "MLModel or its spec.*int"),
        (["a.mlpackage"], "one model at a time"),
        (onnx.ModelProto(), "ONNX already"),
        (ct.converters.mil.Program(), r"coremltools.convert\(\) first"),
        (ct.models.MLModel, "MLModel or its spec"),
    ],
)
def test_what_is_no_source(source, message):
    with pytest.raises(Mil2OnnxError, match=message):
        mil2onnx.convert(source)
