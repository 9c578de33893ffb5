import json
import shutil

import pytest

import mil2onnx
from tests.examples import ALL, cli, copy_of, example
from tests.programs import main_function, write_program


@pytest.mark.parametrize("name", ALL)
def test_a_model_and_its_conversion_have_one_interface(name, tmp_path):
    converted = mil2onnx.convert(example(name), tmp_path).path
    (source,), (result,) = (
        json.loads(cli("inspect", p, "--json").stdout)["functions"] for p in (example(name), converted)
    )
    assert source["converts"]
    assert all(source[key] == result[key] for key in ("inputs", "outputs", "states", "labels"))


def test_state_ranges_ops_and_storage():
    text = " ".join(cli("inspect", example("llm")).stdout.split())
    for part in ("state keys float32 [2, 1, 2, 16, 8]", "range [1, 1..16]", "write_state 4", "will convert"):
        assert part in text
    linear_weights = 2 * (2 * 32 * 32 + 2 * 16 * 32) + 100 * 32
    assert mil2onnx.inspect(example("llm")).weights["int4"] == linear_weights // 2


def test_no_weights_are_needed(tmp_path):
    model = copy_of("tagger", tmp_path)
    shutil.rmtree(model / "weights")
    assert "will convert, given its weights" in cli("inspect", model).stdout
    assert mil2onnx.inspect(model).weights == mil2onnx.inspect(example("tagger")).weights


def test_a_model_that_will_not_convert_is_still_described(tmp_path):
    source = write_program(
        tmp_path, main_function("tensor<fp32, [2]> x", "tensor<fp16, [?]> y = warp(x = x);", "y")
    )
    text = " ".join(cli("inspect", source).stdout.split())
    assert "input x float32 [2] output y float16 [?]" in text
    assert "will not convert: cannot convert 1 op: warp" in text
