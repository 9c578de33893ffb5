"""Each rewrite for the CPU gives PyTorch's numbers, and leaves its near misses alone."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx.mil.types import DType
from models.printer import WeightWriter
from tests.programs import (
    Converted,
    Input,
    Weight,
    assert_close,
    normal,
    program,
    run_op,
    snr,
    stored,
    with_ranges,
)

T = torch.tensor
X86 = {"target": "cpu", "arch": "x86"}


def convolved(channels, length, flexible=False, options=X86, taps=3, pad=(1, 1), stride=1):
    x, weight, bias = normal(2, channels, length), normal(512, channels, taps) / 32, normal(512)
    expected = F.conv1d(F.pad(T(x), pad), T(weight), T(bias), stride).numpy()
    (y,), converted = run_op(
        "conv",
        [expected],
        flexible=flexible,
        options=options,
        x=Input(x),
        weight=Weight(weight),
        bias=Weight(bias),
        pad_type="custom",
        pad=list(pad),
        strides=[stride],
    )
    assert snr(y, expected) > 115
    return converted.ops()


@pytest.mark.parametrize("pad", [(1, 1), (0, 0), (2, 0)])
@pytest.mark.parametrize(("length", "flexible"), [(70, False), (71, False), (3, "unbounded"), (20, "ranged")])
def test_winograd(length, flexible, pad):
    assert convolved(514, length, flexible, pad=pad)["Conv"] == 4


@pytest.mark.parametrize("change", [{"channels": 18}, {"length": 9}, {"taps": 5}, {"stride": 2}])
def test_other_convolutions_only_become_two_dimensional(change):
    ops = convolved(**{"channels": 514, "length": 200, **change})
    assert ops == {"Unsqueeze": 1, "Pad": 1, "Conv": 1, "Squeeze": 1}


@pytest.mark.parametrize(
    "change", [{"channels": 3}, {"options": {"target": "cpu", "arch": "arm"}}, {"options": {}}]
)
def test_convolutions_that_stay_as_they_are(change):
    assert convolved(**{"channels": 514, "length": 70, **change}) == {"Conv": 1}


@pytest.mark.parametrize(
    ("rows", "arch", "convolutions"),
    [(40, "x86", 2), (1536, "x86", 2), (1031, "x86", 2), ("?", "x86", 2), (1, "x86", 0), (40, "arm", 0)],
)
def test_linear_layers_as_convolutions(rows, arch, convolutions):
    first, second, weights = normal(256, 128) / 8, normal(128, 256) / 8, WeightWriter()
    source = (
        program(
            f"x[1, {rows}, 128]",
            "y",
            f"h[1, {rows}, 256] = linear(x=x, weight=FIRST)",
            f"g[1, {rows}, 256] = gelu(x=h)",
            f"o[1, {rows}, 128] = linear(x=g, weight=SECOND)",
            f"s[1, {rows}, 128] = add(x=x, y=o)",
            f"y[1, {rows}, 128] = layer_norm(x=s, axes=[-1])",
        )
        .replace("FIRST", stored(weights, first, "fp32"))
        .replace("SECOND", stored(weights, second, "fp32"))
    )
    if rows == "?":
        source = with_ranges(source, x=[[1, 1], [1, 20000], [128, 128]])
    converted = Converted(source, weights, target="cpu", arch=arch)
    for count in (1, 1024, 1031, 3075, 16384, 16385, 16387) if rows == "?" else [rows]:
        x = normal(1, count, 128)
        expected = F.layer_norm(T(x) + F.gelu(T(x @ first.T)) @ T(second.T), [128])
        assert_close(converted.run(x=x)[0], expected.numpy())
    ops = converted.ops()
    assert (ops["Conv"], ops["Transpose"], ops["Sum"]) == (convolutions, convolutions, 1)


@pytest.mark.parametrize(
    ("op", "taps", "is_moved"),
    [("nearest_neighbor", 1, True), ("nearest_neighbor", 2, False), ("bilinear", 1, False)],
)
@pytest.mark.parametrize("rank", [3, 4])
def test_a_pointwise_convolution_goes_before_upsampling(rank, op, taps, is_moved):
    x, weight, weights = normal(1, 2, 5, 1), normal(3, 2, taps, 1), WeightWriter()
    big = F.interpolate(
        T(x), scale_factor=(2, 1), mode=op.partition("_")[0], align_corners=op == "bilinear" or None
    )
    expected, last = F.conv2d(big, T(weight)).numpy(), ", 1" * (rank == 4)
    source = program(
        "x[1, 2, ?, 1]",
        "y",
        f"u[1, 2, ?, 1] = upsample_{op}(x=x, scale_factor_height=2)",
        f"s[1, 2, ?{last}] = " + ("identity(x=u)" if last else "squeeze(x=u, axes=[3])"),
        f"y[1, 3, ?{last}] = conv(x=s, weight=W)",
    ).replace("=W", "=" + stored(weights, weight.reshape(weight.shape[:rank]), "fp32"))
    converted = Converted(source, weights)
    assert_close(converted.run(x=x)[0], expected.reshape(expected.shape[:rank]))
    order = [node.op_type for node in converted.model.graph.node]
    assert (order.index("Conv") < order.index("Resize")) == is_moved


@pytest.mark.parametrize("op", ["linear", "conv"])
@pytest.mark.parametrize(
    ("kind", "groups", "offset", "fused"),
    [
        ("int4", 3, None, 1),
        ("int4", 1, None, 1),
        ("int4", 3, "int4", 1),
        ("uint4", 6, "uint4", 1),
        ("uint4", 3, None, 1),
        ("int4", 12, None, 0),
        ("int4", 3, "fp32", 0),
        ("int8", 3, None, 0),
    ],
)
def test_four_bit_weights(kind, groups, offset, fused, op):
    rng, weights, ones = np.random.default_rng(0), WeightWriter(), (1, 1) * (op == "conv")
    data, zeros = (rng.integers(0, 16, (5, n, *ones)) - 8 * (kind != "uint4") for n in (96, groups))
    zeros = zeros + 0.5 if offset == "fp32" else zeros * bool(offset)
    x, scale = normal(2, 96, *ones), normal(5, groups, *ones)
    parts = {
        "data": (data, kind),
        "scale": (scale, "fp32"),
        **({"offset": (zeros, offset)} if offset else {}),
    }
    arguments = ", ".join(
        f"{name} = {stored(weights, a.astype(DType[t].numpy), t)}" for name, (a, t) in parts.items()
    )
    source = program(
        f"x{list(x.shape)}",
        "y",
        f"w{list(data.shape)} = constexpr_blockwise_shift_scale(ARGUMENTS)",
        f"y{[2, 5, *ones]} = {op}(x=x, weight=w, bias=[1.0, 2.0, 3.0, 4.0, 5.0])",
    ).replace("ARGUMENTS", arguments)
    dense = (data - zeros.repeat(96 // groups, 1)) * scale.repeat(96 // groups, 1)
    expected = x.reshape(2, 96) @ dense.reshape(5, 96).T + np.arange(1, 6)
    converted = Converted(source, weights, **X86)
    assert snr(converted.run(x=x)[0].reshape(2, 5), expected) > 110
    assert converted.ops()["MatMulNBits"] == fused
    assert not Converted(source, weights, expand_weights=True, **X86).ops()["MatMulNBits"]
    assert (
        snr(Converted(source, weights, int8_activations=True, **X86).run(x=x)[0].reshape(2, 5), expected) > 30
    )
