import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.programs import Input, normal, run_and_compare

X = normal(2, 3, 4, 5) * 3
T = torch.from_numpy(X)
PER_CHANNEL = np.array([0.5, -0.25, 2], np.float32)


@pytest.mark.parametrize(
    ("op", "arguments", "expected"),
    [
        ("relu", {}, F.relu(T)),
        ("relu6", {}, F.relu6(T)),
        ("sigmoid", {}, T.sigmoid()),
        ("silu", {}, F.silu(T)),
        ("softplus", {}, F.softplus(T)),
        ("softsign", {}, F.softsign(T)),
        ("leaky_relu", {}, F.leaky_relu(T)),
        ("leaky_relu", {"alpha": 1.5}, F.leaky_relu(T, 1.5)),
        ("clamped_relu", {"alpha": 0.3, "beta": 2.0}, F.leaky_relu(T, 0.3).clamp(max=2)),
        ("elu", {"alpha": 0.7}, F.elu(T, 0.7)),
        ("gelu", {}, F.gelu(T)),
        ("gelu", {"mode": "TANH_APPROXIMATION"}, F.gelu(T, approximate="tanh")),
        ("gelu", {"mode": "SIGMOID_APPROXIMATION"}, T * (1.702 * T).sigmoid()),
        ("linear_activation", {"alpha": 2.0, "beta": -1.0}, 2 * T - 1),
        ("prelu", {"alpha": PER_CHANNEL}, F.prelu(T, torch.from_numpy(PER_CHANNEL))),
        ("scaled_tanh", {"alpha": 2.0, "beta": 0.5}, 2 * (T / 2).tanh()),
        ("sigmoid_hard", {"alpha": 1 / 6, "beta": 0.5}, F.hardsigmoid(T)),
        ("softmax", {}, T.softmax(-1)),
        ("softmax", {"axis": 1}, T.softmax(1)),
        (
            "softplus_parametric",
            {"alpha": PER_CHANNEL, "beta": PER_CHANNEL[::-1].copy()},
            PER_CHANNEL[:, None, None] * np.logaddexp(0, PER_CHANNEL[::-1, None, None] * X),
        ),
    ],
)
def test_activation(op, arguments, expected):
    run_and_compare(
        op, np.asarray(expected), x=Input(X), nodes=8, options={"without": ["softplus_tail"]}, **arguments
    )


def test_thresholded_relu_keeps_the_threshold_itself():
    run_and_compare("thresholded_relu", [0.0, 0.0, 2.0, 3.0], x=Input([-1.0, 1.0, 2.0, 3.0]), alpha=2.0)
