import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

X = normal(2, 3, 4)


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int16", "uint16", "int32", "bool"])
def test_every_element_type_moves(dtype):
    x = (np.arange(6).reshape(2, 1, 3) * 20).astype(dtype)
    common = {"flexible": False, "options": {"precision": "source"}}
    for op, expected, arguments in [
        ("identity", x, {}),
        ("reshape", x.reshape(3, 2), {"shape": [3, 2]}),
        ("expand_dims", x[None], {"axes": [0]}),
        ("squeeze", x[:, 0], {}),
        ("transpose", x.T, {"perm": [2, 1, 0]}),
        ("tile", np.tile(x, [2, 1, 2]), {"reps": [2, 1, 2]}),
        ("tile", np.tile(x, [1, 2, 1]), {"reps": [1, 2, 1]}),
        ("split", (x[:1], x[1:]), {"axis": 0, "num_splits": 2}),
    ]:
        run_and_compare(op, expected, x=Input(x), **arguments, **common)
    run_and_compare("stack", np.stack([x, x]), values=[Input(x), x], axis=0, **common)


@pytest.mark.parametrize("x", [X, normal(0, 3), np.float32(1)])
def test_shape(x):
    run_and_compare("shape", np.array(x.shape, np.int32), x=Input(x))


@pytest.mark.parametrize("at_run_time", [False, True])
@pytest.mark.parametrize(
    ("opset", "source", "shape", "result"),
    [
        ("ios15", (2, 3, 4), [6, -1], (6, 4)),
        ("ios15", (2, 3, 4), [0, -1, 2], (2, 6, 2)),
        ("ios17", (2, 3, 4), [0, -1, 2], (2, 6, 2)),
        ("ios17", (2, 3, 4), [-1, 0], (6, 4)),
        ("ios17", (2, 3, 4), [0, 0, -1, 0, 0], (1, 1, 2, 3, 4)),
        ("ios17", (), [1, -1], (1, 1)),
        ("ios17", (0, 4), [-1, 2, 2], (0, 2, 2)),
        ("ios17", (0, 4), [0, 4], (0, 4)),
        ("ios17", (2, 3, 0), [6, 0], (6, 0)),
    ],
)
def test_reshape(opset, source, shape, result, at_run_time):
    x, shape = normal(*source), Input(shape, flexible=False) if at_run_time else shape
    run_and_compare("reshape", x.reshape(result), x=Input(x), shape=shape, opset=opset)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_reshape_takes_narrow_sizes(dtype):
    x, shape = normal(100, 2, 3), np.array([-1, 100], dtype)
    for given in (shape, Input(shape, flexible=False)):
        run_and_compare("reshape", x.reshape(6, 100), x=Input(x), shape=given)


@pytest.mark.parametrize(("x", "axes"), [(X, [-1]), (X, [4, 0]), (X, [-2, 1]), (np.float32(2), [0, 1])])
def test_expand_dims(x, axes):
    run_and_compare("expand_dims", np.expand_dims(x, axes), x=Input(x), axes=axes, nodes=1)


def test_squeeze():
    x = normal(1, 3, 1, 2)
    run_and_compare("squeeze", x[0, :, 0], x=Input(x), axes=[-2, 0], nodes=1)
    run_and_compare("squeeze", x[0, :, 0], x=Input(x), flexible=False)
    run_and_compare("squeeze", x[0], x=Input(x), axes=[0, 1], flexible=False)
    run_and_compare("squeeze", x, x=Input(x), axes=[1], flexible=False)
    run_and_compare("squeeze", np.float32(3), x=Input([[3.0]]))


@pytest.mark.parametrize("perm", [[0, 1, 2], [2, 0, 1], [-2, -1, 0]])
def test_transpose(perm):
    run_and_compare("transpose", X.transpose(perm), x=Input(X), perm=perm, nodes=1)


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3), 0), ((2, 3), 2), ((2, 3), -1), ((2, 3), -3), ((), 0), ((0, 2), 1)]
)
def test_stack(shape, axis):
    parts = [normal(*shape, seed=seed) for seed in range(3)]
    run_and_compare(
        "stack", np.stack(parts, axis), values=[Input(parts[0]), parts[1], Input(parts[2])], axis=axis
    )


def test_concat():
    parts = [normal(2, size, 4) for size in (3, 0, 1)]
    run_and_compare("concat", np.concatenate(parts, 1), values=list(map(Input, parts)), axis=-2, nodes=1)
    run_and_compare("concat", [1, 2], values=[Input(1), 2], axis=0)
    run_and_compare("concat", X, values=[Input(X)], axis=0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_interleaved_concat(axis):
    whole = normal(6, 3, 9)
    parts = [whole.take(range(first, whole.shape[axis], 3), axis) for first in range(3)]
    run_and_compare("concat", whole, values=list(map(Input, parts)), axis=axis, interleave=True)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_even_split(count):
    run_and_compare("split", tuple(np.split(X, count, -1)), x=Input(X), axis=-1, num_splits=count, nodes=1)


@pytest.mark.parametrize("sizes", [[1, 0, 3], Input([1, 0, 3], flexible=False), Input([1, 0, 3])])
def test_split_by_sizes(sizes):
    run_and_compare(
        "split", tuple(np.split(X, [1, 1], 2)), x=Input(X), axis=2, num_splits=3, split_sizes=sizes
    )


@pytest.mark.parametrize("reps", [[1, 1, 1], [2, 1, 3], [1, 4, 1], [1, 0, 1]])
def test_tile(reps):
    x = normal(2, 1, 3)
    for given in (reps, Input(reps)):
        run_and_compare("tile", np.tile(x, reps), x=Input(x), reps=given)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("reshape", {"shape": [5, -1]}, "cannot reshape"),
        ("reshape", {"shape": [-1, -1]}, "cannot reshape"),
        ("transpose", {"perm": [1, 0]}, "permutation"),
        ("tile", {"reps": [2]}, "1 repeats for rank 3"),
        ("split", {"axis": 0}, "num_splits or split_sizes"),
        ("split", {"axis": 0, "split_sizes": [3]}, "sum of the parts"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, X, x=Input(X), **arguments)
