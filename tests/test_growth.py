"""Work grows no faster than the input. It is counted in calls, and never timed."""

import sys

import numpy as np
import pytest

from mil2onnx.graph import dims
from mil2onnx.lowering.pipeline import lower_model
from mil2onnx.mil.model import Description, Model, NoWeights, ProgramStage
from mil2onnx.options import Options
from mil2onnx.readers import pasted
from mil2onnx.readers.text import parse_program
from tests.programs import Converted, program


def calls_to_lower(text):
    model = Model([ProgramStage(parse_program(text, "m.mil"), NoWeights(), Description())], Description())
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        lower_model(model, "main", Options(), "fp32")
    finally:
        sys.setprofile(None)
    return count


def padded_and_flattened(rank):
    shape = f"[{', '.join('?' * rank)}]"
    padded = f"p{shape} = pad(x=x, pad={[1, 0] * rank})"
    return program(f"x{shape}", "y", padded, "y[?, 1] = reshape(x=p, shape=[-1, 1])")


def squared(times):
    steps = [
        step
        for i in range(times)
        for step in (
            f"column{i}[?, 1] = expand_dims(x=v{i}, axes=[1])",
            f"table{i}[?, ?] = mul(x=column{i}, y=v{i})",
            f"v{i + 1}[?] = reshape(x=table{i}, shape=[-1])",
        )
    ]
    return program("v0[?]", f"v{times}", *steps)


def joined(count):
    names = [f"x{i}" for i in range(count)]
    concat = f"c[?] = concat(values=({', '.join(names)}), axis=0, interleave=false)"
    return program(
        ", ".join(f"{name}[?]" for name in names), "y", concat, "y[2, ?] = reshape(x=c, shape=[2, -1])"
    )


def integer_inputs(count):
    inputs, outputs = (", ".join(form.format(i) for i in range(count)) for form in ("x{}[?]", "y{}"))
    return program(inputs, outputs, *(f"y{i}[?] = abs(x=x{i})" for i in range(count)), dtype="int32")


def test_each_further_integer_input_takes_the_same_work():
    _, small, large = (calls_to_lower(integer_inputs(count)) for count in (2, 50, 200))
    assert large < 4.2 * small


@pytest.mark.parametrize(("make", "size"), [(padded_and_flattened, 8), (squared, 14), (joined, 80)])
def test_twice_the_program_takes_less_than_four_times_the_work(make, size):
    calls_to_lower(make(2))  # The first lowering fills caches.
    assert calls_to_lower(make(2 * size)) < 3.5 * calls_to_lower(make(size))


def test_sizes_too_long_to_write_out_are_still_right():
    x = np.arange(6, dtype=np.float32).reshape(1, 2, 1, 1, 3, 1, 1, 1, 1)
    (flat,) = Converted(padded_and_flattened(9)).run(x=x)
    np.testing.assert_array_equal(flat, np.pad(x, (1, 0)).reshape(-1, 1))
    parts = {f"x{i}": np.full(i % 4, i, np.float32) for i in range(72)}
    (rows,) = Converted(joined(72)).run(**parts)
    np.testing.assert_array_equal(rows, np.concatenate(list(parts.values())).reshape(2, -1))
    (power,) = Converted(squared(6)).run(v0=np.float32([2]))
    assert power.tolist() == [2.0**64]


def test_a_long_formula_keeps_its_bounds_and_what_it_is_made_of():
    sizes = [dims.unknown(1, 2) + 1 for _ in range(10)]
    total = dims.product(sizes)
    assert (dims.low(total), dims.high(total), total) == (2**10, 3**10, dims.product(sizes))
    assert dims.has_items(dims.product([dims.unknown(0, 1, "item") + 1, *sizes]))


@pytest.mark.parametrize("pattern", [pasted._QUOTED, pasted._INVISIBLE])
def test_an_unclosed_string_is_searched_once(pattern):
    """A search that failed would start again at each escaped quote."""
    text = '"' + '\\"' * 100
    assert pattern.match(text).end() == len(text)
