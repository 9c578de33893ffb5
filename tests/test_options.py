"""Each row of the table of options is a keyword and a flag, and messages name it in the caller's terms."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import mil2onnx
from mil2onnx.cli import main
from mil2onnx.options import InputOptions, Options, ProviderOptions
from scripts import option_keywords
from tests.examples import EXAMPLES, cli, example

ROOT = Path(__file__).parents[1]


def test_the_stub_for_editors_is_current():
    assert option_keywords.STUB.read_text(encoding="utf-8") == option_keywords.stub()


@pytest.mark.parametrize("command", ["run", "verify", "bench"])
def test_every_command_that_takes_inputs_takes_every_option(command):
    names = {name for group in (Options, InputOptions, ProviderOptions) for name, *_ in group.rows()}
    assert names <= {parameter.name for parameter in main.commands[command].params}


def test_verify_and_bench_take_the_first_frame_of_a_recording():
    audio, *states = mil2onnx.Session(EXAMPLES / "vad.mlpackage", "cpu").interface.inputs
    inputs = {audio.name: EXAMPLES / "samples/hum.flac"} | {
        port.name: np.zeros(port.shape) for port in states
    }
    how = {"inputs": inputs, "sample_rate": 16000, "frames": True}
    result = mil2onnx.verify(EXAMPLES / "vad.mlpackage", "cpu", **how)
    assert result.passed
    assert "only the first frame was run" in result.notes
    assert (
        mil2onnx.bench(EXAMPLES / "vad.mlpackage", "cpu", runs=1, **how)[0].shapes[audio.name] == audio.shape
    )


def test_verify_quantizes_for_its_provider():
    assert mil2onnx.verify(example("embedder"), "cpu", quantize="int8").min_snr == 15


def test_no_message_of_the_library_names_a_flag():
    flags = {flag for command in main.commands.values() for each in command.params for flag in each.opts}
    for path in [*ROOT.glob("mil2onnx/**/*.py"), *ROOT.glob("opsets/**/*.py")]:
        if path.name != "options.py":
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            texts = [x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)]
            assert not flags & set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*+(?!=)", " ".join(texts))), path


def test_a_command_shows_an_option_as_its_flag():
    with pytest.raises(mil2onnx.Mil2OnnxError, match="`shapes` names nothing"):
        mil2onnx.to_model(example("embedder"), shapes={"nothing": [1]})
    result = cli("run", example("embedder"), "--shape", "nothing=1", "--json", status=1)
    assert "--shape names nothing" in result.stderr
    assert "--shape names nothing" in json.loads(result.stdout)["error"]
    assert "give it in -i" in cli("run", example("embedder"), status=1).stderr
