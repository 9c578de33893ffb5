"""Names that ONNX, its runtime or a file system would trip over."""

import sys

import pytest

import mil2onnx
from mil2onnx.disk.staging import file_names
from tests.examples import cli
from tests.programs import program, write_program

LATIN_1 = "caf\udce9"


@pytest.fixture
def source(tmp_path):
    return write_program(
        tmp_path, program("first[?]", "last", "inner[?] = sin(x=first)", "last[?] = exp(x=inner)")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_path_that_is_not_utf8(source, tmp_path):
    for output in (f"{LATIN_1}/m.onnx", f"{LATIN_1}.onnx"):
        assert "UTF-8" in cli("convert", source, "-o", tmp_path / output, status=1).stderr
    assert list(tmp_path.iterdir()) == [source]
    path = mil2onnx.convert(source, tmp_path).path.rename(tmp_path / f"{LATIN_1}.onnx")
    with pytest.raises(mil2onnx.Mil2OnnxError, match="UTF-8"):
        mil2onnx.Session(path, "cpu")


@pytest.mark.parametrize("text", [b"first", b"inner", b"Sin", b"sin", b"_dim0", b"portable"])
def test_text_in_a_file_that_is_not_utf8(text, source, tmp_path):
    path = mil2onnx.convert(source, tmp_path).path
    path.write_bytes(path.read_bytes().replace(text, text[:-1] + b"\xc1"))
    assert "damaged" in cli("run", path, "--random-inputs", status=1).stderr


def test_the_suffix_of_the_runtime_s_own_format(source, tmp_path):
    path = mil2onnx.convert(source, tmp_path / "model.ort").path
    assert mil2onnx.Session(path, "cpu").run({"first": [0]})["last"] == 1


def test_many_names_that_start_alike():
    names = [f"{'a' * 48}{index}" for index in range(600)] + ["b", "B", "b_", "b_3", "b/", "b?"]
    files = file_names("m", names, ".onnx")
    assert list(files.values()) == names
    assert len(set(map(str.casefold, files))) == len(names)
    assert max(map(len, files)) < 64
