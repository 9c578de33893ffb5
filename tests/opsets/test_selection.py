import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

X = np.abs(normal(3, 4, 5) * 3).round()  # With ties and zeros.
SOURCE = {"precision": "source"}


def order(axis, ascending):
    return np.argsort(X if ascending else -X, axis, kind="stable").astype(np.int32)


@pytest.mark.parametrize(
    ("k", "axis", "ascending", "dtype"),
    [
        (1, -1, False, "float32"),
        (2, 0, True, "float16"),
        (-1, 1, False, "int32"),
        (np.int8(3), -2, True, "uint16"),
        (np.int16(5), 2, False, "int8"),
    ],
)
def test_topk(k, axis, ascending, dtype):
    x = X.astype(dtype)
    indices = np.take(order(axis, ascending), range(x.shape[axis] if k == -1 else k), axis)
    expected = np.take_along_axis(x, indices, axis), indices
    run_and_compare("topk", expected, x=Input(x), k=k, axis=axis, ascending=ascending, options=SOURCE)


def test_topk_results():
    values, indices = X.max(-1, keepdims=True), X.argmax(-1, keepdims=True).astype(np.uint16)
    run_and_compare("topk", values, x=Input(X), return_indices=False, sort=False, nodes=1)
    run_and_compare("topk", (values, indices), x=Input(X), output_indices_dtype="uint16", nodes=2)


def test_topk_of_too_many_is_refused():
    with pytest.raises(Mil2OnnxError, match="does not suit"):
        run_and_compare("topk", X, x=Input(X), k=6, return_indices=False)


@pytest.mark.parametrize(
    ("axis", "ascending", "dtype"), [(-1, False, "float32"), (0, True, "int32"), (1, False, "float16")]
)
def test_argsort(axis, ascending, dtype):
    x = Input(X.astype(dtype))
    run_and_compare("argsort", order(axis, ascending), x=x, axis=axis, ascending=ascending, options=SOURCE)


@pytest.mark.parametrize("x", [X, -X[0].astype(np.float16), X[0, 0].astype(np.int32), X > 3, X < 0])
def test_non_zero(x):
    run_and_compare("non_zero", np.argwhere(x).astype(np.int32), x=Input(x), options=SOURCE)
