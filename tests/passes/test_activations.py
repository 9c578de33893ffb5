"""Activations that are spelt out take the forms that fuse into a convolution, with the same values."""

import numpy as np
import pytest

from mil2onnx.mil.types import DType
from tests.programs import normal
from tests.sketches import Sketch


def exported_hardswish(g, x, threshold=-3.0):
    x = g.thresholded_relu(x, alpha=threshold)
    return x * g.sigmoid_hard(x, alpha=1 / 6, beta=0.5)


@pytest.mark.parametrize(
    ("activation", "ops"),
    [
        (exported_hardswish, {"HardSigmoid", "Mul"}),
        (lambda g, x: exported_hardswish(g, x, -2.0), {"Less", "Where", "HardSigmoid", "Mul"}),
        (lambda g, x: x * g.relu6(x + 3.0) / 6.0, {"HardSigmoid", "Mul"}),
        (lambda g, x: x * (g.relu6(x + 3.0) / 6.0), {"HardSigmoid", "Mul"}),
        (lambda g, x: g.relu6(x + 3.0) / 6.0, {"HardSigmoid"}),
        (lambda g, x: g.relu6(x + 2.0) / 6.0, {"Add", "Clip", "Div"}),
        (lambda g, x: g.clamped_relu(x, alpha=0.0, beta=6.0), {"Clip"}),
        (lambda g, x: g.clamped_relu(x, alpha=0.5, beta=6.0), {"LeakyRelu", "Min"}),
        (lambda g, x: g.minimum(g.maximum(x, y=-1.0), y=2.0), {"Clip"}),
        (lambda g, x: g.minimum(g.maximum(x, y=2.0), y=-1.0), {"Max", "Min"}),
        (lambda g, x: g.threshold(x, alpha=0.0), {"Relu"}),
        (lambda g, x: g.prelu(x, alpha=np.full(4, 0.25)), {"LeakyRelu"}),
        (lambda g, x: g.prelu(x, alpha=np.arange(4.0)), {"PRelu"}),
    ],
)
def test_forms(activation, ops):
    g = Sketch()
    y = activation(g, g.pointwise(g.given(4 * normal(1, 3, 5, 5)), 4))
    assert set(g.checked(y, target="portable").ops()) == {"Conv", *ops}


@pytest.mark.parametrize("spelling", [exported_hardswish, lambda g, x: x * g.relu6(x + 3.0) * (1 / 6)])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_slope_in_fp16_goes_into_the_weights(spelling, is_added):
    g = Sketch(DType.fp16)
    x = spelling(g, g.pointwise(g.given(4 * normal(1, 3, 5, 5)), 4))
    excited = x * g.pointwise(g.reduce_mean(x, axes=[2, 3], keep_dims=True), 4)
    y = g.pointwise(excited, 4)
    y = g.cast(y + x if is_added else y, dtype="fp32")
    converted = g.converted(y, target="cpu")
    g.check(converted, y, tolerance=1e-5)
    (gate,) = (node for node in converted.model.graph.node if node.op_type == "HardSigmoid")
    is_fusable = gate.attribute[0].f == np.float32(1 / 6) and converted.ops()["Mul"] == 2
    assert is_fusable != is_added
