import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import Converted, Input, main_function, run_op

SHAPE = [50, 200]


@pytest.mark.parametrize(
    ("op", "arguments", "mean", "deviation"),
    [
        ("random_uniform", {}, 0.5, 12**-0.5),
        ("random_uniform", {"low": -1.0, "high": 2.0}, 0.5, 3 * 12**-0.5),
        ("random_uniform", {"low": 2.0, "high": 2.0}, 2, 0),
        ("random_normal", {}, 0, 1),
        ("random_normal", {"mean": 3.0, "stddev": 0.5}, 3, 0.5),
        ("random_normal", {"mean": 3.0, "stddev": 0.0}, 3, 0),
        ("random_bernoulli", {"prob": 0.2}, 0.2, 0.4),
        ("random_bernoulli", {"prob": 1.0}, 1, 0),
    ],
)
@pytest.mark.parametrize(("dtype", "flexible"), [(np.float32, False), (np.float16, True)])
def test_distribution(op, arguments, mean, deviation, dtype, flexible):
    arguments = {name: dtype(value) for name, value in arguments.items()}
    arguments |= {"shape": Input(SHAPE) if flexible else SHAPE, "seed": 1}
    like = [np.zeros(SHAPE, dtype)]
    (y,), _ = run_op(op, like, flexible=flexible, options={"precision": "source"}, **arguments)
    assert (y.dtype, list(y.shape)) == (dtype, SHAPE)
    assert (y.mean(dtype=float), y.std(dtype=float)) == pytest.approx((mean, deviation), abs=0.04 * deviation)


@pytest.mark.parametrize("mode", ["logits", "probs"])
@pytest.mark.parametrize(("dtype", "flexible"), [(np.float32, False), (np.float16, True)])
def test_categorical(mode, dtype, flexible):
    odds = np.array([[[0.1, 0, 0.9]], [[2, 1, 1]]], dtype)
    with np.errstate(divide="ignore"):
        x = np.log(odds) if mode == "logits" else odds
    arguments = {"x": Input(x), "mode": mode, "size": 5000, "seed": 0, "options": {"precision": "source"}}
    (y,), _ = run_op("random_categorical", [np.zeros((2, 1, 5000), dtype)], flexible=flexible, **arguments)
    shares = (y[..., None] == np.arange(3)).mean(-2)
    np.testing.assert_allclose(shares, odds / odds.sum(-1, keepdims=True), atol=0.025)
    assert shares[0, 0, 1] == 0


@pytest.mark.parametrize("seed", [None, 7])
def test_the_file_is_fixed_and_each_run_draws_anew(seed):
    like = [np.zeros(8, np.float32)]
    (one, first), (other, second) = (run_op("random_normal", like, shape=[8], seed=seed) for _ in range(2))
    assert first.model.SerializeToString() == second.model.SerializeToString()
    assert first.ops() == {"RandomNormal": 1}
    assert not np.array_equal(one, first.run())
    assert seed is None or np.array_equal(one, other)


def test_equal_ops_draw_separately():
    body = "".join(f"tensor<fp32, [8]> {y} = random_uniform(shape = tensor<int32, [1]>([8]));" for y in "ab")
    assert not np.array_equal(*Converted(main_function("", body, "a, b")).run())


def test_a_scalar():
    (y,), _ = run_op("random_uniform", [np.zeros((), np.float32)], shape=[])
    assert y.shape == ()
    assert 0 <= y < 1


def test_an_empty_interval_is_refused():
    with pytest.raises(Mil2OnnxError, match="above high"):
        run_op("random_uniform", [np.zeros(2, np.float32)], shape=[2], low=2.0)
