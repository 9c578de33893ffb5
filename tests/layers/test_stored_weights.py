"""Weights in fp16 and in 1 to 8 bits, and weights that are not what their layer declares."""

import numpy as np
import pytest
import torch

import mil2onnx
from tests.networks import array, check, check_each, converted, floats, layer, network, random, saved

X = random(2, 5)


def packed(codes, bits):
    """Most significant bit first, padded only at the end."""
    text = "".join(format(code, f"0{bits}b") for code in np.ravel(codes))
    text += "0" * (-len(text) % 8)
    return int(text, 2).to_bytes(len(text) // 8)


def quantized(codes, bits, **form):
    return {"rawValue": packed(codes, bits), "quantization": {"numberOfBits": bits, **form}}


def dense(weights, inputs=5, outputs=3, **more):
    return {"inputChannels": inputs, "outputChannels": outputs, "weights": weights, **more}


@pytest.mark.parametrize("bits", range(1, 9))
def test_linear_and_look_up_table(bits):
    """Too many to be folded at conversion, so that the graph's own unpacking is what runs."""
    codes = np.random.default_rng(bits).integers(0, 2**bits, (31, 5))
    scale, bias, table = random(31) / 2**bits, random(31, seed=1), random(2**bits)
    forms = [
        ({"linearQuantization": {"scale": scale, "bias": bias}}, codes * scale[:, None] + bias[:, None]),
        ({"linearQuantization": {"scale": [0.01], "bias": [-1]}}, codes * 0.01 - 1),
        ({"lookupTableQuantization": floats(table)}, table[codes]),
    ]
    check_each(
        [("innerProduct", "x", dense(quantized(codes, bits, **form), 5, 31), X @ w.T) for form, w in forms],
        x=X,
    )


def test_half_and_signed_weights(tmp_path):
    half, codes = random(3, 5).astype("<f2"), np.arange(-7, 8, dtype=np.int8).reshape(3, 5)
    signed = {
        "int8RawValue": codes.tobytes(),
        "quantization": {"numberOfBits": 8, "linearQuantization": {"scale": [0.5]}},
    }
    layers = [
        layer("innerProduct", "x", "y", **dense({"float16Value": half.tobytes()})),
        layer("innerProduct", "x", "z", **dense(signed, int8DynamicQuantize=True)),
    ]
    check(layers, {"y": X @ half.T, "z": X @ codes.T / 2}, x=X)
    found = mil2onnx.inspect(saved(network(layers, {"x": array(2, 5)}, "y z"), tmp_path))
    assert found.weights == {"fp16": 30, "int8": 15}


def test_a_deconvolution_has_its_scales_on_the_second_axis():
    codes, scale, x = np.arange(16).reshape(2, 2, 2, 2), np.float32([1, -3]), random(1, 2, 3, 3)
    weights = quantized(codes, 4, linearQuantization={"scale": scale, "bias": [0, 0]})
    fields = {
        "outputChannels": 2,
        "kernelChannels": 2,
        "kernelSize": [2, 2],
        "valid": {},
        "isDeconvolution": True,
    }
    expected = torch.conv_transpose2d(torch.from_numpy(x), torch.tensor(codes * scale[:, None, None]).float())
    check(layer("convolution", weights=weights, **fields), expected, x=x)


def test_quantised_weights_stay_small():
    codes = np.random.default_rng(0).integers(0, 4, (200, 200))
    weights = quantized(codes, 2, lookupTableQuantization=floats([1, 2, 3, 4]))
    model = network([layer("innerProduct", **dense(weights, 200, 200))], {"x": array(200)})
    assert len(converted(model, keep_compressed=True)) < codes.size / 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            dense(floats(range(14))),
            r"weights: its floatValue has a length of 14, but the shape \[3, 5\] needs 15",
        ),
        (dense({"float16Value": bytes(31)}), "length of 31.* needs 30"),
        (dense(floats([1]), 2**31 - 1, 2**31 - 1), "has a length of 1, but"),
        (dense(floats([1]), 2**63), "inputChannels is 9223372036854775808, over the limit"),
        (dense(floats([1]), 0), r"cannot have the shape \[3, 0\]"),
        (dense({}), "has none"),
        (dense(floats(range(15)), hasBias=True), "bias: .* has none"),
        (dense({"rawValue": bytes(15)}), "cannot have 0 bits"),
        (dense(quantized([0] * 14, 8, linearQuantization={"scale": [1]})), "length of 14"),
        (dense(quantized([0] * 15, 8, linearQuantization={"scale": [1, 2]})), "2 values for 3 channels"),
        (dense(quantized([3] * 15, 2, lookupTableQuantization=floats([1, 2]))), "table of 2 entries"),
    ],
)
def test_weights_that_disagree_with_their_layer(fields, message):
    with pytest.raises(
        mil2onnx.Mil2OnnxError, match=f"'my_innerProduct' at model.mlmodel, layer 1.*{message}"
    ):
        converted(network([layer("innerProduct", **fields)], {"x": array(5)}))
