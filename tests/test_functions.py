import json

import numpy as np
import pytest

import mil2onnx
from mil2onnx.mil.types import DType
from models.printer import WeightWriter
from tests.examples import cli
from tests.programs import normal, write_program

WEIGHT = normal(64, 64)


@pytest.fixture
def source(tmp_path):
    weights = WeightWriter()
    blob = weights.add(WEIGHT, DType.fp32)
    stored = f'tensor<fp32, [64, 64]>(BLOBFILE(path = string("{blob.path}"), offset = uint64({blob.offset})))'
    functions = "".join(
        f"func {name}<ios18>(fp32 x) {{ tensor<fp32, [64, 64]> y = {op}(x = x, y = {stored}); }} -> (y);"
        for name, op in (("prefill", "add"), ("infer", "mul"))
    )
    return write_program(tmp_path, f"program(1.3) {{ {functions} }}", weights)


def result(model, **options):
    return mil2onnx.Session(model, "cpu", **options).run({"x": 2})["y"]


def test_the_named_function_or_else_the_default(source):
    with pytest.raises(mil2onnx.Mil2OnnxError, match="prefill, infer and no default"):
        result(source)
    with pytest.raises(mil2onnx.Mil2OnnxError, match="no function 'main'"):
        result(source, function="main")
    (source / "metadata.json").write_text(json.dumps([{"defaultFunctionName": "infer"}]))
    np.testing.assert_array_equal(result(source), 2 * WEIGHT)
    np.testing.assert_array_equal(result(source, function="prefill"), 2 + WEIGHT)


def test_all_functions_share_one_copy_of_the_weights(source, tmp_path):
    cli("convert", source, "--all-functions", "-o", tmp_path / "out/m.onnx")
    (data,) = (tmp_path / "out").glob("*.data")
    assert data.stat().st_size == 4096 + WEIGHT.nbytes  # The first page holds the seal.
    np.testing.assert_array_equal(result(tmp_path / "out/m.prefill.onnx"), 2 + WEIGHT)
    np.testing.assert_array_equal(result(tmp_path / "out/m.infer.onnx"), 2 * WEIGHT)


def test_a_function_that_is_left_out_is_named(source, tmp_path):
    (source / "metadata.json").write_text(json.dumps([{"defaultFunctionName": "infer"}]))
    assert "also has prefill" in cli("convert", source, "-o", tmp_path).stderr
    assert not mil2onnx.convert(source, tmp_path / "m.onnx", function="infer").notices
    with pytest.raises(mil2onnx.Mil2OnnxError, match="no file of the function 'prefill'"):
        result(tmp_path / "m.onnx", all_functions=True)


def test_converted_functions_share_their_state(tmp_path):
    functions = "".join(
        f"""func {name}<ios18>(fp32 x, state<tensor<fp32, [1]>> s) {{
            tensor<fp32, [1]> r = read_state(input = s); tensor<fp32, [1]> y = {op}(x = r, y = x);
            write_state(input = s, data = y); }} -> (y);"""
        for name, op in (("prefill", "add"), ("main", "mul"))
    )
    mil2onnx.convert(
        write_program(tmp_path, f"program(1.3) {{ {functions} }}"), tmp_path / "m.onnx", all_functions=True
    )
    session = mil2onnx.Session(tmp_path / "m.main.onnx", "cpu", all_functions=True)
    assert [session.run({"x": 3}, "prefill")["y"], session.run({"x": 5})["y"]] == [3, 15]
