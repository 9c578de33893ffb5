"""What older converters write in several layers comes out as the op that runtimes are fast at."""

import numpy as np
import onnx
import pytest
import torch

from tests.networks import array, assert_close, converted, flexible, layer, network, random, runner
from tests.programs import computing_ops


def ops(model):
    return computing_ops(onnx.load_from_string(converted(model)).graph)


@pytest.mark.parametrize(
    ("first", "bound", "is_fused"), [("ReLU", 6, True), ("ReLU", -2, False), ("softsign", 0.5, False)]
)
def test_relu6(first, bound, is_fused):
    layers = [
        layer("activation", "x", "a", **{first: {}}),
        layer("activation", "a", "b", linear={"alpha": -1}),
        layer("unary", "b", "c", type="THRESHOLD", alpha=-bound),
        layer("activation", "c", "y", linear={"alpha": -1}),
    ]
    model, x = network(layers, {"x": array(20)}), random(20) * 8
    activated = x.clip(0) if first == "ReLU" else x / (1 + abs(x))
    assert_close(runner(model)(x=x)["y"], np.minimum(activated, bound))
    assert (ops(model) == ["Clip"]) == is_fused


def test_a_flexible_image_that_was_pooled_is_upsampled_by_resize():
    layers = [
        layer("pooling", "x", "a", stride=[2, 2], valid={}),
        layer("upsample", "a", scalingFactor=[2, 3]),
    ]
    model, x = network(layers, {"x": flexible(1, 2, (5, 40), (5, 40))}), random(1, 2, 9, 8)
    pooled = torch.max_pool2d(torch.from_numpy(x), 3, 2).numpy()
    assert_close(runner(model)(x=x)["y"], pooled.repeat(2, 2).repeat(3, 3))
    assert ops(model) == ["MaxPool", "Resize"]
