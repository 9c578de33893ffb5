"""Each op that a provider lacks gets another form with the same values, which the provider takes."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx.placement.coreml_facts import TRIVIAL_PARTITION
from tests.programs import Input, Weight, as_array, assert_close, forecast, normal, run_op

X, ROWS, FILTER = normal(2, 3, 6), normal(3), normal(3, 2, 3)
INTS = np.array([[3, -7, 2**25 + 1], [4, 0, -1]], np.int32)
T = torch.tensor

COREML = {
    "abs": (abs(X), {}),
    "exp2": (2**X, {}),
    "floor": (np.floor(X), {}),
    "inverse": (1 / X, {"epsilon": 0.0}),
    "minimum": (np.minimum(X, 0.5), {"y": 0.5}),
    "softsign": (X / (1 + abs(X)), {}),
    "reduce_l1_norm": (abs(X).sum(1), {"axes": [1]}),
    "reduce_l2_norm": (np.linalg.norm(X, axis=2), {"axes": [2]}),
    "tile": (np.tile(X[:1], (4, 1, 1)), {"x": Input(X[:1]), "reps": [4, 1, 1]}),
    "max_pool": (
        F.max_pool1d(T(X), 3, 2, 1),
        {"kernel_sizes": [3], "strides": [2], "pad_type": "custom", "pad": [1, 1]},
    ),
    "batch_norm": ((X - ROWS[:, None]) / 2, {"mean": ROWS, "variance": [4.0] * 3, "epsilon": 0.0}),
    "matmul": (ROWS @ X, {"x": Input(ROWS), "y": Input(X)}),
    "linear": (X[0] @ X[1].T, {"x": Input(X[0]), "weight": Input(X[1])}),
    "add": (INTS + 1, {"x": Input(INTS), "y": 1}),
    "transpose": (INTS.T, {"x": Input(INTS), "perm": [1, 0]}),
    "split": ((INTS[:1], INTS[1:]), {"x": Input(INTS), "num_splits": 2, "axis": 0}),
    **{
        f"conv_transpose {cut}": (
            F.conv_transpose1d(T(X), T(FILTER), T(ROWS[:2]), 2, cut, 1),
            {
                "weight": Weight(FILTER),
                "bias": ROWS[:2],
                "strides": [2],
                "pad_type": "custom",
                "pad": [cut, cut],
                "output_shape": [2, 2, 14 - 2 * cut],
            },
        )
        for cut in (0, 1)
    },
}
CUDA = {
    "conv_transpose": (
        F.conv_transpose1d(T(X), T(FILTER), T(ROWS[:2]), 2)[..., 1:-2],
        {"weight": Weight(FILTER), "bias": ROWS[:2], "strides": [2], "pad_type": "custom", "pad": [1, 2]},
    ),
    "tan": (np.tan(X), {}),
    "sinh": (np.sinh(X * 1e-3), {"x": Input(X * 1e-3)}),
    "cosh": (np.cosh(X), {}),
    "clip": (INTS.clip(0, 2**26), {"x": Input(INTS), "alpha": 0, "beta": 2**26}),
    "pad": (np.pad(INTS, [(0, 0), (1, 0)]), {"x": Input(INTS), "pad": [1, 0]}),
    "gather_nd": (INTS[:1], {"x": Input(INTS), "indices": [[0]]}),
    "tile": (np.tile(INTS > 0, (2, 1)), {"x": Input(INTS > 0), "reps": [2, 1]}),
    "reduce_argmax": ([2, 0], {"x": Input(INTS), "axis": 1}),
    "matmul": (INTS[:, :2] @ INTS, {"x": Input(INTS[:, :2].copy()), "y": Input(INTS)}),
}
CASES = {"coreml": COREML, "cuda": CUDA}


@pytest.mark.parametrize(("target", "op"), [(target, op) for target, ops in CASES.items() for op in ops])
def test_the_provider_takes_every_node(target, op):
    expected, arguments = CASES[target][op]
    expected = [
        as_array(y.numpy() if torch.is_tensor(y) else y)
        for y in (expected if isinstance(expected, tuple) else [expected])
    ]
    for flexible in ("ranged", False):
        actual, converted = run_op(
            op.split()[0],
            expected,
            flexible=flexible,
            options={"target": target},
            **{"x": Input(X), **arguments},
        )
        for got, want in zip(actual, expected, strict=True):
            assert_close(got, want)
    assert {node.reason for node in forecast(converted.model, target).cpu_nodes} <= {TRIVIAL_PARTITION}
    assert not converted.ops().keys() & {"Reciprocal", "Pow"} or target != "coreml"


def test_integer_division_is_kept_from_core_ml_which_may_round_it_down():
    _, converted = run_op("real_div", [INTS], options={"target": "coreml"}, x=Input(INTS), y=2)
    assert [node.op for node in forecast(converted.model, "coreml").cpu_nodes] == ["Div"]


@pytest.mark.parametrize(
    ("op", "arguments", "function"),
    [
        ("abs", {}, np.abs),
        ("floor", {}, np.floor),
        ("softsign", {}, lambda x: x / (1 + abs(x))),
        ("minimum", {"y": 0.25}, lambda x: np.minimum(x, np.float32(0.25))),
        ("reduce_l1_norm", {"axes": [1]}, lambda x: abs(x).sum(1)),
    ],
)
def test_core_ml_forms_keep_the_sign_of_zero(op, arguments, function):
    x = np.tile(np.float32([0.0, -0.0, 0.5, -0.5]), 5)[:, None]
    expected = function(x)
    (actual,), _ = run_op(op, [expected], options={"target": "coreml"}, x=Input(x), **arguments)
    assert_close(actual, expected)
    assert_close(np.signbit(actual), np.signbit(expected))
