import numpy as np
import pytest
import torch

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

SOURCE = {"precision": "source"}
X = normal(2, 3, 1, 4) + 1
REDUCTIONS = {
    "l1_norm": lambda x, **where: np.abs(x).sum(**where),
    "l2_norm": lambda x, **where: np.sqrt(np.square(x).sum(**where)),
    "log_sum": lambda x, **where: np.log(x.sum(**where)),
    "log_sum_exp": np.logaddexp.reduce,
    "sum_square": lambda x, **where: np.square(x).sum(**where),
    **{name: getattr(np, name) for name in ("max", "mean", "min", "prod", "sum")},
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(name, x, axes=None, keep_dims=None, **more):
    axis = None if axes is None else tuple(axes)
    expected = REDUCTIONS[name](x.astype(np.float64), axis=axis, keepdims=bool(keep_dims))
    expected = np.asarray(expected).astype(x.dtype)
    run_and_compare(f"reduce_{name}", expected, x=Input(x), axes=axes, keep_dims=keep_dims, **more)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction(name):
    check(name, X, [-1, 1], True)
    for axes in (None, [0], [2], []):
        check(name, X, axes, flexible=False)
    check(name, np.array(-2, np.float32), flexible=False)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_integers(name):
    check(name, np.array([[3, -4, 9], [-7, 2, 15], [5, 5, 1]], np.int32), [1], flexible=False)


@pytest.mark.parametrize("name", ["l1_norm", "l2_norm", "log_sum_exp", "max", "mean", "min", "prod", "sum"])
def test_integers_beyond_fp32_stay_exact(name):
    check(name, np.array([[2**24 + 1, 1], [-(2**30) - 1, 1]], np.int32), [1], flexible=False)


def test_an_integer_mean_rounds_towards_zero_and_does_not_overflow():
    check("mean", np.array([[2**31 - 1, 2**31 - 3], [-3, 0], [3, 0]], np.int32), [1])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_fp16(name):
    check(name, X.astype(np.float16), [1], options=SOURCE, flexible=False)


@pytest.mark.parametrize("name", ["l2_norm", "log_sum", "log_sum_exp", "mean"])
def test_fp16_sums_do_not_overflow_on_the_way(name):
    check(name, np.full(100, 3000, np.float16), options=SOURCE, flexible=False)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_infinities(name):
    inf = np.inf
    x = np.array([[-inf, -inf, -inf], [-inf, -1000, -1001], [1, inf, 2], [inf, inf, inf]], np.float32)
    check(name, x, [1], flexible=False)
    check(name, np.tile(x, 7).T.copy()[:3], [0], flexible=False)
    check(name, np.tile(x[0], 11), flexible=False)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_empty_tensors(name):
    check(name, normal(0, 3), [-1], flexible=False)
    if name not in ("max", "min", "mean"):
        check(name, normal(2, 0), [-1], flexible=False)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_arg_reductions_choose_the_first_of_equals(name, dtype):
    x, function = normal(3, 4, 40).round().astype(dtype), getattr(np, name)
    run_and_compare(f"reduce_{name}", function(x, -1).astype(np.int32), x=Input(x), options=SOURCE)
    expected = function(x, 1, keepdims=True).astype(np.uint16)
    arguments = {"axis": -2, "keep_dims": True, "output_dtype": "uint16"}
    run_and_compare(f"reduce_{name}", expected, x=Input(x), flexible=False, **arguments)


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("dtype", "axis"), [(np.float32, None), (np.float16, -1), (np.int32, 1)])
def test_cumsum(dtype, axis, exclusive, reverse):
    x = (normal(2, 3, 4) * 8).round().astype(dtype)
    flip = (lambda t: t.flip(axis or 0)) if reverse else (lambda t: t)
    expected = flip(flip(torch.from_numpy(x)).cumsum(axis or 0)).numpy().astype(dtype) - x * exclusive
    run_and_compare(
        "cumsum", expected, x=Input(x), axis=axis, exclusive=exclusive, reverse=reverse, options=SOURCE
    )


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("reduce_sum", {"axes": [4]}, "out of range"),
        ("reduce_sum", {"axes": [3, -1]}, "repeat"),
        ("reduce_argmax", {"output_dtype": "uint16"}, "cannot give the declared int32"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, X.argmax(-1).astype(np.int32), x=Input(X), **arguments)
