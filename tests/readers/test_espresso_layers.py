"""Each layer of a compiled network, in the rank-5 mapping."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from mil2onnx import Mil2OnnxError
from tests.espresso import BIAS, CONVOLUTION, KERNEL, X, convolved, one_layer, write_espresso
from tests.programs import normal
from tests.specifications import array, predictor

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")
MATRIX, NORM, T = normal(6, 144), np.abs(normal(4, 4)) + 1, torch.tensor(X)
CODES, TABLE = np.arange(KERNEL.size, dtype=np.uint8).reshape(KERNEL.shape) * 3, normal(256)
SCALES, OFFSETS = np.abs(normal(2, 6, 1, 1, 1)) / np.float32(100)
QUANTIZED = {**CONVOLUTION, "blob_weights": None}
SCALED = {"W_U8": CODES, "per_ch_qscale": SCALES, "per_ch_qbias": OFFSETS}
FILTERS = KERNEL.reshape(4, 3, 3, 2)
DECONVOLUTION = {**CONVOLUTION, "type": "deconvolution", "stride_y": 2, "stride_x": 2}
UPSAMPLE = {"type": "upsample", "scaling_factor_y": 2, "scaling_factor_x": 3}
RESIZE = {"type": "crop_and_resize", "target_size_h": 12, "target_size_w": 18, "spatial_scale": 1}
POOL = {"type": "pool", "size_y": 3, "size_x": 3, "stride_y": 2, "stride_x": 2}
CONSTANT = {"type": "load_constant", "bottom": "", "n": 1, "k": 1, "h": 1, "w": 1, "constant_blob": BIAS}
CHANNELS_LAST = X.transpose(1, 2, 0)


def pooled(function, **options):
    return function(torch.tensor(X), 3, 2, **options).numpy()


def deconvolved(**options):
    return functional.conv_transpose2d(T, torch.tensor(FILTERS), torch.tensor(BIAS), 2, groups=2, **options)


def resized(size=(12, 18), **options):
    return functional.interpolate(T[None], size, mode="bilinear", **options)[0]


def resized_from_the_corner():
    """Samples at i * in / out."""
    rows = np.apply_along_axis(lambda line: np.interp(np.arange(12) / 2, np.arange(6), line), 1, X)
    return np.apply_along_axis(lambda line: np.interp(np.arange(18) / 3, np.arange(6), line), 2, rows)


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
    ({**CONVOLUTION, "dilation_x": 2, "fused_tanh": 1}, np.tanh(convolved(0, 0, 0, 0, dilation=(1, 2)))),
    ({**QUANTIZED, "weights": SCALED}, convolved(0, 0, 0, 0, kernel=CODES * SCALES + OFFSETS)),
    (
        {**QUANTIZED, "weights": {"W_U8": CODES, "lut_to_float32": TABLE}},
        convolved(0, 0, 0, 0, kernel=TABLE[CODES]),
    ),
    (
        {
            **QUANTIZED,
            "quantization_lut_weights_blob": CODES,
            "quantization_ranges_blob": np.stack([OFFSETS, OFFSETS + 255 * SCALES]),
        },
        convolved(0, 0, 0, 0, kernel=CODES * SCALES + OFFSETS),
    ),
    ({**DECONVOLUTION, "deconv_out_height": 14, "deconv_out_width": 13}, deconvolved(output_padding=1)),
    ({**DECONVOLUTION, "pad_t": 1, "pad_b": 1}, deconvolved(padding=(1, 0))),
    (
        {**DECONVOLUTION, "pad_mode": 1, "deconv_out_height": 12, "deconv_out_width": 12},
        deconvolved()[:, :12],
    ),
    (
        {**POOL, **dict.fromkeys(("pad_t", "pad_b", "pad_l", "pad_r", "average_count_exclude_padding"), 1)},
        pooled(functional.avg_pool2d, padding=1, count_include_pad=False),
    ),
    ({**POOL, "avg_or_max": 2}, functional.lp_pool2d(T, 2, 3, 2)),
    (
        {"type": "general_padding", "pad_t": 1, "pad_r": 2, "pad_fill_mode": 2},
        np.pad(X, [(0, 0), (1, 0), (0, 2)], "reflect"),
    ),
    ({"type": "crop", "t": 1, "r": 2}, X[:, 1:, :-2]),
    (UPSAMPLE, X.repeat(2, 1).repeat(3, 2)),
    ({**UPSAMPLE, "mode": 1}, resized_from_the_corner()),
    ({**UPSAMPLE, "mode": 1, "is_legacy_mode": 1, "align_corners": 0}, resized_from_the_corner()),
    ({**UPSAMPLE, "mode": 1, "is_legacy_mode": 0, "align_corners": 0}, resized()),
    ({**UPSAMPLE, "mode": 1, "is_legacy_mode": 0, "align_corners": 1}, resized(align_corners=True)),
    (
        {
            **UPSAMPLE,
            "mode": 1,
            "align_corners": 1,
            "use_fractional_scale_factors": True,
            "fractional_scaling_factor_y": 1.5,
            "fractional_scaling_factor_x": 0.5,
        },
        resized((9, 3), align_corners=True),
    ),
    ({**RESIZE, "grid_sampling_mode": 1}, resized(align_corners=True)),
    ({**RESIZE, "grid_sampling_mode": 2, "mode": 1}, resized_from_the_corner()),
    (
        {"type": "space_to_depth", "block_size": 2},
        X.reshape(4, 3, 2, 3, 2).transpose(2, 4, 0, 1, 3).reshape(16, 3, 3),
    ),
    (
        {"type": "space_to_depth", "block_size": 2, "reverse": 1, "pixel_shuffle": 1},
        functional.pixel_shuffle(T, 2),
    ),
    (
        {
            "type": "batchnorm",
            "C": 4,
            "blob_batchnorm_params": NORM,
            "training": 1,
            "training_instancenorm": 1,
            "training_eps": 0.1,
        },
        GAMMA * functional.instance_norm(T[None], eps=0.1)[0].numpy() + BETA,
    ),
    (
        {"type": "lrn", "local_size": 3, "alpha": 0.5, "beta": 0.75},
        functional.local_response_norm(T[None], 3, 0.5)[0],
    ),
    (
        {"type": "activation", "mode": 2, "weights": {"alpha": BIAS[:4]}},
        functional.prelu(T[None], torch.tensor(BIAS[:4]))[0],
    ),
    ({**CONSTANT, "k": 2, "w": 3}, BIAS.reshape(2, 1, 3)),
    (
        {"type": "reshape", "mode": 1, "dst_k": 2, "dst_h": 72, "dst_w": 1},
        CHANNELS_LAST.reshape(72, 1, 2).transpose(2, 0, 1),
    ),
    ({"type": "slice", "axis": 0, "start": 2}, X[..., 2:]),
    ({"type": "slice", "axis": 1, "end": -1}, X[:, :-1]),
    ({"type": "reduce", "mode": 1}, X.mean(keepdims=True)),
    ({"type": "reduce", "mode": 9, "axis_mode": 1}, X.max((1, 2), keepdims=True)),
    ({"type": "reduce", "mode": 11, "axis_mode": 4}, X.argmax(0, keepdims=True)),
]


@pytest.mark.parametrize(("layer", "expected"), KNOWN)
def test_each_layer(layer, expected, tmp_path):
    predict = predictor(one_layer(tmp_path, layer, expected.shape))
    np.testing.assert_allclose(predict(x=X)["y"].ravel(), expected.ravel(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "one_hot"}, "one_hot: this type of layer is not understood"),
        ({"type": "rnn_arch", "arch": 2}, "arch 2 is not understood"),
        ({"type": "activation", "mode": 4}, "mode 4 is not understood"),
        ({"type": "activation", "mode": 7, "beta": 2}, "beta 2 is not understood"),
        ({"type": "elementwise", "operation": 27, "alpha": 2}, "alpha 2 is not understood"),
        ({"type": "elementwise", "operation": 103}, "operation 103 is not understood with 1 input"),
        ({"type": "softmax", "C": 2, "weights": {"W_x": 1}}, "W_x 1 is not understood"),
        ({"type": "general_padding", "pad_fill_mode": 1}, "pad_fill_mode 1 is not understood"),
        ({**RESIZE, "grid_sampling_mode": 3}, "grid_sampling_mode 3 is not understood"),
        ({"type": "reduce", "axis_mode": 2}, "axis_mode 2 is not understood"),
        ({"type": "argsort", "axis": 1}, "could count from either end"),
        ({"type": "l2_normalize"}, "only for a vector"),
        ({**DECONVOLUTION, "blob_weights": None, "weights": SCALED}, "W_U8 .* not understood"),
        ({**CONVOLUTION, "has_batch_norm": 1}, "has_batch_norm 1 is not understood"),
        ({**CONVOLUTION, "pad_mode": 1, "pad_t": 1}, "pad_t 1 is not understood"),
        ({**CONVOLUTION, "Nx": 1}, "blob_weights has 288 bytes, and the layer needs 144"),
        ({**CONVOLUTION, "blob_biases": 77}, "blob_biases is missing, or is not in the weights file"),
        ({**CONVOLUTION, "K": "4"}, "K is not an integer"),
        ({"type": "transpose", "axis_w": 4}, "names one axis twice"),
        ({"type": "flatten", "bottom": "z"}, "no blob 'z'"),
        ({"type": "flatten", "top": "y,y"}, "not understood with 2 outputs"),
        ({"type": "flatten"}, r"declared as tensor<fp32, \[\?, \?, 4, 6, 6\]>, but"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(layer, message, tmp_path):
    with pytest.raises(Mil2OnnxError, match=message):
        predictor(one_layer(tmp_path, layer, X.shape))


def check_side_by_side(folder, cases, x):
    """Each case is a layer that reads `x`, and maybe `half`, which is x / 2. One network holds them all."""
    layers = [{"type": "elementwise", "operation": 1, "alpha": 0.5, "bottom": "x", "top": "half"}]
    layers += [{"bottom": "x", "top": f"y{index}", **layer} for index, (layer, _) in enumerate(cases)]
    outputs = {layer["top"]: array(*x.shape) for layer in layers[1:]}
    shapes = dict.fromkeys(["x", "half", *outputs], x.shape)
    results = predictor(write_espresso(folder, layers, shapes, outputs=outputs))(x=x)
    for name, (layer, expected) in zip(outputs, cases):
        np.testing.assert_allclose(results[name], expected, rtol=1e-5, atol=1e-5, err_msg=str(layer))


def test_the_modes_of_activation(tmp_path):
    plain = {
        1: T.tanh(),
        10: functional.softplus(T),
        12: functional.softsign(T),
        16: functional.selu(T),
        19: functional.gelu(T),
        20: T.erf(),
        21: functional.gelu(T, approximate="tanh"),
        22: T * (1.702 * T).sigmoid(),
        23: X >= 0,
        25: functional.silu(T),
        26: functional.hardswish(T),
    }
    with_alpha = {
        2: functional.leaky_relu(T, 0.5),
        8: functional.elu(T, 0.5),
        9: X * (X > 0.5),
        13: X.clip(0.5),
        14: 0 * X + 0.5,
        24: X.clip(None, 0.5),
    }
    cases = [({"mode": 5, "alpha": 2, "beta": 3}, 2 * np.tanh(3 * X))]
    cases += [({"mode": mode}, y) for mode, y in plain.items()]
    cases += [({"mode": mode, "alpha": 0.5}, y) for mode, y in with_alpha.items()]
    check_side_by_side(tmp_path, [({"type": "activation", **keys}, y) for keys, y in cases], X)


def test_the_operations_of_elementwise(tmp_path):
    x = np.float32([-0.9, -0.5, 0, 0.25, 0.7]).reshape(5, 1, 1)
    of_one = {
        24: np.abs,
        35: np.exp2,
        37: np.round,
        38: np.sign,
        112: np.logical_not,
        114: np.cos,
        115: np.sin,
        117: np.floor,
        118: np.ceil,
        121: np.tan,
        122: np.cosh,
        123: np.sinh,
        124: np.tanh,
        125: np.arccos,
        126: np.arcsin,
        127: np.arctan,
        129: np.arcsinh,
        130: np.arctanh,
    }
    with_alpha = {
        131: np.less,
        132: np.less_equal,
        133: np.greater,
        134: np.greater_equal,
        135: np.not_equal,
        136: np.equal,
    }
    of_two = {
        22: np.minimum,
        23: np.maximum,
        33: np.subtract,
        100: np.equal,
        103: np.less,
        104: np.less_equal,
        105: np.greater,
        106: np.greater_equal,
        107: np.not_equal,
    }
    cases = [({"operation": 119, "alpha": -0.6, "beta": 0.3}, x.clip(-0.6, 0.3))]
    cases += [({"operation": code}, f(x)) for code, f in of_one.items()]
    cases += [({"operation": code, "alpha": 0.25}, f(x, 0.25)) for code, f in with_alpha.items()]
    cases += [
        ({"operation": code, "bottom": "x,half", "nd_mode": True}, f(x, x / 2)) for code, f in of_two.items()
    ]
    check_side_by_side(tmp_path, [({"type": "elementwise", **keys}, y) for keys, y in cases], x)


def test_the_operations_that_need_positive_inputs(tmp_path):
    x = np.float32([1.5, 2, 5]).reshape(3, 1, 1)
    cases = [
        ({"operation": 11}, np.sqrt(x)),
        ({"operation": 12, "eps": 0.5}, 1 / np.sqrt(x + 0.5)),
        ({"operation": 13, "alpha": 3}, x**3),
        ({"operation": 26}, np.log(x)),
        ({"operation": 128}, np.arccosh(x)),
        ({"operation": 13, "bottom": "x,half"}, x ** (x / 2)),
        ({"operation": 36, "bottom": "half,x"}, x / 2),
        ({"operation": 102, "bottom": "half,x"}, 0 * x + 0.5),
        ({"operation": 1021, "bottom": "half,x"}, 0 * x),
        ({"operation": 101, "bottom": "x,half,x"}, x / 2),
    ]
    check_side_by_side(tmp_path, [({"type": "elementwise", **keys}, y) for keys, y in cases], x)


def test_an_embedding_and_an_lstm_take_a_sequence(tmp_path):
    table, w_x, w_h, bias, tokens = normal(3, 5), normal(8, 3), normal(8, 2), normal(8), [4, 0, 2]
    embedding = {"type": "inner_product", "is_lookup": 1, "nB": 5, "nC": 3, "blob_weights": table}
    lstm = {
        "type": "rnn_arch",
        "arch": 1,
        "input_size": 3,
        "hidden_size": 2,
        "internal_nonlinearity_type": 3,
        "nonlinearity_alpha": 1,
        "bias_vector_flag": 1,
        "lstm_forget_bias": 1,
        "cell_clip_threshold": 50000,
        "weights": {"W_x": w_x, "W_h": w_h, "b": bias},
    }
    layers = [{**embedding, "bottom": "x", "top": "e"}, {**lstm, "bottom": "e", "top": "y"}]
    path = write_espresso(tmp_path, layers, {"x": (1, 1, 1), "e": (3, 1, 1), "y": (2, 1, 1)}, {"x": array(1)})
    h = c = np.zeros(2)
    for token in tokens:
        *gates, block = np.split(w_x @ table[:, token] + w_h @ h + bias, 4)
        input_gate, forget_gate, output_gate = (0.2 * np.array(gates) + 0.5).clip(0, 1)
        c = forget_gate * c + input_gate * np.tanh(block)
        h = output_gate * np.tanh(c)
    result = predictor(path, shapes={"x": (3, 1, 1)})(x=np.reshape(tokens, (3, 1, 1)))
    np.testing.assert_allclose(result["y"].ravel(), h, atol=1e-5)


def test_a_sequence_that_becomes_an_axis_is_not_held_to_one_step(tmp_path):
    layer = {"type": "transpose", "axis_seq": 1, "axis_h": 4, "bottom": "x", "top": "y"}
    path = write_espresso(tmp_path, [layer], {"x": (2, 1, 1), "y": (2, 1, 1)}, {"x": array(2)})
    result = predictor(path, shapes={"x": (3, 1, 2)})(x=BIAS.reshape(3, 1, 2))
    np.testing.assert_array_equal(result["y"].ravel(), BIAS.reshape(3, 2).T.ravel())
