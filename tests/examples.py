"""The example models, their cases, and the command line."""

import shutil
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from mil2onnx.cli import main

EXAMPLES = Path(__file__).parents[1] / "models"
COMPILED = ("embedder", "tagger", "prologue", "joint", "decoder")
ALL = (*COMPILED, "classifier", "detector", "llm")


def example(name):
    return EXAMPLES / f"{name}.{'mlmodelc' if name in COMPILED else 'mlpackage'}"


def copy_of(name, folder):
    return Path(shutil.copytree(example(name), folder / example(name).name))


def case(name):
    """Inputs, and the outputs that PyTorch gives for them."""
    return tuple(dict(np.load(EXAMPLES / "cases" / f"{name}.{part}.npz")) for part in ("inputs", "expected"))


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "a bug in mil2onnx" not in result.stderr
    return result
