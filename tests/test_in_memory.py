"""`to_model`, and running an ONNX model that is in memory."""

import gc
import shutil
import tempfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.output import in_memory
from tests.examples import ALL, case, example
from tests.programs import Converted, program, write_program


def assert_gives_its_case(model, name):
    inputs, expected = case(name)
    outputs = Session(model, "cpu").run(inputs)
    for key in expected.keys() & outputs.keys():
        np.testing.assert_allclose(outputs[key], expected[key], atol=0.05)
    assert expected.keys() & outputs.keys()


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


@pytest.mark.parametrize("name", ALL)
def test_it_is_the_model_that_convert_writes(name):
    written = Converted(example(name), target="cpu").model
    held = ir.to_proto(mil2onnx.to_model(example(name), target="cpu"))
    onnx.checker.check_model(held, full_check=True)
    assert [(n.op_type, n.input) for n in held.graph.node] == [
        (n.op_type, n.input) for n in written.graph.node
    ]
    assert held.graph.initializer == written.graph.initializer
    assert sorted(map(str, held.metadata_props)) == sorted(map(str, written.metadata_props))


def test_weights_are_lazy_and_outlive_the_zip_that_they_came_from(tmp_path, temporary, monkeypatch):
    reads, real = [], in_memory._read
    monkeypatch.setattr(in_memory, "_read", lambda *arguments: reads.append(1) or real(*arguments))
    archive = shutil.make_archive(tmp_path / "tagger", "zip", example("tagger"))
    model = mil2onnx.to_model(archive)
    (tmp_path / "tagger.zip").unlink()
    gc.collect()
    assert not reads
    assert_gives_its_case(model, "tagger")
    assert reads
    del model
    gc.collect()
    assert list(temporary.iterdir()) == []


def test_a_session_takes_a_proto_and_keeps_its_state():
    assert_gives_its_case(Converted(example("llm")).model, "llm")


def test_a_proto_too_large_for_one_file(monkeypatch):
    proto = Converted(example("tagger")).model
    before = proto.SerializeToString()
    monkeypatch.setattr("mil2onnx.limits.ONNX_FILE_WEIGHTS", 10)
    assert_gives_its_case(proto, "tagger")
    assert proto.SerializeToString() == before


def test_edits_count_and_nothing_is_cached(fake, tmp_path):
    model = mil2onnx.to_model(
        write_program(tmp_path, program("x[1]", "y", "a[1] = sin(x=x)", "y[1] = exp(x=a)"))
    )
    model.graph[0].op_type, model.graph.outputs[0].name = "Cos", "renamed"
    assert Session(model, "cuda").run({"x": [0]})["renamed"] == pytest.approx(np.e)
    assert list(mil2onnx.cache_dir().iterdir()) == []


def test_the_other_functions_take_it_too(temporary):
    model = mil2onnx.to_model(example("joint"))
    assert mil2onnx.inspect(model).format == "onnx"
    assert mil2onnx.verify(model, "cpu", against=example("joint")).passed
    assert list(temporary.iterdir()) == []


def test_notices_are_warnings():
    with pytest.warns(mil2onnx.Mil2OnnxWarning, match="synthetic"):
        mil2onnx.to_model(example("tagger"), synthetic_weights=True)


def test_what_is_refused(tmp_path, temporary):
    path = mil2onnx.convert(example("tagger"), tmp_path, external_data=True).path
    for call, message in [
        (lambda: Session(onnx.load(path, load_external_data=False)), "lacks its external weights"),
        (lambda: Session(onnx.ModelProto()), "no graph"),
        (lambda: Session(onnx.load(path), target="cpu"), "in memory is converted already"),
        (lambda: mil2onnx.convert(onnx.load(path)), "ModelProto"),
        (lambda: mil2onnx.to_model(path), "an ONNX model already"),
        (lambda: mil2onnx.to_model(example("llm"), target="genai"), "another engine"),
        (lambda: mil2onnx.to_model(example("tagger"), external_data=True), "onnx_ir.save"),
    ]:
        with pytest.raises(Mil2OnnxError, match=message):
            call()
    assert list(temporary.iterdir()) == []
