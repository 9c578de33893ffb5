"""Inference, folding and simplification, which happen as each node is added."""

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from mil2onnx.graph import dims, folding
from mil2onnx.graph.graph_builder import END, GraphBuilder
from mil2onnx.graph.nodes import F16, F32, I8, I32, I64
from tests.programs import normal

X = normal(2, 3, 4) * 5
ROW = normal(4)
INDICES = np.array([[2, -1], [0, 1]])
# Each op on a tensor of X's shape, and the same in NumPy.
OPS = {
    "broadcast": (lambda b, x: b.Sub(ROW, x), lambda x: ROW - x),
    "concat": (lambda b, x: b.Concat(x, x, axis=-2), lambda x: np.concatenate([x, x], -2)),
    "cumsum": (
        lambda b, x: b.CumSum(x, 1, exclusive=1, reverse=1),
        lambda x: x.sum(1)[:, None] - x.cumsum(1),
    ),
    "expand": (lambda b, x: b.Expand(x, [2, 1, 1, 1]), lambda x: np.stack([x, x])),
    "gather": (lambda b, x: b.Gather(x, INDICES, axis=1), lambda x: x[:, INDICES]),
    "integer division": (lambda b, x: b.Div(b.cast(x, I32), -2), lambda x: np.trunc(x / -2).astype(I32)),
    "remainder": (lambda b, x: b.Mod(b.cast(x, I32), -3), lambda x: x.astype(I32) % -3),
    "reshape": (lambda b, x: b.Reshape(x, [0, -1, 2]), lambda x: x.reshape(len(x), -1, 2)),
    "slice": (lambda b, x: b.slice(x, 1, 1, 100, 2), lambda x: x[:, 1::2]),
    "slice backwards": (lambda b, x: b.slice(x, 1, -2, -END, -1), lambda x: x[:, -2::-1]),
    "sum": (lambda b, x: b.ReduceSum(x, [0, -1], keepdims=0), lambda x: x.sum((0, -1))),
    "tile": (lambda b, x: b.Tile(x, [1, 2, 3]), lambda x: np.tile(x, (1, 2, 3))),
    "transpose": (lambda b, x: b.move_axis(x, 0, -1), lambda x: np.moveaxis(x, 0, -1)),
    "unsqueeze": (lambda b, x: b.Unsqueeze(x, [-1, 1]), lambda x: x[:, None, ..., None]),
    "where": (lambda b, x: b.Where(b.Less(x, 0), ROW, x), lambda x: np.where(x < 0, ROW, x)),
}


@pytest.mark.parametrize(("build", "reference"), OPS.values(), ids=OPS)
def test_constants_fold_to_numpys_values(build, reference):
    b = GraphBuilder()
    value, expected = folding.evaluate(build(b, b.constant(X))), reference(X)
    assert (value.dtype, value.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(value, expected, atol=1e-5)


@pytest.mark.parametrize(("build", "reference"), OPS.values(), ids=OPS)
def test_inferred_sizes_are_bounded_by_numpys(build, reference):
    b = GraphBuilder()
    result = build(b, b.input(F32, (2, dims.unknown(3, 8, "input"), 4)))
    assert result.dtype == reference(X).dtype
    assert tuple(map(dims.low, result.shape)) == reference(normal(2, 3, 4)).shape
    assert tuple(map(dims.high, result.shape)) == reference(normal(2, 8, 4)).shape


def test_arithmetic_on_a_shape_gives_formulas():
    b, length = GraphBuilder(), dims.unknown(1, 100, "input")
    shape = b.cast(b.Shape(b.input(F32, (length, 6))), I32)
    assert b.items(b.Div(b.Mul(shape, 4), 2)) == [2 * length, 12]
    assert b.Less(shape, [101, 6]).load().tolist() == [True, False]
    assert b.items(b.cast(b.Mul(shape, 2), I8))[0] != 2 * length  # It may have wrapped around.


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.Add(x, np.ones(3)), "do not broadcast"),
        (lambda b, x: b.reshape(x, [5, -1]), "cannot reshape"),
        (lambda b, x: b.MatMul(x, x), "inner sizes"),
        (lambda b, x: b.ReduceSum(x, [3]), "out of range"),
        (lambda b, x: b.Add(x, b.cast(x, I64)), "one type"),
    ],
)
def test_operands_that_do_not_fit_are_refused(build, message):
    b = GraphBuilder()
    with pytest.raises(Mil2OnnxError, match=message):
        build(b, b.input(F32, X.shape))


def cast_through(dtype):
    return lambda b, x: b.cast(b.cast(x, dtype), F32), lambda x: x.astype(dtype).astype(F32)


@pytest.mark.parametrize(
    ("build", "reference", "ops"),
    [
        (*cast_through(np.dtype(np.float64)), ""),
        (*cast_through(F16), "Cast Cast"),
        (*cast_through(I32), "Cast Cast"),
        (lambda b, x: b.move_axis(b.move_axis(x, 0, 2), 0, 1), lambda x: x.T, "Transpose"),
        (lambda b, x: b.reshape(b.Unsqueeze(x, [0]), [6, 4]), lambda x: x.reshape(6, 4), "Reshape"),
        (
            lambda b, x: b.Reshape(b.reshape(x, [6, 4]), [0, -1, 1]),
            lambda x: x.reshape(6, 4, 1),
            "Reshape Reshape",
        ),
        (lambda b, x: b.slice(x, 1, -3), lambda x: x, ""),
        (lambda b, x: b.slice(x, 1, -1, -END, -1), lambda x: x[:, ::-1], "Slice"),
        (lambda b, x: b.Concat(b.slice(x, 0, 0, 0), x, axis=0), lambda x: x, ""),
        (lambda b, x: b.Add(b.Tile(b.slice(x, 0, 0, 1), [2, 1, 1]), x), lambda x: x[0] + x, "Slice Add"),
        (lambda b, x: b.Abs(b.Expand(x, [2, 1, 1, 1])), lambda x: np.abs([x, x]), "Abs Expand"),
    ],
)
def test_simplifications_keep_the_values(build, reference, ops):
    b = GraphBuilder()
    x = b.input(F32, X.shape)
    graph, values = b.finish([x], [build(b, x)]), {x: X}
    for node in graph.nodes:
        values[node.output] = folding.compute(
            node, [t.load() if t.load else values[t] for t in node.operands]
        )
    np.testing.assert_array_equal(values[graph.outputs[0]], reference(X), strict=True)
    assert [node.op for node in graph.nodes] == ops.split()


def test_equal_nodes_are_shared_but_random_ones_are_not():
    b = GraphBuilder()
    x = b.input(F32, X.shape)
    assert b.Softmax(x, axis=0) is b.Softmax(x, axis=0) is not b.Softmax(x, axis=1)
    assert b.RandomUniformLike(x) is not b.RandomUniformLike(x)
