"""Compiled networks as a whole: their files, preprocessing, labels and weights."""

import json
import struct

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.espresso import CONVOLUTION, X, compile_header, convolved, one_layer, write_espresso
from tests.specifications import BY_INTEGER, BY_STRING, INT64, STRING, array, predictor

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")


@pytest.mark.parametrize("name", ["model.espresso.net", "model.espresso.shape", "model.espresso.weights"])
def test_a_file_that_is_cut_short_is_named(name, tmp_path):
    path = one_layer(tmp_path, CONVOLUTION, (6, 4, 5)) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Mil2OnnxError, match=name):
        predictor(path.parent)


def image(colour_space):
    return {"x": {"imageType": {"width": 1, "height": 1, "colorSpace": colour_space}}}


COPY = [{"type": "activation", "mode": 6, "alpha": 1, "bottom": "x", "top": "y"}]
PIXEL = {"x": (3, 1, 1), "y": (3, 1, 1)}


def test_a_bgr_image_takes_its_biases_by_colour(tmp_path):
    transform = {"scale": 0.5, "bias_r": 1, "bias_g": 2, "bias_b": 3, "bias_a": 0, "is_network_bgr": 1}
    path = write_espresso(tmp_path, COPY, PIXEL, inputs=image("BGR"), transform_params={"x": transform})
    assert predictor(path)(x=np.reshape([20, 40, 60], (1, 3, 1, 1)))["y"].ravel().tolist() == [13, 22, 31]


def from_the_oldest_compiler(folder, colour_space, biases):
    """A network that gives a quarter of its pixel, plus `biases`, which are in the order of the file."""
    shape = (1 if colour_space == "GRAYSCALE" else 3, 1, 1)
    path = write_espresso(folder, COPY, {"x": shape, "y": shape}, inputs=image(colour_space))
    values = (1, colour_space == "BGR", colour_space == "GRAYSCALE", *biases, 0.25)
    (path / "model").mkdir()
    (path / "model/coremldata.bin").write_bytes(b"".join(struct.pack("<QQcf", 1, 1, b"x", v) for v in values))
    return path


@pytest.mark.parametrize(
    ("colour_space", "biases", "expected"),
    [
        ("BGR", (-104, -117, -123, 0), [-99, -112, -118]),
        ("RGB", (-1, -2, -1, 0), [4, 3, 4]),
        ("GRAYSCALE", (0, 0, 0, -2), [3]),
    ],
)
def test_the_oldest_compilers_keep_the_preprocessing_elsewhere(colour_space, biases, expected, tmp_path):
    predict = predictor(from_the_oldest_compiler(tmp_path, colour_space, biases))
    assert predict(x=np.full((1, len(expected), 1, 1), 20))["y"].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("colour_space", "message"),
    [("RGB", "red and blue biases differ"), ("GRAYSCALE", "whether its colour biases apply")],
)
def test_biases_that_no_real_file_explains_are_refused(colour_space, message, tmp_path):
    with pytest.raises(Mil2OnnxError, match=message):
        predictor(from_the_oldest_compiler(tmp_path, colour_space, (-1, 0, 0, 0)))


def test_an_image_without_preprocessing_is_refused(tmp_path):
    with pytest.raises(Mil2OnnxError, match="says how it is preprocessed"):
        predictor(write_espresso(tmp_path, COPY, PIXEL, inputs=image("RGB")))


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [(["a", "ß", "c"], {"label": STRING, "p": BY_STRING}), ([5, -2, 9], {"label": INT64, "p": BY_INTEGER})],
)
def test_a_classifier_s_labels(labels, outputs, tmp_path):
    session = mil2onnx.Session(write_espresso(tmp_path, COPY, PIXEL, outputs=outputs, labels=labels), "cpu")
    results = session.run({"x": np.reshape([1, 3, 2], (3, 1, 1))})
    assert results["label"].tolist() == [labels[1]]
    assert [each.label for each in session.top_labels(results)] == [labels[1], labels[2], labels[0]]


def test_a_pipeline_of_networks(tmp_path):
    folder = tmp_path / "both.mlmodelc"
    for index, (given, result) in enumerate(("xy", "yz")):
        layer = {"type": "activation", "mode": 6, "alpha": 2, "beta": index, "bottom": given, "top": result}
        write_espresso(folder, [layer], {given: (3, 1, 1), result: (3, 1, 1)}, name=f"model{index}")
    (folder / "coremldata.bin").write_bytes(compile_header(202, {"x": array(3, 1, 1)}, {"z": array(3, 1, 1)}))
    assert predictor(folder)(x=np.reshape([1, 2, 3], (3, 1, 1)))["z"].ravel().tolist() == [5, 9, 13]


def test_flexible_sizes_are_not_held_to_the_default_shapes(tmp_path):
    ranges = [{"lowerBound": low, "upperBound": high} for low, high in [(4, 4), (3, 9), (3, 9)]]
    flexible = array(*X.shape)
    flexible["multiArrayType"]["shapeRange"] = {"sizeRanges": ranges}
    path = one_layer(tmp_path, CONVOLUTION, (6, 4, 5), inputs={"x": flexible}, outputs={"y": array()})
    expected = convolved(0, 0, 0, 0)[:, :2, :3]
    np.testing.assert_allclose(predictor(path)(x=X[:, :4, :4])["y"].ravel(), expected.ravel(), atol=1e-5)


def test_an_input_is_checked_against_the_shape_file(tmp_path):
    path = write_espresso(tmp_path, COPY, PIXEL) / "model.espresso.shape"
    path.write_text(json.dumps({"layer_shapes": {"x": {"k": 1, "w": 3}, "y": {"k": 3}}}))
    with pytest.raises(Mil2OnnxError, match=r"input 'x': it is described as \[3, 1, 1\]"):
        predictor(path.parent)


def test_the_shape_file_of_a_flexible_model_may_have_its_least_sizes(tmp_path):
    ranges = [{"lowerBound": low, "upperBound": high} for low, high in [(3, 3), (1, 9), (1, 9)]]
    flexible = array(3, 2, 2)
    flexible["multiArrayType"]["shapeRange"] = {"sizeRanges": ranges}
    path = write_espresso(tmp_path, COPY, PIXEL, inputs={"x": flexible}, outputs={"y": array()})
    np.testing.assert_array_equal(predictor(path)(x=X[:3])["y"].ravel(), X[:3].ravel())


def test_without_its_weights_it_is_inspected_and_takes_stand_ins(tmp_path):
    path = one_layer(tmp_path, CONVOLUTION, (6, 4, 5))
    (path / "model.espresso.weights").unlink()
    found = mil2onnx.inspect(path)
    assert "model.espresso.weights is missing" in found.weights_problem
    assert found.functions[0].converts
    with pytest.raises(Mil2OnnxError, match="synthetic.weights"):
        predictor(path)
    with pytest.warns(mil2onnx.Mil2OnnxWarning) as notices:
        model = mil2onnx.to_model(path, synthetic_weights=True)
    assert "mil2onnx.synthetic_weights" in model.metadata_props
    assert not any("no effect" in str(each.message) for each in notices)


def test_stand_ins_past_the_limit_are_refused(tmp_path):
    path = one_layer(tmp_path, {**CONVOLUTION, "C": 1 << 30}, (6, 4, 5))
    with pytest.raises(Mil2OnnxError, match="the weights take"):
        mil2onnx.to_model(path, synthetic_weights=True)


def test_the_weights_may_be_elsewhere(tmp_path):
    path = one_layer(tmp_path, CONVOLUTION, (6, 4, 5))
    moved = (path / "model.espresso.weights").rename(tmp_path / "moved.bin")
    result = mil2onnx.Session(path, "cpu", weights=moved).run({"x": X})
    np.testing.assert_allclose(result["y"], convolved(0, 0, 0, 0), atol=1e-5)


def test_subnetworks_are_refused(tmp_path):
    path = write_espresso(tmp_path, COPY, PIXEL, format_version=300, subnetworks={"body": {}})
    with pytest.raises(Mil2OnnxError, match="subnetworks body is not understood"):
        predictor(path)
