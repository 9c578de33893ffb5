import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

INT32_MAX = 2**31 - 1
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5, 6, 0]), min_size=1, max_size=3)
BOUNDS = st.integers(-8, 8) | st.sampled_from([INT32_MAX, -INT32_MAX, -INT32_MAX - 1, 0, -1])
STRIDES = st.sampled_from([1, -1, 2, -2, 3, -3, INT32_MAX])


def sometimes_at_run_time(draw, values):
    return Input(values, flexible=False) if draw(st.booleans()) else values


@st.composite
def slices(draw):
    """A tensor, a NumPy index into it, and the same as MIL's arguments."""
    shape, index, rows = draw(SHAPES), [], []
    for size in shape:
        begin, end, stride = draw(BOUNDS), draw(BOUNDS), draw(STRIDES)
        from_edge, to_edge = draw(st.booleans()), draw(st.booleans())
        if is_index := size > 0 and draw(st.integers(0, 3)) == 3:
            begin = draw(st.integers(-size, size - 1))
            index.append(0 if from_edge else begin)
        else:
            index.append(slice(None if from_edge else begin, None if to_edge else end, stride))
        rows.append((begin, end, stride, from_edge, to_edge, is_index))
    names = ("begin", "end", "stride", "begin_mask", "end_mask", "squeeze_mask")
    arguments = dict(zip(names, map(list, zip(*rows))))
    for name in ("begin", "end"):
        arguments[name] = sometimes_at_run_time(draw, arguments[name])
    return normal(*shape), tuple(index), arguments


@given(slices(), st.booleans())
def test_slice_by_index(case, is_constant):
    x, index, arguments = case
    run_and_compare("slice_by_index", x[index], x=x if is_constant else Input(x), **arguments)


@given(slices())
def test_slice_update(case):
    x, index, arguments = case
    update, expected = normal(*x[index].shape, seed=1), x.copy()
    expected[index] = update
    run_and_compare("slice_update", expected, x=Input(x), update=Input(update), **arguments)


@given(SHAPES, st.data())
def test_slice_by_size(shape, data):
    x, begin, size, index = normal(*shape), [], [], []
    for whole in shape:
        begin.append(data.draw(st.integers(-whole, whole)))
        start = begin[-1] + whole * (begin[-1] < 0)
        size.append(data.draw(st.integers(-1, whole - start)))
        index.append(slice(start, None if size[-1] == -1 else start + size[-1]))
    begin, size = (sometimes_at_run_time(data.draw, values) for values in (begin, size))
    run_and_compare("slice_by_size", x[tuple(index)], x=Input(x), begin=begin, size=size)


@pytest.mark.parametrize(("begin", "end"), [(-9, -10), (3, INT32_MAX), (-1, INT32_MAX), (9, -9), (-5, -6)])
def test_backward_slices_at_the_edges(begin, end):
    x = normal(5)
    for bounds in ({"begin": [begin], "end": [end]}, {"begin": Input([begin]), "end": Input([end])}):
        run_and_compare("slice_by_index", x[begin:end:-1], x=Input(x), stride=[-1], **bounds)


@pytest.mark.parametrize("size", [1, 3])
def test_a_backward_update_from_before_the_first_element_writes_nothing(size):
    x, bounds = normal(size), {"begin": Input([-9]), "end": [0], "end_mask": [True], "stride": [-1]}
    run_and_compare("slice_update", x, x=Input(x), update=Input(normal(0)), **bounds)


@pytest.mark.parametrize(
    ("dtype", "index_type"),
    [
        ("float16", "int32"),
        ("int8", "int8"),
        ("uint8", "int16"),
        ("int16", "int8"),
        ("uint16", "int16"),
        ("bool", "int8"),
    ],
)
def test_narrow_types(dtype, index_type):
    x = (np.arange(200) % 7).astype(dtype)
    begin, end, size = (Input(np.array([value], index_type)) for value in (100, -90, 90))
    common = {"x": Input(x), "begin": begin, "flexible": False, "options": {"precision": "source"}}
    run_and_compare("slice_by_index", x[100:110], end=end, **common)
    run_and_compare("slice_by_size", x[100:190], size=size, **common)
    expected = np.concatenate([x[:100], x[:10], x[110:]])
    run_and_compare("slice_update", expected, update=Input(x[:10]), end=end, **common)


def test_a_plain_slice_is_one_node():
    x = normal(4, 5)
    run_and_compare(
        "slice_by_index", x[1:3, ::-1], x=Input(x), begin=[1, -1], end=[3, -6], stride=[1, -1], nodes=1
    )
    run_and_compare("slice_by_size", x[1:3, -2:], x=Input(x), begin=[1, -2], size=[2, -1], nodes=1)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("slice_by_index", {"begin": [0, 0], "end": [1]}, "1 entries"),
        ("slice_by_index", {"begin": [0], "end": [4], "stride": [0]}, "stride is 0"),
        ("slice_by_index", {"begin": [4], "end": [5], "squeeze_mask": [True]}, "out of range"),
        ("slice_by_size", {"begin": [0], "size": [-2]}, "cannot be -2"),
        ("slice_update", {"begin": [0], "end": [2], "update": normal(3)}, "slice and the update"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, normal(4), x=Input(normal(4)), **arguments)
