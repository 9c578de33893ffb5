import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

from mil2onnx import Mil2OnnxError
from tests.programs import Input, Weight, normal, run_and_compare

SOURCE = {"precision": "source"}
PAD_TYPES = st.sampled_from(["valid", "custom", "same", "same_lower"])


def numbers(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count).map(np.array)


def torch_op(name, x, weight, **attributes):
    attributes = {key: np.asarray(value).tolist() for key, value in attributes.items()}
    tensors = (torch.from_numpy(each).double() for each in (x, weight))
    return getattr(F, f"{name}{x.ndim - 2}d")(*tensors, **attributes).numpy()


def finished(result, bias):
    return (result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))).astype(
        np.float32
    )


def padded(x, before, after):
    return np.pad(x, [(0, 0), (0, 0), *zip(before, after)])


def leading_half(total, pad_type):
    return total // 2 if pad_type == "same" else total - total // 2


@st.composite
def geometries(draw):
    """Sizes, kernel, strides, dilations and pad; then groups, and the channels in and out of each."""
    rank = draw(st.integers(1, 3))
    spatial = [draw(numbers(1, most, rank)) for most in (8, 4, 3, 2)]
    return *spatial, draw(numbers(0, 3, 2 * rank)), *draw(numbers(1, 3, 3)).tolist()


def window_arguments(strides, dilations, groups, pad_type, pad):
    pad = pad.tolist() if pad_type == "custom" else None
    return {
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "groups": groups,
        "pad_type": pad_type,
        "pad": pad,
    }


@given(geometries(), PAD_TYPES, st.booleans(), st.sampled_from([Weight, Input]))
def test_conv(geometry, pad_type, has_bias, source):
    sizes, kernel, strides, dilations, pad, groups, inputs, outputs = geometry
    reach = (kernel - 1) * dilations + 1
    if pad_type.startswith("same"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
        before, after = leading_half(total, pad_type), total - leading_half(total, pad_type)
    else:
        before, after = pad.reshape(-1, 2).T * (pad_type == "custom")
        sizes = np.maximum(sizes, reach - before - after)
    x, weight = normal(2, groups * inputs, *sizes), normal(groups * outputs, inputs, *kernel, seed=1)
    bias = normal(groups * outputs) if has_bias else None
    result = torch_op(
        "conv", padded(x, before, after), weight, stride=strides, dilation=dilations, groups=groups
    )
    run_and_compare(
        "conv",
        finished(result, bias),
        x=Input(x),
        weight=source(weight),
        bias=source(bias) if has_bias else None,
        nodes=1,
        tolerance=1e-4,
        **window_arguments(strides, dilations, groups, pad_type, pad),
    )


@given(
    geometries(), PAD_TYPES, st.booleans(), st.none() | numbers(-2, 3, 3), st.sampled_from([Weight, Input])
)
def test_conv_transpose(geometry, pad_type, has_bias, change, source):
    sizes, kernel, strides, dilations, pad, groups, inputs, outputs = geometry
    x, weight = normal(2, groups * inputs, *sizes), normal(groups * inputs, outputs, *kernel, seed=1)
    bias = normal(groups * outputs) if has_bias else None
    result = torch_op("conv_transpose", x, weight, stride=strides, dilation=dilations, groups=groups)
    whole = np.array(result.shape[2:])
    before, after = pad.reshape(-1, 2).T * (pad_type == "custom")
    wanted = sizes * strides if pad_type.startswith("same") else whole - before - after
    wanted = wanted if change is None else wanted + change[: len(sizes)]
    assume(wanted.min() > 0)
    if pad_type.startswith("same"):
        before = leading_half(np.maximum(whole - wanted, 0), pad_type)
    result = padded(result, 0 * wanted, before + wanted)[..., *map(slice, before, before + wanted)]
    run_and_compare(
        "conv_transpose",
        finished(result, bias),
        x=Input(x),
        weight=source(weight),
        bias=source(bias) if has_bias else None,
        output_shape=None if change is None else list(result.shape),
        tolerance=1e-4,
        **window_arguments(strides, dilations, groups, pad_type, pad),
    )


@pytest.mark.parametrize("size", [7, 8])
def test_same_conv_transpose_is_the_gradient_of_same_conv(size):
    x, weight = torch.zeros(1, 2, size, requires_grad=True), normal(3, 2, 5)
    y = F.conv1d(F.pad(x, (2 if size == 7 else 1, 2)), torch.from_numpy(weight), stride=2)
    upstream = normal(*y.shape)
    y.backward(torch.from_numpy(upstream))
    arguments = {"strides": [2], "pad_type": "same", "output_shape": [1, 2, size]}
    run_and_compare("conv_transpose", x.grad.numpy(), x=Input(upstream), weight=weight, nodes=1, **arguments)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("x_type", "weight_type"), [("f2", "f2"), ("f2", "f4"), ("f4", "f2")])
def test_defaults_and_mixed_types(op, x_type, weight_type):
    x, weight = normal(1, 2, 5, 4, dtype=x_type), normal(2, 2, 3, 2, dtype=weight_type)
    expected = torch_op(op, x, weight).astype(x_type)
    run_and_compare(op, expected, x=Input(x), weight=Weight(weight), options=SOURCE)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_an_empty_batch(op):
    x, weight = normal(0, 2, 5), normal(2, 2, 3)
    run_and_compare(op, finished(torch_op(op, x, weight), None), x=Input(x), weight=weight)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(), (4,)])
def test_conv_quantized(shape, dtype):
    x, bias = normal(1, 4, 6, 5, dtype=dtype), np.arange(4, dtype=np.uint8)
    weight = np.random.default_rng(0).integers(0, 256, (4, 2, 3, 3), np.uint8)
    scale, offset = (np.asarray(normal(*shape, seed=seed) / 256, dtype) for seed in (1, 2))
    filters = (weight * scale.reshape(-1, 1, 1, 1).astype(float) + offset.reshape(-1, 1, 1, 1)).astype(dtype)
    expected = finished(torch_op("conv", x, filters, stride=[2, 1], padding=1, groups=2), bias)
    run_and_compare(
        "conv_quantized",
        expected.astype(dtype),
        x=Input(x),
        weight=Weight(weight),
        bias=bias,
        quantization_type="linear",
        quant_scale=scale,
        quant_bias=offset,
        options=SOURCE,
        nodes=3 if dtype == np.float16 else 1,  # It is computed in fp32, between two casts.
        **window_arguments(np.array([2, 1]), np.array([1, 1]), 2, "custom", np.ones(4, int)),
    )


QUANTIZED = {
    "weight": np.ones((2, 2, 1), np.uint8),
    "quantization_type": "linear",
    "quant_scale": 1.0,
    "quant_bias": 0.0,
}


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("conv", {"pad_type": "full"}, "unknown pad_type"),
        ("conv", {"strides": [0]}, "positive"),
        ("conv", {"groups": 2}, "channels"),
        ("conv", {"bias": normal(3)}, "bias"),
        ("conv", {"weight": normal(2, 2, 6)}, "larger than the padded input"),
        ("conv_transpose", {"bias": normal(1)}, "bias"),
        ("conv_transpose", {"output_shape": [5]}, "3 numbers"),
        ("conv_quantized", QUANTIZED | {"quantization_type": "lut"}, "only linear"),
        ("conv_quantized", QUANTIZED | {"quant_scale": normal(3)}, "output channels"),
    ],
)
def test_refusals(op, arguments, message):
    x = normal(1, 2, 5)
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, x, x=Input(x), **{"weight": normal(2, 2, 1)} | arguments)
