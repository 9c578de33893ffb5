import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

DATA_TYPES = st.sampled_from(["float32", "float16", "int32", "int16", "uint16", "int8", "uint8"])
PRECISIONS = st.sampled_from([{"precision": "fp32"}, {"precision": "source"}])


def shapes(least=0, most=2):
    return array_shapes(min_dims=least, max_dims=most, max_side=3)


def numbered(shape, dtype):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def index_arrays(shape, size, dtype):
    return arrays(dtype, shape, elements=st.integers(0 if dtype[0] == "u" else -size, size - 1))


INDEX_TYPES = st.sampled_from(["int32", "int16", "uint16", "int8", "uint8"])


def per_batch(function, x, indices, batch_dims):
    if not batch_dims:
        return np.asarray(function(x, indices))
    return np.stack([per_batch(function, *pair, batch_dims - 1) for pair in zip(x, indices)])


@given(st.data(), shapes(), shapes(1, 3), DATA_TYPES, INDEX_TYPES, PRECISIONS)
def test_gather(data, batch, rest, dtype, index_type, options):
    x, axis = numbered(batch + rest, dtype), data.draw(st.integers(-len(rest), -1))
    indices = data.draw(index_arrays(batch + data.draw(shapes()), rest[axis], index_type))
    expected = per_batch(lambda x, i: np.take(x, i, axis), x, indices, len(batch))
    indices = data.draw(st.sampled_from([indices, Input(indices)]))
    run_and_compare(
        "gather", expected, x=Input(x), indices=indices, axis=axis, batch_dims=len(batch), options=options
    )


@given(st.data(), shapes(1, 4), DATA_TYPES, INDEX_TYPES, PRECISIONS)
def test_gather_along_axis(data, shape, dtype, index_type, options):
    x, axis = numbered(shape, dtype), data.draw(st.integers(-len(shape), len(shape) - 1))
    picked = list(shape)
    picked[axis] = data.draw(st.integers(1, 4))
    indices = data.draw(index_arrays(picked, shape[axis], index_type))
    expected = np.take_along_axis(x, indices, axis)
    run_and_compare(
        "gather_along_axis", expected, x=Input(x), indices=Input(indices), axis=axis, options=options
    )


@given(st.data(), shapes(), shapes(1), shapes(), shapes(), DATA_TYPES, INDEX_TYPES)
def test_gather_nd(data, batch, addressed, rest, picked, dtype, index_type):
    x = numbered(batch + addressed + rest, dtype)
    indices = np.stack([data.draw(index_arrays(batch + picked, size, index_type)) for size in addressed], -1)
    expected = per_batch(lambda x, i: x[tuple(np.moveaxis(i, -1, 0))], x, indices, len(batch))
    run_and_compare("gather_nd", expected, x=Input(x), indices=Input(indices), batch_dims=len(batch))


def test_a_lookup_is_one_node():
    table = normal(5, 3)
    unchecked = {"options": {"without": ["checked_indices"]}, "opset": "ios15"}
    run_and_compare("gather", table[[4, 0]], x=table, indices=Input([4, 0]), nodes=1, **unchecked)


def test_no_indices():
    x = normal(5, 3)
    run_and_compare("gather", x[:0], x=Input(x), indices=Input(np.zeros(0, np.int32)))
    run_and_compare("gather_nd", x[:0], x=Input(x), indices=Input(np.zeros((0, 1), np.int32)))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("gather", {"indices": [0.0]}, "must be integers"),
        ("gather", {"indices": [0, 1], "batch_dims": 1}, "exceeds the axis"),
        ("gather", {"indices": [0, 1, 0], "batch_dims": 1, "axis": 1}, "batch sizes"),
        ("gather_along_axis", {"indices": [0]}, "must have the rank"),
        ("gather_nd", {"indices": [0, 0, 0]}, "1 to 2 entries"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, normal(2), x=Input(normal(2, 3)), **arguments)
