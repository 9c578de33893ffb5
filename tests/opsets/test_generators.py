import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

SOURCE = {"precision": "source"}


@pytest.mark.parametrize("value", [None, np.float32(-np.inf), np.float16(1.5), np.int32(7), np.True_])
def test_fill(value):
    expected = np.full((2, 3), np.float32(0) if value is None else value)
    run_and_compare("fill", expected, shape=Input([2, 3]), value=value, options=SOURCE)
    run_and_compare("fill", expected, shape=[2, 3], value=value, flexible=False, nodes=1)
    run_and_compare("fill_like", expected, ref_tensor=Input(normal(2, 3)), value=value)


def test_fill_nothing():
    run_and_compare("fill", np.zeros((0, 3), np.float32), shape=Input([0, 3]))


@pytest.mark.parametrize(
    ("axis", "on", "off"),
    [
        (None, None, None),
        (0, np.float32(np.inf), np.float32(-2)),
        (1, np.float16(0.5), np.float16(0)),
        (-3, np.True_, np.False_),
        (2, np.False_, np.True_),
    ],
)
@pytest.mark.parametrize("size", [4, Input(4)])
def test_one_hot(axis, on, off, size):
    indices = np.array([[0, 3, -1], [2, 4, 1]], np.int32)
    is_hot = np.moveaxis(indices[..., None] == np.arange(4), -1, -1 if axis is None else axis)
    expected = is_hot.astype(np.int32) if on is None else np.where(is_hot, on, off)
    arguments = {"one_hot_vector_size": size, "axis": axis, "on_value": on, "off_value": off}
    run_and_compare("one_hot", expected, indices=Input(indices), options=SOURCE, **arguments)


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("int32", (2, 11, 3)),
        ("int32", (5, -4, -2)),
        ("int32", (5, 2, 1)),
        ("float32", (1.5, -2, -0.25)),
        ("float32", (3, 1, 0.5)),
        ("float32", (0, 2000.05, 0.1)),
        ("float16", (-1, 3000, 1)),
    ],
)
@pytest.mark.parametrize("wrap", [Input, np.asarray])
def test_range(dtype, bounds, wrap):
    start, end, step = np.array(bounds, dtype)
    expected = np.arange(float(start), float(end), float(step)).astype(dtype)
    run_and_compare("range_1d", expected, start=wrap(start), end=wrap(end), step=wrap(step), options=SOURCE)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("fill", {"shape": [-2]}, "negative size"),
        ("fill", {"shape": [2**31 - 1]}, "over the limit"),
        ("range_1d", {"start": 0.0, "end": 1.0, "step": 0.0}, "step is 0"),
        ("one_hot", {"indices": 0, "one_hot_vector_size": -1}, "cannot be -1"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, normal(2), **arguments)
