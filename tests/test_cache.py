import subprocess
import sys

import pytest

import mil2onnx
from mil2onnx.conversion import source as conversion
from mil2onnx.runtime import cache
from tests.examples import cli, example
from tests.programs import program, write_program


def adding(folder, amount):
    return write_program(folder, program("x[1]", "y", f"y[1] = add(x=x, y={amount})"))


def result(source, **options):
    return mil2onnx.Session(source, "cpu", **options).run({"x": [1]})["y"].item()


@pytest.fixture
def conversions(monkeypatch):
    calls, real = [], conversion.publish
    monkeypatch.setattr(conversion, "publish", lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_converted_once_and_again_for_any_change(conversions, tmp_path, monkeypatch):
    source = adding(tmp_path, 1.0)
    assert [result(source), result(source), len(conversions)] == [2, 2, 1]
    assert [result(adding(tmp_path, 2.0)), len(conversions)] == [3, 2]
    assert [result(source, precision="source"), len(conversions)] == [3, 3]
    monkeypatch.setattr(cache, "__version__", "99")
    assert [result(source), len(conversions)] == [3, 4]


def test_a_damaged_entry_is_replaced(tmp_path):
    source = adding(tmp_path, 1.0)
    result(source)
    (file,) = mil2onnx.cache_dir().rglob("*.onnx")
    file.write_bytes(file.read_bytes()[:20])
    assert result(source) == 2


def test_runs_at_the_same_time():
    command = [sys.executable, "-m", "mil2onnx", "run", example("tagger"), "--random-inputs", "--ep", "cpu"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0] * 4
    assert len(list((mil2onnx.cache_dir() / "models").iterdir())) == 1


def test_clearing_removes_only_what_is_ours(tmp_path):
    result(adding(tmp_path, 1.0))
    (mil2onnx.cache_dir() / "notes.txt").write_text("mine")
    assert cli("cache", "dir").stdout.strip() == str(mil2onnx.cache_dir())
    cli("cache", "clear")
    assert [path.name for path in mil2onnx.cache_dir().iterdir()] == ["notes.txt"]
