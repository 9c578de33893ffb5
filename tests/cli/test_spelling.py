"""Option values as people type them."""

import pytest

import mil2onnx
from mil2onnx.options import Options, ProviderOptions
from mil2onnx.runtime import providers
from tests.examples import cli, example
from tests.programs import program, write_program


def test_words_in_any_case_and_by_other_names():
    typed = {"target": "CPUExecutionProvider", "precision": "Float32", "arch": "x86_64", "quantize": "INT8"}
    plain = {"target": "cpu", "precision": "fp32", "arch": "x86", "quantize": "int8"}
    assert Options.from_keywords(typed) == Options(**plain)
    assert (
        ProviderOptions.from_keywords({"compute_units": "cpu_and_ne"}).compute_units == "CPUAndNeuralEngine"
    )
    assert providers.candidates("Core-ML")[0].name == "coreml"
    cli("run", example("joint"), "--random-inputs", "--ep", "AUTO", "--target", "CPU", "--arch", "aarch64")


def test_a_word_that_means_something_else_is_refused():
    assert "fp32, source" in cli("convert", example("joint"), "--precision", "fp16", status=2).stderr
    with pytest.raises(mil2onnx.Mil2OnnxError, match="unknown precision 'half'"):
        mil2onnx.inspect(example("joint"), precision="half")


@pytest.mark.parametrize("shape", ["2x4", "2X4", "(2, 4)", "[2,4,]", "2 4", "2 * 4", "2 \u00d7 4"])
def test_shapes(shape, tmp_path):
    source = write_program(tmp_path, program("x[?, ?]", "y", "y[?, ?] = relu(x=x)"))
    assert "[2, 4]" in cli("inspect", source, "--shape", f"x={shape}").stdout
