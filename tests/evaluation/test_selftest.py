"""`selftest` passes on a good machine, and tells each way in which a provider can go wrong."""

import json
import os
import zipfile

import numpy as np
import onnxruntime as ort
import pytest

import mil2onnx
from mil2onnx import selftesting
from mil2onnx.selftesting import examples, trials
from scripts.bundle_examples import example_files
from tests.examples import EXAMPLES, cli
from tests.stand_in import CPU, CUDA

TENSORRT = "TensorrtExecutionProvider"


@pytest.fixture
def one_example(monkeypatch):
    monkeypatch.setattr(examples, "NAMES", ["joint"])


@pytest.fixture
def machine(fake, one_example, monkeypatch):
    """The stand-in's providers, which another process would not see."""

    def in_this_process(provider, folder, planned):
        return [trials.run_trial(provider.name, *each, folder) for each in planned], "it ended"

    monkeypatch.setattr(selftesting, "_in_a_process", in_this_process)
    fake.providers = [CUDA, CPU]
    return fake


def test_the_archive_holds_the_example_models():
    with zipfile.ZipFile(examples.ARCHIVE) as archive:
        bundled = {name: archive.read(name) for name in archive.namelist()}
    assert bundled == example_files(), "run: python -m scripts.bundle_examples"
    assert {model.stem for model in EXAMPLES.glob("*.ml*")} <= set(examples.NAMES)


def test_every_example_is_right_on_the_cpu():
    result = json.loads(cli("selftest", "--ep", "cpu", "--json").stdout)
    (cpu,) = result["providers"]
    assert result["passed"]
    assert [trial["passed"] for trial in cpu["trials"]] == [True] * 2 * len(examples.NAMES)
    assert result["machine"]["versions"]["numpy"] == np.__version__
    assert not any(mil2onnx.cache_dir().iterdir())


def test_a_provider_that_disagrees_with_the_cpu(machine):
    machine.distort = lambda _, value: value * 1.1
    printed = cli("selftest", status=1).stdout
    assert "joint at fp32 precision: the cuda provider disagrees with the CPU: 'scores' differs" in printed
    assert "FAILED: 2 of 4 runs were right" in printed


def test_a_wrong_result_that_the_cpu_shares(machine, monkeypatch):
    run = mil2onnx.Session.run
    monkeypatch.setattr(mil2onnx.Session, "run", lambda *call: {"scores": run(*call)["scores"] * 1.01})
    result = mil2onnx.selftest("cpu")
    exact, half = result.providers[0].trials
    assert (result.passed, exact.passed, half.passed) == (False, False, True)
    assert exact.problem == "'scores' is wrong (40.0 dB, under 60)"


def test_state_that_is_lost_between_calls(machine, monkeypatch):
    run = mil2onnx.Session.run
    monkeypatch.setattr(mil2onnx.Session, "run", lambda self, inputs: self.reset_state() or run(self, inputs))
    monkeypatch.setattr(examples, "NAMES", ["llm", "llm, token by token"])
    (cpu,) = mil2onnx.selftest("cpu").providers
    assert [trial.passed for trial in cpu.trials] == [True, True, False, False]


@pytest.mark.parametrize(
    ("listed", "options", "status", "word"),
    [(TENSORRT, [], 0, "skipped"), (TENSORRT, ["--ep", "tensorrt"], 1, "failed"), (CUDA, [], 1, "failed")],
)
def test_a_provider_without_its_libraries_fails_if_it_is_wanted(machine, listed, options, status, word):
    machine.providers, machine.fault = [listed, CPU], "libraries"
    printed = cli("selftest", *options, status=status).stdout
    assert printed.count("provider failed to start") == 1
    assert f"{word}: the " in printed


def test_tensorrt_as_the_gpu_build_lists_it_is_skipped(machine, monkeypatch):
    def load(path, options, providers, **others):
        if providers[0][0] == TENSORRT:
            raise RuntimeError("Please install TensorRT libraries ; hostname=mine ; as mentioned")
        return real_load(path, options, providers, **others)

    machine.providers, real_load = [TENSORRT, CPU], ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", load)
    result = mil2onnx.selftest()
    assert [(each.provider, each.passed) for each in result.providers] == [("cpu", True), ("tensorrt", None)]
    assert "install TensorRT libraries ; as mentioned" in result.providers[1].problem


def test_a_provider_that_is_absent_is_an_error(machine):
    assert "is not available" in cli("selftest", "--ep", "coreml", status=1).stderr


@pytest.mark.usefixtures("one_example")
def test_a_crash_fails_one_run_and_the_rest_go_on(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, mil2onnx\n"
        "run = mil2onnx.Session.run\n"
        "def crash(self, inputs):\n"
        "    return os._exit(70) if self.interface.precision == 'fp32' else run(self, inputs)\n"
        "mil2onnx.Session.run = crash\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    crashed, following = mil2onnx.selftest("cpu").providers[0].trials
    assert crashed.problem.startswith("the process ended with status 70")
    assert (crashed.passed, following.passed) == (False, True)


@pytest.mark.usefixtures("one_example")
def test_a_provider_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(selftesting, "_MOST_SECONDS", 0)
    result = mil2onnx.selftest("cpu")
    assert not result.passed
    assert [trial.problem for trial in result.providers[0].trials] == ["no result in 0 seconds"]
