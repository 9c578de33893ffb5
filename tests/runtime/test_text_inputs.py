"""Numbers as people type, print and export them."""

import json
import os
import re
import threading
import tracemalloc

import hypothesis
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.cli import main
from mil2onnx.media import literals
from tests.examples import cli
from tests.media import echo, echo_session

MATRIX = [[0.5, -1], [1200, 3]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """What a model that takes any matrix gets for a file with this text."""
    folder = tmp_path_factory.mktemp("m")
    session = echo_session(folder, "?, ?")

    def read(text, name="a.csv", encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return session.run({"x": folder / name})["y"].tolist()

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1\n1200,3",
        "0.5, -1,\r\n\r\n1.2e3, +3,\r\n,,\r\n",
        "a\tb\r.5\t\u22121\r1200.\t3\r",
        "# made by savetxt\n  5.000e-01   -1.000e+00\n  1.200e+03    3.000e+00\n",
        "Results 2024\n\nLänge;Höhe\n0,5;-1\n1.200,0;3\n",
        "0,5 -1,0\n1200,0 3,0",
        'sep=,\n"0,5","-1"\n"1\xa0200","3"',
        '"x","y"\n0.5,-1\n"1,200.0",3',
        ",0,1\n0,0.5,-1\n1,1200,3",
        ",a,b\n57,0.5,-1\n12,1200,3",
        "0.5|-1\n1200|3",
        "[[.5, -1.], [1_200, 3,],]  # from Python",
        "[[ 5.0e-01 -1.0e+00]\n [ 1.2e+03  3.0e+00]]",
        "array([[0.5, -1.], [1200., 3.]], shape=(2, 2), dtype=float32)",
        "tensor([[0.5, -1.], [1200., 3.]], device='cuda:0', grad_fn=<AddBackward0>)",
        "{'x': ((np.float32(0.5), -1), (1200, np.int64(3)))}",
    ],
)
def test_every_usual_spelling_of_a_matrix(text, read):
    assert read(text) == read(text, encoding="utf-16") == MATRIX


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4\n5", "line 3: it has 1 column, and those above 2"),
        ("1,x\n3,4", "line 1: in column 2, 'x' is not a number"),
        ("a,b\n1,2\n,4", "line 3: in column 1, a number is missing"),
        (",2\n3,4", "line 1: in column 1, a number is missing"),
        ("1;1,234\n2;3", "line 1: '1,234' could mean 1.234 or 1234"),
        ("0,5;1,5\n2.5;3", "line 2: in column 1, '2.5' is not a number with a decimal comma"),
        ("1,2\n#DIV/0!,4", "line 2: in column 1, '#DIV/0!' is not a number"),
        ("n/a\n2\n3", "line 1: in column 1, 'n/a' is not a number"),
        ("0,1\n0.5,1.5", "line 1: it may be pandas' header"),
        ("0\n0.5\n1.5", "line 1: it may be pandas' header"),
        ("a,b\n1,2\n,\n3,4", "line 3: in column 1, a number is missing"),
        ("a,b\nx,y\n3,4", "line 2: in column 1, 'x' is not a number"),
        ("1,2\n####,4", "line 2: in column 1, '####' is not a number"),
        ("a,b\n", "has no row of numbers"),
        ("\n", "is empty"),
        ("[[1, 2],\n [3 4, 5]]", "line 2, column 6: expected ',' or ']', not ', 5]]'"),
        ("[[1, 2], [3, 4]", "line 1, column 16: expected ',' or ']', not the end"),
        ("[[1,5, 2,05]]", "line 1, column 10: expected a value, not '05]]'"),
        ("[[1 2 ... 9]]", "column 7: expected every value"),
        ('{"x": [[1]],\n"x": [[2]]}', "line 2, column 1: expected a name that is not given twice"),
        ('{"x" [[1]]}', "column 6: expected ':'"),
        ("[[1, null]]", "not null at [0, 1]"),
        ('[[1], ["2"]]', "not '2' at [1, 0]"),
        ("[" * 5000, "nested too deeply"),
        ("\x01\0\0\0\x02\0\0\0", "no array, JSON, table, image or recording"),
    ],
    ids=lambda value: value[:12],
)
def test_errors_say_where_and_what(text, message, read):
    with pytest.raises(Mil2OnnxError, match=re.escape(message)):
        read(text)


@hypothesis.given(arrays(st.sampled_from([np.float64, np.int64, bool]), array_shapes(max_side=4)))
def test_what_numpy_and_python_print_is_read_back(array):
    with np.printoptions(floatmode="unique"):
        for text in (str(array), repr(array), str(array.tolist()), json.dumps(array.tolist())):
            np.testing.assert_array_equal(literals.parse(text), array)


def test_a_table_takes_the_input_s_shape(tmp_path):
    def result(shape, text):
        (tmp_path / "a.txt").write_text(text)
        return echo_session(tmp_path, shape).run({"x": tmp_path / "a.txt"})["y"].tolist()

    assert result("1, ?", "1\n2\n3") == [[1, 2, 3]]
    assert result("?", "1,2,3") == [1, 2, 3]
    assert result("1, 2, 2, 1", "1 2\n3 4") == [[[[1], [2]], [[3], [4]]]]
    assert result("2, 1, 2", "1 2 3 4") == [[[1, 2]], [[3, 4]]]
    with pytest.warns(Mil2OnnxWarning, match="one column, with decimal commas"):
        assert result("3", "Wert\n0,5\n1\n2,25\n") == [0.5, 1, 2.25]
    with pytest.raises(Mil2OnnxError, match=r"has the shape \[2, 3\]"):
        result("3, 2", "1 2 3\n4 5 6")


@pytest.mark.parametrize(("flags", "text"), [(["-i", "x=-"], "1 2\n"), (["--inputs", "-"], '{"x": [1, 2]}')])
def test_standard_input(flags, text, tmp_path):
    result = CliRunner().invoke(main, ["run", str(echo(tmp_path, "2")), *flags], input=text)
    assert "first values: 1, 2" in result.stdout


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes in its file system")
def test_a_pipe_is_read_once(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    os.mkfifo(tmp_path / "pipe")
    data = (tmp_path / "a.npy").read_bytes()
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
    run = "run", echo(tmp_path, "?"), "-i", f"x={tmp_path / 'pipe'}", "--random-inputs"
    assert "first values: 1, 2" in cli(*run).stdout


def test_values_on_the_command_line(tmp_path):
    model = echo(tmp_path, "3")
    assert "first values: 0.5, 1, -inf" in cli("run", model, "-i", "x=.5 1. -inf").stdout
    assert "column 7: expected a value, not 'o]'" in cli("run", model, "-i", "x=[1,2, o]", status=1).stderr


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.bin"])
def test_a_large_file_is_refused_by_its_start(name, tmp_path):
    large, session = np.zeros((5000, 1000), np.int8), echo_session(tmp_path, "?, 999")
    with (tmp_path / name).open("wb") as file:
        {"a.npy": np.save, "a.npz": np.savez_compressed}.get(name, lambda f, x: f.write(x))(file, large)
    tracemalloc.start()
    with pytest.raises(Mil2OnnxError, match=r"has the shape \[5000, 1000\]|it is no array"):
        session.run({"x": tmp_path / name})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes


def test_a_large_array_that_fits_is_read(tmp_path):
    large = np.arange(5_000_000, dtype=np.float32)
    np.savez(tmp_path / "a.npz", x=large)
    assert np.array_equal(echo_session(tmp_path, "?").run(tmp_path / "a.npz")["y"], large)
