import json
import struct

import numpy as np
import pytest
import torch
from torch.nn import functional

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.espresso import compile_header, write_espresso
from tests.programs import normal
from tests.specifications import BY_INTEGER, BY_STRING, INT64, STRING, array, predictor

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")
X = normal(4, 6, 6)
KERNEL, BIAS, MATRIX = normal(6, 2, 3, 2).astype(np.float16).astype(np.float32), normal(6), normal(6, 144)
NORM = np.abs(normal(4, 4)) + 1
CONVOLUTION = {
    "type": "convolution",
    "K": 4,
    "C": 6,
    "Ny": 3,
    "Nx": 2,
    "n_groups": 2,
    "n_parallel": 1,
    "blob_weights": KERNEL,
    "has_biases": 1,
    "blob_biases": BIAS,
}
POOL = {"type": "pool", "size_y": 3, "size_x": 3, "stride_y": 2, "stride_x": 2}
CONSTANT = {"type": "load_constant", "bottom": "", "n": 1, "k": 1, "h": 1, "w": 1, "constant_blob": BIAS}
CHANNELS_LAST = X.transpose(1, 2, 0)


def convolved(left, right, top, bottom, stride=1):
    padded = functional.pad(torch.tensor(X), (left, right, top, bottom))
    return functional.conv2d(padded, torch.tensor(KERNEL), torch.tensor(BIAS), stride, groups=2).numpy()


def pooled(function, **options):
    return function(torch.tensor(X), 3, 2, **options).numpy()


def one_layer(folder, layer, shape, **files):
    return write_espresso(folder, [{"bottom": "x", "top": "y", **layer}], {"x": X.shape, "y": shape}, **files)


GAMMA, BETA, MEAN, DEVIATION = NORM.T[:, :, None, None]
KNOWN = [
    (
        {**CONVOLUTION, "pad_t": 1, "pad_r": 2, "stride_y": 2, "fused_relu": 1},
        convolved(0, 2, 1, 0, (2, 1)).clip(0),
    ),
    ({**CONVOLUTION, "pad_mode": 1}, convolved(0, 1, 1, 1)),
    ({**CONVOLUTION, "blob_weights": np.pad(KERNEL.ravel(), (0, 3 * KERNEL.size))}, convolved(0, 0, 0, 0)),
    (
        {**CONVOLUTION, "blob_weights": None, "blob_weights_f16": KERNEL.astype(np.float16)},
        convolved(0, 0, 0, 0),
    ),
    (
        {"type": "inner_product", "nB": 144, "nC": 6, "blob_weights": MATRIX, "has_relu": 1},
        (MATRIX @ X.ravel()).clip(0)[:, None, None],
    ),
    ({**POOL, "avg_or_max": 1, "pad_mode": 2}, pooled(functional.max_pool2d)),
    ({"type": "activation", "mode": 6, "alpha": 2, "beta": -1}, 2 * X - 1),
    ({"type": "activation", "mode": 7}, X.clip(0, 1)),
    ({"type": "elementwise", "operation": 0, "alpha": 1, "bottom": "x,x", "fused_relu": 1}, (2 * X).clip(0)),
    ({"type": "elementwise", "operation": 1, "alpha": 1, "bottom": "x,x"}, X * X),
    ({"type": "elementwise", "operation": 1, "alpha": 3}, 3 * X),
    ({"type": "elementwise", "operation": 10, "alpha": 1}, 1 / X),
    ({"type": "elementwise", "operation": 25, "alpha": -0.5}, X.clip(-0.5)),
    ({"type": "elementwise", "operation": 27, "alpha": 1}, np.exp(X)),
    ({"type": "softmax", "C": 2}, np.exp(X) / np.exp(X).sum(0)),
    (
        {"type": "general_padding", "pad_t": 1, "pad_r": 2, "pad_value": 7},
        np.pad(X, [(0, 0), (1, 0), (0, 2)], constant_values=7),
    ),
    ({"type": "transpose", "axis_w": 2, "axis_h": 0, "axis_k": 1, "axis_n": 3, "axis_seq": 4}, CHANNELS_LAST),
    ({"type": "reshape", "dst_seq": -1, "dst_k": 8, "dst_h": 1, "dst_w": 2}, X.reshape(9, 1, 8, 1, 2)),
    ({"type": "flatten"}, X.reshape(-1, 1, 1)),
    ({"type": "concat", "bottom": "x,x"}, np.concatenate([X, X])),
    ({"type": "sequence_concat", "bottom": "x,x", "simple_concat": 1}, np.stack([X, X])[:, None]),
    ({"type": "reduce", "mode": 0, "axis_mode": 4, "use_version": 1}, X.sum(0, keepdims=True)),
    ({"type": "slice", "axis": 2, "start": 1, "end": 99}, X[1:]),
    ({**CONVOLUTION, "pad_mode": 4}, convolved(1, 0, 1, 1)),
    (POOL, pooled(functional.avg_pool2d)),
    ({**POOL, "is_global": 1}, X.mean((1, 2), keepdims=True)),
    ({**POOL, "avg_or_max": 1, "top_shape_style": 2}, pooled(functional.max_pool2d, ceil_mode=True)),
    ({"type": "activation", "mode": 0}, X.clip(0)),
    ({"type": "activation", "mode": 3}, 1 / (1 + np.exp(-X))),
    ({"type": "elementwise", "operation": 0, "alpha": 3}, X + 3),
    ({"type": "flatten", "mode": 1}, CHANNELS_LAST.reshape(-1, 1, 1)),
    ({**CONSTANT, "k": 6}, BIAS.reshape(6, 1, 1)),
    ({**CONSTANT, "h": 2, "w": 3}, BIAS.reshape(1, 2, 3)),
    ({"type": "batchnorm", "C": 4, "blob_batchnorm_params": NORM}, GAMMA * (X - MEAN) / DEVIATION + BETA),
]


@pytest.mark.parametrize(("layer", "expected"), KNOWN)
def test_each_layer(layer, expected, tmp_path):
    predict = predictor(one_layer(tmp_path, layer, expected.shape))
    np.testing.assert_allclose(predict(x=X)["y"].ravel(), expected.ravel(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "rnn_arch"}, "rnn_arch: this type of layer is not understood"),
        ({"type": "activation", "mode": 19}, "mode 19 is not understood"),
        ({"type": "activation", "mode": 7, "beta": 2}, "beta 2 is not understood"),
        ({"type": "elementwise", "operation": 27, "alpha": 2}, "alpha 2 is not understood"),
        ({"type": "softmax", "C": 2, "weights": {"W_x": 1}}, "weights W_x is not understood"),
        ({**CONVOLUTION, "dilation_x": 2, "fused_tanh": 1}, "dilation_x 2, fused_tanh 1 are not understood"),
        ({**CONVOLUTION, "pad_mode": 1, "pad_t": 1}, "pad_t 1 is not understood"),
        ({**CONVOLUTION, "Nx": 1}, "blob_weights has 288 bytes, and the layer needs 144"),
        ({**CONVOLUTION, "blob_biases": 77}, "blob_biases is missing, or is not in the weights file"),
        ({**CONVOLUTION, "K": "4"}, "K is not an integer"),
        ({**CONSTANT, "k": 2, "w": 3}, "the order of the values is not understood"),
        ({"type": "reshape", "mode": 1}, "mode 1 is not understood"),
        ({"type": "flatten", "bottom": "z"}, "no blob 'z'"),
        ({"type": "flatten"}, r"declared as tensor<fp32, \[\?, \?, 4, 6, 6\]>, but"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(layer, message, tmp_path):
    with pytest.raises(Mil2OnnxError, match=message):
        predictor(one_layer(tmp_path, layer, X.shape))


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
