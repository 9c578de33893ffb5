"""`--quantize int8`, and the notices for options that do nothing."""

import re

import numpy as np
import pytest

import mil2onnx
from tests.examples import cli, example
from tests.passes.test_quantized import WIDTH, WORDS, tied_model
from tests.programs import Converted, Input, Weight, normal, program, run_op, snr

INT8 = {"target": "cpu", "quantize": "int8"}


def stored_bytes(converted):
    return sum(len(tensor.raw_data) for tensor in converted.model.graph.initializer)


@pytest.mark.parametrize("form", ["fp16", "palette-6-rows", "sparse", "blockwise-int8-float-offsets"])
def test_a_decoder_takes_about_a_byte_a_weight(form):
    converted, table, bias = tied_model(form, 1, quantize="int8")
    assert snr(converted.run(ids=np.int32([[5]]))[0][0, 0], table @ table[5] + bias) > 35
    assert converted.ops()["MatMulNBits"] == 1
    assert stored_bytes(converted) < 1.25 * WORDS * WIDTH


def test_four_bit_weights_are_not_widened():
    converted = tied_model("blockwise-int4-blocks", 1, quantize="int8")[0]
    (product,) = [node for node in converted.model.graph.node if node.op_type == "MatMulNBits"]
    assert {("bits", 4), ("accuracy_level", 4)} <= {(each.name, each.i) for each in product.attribute}


@pytest.mark.parametrize("op", ["linear", "conv"])
def test_an_encoder_multiplies_in_integers_without_saturating(op):
    """Large activations against large weights of one sign are what saturates on x86."""
    x, weight, bias = 1 - normal(1, 40, 256) ** 2 / 20, 1 - normal(256, 256) ** 2 / 20, normal(256)
    weight[3] = 0
    expected = x @ weight.T + bias
    if op == "conv":
        x, weight, expected = x.mT[:, :, None], weight[..., None, None], expected.mT[:, :, None]
    (got,), converted = run_op(op, [expected], options=INT8, x=Input(x), weight=Weight(weight), bias=bias)
    assert snr(got, expected) > 40
    assert converted.ops()["DynamicQuantizeMatMul"] == 1


@pytest.mark.parametrize(("fill", "is_rounded"), [(0.5, True), (-np.inf, False)])
def test_a_large_table_is_rounded_unless_it_is_a_mask(fill, is_rounded):
    table, ids = normal(4096, 256), np.int32([7, 4095])
    table[7, 9] = fill
    (got,), converted = run_op("gather", [table[ids]], options=INT8, x=Weight(table), indices=Input(ids))
    assert snr(got, table[ids]) > 40
    assert (stored_bytes(converted) < 1.2 * table.size) == is_rounded


def test_without_samples_it_names_what_stayed_in_floats_and_gives_no_error():
    left, error = Converted(example("classifier"), **INT8).report.notices[:2]
    assert re.search(r"left \d convolutions?.* in floats.*`calibrate`", left)
    assert "is not measured" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "needs the cpu"),
        ({"quantize": "int4", "target": "cpu"}, "unknown quantize"),
        ({**INT8, "expand_weights": True}, "exclude each other"),
        ({"keep_compressed": True, "expand_weights": True}, "exclude each other"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(mil2onnx.Mil2OnnxError, match=message):
        Converted(example("joint"), **options)


@pytest.mark.parametrize(
    "option",
    [
        "--quantize int8",
        "--int8-activations",
        "--keep-compressed",
        "--expand-weights",
        "--arch arm",
        "--without winograd",
        "--precision source",
        "--synthetic-weights",
        "--external-data",
        "--shape x=2",
    ],
)
def test_an_option_with_no_effect_says_so(option, tmp_path):
    source = tmp_path / "model.mil"
    source.write_text(program("x[2]", "y", "y[2] = relu(x=x)"))
    said = cli("convert", source, "-o", tmp_path, "--target", "cpu", *option.split()).stderr
    assert re.search(f"{option.split()[0]}.* has no effect on this model", said)


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "int8_activations": True},
        {"int8_activations": True},
        {"expand_weights": True},
        {"without": ["four_bit_matmul"]},
        {"precision": "source"},
        {"external_data": True},
    ],
)
def test_an_option_with_an_effect_is_quiet(options):
    notices = Converted(example("llm"), target="cpu", **options).report.notices
    assert not [notice for notice in notices if "no effect" in notice]
