"""Lowerings that are written in onnxscript."""

from collections.abc import Sequence

import numpy as np
import pytest
from onnxscript import FLOAT, opset13, opset20, script
from onnxscript import opset18 as op

import mil2onnx
from tests.programs import Input, normal, run_and_compare, run_op

pytestmark = pytest.mark.usefixtures("own_registry")
X = normal(2, 3)


def lowered(function):
    assert mil2onnx.lowers(function.name)(function) is function
    return function.name


@script(default_opset=op)
def scaled(x, factor: float = 2.0):
    return x * factor


@script()
def statistics(x: FLOAT[...], axes: Sequence[int] = (1,), factor: float = 3.0, negated: bool = False):
    total = op.ReduceSum(scaled(x, factor=factor), op.Constant(value_ints=axes), keepdims=0)
    if negated:
        total = -total
    return total, scaled(x[:, 1:])


def test_attributes_defaults_calls_and_several_results():
    name = lowered(statistics)
    run_and_compare(name, (3 * X.sum(1), 2 * X[:, 1:]), x=Input(X), nodes=4)
    run_and_compare(name, (-X.sum(0), 2 * X[:, 1:]), x=Input(X), axes=[0], factor=1.0, negated=True, nodes=5)
    run_and_compare(name, statistics(X), x=Input(X))


def test_arguments_are_checked_as_for_any_op():
    with pytest.raises(mil2onnx.Mil2OnnxError, match="scaled .*'factor': it must be a constant"):
        run_op(lowered(scaled), [X], x=Input(X), factor=Input(2.0))


def test_constants_take_the_type_of_the_data():
    half = X.astype(np.float16)
    run_and_compare(lowered(scaled), 2 * half, x=Input(half), options={"precision": "source"}, nodes=1)


def test_an_optional_input():
    @script()
    def shifted(x, shift=None):
        if op.OptionalHasElement(shift):
            x = x + shift
        return op.Relu(x)

    name = lowered(shifted)
    run_and_compare(name, np.maximum(X, 0), x=Input(X), nodes=1)
    run_and_compare(name, np.maximum(X + 1, 0), x=Input(X), shift=1.0, nodes=2)


def test_a_branch_on_a_run_time_value():
    @script()
    def first_row_if_negative(x):
        if op.ReduceSum(x, keepdims=0) < 0.0:  # noqa: SIM108
            y = x[:1]
        else:
            y = x * 2.0
        return y

    name = lowered(first_row_if_negative)
    run_and_compare(name, -abs(X[:1]), x=Input(-abs(X)))
    run_and_compare(name, 2 * abs(X), x=Input(abs(X)))


def test_a_loop_whose_variables_grow():
    @script()
    def doubling(x, turns):
        previous = op.Identity(x)
        for _turn in range(turns):
            previous = op.Identity(x)
            x = op.Concat(x, x, axis=0)
        return x, previous, op.Shape(previous)

    expected = np.tile(X, (8, 1)), np.tile(X, (4, 1)), [8, 3]
    run_and_compare(lowered(doubling), expected, x=Input(X), turns=Input(3))


def test_while_and_break():
    @script(default_opset=op)
    def halved_then_counted(x):
        is_large = x > 1.0
        while is_large:
            x = x / 2.0
            is_large = x > 1.0
        for _turn in range(10):
            x = x + 1.0
            is_enough = x > 3.0
            if is_enough:
                break
        return x

    run_and_compare(lowered(halved_then_counted), 3.625, x=Input(5.0))


def test_rules_see_what_is_inlined():
    @script()
    def attend(q, k):
        return op.Softmax(q @ op.Transpose(k, perm=[0, 1, 3, 2]) * 0.5) @ k

    q, k = normal(1, 2, 3, 4), normal(1, 2, 5, 4)
    (y,), converted = run_op(lowered(attend), [q], q=Input(q), k=Input(k), options={"target": "cuda"})
    np.testing.assert_allclose(y, attend(q, k), atol=1e-5)
    assert converted.ops()["MultiHeadAttention"] == 1


def test_other_opsets_serve_where_an_op_is_the_same():
    @script()
    def later(x):
        return opset20.Gelu(opset20.Abs(x) * 0.0 + 10.0)

    @script()
    def earlier(x):
        return opset13.ReduceMean(x, axes=[0])

    run_and_compare(lowered(later), np.full_like(X, 10), x=Input(X))
    with pytest.raises(mil2onnx.Mil2OnnxError, match="ReduceMean of opset 13 differs"):
        run_op(lowered(earlier), [X], x=Input(X))
