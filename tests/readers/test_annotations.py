"""MIL from Apple's compiler dumps and from Neural Engine projects."""

import re

import numpy as np
import pytest

import mil2onnx
from tests.examples import copy_of, edited, example
from tests.programs import Converted, main_function

NOTES = (
    'BackendSupport = list<string, 2>(["ane", "bnns (fp32)];"]), milId = uint64(7), op_id = int32(1), '
    'EstimatedRuntime = dict<string, fp64>({{"ane", 1.5e-3}}), SelectedBackend = string("ane"), '
    "tiles = list<tensor<int32, [2]>, ?>([tensor<int32, [2]>([1, 2])]), origin = tuple<int32, bf16>((1, 2))"
)
ROWS = "tensor<fp32, [2, 2]>"
X = np.array([[0, 1], [2, 4]], np.float32)


def test_notes_are_passed_over_and_operands_are_not():
    body = f"""
        fp32 k = const()[{NOTES}, val = fp32(2)];
        {ROWS} z = mul(x = x, y = k)[{NOTES}, name = string("z")];
        {ROWS} y = softmax(x = z)[axis = int32(0), {NOTES}];
    """
    (y,) = Converted(main_function(f"{ROWS} x", body, "y", attributes=f"[{NOTES}]")).run(x=X)
    np.testing.assert_allclose(y, np.exp(2 * X) / np.exp(2 * X).sum(0), rtol=1e-5)


def test_notes_in_text_that_lost_its_types(tmp_path):
    file = copy_of("joint", tmp_path) / "model.mil"
    noted = file.read_text(encoding="utf-8").replace("[name =", f"[{NOTES}, name =")
    assert "milId" in noted
    file.write_text(re.sub("<[^>]*>", "", noted), encoding="utf-8")
    assert Converted(file).ops() == Converted(example("joint")).ops()


def test_an_unknown_number_may_matter_so_it_is_refused():
    with pytest.raises(mil2onnx.Mil2OnnxError, match="unknown argument slope"):
        Converted(main_function(f"{ROWS} x", f"{ROWS} y = relu(x = x)[slope = fp32(0.5)];", "y"))


def test_an_attribute_that_the_lowering_takes_is_no_note(own_registry):
    @mil2onnx.lowers("times")
    def times(b, x, group_id: float = 1.0):
        return b.Mul(x, group_id)

    text = main_function(f"{ROWS} x", f"{ROWS} y = times(x = x)[group_id = fp32(3)];", "y")
    np.testing.assert_array_equal(Converted(text).run(x=X)[0], 3 * X)


def test_notes_in_a_package(tmp_path):
    def annotate(specification):
        for block in specification.mlProgram.functions["main"].block_specializations.values():
            for operation in block.operations:
                operation.attributes["milId"].CopyFrom(operation.attributes["name"])
                operation.attributes["costs"].type.dictionaryType.SetInParent()

    assert Converted(edited("classifier", tmp_path, annotate)).model == Converted(example("classifier")).model


def test_tensor_buffers_hold_the_same_values_whatever_their_layout():
    buffer = "tensor_buffer<fp32, shape=[2, 2], strides=[16, 1], interleave_factors=[2, 1]>"
    layout = "interleave_factors = tensor<uint8, [2]>([2, 1]), strides = tensor<int64, [2]>([16, 1])"
    body = f"""
        {ROWS} t = tensor_buffer_to_tensor<ios17>(input = x)[milId = uint64(0)];
        {ROWS} s = square(x = t);
        {buffer} y = tensor_to_tensor_buffer<ios17>(input = s, {layout});
    """
    np.testing.assert_array_equal(Converted(main_function(f"{buffer} x", body, "y")).run(x=X)[0], X * X)
