import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from tests.opsets.test_gather import PRECISIONS, index_arrays, numbered, shapes
from tests.programs import Input, normal, run_and_compare

COMBINE = {
    "update": lambda _, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
MODES = st.sampled_from(list(COMBINE))
TYPES = st.sampled_from(["float32", "float16", "int32"])


def check(op, shape, indices, gather, mode, dtype, options, **arguments):
    """`gather` is the read that the op is the write of."""
    data = numbered(shape, dtype) - 5
    targets = gather(numbered(shape, int))
    updates = np.random.default_rng(0).choice([-2, -1, 1, 3], targets.shape).astype(dtype)
    expected = data.ravel().astype(float)
    for target, update in zip(targets.ravel(), updates.ravel().astype(float)):
        expected[target] = COMBINE[mode](expected[target], update)
    with np.errstate(over="ignore"):
        expected = expected.reshape(shape).astype(dtype)
    operands = {"data": Input(data), "indices": Input(indices), "updates": Input(updates)}
    run_and_compare(op, expected, mode=mode, options=options, **operands, **arguments)


@given(st.data(), shapes(1, 4), shapes(), MODES, TYPES, PRECISIONS)
def test_scatter(data, shape, picked, mode, dtype, options):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    indices = data.draw(index_arrays(picked, shape[axis], "int32"))
    check("scatter", shape, indices, lambda x: np.take(x, indices, axis), mode, dtype, options, axis=axis)


@given(st.data(), shapes(1, 4), st.integers(1, 5), MODES, TYPES, PRECISIONS)
def test_scatter_along_axis(data, shape, count, mode, dtype, options):
    axis = data.draw(st.integers(0, len(shape) - 1))
    indices = data.draw(index_arrays((*shape[:axis], count, *shape[axis + 1 :]), shape[axis], "int32"))

    def gather(x):
        return np.take_along_axis(x, indices, axis)

    check("scatter_along_axis", shape, indices, gather, mode, dtype, options, axis=axis)


@given(st.data(), shapes(1, 3), shapes(), shapes(), MODES, TYPES, PRECISIONS)
def test_scatter_nd(data, addressed, rest, picked, mode, dtype, options):
    columns = tuple(data.draw(index_arrays(picked, size, "int32")) for size in addressed)
    check("scatter_nd", addressed + rest, np.stack(columns, -1), lambda x: x[columns], mode, dtype, options)


@pytest.mark.parametrize("mode", ["update", "add", "div"])
def test_no_indices(mode):
    rows = np.zeros(0, np.int32)
    check("scatter", (3, 2), rows, lambda x: x[rows], mode, "float32", None)
    check("scatter_nd", (3, 2), rows[:, None], lambda x: x[rows], mode, "float32", None)


def test_the_default_mode_adds_in_one_node():
    operands = {"data": Input([1.0, 2.0]), "indices": Input([1, 1]), "updates": Input([10.0, 20.0])}
    run_and_compare("scatter", [1.0, 32.0], nodes=1, options={"without": ["checked_indices"]}, **operands)
    run_and_compare(
        "scatter_along_axis", [1.0, 32.0], nodes=1, options={"without": ["checked_indices"]}, **operands
    )


def test_a_coordinate_past_its_axis_does_not_reach_the_next_row():
    x = normal(3, 2)
    with pytest.raises(Exception, match="is out of range for 3 by 2"):
        run_and_compare("scatter_nd", x, data=Input(x), indices=Input([[0, 2]]), updates=[1.0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"updates": [1.0], "mode": "mean"}, "unknown mode"), ({"updates": [1.0, 2.0]}, "differ")],
)
def test_refusals(arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare("scatter", normal(3), data=Input(normal(3)), indices=[0], **arguments)
