"""Activations keep their relative accuracy where what follows magnifies it, and their kernel elsewhere."""

import math

import numpy as np
import pytest

from mil2onnx import Session
from tests.examples import working_provider
from tests.programs import Converted, program, write_program

X = np.float32([-80, -30, -19, -17, -15, -10, -4.5, -3.5, -1e-3, 1e-20, 1e-6, 0.04, 0.06, 1, 9, 30])
WIDE = X.astype(np.float64)
FUNCTIONS = {
    "sigmoid": 1 / (1 + np.exp(-WIDE)),
    "softplus": np.logaddexp(0, WIDE),
    "tanh": np.tanh(WIDE),
    "erf": np.vectorize(math.erf)(WIDE),
    "sinh": np.sinh(WIDE),
    "exp": np.exp(WIDE),
}


@pytest.fixture(
    params=["cpu", *(pytest.param(ep, marks=getattr(pytest.mark, ep)) for ep in ("cuda", "webgpu"))]
)
def run(request, tmp_path):
    ep = working_provider(request.param)

    def run(x, *lines):
        source = write_program(tmp_path, program(f"x[{len(x)}]", "y", *lines))
        return Session(source, ep, no_check=True).run({"x": x})["y"]

    return run


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_divisor(op, run):
    y = run(X, f"a[16] = {op}(x=x)", "b[16] = mul(x=a, y=3.0)", "y[16] = real_div(x=6.0, y=b)")
    np.testing.assert_allclose(y, 2 / FUNCTIONS[op], rtol=2e-5)


@pytest.mark.parametrize("op", ["sigmoid", "softplus"])
def test_scores_that_are_given_out(op, run):
    y = run(X, f"a[16] = {op}(x=x)", "y[4, 4] = reshape(x=a, shape=[4, 4])")
    np.testing.assert_allclose(y.ravel(), FUNCTIONS[op], rtol=2e-5)


def test_a_ranking_of_small_scores(run):
    lines = "a[3] = sigmoid(x=x)", "y:int32[3] = argsort(x=a, ascending=true)"
    assert run(np.float32([-40, -19, -30]), *lines).tolist() == [0, 2, 1]


@pytest.mark.parametrize("op", ["sigmoid", "tanh"])
def test_nothing_exceeds_one(op, run):
    x = np.linspace(4, 20, 100_000, dtype=np.float32)
    y = run(x, f"a[100000] = {op}(x=x)", "b[100000] = sub(x=1.0, y=a)", "y[100000] = sqrt(x=b)")
    assert (y >= 0).all()


def test_the_logarithm_of_zero_has_its_epsilon(run):
    y = run(np.float32([0, 1, 2]), "y[3] = log(x=x, epsilon=1e-45)")
    np.testing.assert_allclose(y, np.log([2.0**-149, 1, 2]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("ending", ["mul(x=x, y=a)", "matmul(x=a, y=x)"])
def test_a_gate_and_a_hidden_layer_keep_their_kernel(ending):
    source = program("x[4, 4]", "y", "a[4, 4] = sigmoid(x=x)", f"y[4, 4] = {ending}")
    assert Converted(source).ops()["Sigmoid"] == 1
