"""A target or a provider takes one new file and one line."""

import shutil
import subprocess
import sys
from pathlib import Path

import mil2onnx
from tests.examples import example

TARGET = """
from mil2onnx.targets.target import Target

TARGET = Target(precision="source")
"""
PROVIDER = """
from mil2onnx.runtime.providers.provider import Provider


class Toy(Provider):
    name, ort_name, target = "toy", "ToyExecutionProvider", "toy"

    def cure(self):
        return "wind it up"


PROVIDER = Toy()
"""


def test_a_new_target_and_a_new_provider(tmp_path):
    package = Path(shutil.copytree(Path(mil2onnx.__file__).parent, tmp_path / "mil2onnx"))
    (package / "targets/toy.py").write_text(TARGET)
    (package / "runtime/providers/toy.py").write_text(PROVIDER)
    options = (package / "options.py").read_text(encoding="utf-8")
    options = options.replace('TARGETS = ("portable",', 'TARGETS = ("portable", "toy",')
    (package / "options.py").write_text(options.replace("PROVIDERS = (", 'PROVIDERS = ("toy", '), "utf-8")

    def run(*arguments):
        command = [sys.executable, "-m", "mil2onnx", *arguments, example("joint")]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    assert "target toy, precision source" in run("convert", "--target", "toy")
    assert "wind it up" in run("run", "--ep", "toy")
