"""The webgpu target's forms, on the CPU."""

import numpy as np
import pytest
import torch

from tests.programs import Input, assert_close, normal, run_op


@pytest.mark.parametrize("flexible", [False, "unbounded"])
@pytest.mark.parametrize(
    ("op", "stride", "dilation", "pad", "extra"),
    [
        ("conv", 1, 1, 0, 0),
        ("conv", 2, 2, 1, 0),
        ("conv_transpose", 1, 1, 0, 0),
        ("conv_transpose", 3, 2, 1, 2),
        ("conv_transpose", 2, 1, 3, 1),
    ],
)
def test_volumes_are_convolved_plane_by_plane(op, stride, dilation, pad, extra, flexible):
    x, weight, bias = normal(2, 4, 6, 5, 7), normal(4, 2, 3, 2, 2), normal(4)
    arguments = {"stride": (stride, 1, 2), "padding": (pad, 0, 1), "dilation": (dilation, 2, 1), "groups": 2}
    if op == "conv_transpose":
        arguments["output_padding"] = (extra, 0, 1)
    expected = getattr(torch, f"{op}3d")(*map(torch.from_numpy, (x, weight, bias)), **arguments).numpy()
    (actual,), converted = run_op(
        op,
        [expected],
        flexible=flexible,
        options={"target": "webgpu"},
        x=Input(x),
        weight=weight,
        bias=bias,
        strides=[stride, 1, 2],
        dilations=[dilation, 2, 1],
        pad_type="custom",
        pad=[pad, pad, 0, 0, 1, 1],
        groups=2,
        output_shape=np.int32(expected.shape) if op == "conv_transpose" else None,
    )
    assert_close(actual, expected)
    assert converted.ops()["Conv" if op == "conv" else "ConvTranspose"] == 3
