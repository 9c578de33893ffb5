import json
import subprocess
import sys

import numpy as np
import pytest

import mil2onnx
from tests.examples import cli, example
from tests.programs import main_function, write_program


def test_convert_then_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "decoder.onnx" in cli("convert", example("decoder")).stdout
    result = cli("run", "decoder.onnx", "--random-inputs", "--ep", "cpu")
    assert "audio: float32 [1, 16, 40]  min " in result.stdout
    assert "ran on cpu at fp32 precision" in result.stderr
    assert "[1, 16, 6]" in cli("run", "decoder.onnx", "--random-inputs", "--shape", "features=1x18x3").stdout


def test_json_is_strict_and_alone_on_stdout(tmp_path):
    report = json.loads(cli("convert", example("prologue"), "-o", tmp_path / "m.onnx", "--json").stdout)
    assert report["models"][0]["path"] == str(tmp_path / "m.onnx")
    output = cli("run", tmp_path / "m.onnx", "--random-inputs", "-i", "length=4", "--json").stdout
    assert json.loads(output, parse_constant=pytest.fail)["outputs"]["mask"]["inf_count"] == 64 - 10
    assert (
        "does not exist" in json.loads(cli("run", tmp_path / "none.onnx", "--json", status=1).stdout)["error"]
    )


@pytest.mark.parametrize("suffix", ["npz", "npy", "json"])
def test_saved_outputs(suffix, tmp_path):
    source = write_program(
        tmp_path, main_function("tensor<fp32, [2]> x", "tensor<fp32, [2]> file = relu(x = x);", "file")
    )
    path = tmp_path / f"out.{suffix}"
    cli("run", source, "-i", "x=-1,2.5", "-o", path)
    saved = json.loads(path.read_text()) if suffix == "json" else np.load(path)
    assert list(saved if suffix == "npy" else saved["file"]) == [0, 2.5]


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert"],
        ["convert", "m", "--target", "tpu"],
        ["convert", "m", "--shape", "x=1xa"],
        ["convert", "m", "--function", "f", "--all-functions"],
        ["run", "m", "-i", "x"],
        ["run", "m", "--threads", "-1"],
    ],
)
def test_usage_errors_exit_with_2(arguments):
    assert "Usage:" in cli(*arguments, status=2).stderr


def test_failures_exit_with_1(tmp_path):
    (tmp_path / "m.onnx").write_text("not a model")
    assert "not an ONNX model" in cli("run", tmp_path / "m.onnx", status=1).stderr
    assert "ONNX model already" in cli("convert", tmp_path / "m.onnx", status=1).stderr
    assert "neither a file" in cli("run", example("joint"), "-i", "frames=none.npy", status=1).stderr
    assert "converted already" in cli("run", tmp_path / "m.onnx", "--precision", "fp32", status=1).stderr


def test_help_loads_nothing_heavy():
    code = (
        "import sys, mil2onnx.cli; print(sorted({'numpy', 'onnx', 'onnxruntime', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_module_and_version():
    output = subprocess.check_output([sys.executable, "-m", "mil2onnx", "--version"], text=True)
    assert output.split() == ["mil2onnx,", "version", mil2onnx.__version__]
