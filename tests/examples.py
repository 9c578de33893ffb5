"""The example models, their cases, and the command line."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from mil2onnx import Session
from mil2onnx.cli import main
from mil2onnx.runtime import providers
from mil2onnx.runtime.providers import ProviderError

EXAMPLES = Path(__file__).parents[1] / "models"
COMPILED = ("embedder", "tagger", "prologue", "joint", "decoder")
ALL = (*COMPILED, "classifier", "detector", "llm")
needs_native_coremltools = pytest.mark.skipif(
    os.name == "nt", reason="coremltools has no native modules on Windows, and cannot convert without them"
)
needs_links = pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege on Windows")


def example(name):
    return EXAMPLES / f"{name}.{'mlmodelc' if name in COMPILED else 'mlpackage'}"


def copy_of(name, folder):
    return Path(shutil.copytree(example(name), folder / example(name).name))


def case(name):
    """Inputs, and the outputs that PyTorch gives for them."""
    return tuple(dict(np.load(EXAMPLES / "cases" / f"{name}.{part}.npz")) for part in ("inputs", "expected"))


@functools.cache
def _obstacle(ep):
    """A provider can be listed and still lack its driver."""
    try:
        Session(example("joint"), ep, no_check=True)
    except ProviderError as error:
        if providers.find(ep).cure() not in str(error):
            raise
        return str(error)
    return None


def working_provider(ep):
    """Skips the test unless this machine can run the provider."""
    if reason := _obstacle(ep):
        pytest.skip(reason)
    return ep


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "a bug in mil2onnx" not in result.stderr
    return result


def edited(name, folder, change):
    """A copy of an example package, after `change` has had its way with the specification."""
    from coremltools.proto import Model_pb2

    package = copy_of(name, folder)
    path = package / "Data/com.apple.CoreML/model.mlmodel"
    specification = Model_pb2.Model.FromString(path.read_bytes())
    change(specification)
    path.write_bytes(specification.SerializeToString())
    return package


def coremldata(kind, message):
    """The bytes of a coremldata.bin for a `ModelDescription`, or for a whole `Model`."""
    data, is_whole = message.SerializeToString(), hasattr(message, "specificationVersion")
    tag, body = (b"spec", data) if is_whole else (b"generic", len(data).to_bytes(8, "little") + data)
    return kind.to_bytes(28, "little") + len(tag).to_bytes(8, "little") + tag + bytes(32) + body
