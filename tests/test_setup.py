"""An install requires the build of ONNX Runtime that is there already."""

import runpy
import subprocess
import sys
import venv
from pathlib import Path

import pytest

requirements = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["requirements"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package in an empty environment, which is the one that is being installed into."""
    builder = venv.EnvBuilder(symlinks=sys.platform != "win32")
    builder.create(tmp_path)
    python = builder.ensure_directories(tmp_path).env_exe
    where = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site = subprocess.run([python, "-c", where], input="", capture_output=True, text=True).stdout.strip()
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.delenv("MIL2ONNX_ONNXRUNTIME", raising=False)

    def add(name, version="1.32.0", folder="onnxruntime"):
        record = Path(site, f"{name.replace('-', '_')}-{version}.dist-info")
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (record / "top_level.txt").write_text(folder)

    return add


def required_builds():
    found = requirements()
    lines = [*found["install_requires"], *found["extras_require"]["webgpu"]]
    return {line.partition(">")[0] for line in lines if "onnxruntime" in line} - {"onnxruntime-ep-webgpu"}


@pytest.mark.parametrize(
    ("installed", "required"),
    [
        ([], "onnxruntime"),
        (["onnxruntime-directml"], "onnxruntime-directml"),
        (["onnxruntime", "onnxruntime-gpu"], "onnxruntime-gpu"),
    ],
)
def test_the_installed_build_is_required(installed, required, install):
    install("onnxruntime-genai", "0.18.0", folder="onnxruntime_genai")
    for name in installed:
        install(name)
    assert required_builds() == {required}


def test_a_build_can_be_named(monkeypatch):
    monkeypatch.setenv("MIL2ONNX_ONNXRUNTIME", "onnxruntime-gpu")
    assert required_builds() == {"onnxruntime-gpu"}


def test_a_gpu_build_that_is_too_old_is_not_upgraded_unasked(install):
    install("onnxruntime-gpu", "1.9.0")
    with pytest.raises(SystemExit, match=r"needs onnxruntime-gpu 1\.24\.1 or later.*has 1\.9\.0"):
        requirements()
