import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from mil2onnx.graph import dims

OPERATORS = {"floordiv": operator.floordiv, "max": max, "min": min}


def value_of(dim, values):
    """Raises KeyError for an atom that is only a name for a size."""
    if isinstance(dim, int):
        return dim

    def of_atom(atom):
        if atom.kind == "input":
            return values[atom.name]
        return OPERATORS[atom.kind](*(value_of(operand, values) for operand in atom.operands))

    return sum(factor * math.prod(map(of_atom, monomial)) for monomial, factor in dim.terms)


FORMULAS = st.recursive(
    st.integers(-5, 5) | st.sampled_from("ab"),
    lambda inner: st.tuples(st.sampled_from(["+", "-", "*", "//", "%", "max", "min"]), inner, inner),
    max_leaves=6,
)


def evaluate(formula, variables, maximum, minimum):
    if not isinstance(formula, tuple):
        return variables.get(formula, formula)
    functions = {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "//": operator.floordiv,
        "%": operator.mod,
    }
    operands = (evaluate(part, variables, maximum, minimum) for part in formula[1:])
    return {**functions, "max": maximum, "min": minimum}[formula[0]](*operands)


@settings(max_examples=500)
@given(FORMULAS, st.integers(1, 9), st.integers(0, 50))
def test_formulas_and_their_bounds_agree_with_integers(formula, a, b):
    values = {"a": a, "b": b}
    try:
        expected = evaluate(formula, values, max, min)
    except ZeroDivisionError:
        return
    symbols = {"a": dims.unknown(1, 9, "input", "a"), "b": dims.unknown(0, math.inf, "input", "b")}
    symbolic = evaluate(formula, symbols, dims.maximum, dims.minimum)
    assert value_of(symbolic, values) == expected
    assert dims.low(symbolic) <= expected <= dims.high(symbolic)


@settings(max_examples=200)
@given(st.integers(1, 8), st.integers(-8, 10), st.integers(-10, 10), st.sampled_from([1, 2, 3, -1, -2]))
def test_slice_lengths_are_pythons(size, start, end, step):
    start = max(start, -size)
    length = dims.slice_length(dims.unknown(1, 8, "input", "n"), start, end, step)
    assert (
        value_of(length, {"n": size})
        == dims.slice_length(size, start, end, step)
        == len(range(size)[start:end:step])
    )


def test_a_slice_of_the_last_element_has_at_most_one():
    assert dims.high(dims.slice_length(dims.unknown(0, 512), -1, 2**63 - 1, 1)) == 1


def test_equal_sizes_are_recognised():
    n, m = dims.unknown(1, 512), dims.unknown(1, 512)
    assert (n * 384) // 12 // 32 == n
    assert dims.slice_length(512, 0, n, 1) == n
    assert dims.broadcast(dims.broadcast((n,), (m,)), (n,)) == dims.broadcast((m,), (n,))
    assert dims.broadcast((n, 1), (7, m)) == (7, m)
    with pytest.raises(Mil2OnnxError, match="do not broadcast"):
        dims.broadcast((2,), (3,))
