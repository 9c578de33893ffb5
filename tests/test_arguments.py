"""An argument of the wrong kind gets a clear error from every public function."""

import inspect
from collections.abc import Iterator

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.keywords import ConvertKeywords
from tests.examples import example

FUNCTIONS = [mil2onnx.convert, mil2onnx.to_model, mil2onnx.inspect, mil2onnx.verify, mil2onnx.bench, Session]
METHODS = [name for name, _ in inspect.getmembers(Session, inspect.isfunction) if not name.startswith("_")]
WRONG = [object(), 1j, [object()], b"bytes"]


def names_of(function):
    names = list(inspect.signature(function).parameters)
    return [*names[:-1], *ConvertKeywords.__annotations__] if names[-1:] == ["options"] else names


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_argument_of_a_function(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_of(function)
    for name in names:
        for wrong in WRONG:
            with pytest.raises(Mil2OnnxError):
                function(**{names[0]: example("joint"), name: wrong})
    with pytest.raises(Mil2OnnxError, match="NoneType"):
        function(None)


def test_each_argument_of_a_session_s_methods(tmp_path):
    session = Session(example("classifier"), "cpu")
    inputs = session.random_inputs()
    good = {"inputs": inputs, "outputs": session.run(inputs), "path": tmp_path / "out.npz", "state": {}}
    for method in (getattr(session, name) for name in METHODS):
        names = names_of(method)
        for name in names:
            for wrong in WRONG:
                with pytest.raises(Mil2OnnxError):
                    found = method(**{key: good[key] for key in names if key in good} | {name: wrong})
                    if isinstance(found, Iterator):  # It runs as it is read.
                        next(found)


def test_the_message_names_the_argument_and_both_kinds():
    with pytest.raises(TypeError, match=r"threads must be an integer, not '4' \(str\)"):
        Session(example("joint"), threads="4")
    with pytest.raises(Mil2OnnxError, match="expand_weights must be True or False, not 'false'"):
        mil2onnx.inspect(example("joint"), expand_weights="false")
    with pytest.raises(Mil2OnnxError, match=r"ep must be a string, not \['CPUExecutionProvider'\]"):
        Session(example("joint"), ["CPUExecutionProvider"])


def test_lowers_needs_a_name_and_then_a_function(own_registry):
    for call in (
        lambda: mil2onnx.lowers(lambda b, x: x),
        mil2onnx.lowers,
        lambda: mil2onnx.lowers("mine", since=["ios17"]),
        lambda: mil2onnx.lowers("mine")("a function"),
    ):
        with pytest.raises(Mil2OnnxError, match="must be"):
            call()


def test_near_kinds_and_none_pass():
    session = Session(example("joint"), None, threads=np.int64(1), no_check=1, target=None, without=set())
    assert session.run(session.random_inputs(np.int32(3)))
