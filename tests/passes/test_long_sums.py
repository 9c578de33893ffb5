"""Sums of a million terms agree with NumPy in fp64, with fixed and with flexible sizes."""

import numpy as np
import pytest

from tests.programs import Input, normal, run_op

PICTURE = np.rint(normal(1, 1080, 1920, 2) * 12 + 200)
FLAT = np.full((2, 1_100_009), 0.7, np.float32)  # A prime length, and a term that always rounds the same way.
REDUCTIONS = {
    "reduce_sum": np.sum,
    "reduce_mean": np.mean,
    "reduce_l1_norm": np.sum,
    "reduce_sum_square": lambda x, axes: np.square(x).sum(axes),
    "reduce_l2_norm": lambda x, axes: np.sqrt(np.square(x).sum(axes)),
    "reduce_log_sum": lambda x, axes: np.log(x.sum(axes)),
}
shapes = pytest.mark.parametrize("flexible", [False, "unbounded"])


def check(op, expected, flexible, tolerance=1e-4, atol=0, **arguments):
    (actual,), converted = run_op(op, [expected.astype(np.float32)], flexible=flexible, **arguments)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=atol)
    return converted


@shapes
@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize(("x", "axes"), [(PICTURE, (1, 2)), (FLAT, (1,))], ids=["picture", "flat"])
def test_reductions(op, x, axes, flexible):
    check(op, REDUCTIONS[op](x.astype(np.float64), axes), flexible, x=Input(x), axes=list(axes))


def test_one_file_serves_short_and_empty_sums_too():
    converted = check("reduce_sum", FLAT.sum(1, np.float64), "unbounded", x=Input(FLAT), axes=[1])
    for length in (0, 1, 100, 16_385):
        x = normal(3, length)
        np.testing.assert_allclose(converted.run(x=x)[0], x.sum(1, np.float64), atol=1e-3)


def test_short_sums_stay_one_node():
    x = normal(3, 112, 112)
    converted = check("reduce_mean", x.mean((1, 2), np.float64), False, atol=1e-6, x=Input(x), axes=[1, 2])
    assert converted.ops() == {"ReduceMean": 1}


@pytest.mark.parametrize(("window", "pad"), [((1000, 1100), 0), ((900, 1000), 0), ((1000, 1100), 3)])
@pytest.mark.parametrize("excludes", [False, True])
def test_average_pools(window, pad, excludes):
    x = np.full((1, 16, 1000, 1100), 0.7, np.float32)
    share = 1 if excludes else (1 - pad / window[0]) * (1 - pad / window[1])
    arguments = {"kernel_sizes": window, "strides": window, "pad_type": "custom", "pad": [pad, 0, pad, 0]}
    expected = np.full((1, 16, 1, 1), 0.7 * share)
    check("avg_pool", expected, False, x=Input(x), exclude_padding_from_average=excludes, **arguments)


@shapes
@pytest.mark.parametrize("op", ["instance_norm", "layer_norm"])
def test_norms(op, flexible):
    x = np.ascontiguousarray(PICTURE.transpose(0, 3, 1, 2))
    wide = x.astype(np.float64)
    expected = (wide - wide.mean((2, 3), keepdims=True)) / np.sqrt(wide.var((2, 3), keepdims=True) + 1e-5)
    if op == "layer_norm":
        check(op, expected, flexible, atol=5e-5, x=Input(x), axes=[2, 3])
    else:
        gamma, beta = normal(2), normal(2, seed=1)
        expected = expected * gamma[:, None, None] + beta[:, None, None]
        check(op, expected, flexible, atol=5e-5, x=Input(x), gamma=gamma, beta=beta)


@shapes
def test_softmax(flexible):
    x = PICTURE.reshape(-1, 2) / 100
    powers = np.exp(x.astype(np.float64))
    check("softmax", powers / powers.sum(0), flexible, 2e-5, x=Input(x), axis=0)


@shapes
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_keeps_its_phase(reverse, flexible):
    cycles = np.full((1, 240_000), 220 / 24_000, np.float32)  # Ten seconds of one note.
    expected = cycles.cumsum(1, np.float64)[:, :: -1 if reverse else 1]
    check("cumsum", expected, flexible, 1e-7, x=Input(cycles), axis=1, reverse=reverse)


@shapes
@pytest.mark.parametrize(("left", "right"), [((1,), (2,)), ((), (2,)), ((2, 1), ())])
def test_products(left, right, flexible):
    length = FLAT.shape[1]
    x, y = np.ones((*left, length), np.float32), np.full((length, *right), 0.7, np.float32)
    check("matmul", x.astype(np.float64) @ y, flexible, x=Input(x), y=Input(y))


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
def test_attention_over_very_many_keys(target):
    query, key = (np.zeros((1, 1, length, 4), np.float32) for length in (32, 200_003))
    operands = {"query": Input(query), "key": Input(key), "value": Input(key + np.float32(0.7))}
    expected = np.full(query.shape, 0.7)
    check("scaled_dot_product_attention", expected, False, 1e-5, options={"target": target}, **operands)
