"""What fp16 breaks, tested with an evaluator that really rounds."""

import numpy as np
import pytest
import torch

from tests.programs import Converted, normal, program, snr

LARGE = (normal(2, 8) * 400).astype(np.float16)
WIDE = LARGE.astype(np.float64)


@pytest.fixture(params=["portable", "cuda", "coreml"])
def run(request):
    def run(inputs, *lines, **feeds):
        converted = Converted(
            program(inputs, "y", *lines, dtype="fp16"), target=request.param, precision="source"
        )
        return converted.run_rounding(**{name: np.asarray(x, np.float16) for name, x in feeds.items()})[0]

    return run


def test_log_of_softmax(run):
    y = run("x[2, 8]", "p[2, 8] = softmax(x=x, axis=-1)", "y[2, 8] = log(x=p, epsilon=0.0)", x=LARGE / 32)
    assert snr(y, torch.tensor(WIDE / 32).log_softmax(-1)) > 60


def test_a_real_epsilon_in_the_log_stays_a_floor(run):
    y = run("x[2]", "p[2] = softmax(x=x, axis=-1)", "y[2] = log(x=p, epsilon=0.001)", x=[0, -50])
    assert snr(y, np.log([1.001, 0.001])) > 60


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("square", ["mul(x=x, y=x)", "pow(x=x, y=2.0)", "square(x=x)"])
@pytest.mark.parametrize("root", ["rsqrt(x=e, epsilon=0.0)", "rsqrt(x=e)", "pow(x=e, y=-0.5)"])
def test_a_mean_of_squares(root, square, axis, run):
    shape = [2, 1] if axis else [1, 8]
    y = run(
        "x[2, 8]", f"s[2, 8] = {square}", f"m{shape} = reduce_mean(x=s, axes=[{axis}], keep_dims=true)",
        f"e{shape} = add(x=m, y=0.001)", f"r{shape} = {root}", "y[2, 8] = mul(x=x, y=r)", x=LARGE,
    )  # fmt: skip
    assert snr(y, WIDE / np.sqrt(np.square(WIDE).mean(axis, keepdims=True))) > 60


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_the_magnitude_of_a_spectrum(scale, run):
    x = (WIDE * scale).astype(np.float16)
    lines = "p[8] = mul(x=a, y=a)", "q[8] = mul(x=b, y=b)", "s[8] = add(x=p, y=q)", "y[8] = sqrt(x=s)"
    assert snr(run("a[8], b[8]", *lines, a=x[0], b=x[1]), np.hypot(*x.astype(float))) > 55


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            ["s[2, 1] = reduce_sum_square(x=x, axes=[1], keep_dims=true)", "y[2, 1] = sqrt(x=s)"],
            np.linalg.norm(WIDE, axis=1)[:, None],
        ),
        (["y[2] = reduce_l2_norm(x=x, axes=[1])"], np.linalg.norm(WIDE, axis=1)),
    ],
)
def test_norms(lines, expected, run):
    assert snr(run("x[2, 8]", *lines, x=LARGE), expected) > 60


def test_a_subnormal_epsilon_still_guards_against_zero(run):
    lines = "e[2] = add(x=x, y=1e-7)", "r[2] = inverse(x=e, epsilon=0.0)", "y[2] = mul(x=x, y=r)"
    assert run("x[2]", *lines, x=[0, 2]).tolist() == [0, 1]
    assert run("x[2]", "r[2] = rsqrt(x=x)", "y[2] = mul(x=x, y=r)", x=[0, 4]).tolist() == [0, 2]


@pytest.mark.parametrize("lowest", [-np.inf, -65504])
def test_a_row_that_is_wholly_masked_stays_finite(lowest, run):
    query, value, mask = -np.ones((1, 2, 4)) * 9, normal(1, 2, 4), np.array([[0, lowest], [lowest, lowest]])
    call = "y[1, 2, 4] = scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=m)"
    y = run(
        "q[1, 2, 4], k[1, 2, 4], v[1, 2, 4], m[2, 2]", call, q=query, k=np.ones((1, 2, 4)), v=value, m=mask
    )
    assert snr(y[0], [value[0, 0], value[0].mean(0)]) > 55


@pytest.mark.parametrize("precision", ["fp32", "source"])
def test_a_mask_made_by_multiplying_with_minus_infinity(precision):
    lines = "m[3] = mul(x=hide, y=-inf)", "s[3] = add(x=x, y=m)", "y[3] = softmax(x=s, axis=-1)"
    feeds = {"x": np.ones(3, np.float16), "hide": np.array([0, 1, 0], np.float16)}
    converted = Converted(program("x[3], hide[3]", "y", *lines, dtype="fp16"), precision=precision)
    assert converted.run_rounding(**feeds)[0].tolist() == [0.5, 0, 0.5]


def test_other_arithmetic_stays_in_fp16():
    lines = "s[4] = mul(x=x, y=x)", "t[4] = mul(x=s, y=x)", "y[4] = add(x=t, y=0.5)"
    assert Converted(program("x[4]", "y", *lines, dtype="fp16"), target="cuda").ops() == {"Mul": 2, "Add": 1}


def test_softplus_of_a_large_number_is_finite():
    x = np.array([-100, 0, 20, 100], np.float16)
    converted = Converted(program("x[4]", "y", "y[4] = softplus(x=x)", dtype="fp16"), precision="source")
    np.testing.assert_allclose(converted.run(x=x)[0], np.logaddexp(x.astype(float), 0), atol=1e-3)
