import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare, run_op

SOURCE = {"precision": "source"}
X = normal(2, 3, 4, 5) * 2 + 1


def standardised(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def affine(x, axes, gamma, beta):
    shape = [size if axis in np.mod(axes, x.ndim) else 1 for axis, size in enumerate(x.shape)]
    x = x if gamma is None else x * gamma.reshape(shape)
    return (x if beta is None else x + beta.reshape(shape)).astype(np.float32)


@pytest.mark.parametrize("axes", [None, [-1], [1], [3, 1], [-2, -1]])
@pytest.mark.parametrize("given", [(), ("gamma",), ("beta",), ("gamma", "beta")])
def test_layer_norm(axes, given):
    chosen = tuple(sorted(np.mod(axes or range(4), 4)))
    shape = [X.shape[axis] for axis in chosen]
    gamma, beta = (normal(*shape, seed=len(name)) if name in given else None for name in ("gamma", "beta"))
    expected = affine(standardised(X, chosen, 0.01), chosen, gamma, beta)
    run_and_compare(
        "layer_norm", expected, x=Input(X), axes=axes, gamma=gamma, beta=beta, epsilon=0.01, nodes=3
    )


@pytest.mark.parametrize("shape", [(2, 3, 7), (2, 3, 4, 5), (1, 3, 2, 3, 4), (2, 3, 1), (0, 3, 4)])
@pytest.mark.parametrize(("gamma", "beta"), [(None, None), (None, normal(3)), (normal(3, seed=1), normal(3))])
def test_instance_norm(shape, gamma, beta):
    x = normal(*shape)
    expected = affine(standardised(x, tuple(range(2, x.ndim))), [1], gamma, beta)
    run_and_compare("instance_norm", expected, x=Input(x), gamma=gamma, beta=beta, nodes=1, tolerance=1e-4)


@pytest.mark.parametrize(("op", "arguments"), [("layer_norm", {"axes": [-1]}), ("instance_norm", {})])
def test_a_large_mean_does_not_cancel_the_variance(op, arguments):
    x = normal(1, 2, 256) + 1000
    run_and_compare(op, standardised(x, 2).astype(np.float32), x=Input(x), tolerance=2e-3, **arguments)


@pytest.mark.parametrize(("op", "shape"), [("layer_norm", (2, 3, 4, 5)), ("instance_norm", (3,))])
def test_parameters_stay_constant_under_flexible_shapes(op, shape):
    arguments = {"x": Input(X), "gamma": normal(*shape), "beta": normal(*shape)}
    _, converted = run_op(op, [X], flexible="unbounded", options={"without": ["long_norm"]}, **arguments)
    assert converted.ops().total() == 1


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 7), (2, 3, 4, 5), (1, 3, 2, 3, 4), (0, 3, 4)])
@pytest.mark.parametrize(("gamma", "beta"), [(None, None), (normal(3, seed=1), normal(3))])
def test_batch_norm(shape, gamma, beta):
    x, mean, variance = normal(*shape), normal(3, seed=2), normal(3, seed=3) ** 2
    expected = affine(F.batch_norm(*map(torch.from_numpy, (x, mean, variance))).numpy(), [1], gamma, beta)
    run_and_compare(
        "batch_norm", expected, x=Input(x), mean=mean, variance=variance, gamma=gamma, beta=beta, nodes=1
    )


@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 4, 5), (2, 2, 1, 3, 2)])
@pytest.mark.parametrize("epsilon", [None, 5.0])
def test_l2_norm(shape, epsilon):
    x = normal(*shape)
    expected = x / np.sqrt(np.square(x).sum((-3, -2, -1), keepdims=True) + (epsilon or 1e-6))
    run_and_compare("l2_norm", expected, x=Input(x), epsilon=epsilon)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_local_response_norm(shape, size):
    x, arguments = normal(*shape), {"size": size, "alpha": 0.5, "beta": 0.6, "k": 2.0}
    expected = F.local_response_norm(torch.from_numpy(x), **arguments).numpy()
    run_and_compare("local_response_norm", expected, x=Input(x), **arguments)


@pytest.mark.parametrize(
    ("op", "arguments", "function"),
    [
        ("layer_norm", {"axes": [3]}, lambda x: F.layer_norm(x, [5])),
        ("layer_norm", {"axes": [3], "gamma": np.full(5, 2, np.float32)}, lambda x: 2 * F.layer_norm(x, [5])),
        ("instance_norm", {}, F.instance_norm),
        ("batch_norm", {"mean": np.ones(3, "f2"), "variance": np.full(3, 4, "f2")}, lambda x: (x - 1) / 2),
        ("l2_norm", {}, lambda x: F.normalize(x, dim=(1, 2, 3))),
        ("local_response_norm", {"size": 3}, lambda x: F.local_response_norm(x, 3)),
    ],
)
def test_fp16_squares_do_not_overflow(op, arguments, function):
    x = (X * 300).astype(np.float16)
    expected = function(torch.from_numpy(x).float()).half().numpy()
    run_and_compare(op, expected, x=Input(x), options=SOURCE, **arguments)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("layer_norm", {"axes": []}, "no axis"),
        ("layer_norm", {"axes": [2, 3], "gamma": normal(5, 4)}, "sizes of x and its parameters"),
        ("instance_norm", {"beta": normal(4)}, "sizes of x and its parameters"),
        ("local_response_norm", {"size": 0}, "positive"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, X, x=Input(X), **arguments)
