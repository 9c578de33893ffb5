"""The enumerated shapes of several inputs are chosen together."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.mil.program import OPSETS, Block, Function, Operation, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, TensorType
from tests.programs import write_program

PAIRS = [(2, 7), (4, 9), (4, 11), (6, 5)]


@pytest.fixture(params=["source", "onnx"])
def model(request, tmp_path):
    vector = TensorType(DType.fp32, (None,))
    operations = [Operation("relu", {"x": (name,)}, [Variable(f"{name}_out", vector)]) for name in "ab"]
    body = Block([Variable(name, vector) for name in "ab"], operations, ["a_out", "b_out"])
    shapes = {
        name: FlexibleShape((sizes[2],), enumerated=tuple((size,) for size in sizes))
        for name, sizes in zip("ab", zip(*PAIRS))
    }
    source = write_program(tmp_path, [Function("main", OPSETS["ios18"], body, shapes)])
    return source if request.param == "source" else mil2onnx.convert(source, tmp_path / "m.onnx").path


def sizes_made_up(session, **given):
    inputs = session.random_inputs(given={name: np.ones(size) for name, size in given.items()})
    outputs = session.run(inputs)
    return len(outputs["a_out"]), len(outputs["b_out"])


def test_made_up_inputs_complete_the_pair(model):
    session = mil2onnx.Session(model, "cpu")
    assert sizes_made_up(session) == sizes_made_up(session, a=4) == (4, 11)
    assert sizes_made_up(session, a=6) == (6, 5)
    assert sizes_made_up(session, b=9) == (4, 9)


def test_made_up_inputs_follow_a_pinned_shape(model):
    assert sizes_made_up(mil2onnx.Session(model, "cpu", shapes={"a": [2]})) == (2, 7)
    assert sizes_made_up(mil2onnx.Session(model, "cpu", shapes={"a": [4]})) == (4, 11)


def test_shapes_from_different_pairs_are_refused(model):
    inputs = {"a": np.ones(4), "b": np.ones(7)}
    with pytest.raises(
        Mil2OnnxError, match=r"shapes \[4\] and \[7\], but the model takes only \[2\] with \[7\]"
    ):
        mil2onnx.Session(model, "cpu").run(inputs)
    with pytest.raises(Mil2OnnxError, match="the model takes only"):
        mil2onnx.Session(model, "cpu", shapes={"a": [4]}).run(inputs)
