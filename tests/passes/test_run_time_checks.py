"""An index or a size that the model does not take fails the run, on each provider and with no session."""

import json

import numpy as np
import onnxruntime as ort
import pytest

from mil2onnx import Session, convert
from mil2onnx.errors import RunError
from mil2onnx.options import PROVIDERS, TARGETS
from tests.examples import example, working_provider
from tests.programs import Converted, assert_close, main_function, normal, program, with_ranges, write_program

X = normal(3, 2)
SCATTER = "(data=x, indices=i, updates=u, mode='update')"
# Each op's indices, with an I for the one that is tried, what it gives for -1, and the rest of its line.
INDEXING = {
    "gather": ("[0, I]", X[[0, 2]], "y[2, 2] = gather(x=x, indices=i)"),
    "gather_along_axis": ("[[I, 0]]", [[X[2, 0], X[0, 1]]], "y[1, 2] = gather_along_axis(x=x, indices=i)"),
    "gather_nd": ("[[I, 1]]", X[2, 1:], "y[1] = gather_nd(x=x, indices=i)"),
    "scatter": ("[I]", [X[0], X[1], [7, 7]], f"y[3, 2] = scatter{SCATTER}"),
    "scatter_along_axis": ("[[I, 2]]", [X[0], X[1], [7, 7]], f"y[3, 2] = scatter_along_axis{SCATTER}"),
    "scatter_nd": ("[[I]]", [X[0], X[1], [7, 7]], f"y[3, 2] = scatter_nd{SCATTER}"),
}


@pytest.mark.parametrize("ep", [pytest.param(ep, marks=getattr(pytest.mark, ep)) for ep in PROVIDERS])
@pytest.mark.parametrize("op", INDEXING)
def test_an_index_out_of_range(op, ep, tmp_path):
    pattern, expected, line = INDEXING[op]

    def feeds(index):
        return {"x": X, "u": [[7, 7]], "i": np.int32(json.loads(pattern.replace("I", str(index))))}

    source = program(f"x[3, 2], u[1, 2], i:int32{list(feeds(0)['i'].shape)}", "y", line)
    session = Session(write_program(tmp_path, source), working_provider(ep))
    assert_close(session.run(feeds(-1))["y"], np.float32(expected))
    for index in (3, -4, 2**31 - 1):
        with pytest.raises(RunError, match="an index of 'y' is out of range for 3"):
            session.run(feeds(index))
    assert_close(session.run(feeds(2))["y"], np.float32(expected))


def test_indices_that_are_sure_to_fit_are_not_checked():
    lines = "i:int32[2] = reduce_argmax(x=x, axis=0)", "a[2, 2] = gather(x=x, indices=i)"
    source = program("x[3, 2]", "y", *lines, "y[2, 2] = gather(x=a, indices=[1, -2])")
    assert set(Converted(source).ops()) <= {"ArgMax", "Cast", "Gather"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_size_out_of_range(target):
    lines = "h[1, ?] = slice_by_index(x=x, begin=[0, 0], end=[1, 8])", "y[?, ?] = add(x=h, y=z)"
    source = with_ranges(program("x[1, ?], z[?, 1]", "y", *lines), x=[[1, 1], [2, 8]], z=[[1, 3], [1, 1]])
    converted = Converted(source, target=target)
    for columns, rows in [(2, 1), (8, 3)]:
        x, z = normal(1, columns), normal(rows, 1)
        assert_close(converted.run(x=x, z=z)[0], x + z)
    for columns, rows in [(12, 1), (1, 1), (4, 4), (4, 0)]:
        with pytest.raises(Exception, match=r"only x \[1, 2\.\.8\], z \[1\.\.3, 1\]"):
            converted.run(x=normal(1, columns), z=normal(rows, 1))


@pytest.mark.parametrize(
    "lines",
    [
        ["y[?] = slice_by_index(x=x, begin=[0], end=[8])"],
        ["n:int32[1] = shape(x=x)", "y:bool[1] = less(x=n, y=9)"],
    ],
)
def test_a_size_is_checked_though_no_node_is_left_to_read_the_input(lines):
    converted = Converted(with_ranges(program("x[?]", "y", *lines), x=[[1, 8]]))
    assert converted.run(x=normal(8))[0].all()
    with pytest.raises(Exception, match="does not take these sizes"):
        converted.run(x=normal(12))


def test_sizes_that_go_together_must_be_equal():
    shapes = ", ".join(f'{{"s{n}", {{{{"a", [{n}]}}, {{"b", [{n}]}}}}}}' for n in (1, 4))
    information = (
        "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, "
        "tuple<string, dict<string, dict<string, tensor<int32, [?]>>>>>"
        f'((("DefaultShapes", {{{{"a", [4]}}, {{"b", [4]}}}}), ("EnumeratedShapes", {{{shapes}}})))]'
    )
    inputs, body = "tensor<fp32, [?]> a, tensor<fp32, [?]> b", "tensor<fp32, [?]> y = add(x = a, y = b);"
    converted = Converted(main_function(inputs, body, "y", attributes=information))
    assert_close(converted.run(a=normal(4), b=normal(4))[0], 2 * normal(4))
    with pytest.raises(Exception, match="does not take these sizes"):
        converted.run(a=normal(4), b=normal(1))


def test_ids_may_be_shorter_than_their_enumerated_lengths(tmp_path):
    file = ort.InferenceSession(convert(example("embedder"), tmp_path).path)
    short, padded = (file.run(None, {"input_ids": np.int32([ids])})[0] for ids in ([9, 3], [9, 3, *[0] * 6]))
    assert_close(short, padded)
    with pytest.raises(Exception, match="does not take these sizes"):
        file.run(None, {"input_ids": np.ones((1, 33), np.int32)})
