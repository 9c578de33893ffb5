"""What differs on Windows. Other systems run these too, with a stand-in for the part that they lack."""

import errno
import gc
import json
import mmap
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.cli import main
from mil2onnx.disk import staging
from mil2onnx.output import writer
from mil2onnx.readers import weights
from tests.examples import EXAMPLES, cli, copy_of, example
from tests.programs import program
from tests.readers.test_archives import TEXT, zipped


@pytest.fixture
def on_windows(monkeypatch, tmp_path):
    """Call it with the names of the modules that should take this system for Windows."""

    class Windows:
        platform = "win32"

        def __getattr__(self, name):
            return getattr(sys, name)

    def pretend(*modules):
        for module in modules:
            monkeypatch.setattr(sys.modules[f"mil2onnx.{module}"], "sys", Windows())

    monkeypatch.chdir(tmp_path)
    return pretend


def adding(number, name):
    Path(name).write_text(program("x[1]", "y", f"y[1] = add(x=x, y={number}.0)"))


def test_arguments_arrive_as_they_were_given(on_windows, monkeypatch):
    adding(1, "m[1].mil")
    adding(100, "m1.mil")
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["mil2onnx", "run", "m[1].mil", "-i", "x=2", "-o", "%PATH%.json"])
    main(standalone_mode=False)
    assert json.loads(Path("%PATH%.json").read_text()) == {"y": [3]}


def test_a_pattern_of_sources_is_expanded_but_brackets_are_not(on_windows):
    on_windows("cli.many")
    for name in ("a[1].mil", "b[1].mil", "c1.mil"):
        adding(1, name)
    cli("convert", "*[1].mil", "-o", "out")
    assert sorted(os.listdir("out")) == ["a[1].onnx", "b[1].onnx"]  # noqa: PTH208
    assert "'c[1].mil' does not exist" in cli("convert", "c[1].mil", status=1).stderr
    assert "'d*.mil' does not exist" in cli("inspect", "d*.mil", status=1).stderr


@pytest.mark.skipif(os.name != "nt", reason="it needs cmd.exe")
def test_the_manual_s_quoting_works_in_cmd_exe(tmp_path):
    manual = (EXAMPLES.parent / "docs/reference/commands.md").read_text(encoding="utf-8")
    line = next(line for line in manual.splitlines() if line.startswith("mil2onnx run") and '"' in line)
    copy_of("embedder", tmp_path / "models")
    command = f'"{sys.executable}" -m {line}'
    subprocess.run(command, shell=True, cwd=tmp_path, input=b"", capture_output=True, check=True)
    assert (tmp_path / "out.npz").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["cache", "dir"]])
def test_a_closed_pipe_ends_a_command_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "mil2onnx", *arguments]
    done = subprocess.run(command, input=b"", stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


def test_windows_calls_a_closed_pipe_an_invalid_argument(on_windows, monkeypatch):
    def echo(text, stream, nl):
        if stream is sys.stdout:
            raise OSError(errno.EINVAL, "Invalid argument")
        stream.write(text)

    on_windows("cli.output")
    monkeypatch.setattr(click, "echo", echo)
    assert cli("cache", "dir", status=1).stderr == ""


def test_an_archive_with_names_that_windows_forbids(on_windows):
    on_windows("sources.archive")
    others = dict.fromkeys(["What is this?.txt", "What is this*.txt", "aux/notes.", "a/b:c"], b"")
    Path("a.zip").write_bytes(zipped({"Cat or dog?.mil": TEXT, **others}))
    assert mil2onnx.convert("a.zip").path.name == "Cat or dog%3F.onnx"
    Path("a.zip").write_bytes(zipped({"a/../../m.mil": TEXT}))
    assert "outside" in cli("convert", "a.zip", status=1).stderr


@pytest.fixture
def mappings(monkeypatch):
    """The weight files that are mapped. No collection of cycles runs by itself."""
    live = weakref.WeakSet()

    class Watched(mmap.mmap):
        def __init__(self, *_, **__):
            live.add(self)

    monkeypatch.setattr(weights, "mmap", SimpleNamespace(mmap=Watched, ACCESS_READ=mmap.ACCESS_READ))
    gc.disable()
    yield live
    gc.enable()


@pytest.mark.parametrize("name", ["decoder", "llm"])
@pytest.mark.parametrize(
    "call",
    [
        lambda source: mil2onnx.convert(source, source.with_suffix(".onnx")),
        lambda source: mil2onnx.convert(source, source.with_suffix(".onnx"), target="cpu", quantize="int8"),
        lambda source: mil2onnx.inspect(source, "cpu"),
        lambda source: mil2onnx.verify(source, "cpu", against="lowering"),
        lambda source: mil2onnx.Session(source, "cpu"),
    ],
    ids=["convert", "quantize", "inspect", "verify", "Session"],
)
def test_nothing_holds_the_source_after_a_call(call, name, mappings, tmp_path):
    source = copy_of(name, tmp_path)
    result = call(source)
    assert result and not mappings
    shutil.rmtree(source)


def test_a_session_on_a_gpu_lets_go_after_its_first_run(mappings, fake):
    session = mil2onnx.Session(example("tagger"))
    session.run(session.random_inputs())
    assert session.provider == "cuda" and not mappings


def test_a_model_in_memory_holds_its_source(mappings):
    model = mil2onnx.to_model(example("tagger"))
    assert model and mappings


def test_an_error_does_not_hold_the_source(mappings, tmp_path, monkeypatch):
    def fail(self, tensor):
        view = tensor.load()
        raise OSError(errno.ENOSPC, f"no room for {view.size}")

    monkeypatch.setattr(writer._DataFile, "append", fail)
    with pytest.raises(Mil2OnnxError, match="no room") as caught:
        mil2onnx.convert(example("tagger"), tmp_path, external_data=True)
    assert caught.value and not mappings


def convert(name):
    return mil2onnx.convert(example(name), "m.onnx", external_data=True)


def names():
    return sorted(path.name for path in Path().iterdir())


def test_replaced_files_that_are_in_use_are_deleted_by_a_later_conversion(on_windows, monkeypatch):
    def unlink(path, **keywords):
        if is_mapped and str(path).endswith(".data"):
            raise PermissionError(path)
        real_unlink(path, **keywords)

    convert("embedder")
    real_unlink, is_mapped = os.unlink, True
    monkeypatch.setattr(os, "unlink", unlink)
    with pytest.warns(Mil2OnnxWarning, match=r"still in use, so they stay in \.mil2onnx-"):
        convert("tagger")
    mil2onnx.convert(example("joint"))
    assert len(list(Path().glob(".mil2onnx-*/old/m.onnx.data"))) == 1
    is_mapped = False
    convert("tagger")
    assert names() == ["joint.onnx", "m.onnx", "m.onnx.data"]


def test_old_files_that_could_not_be_put_back_are_never_deleted(on_windows):
    kept = Path(".mil2onnx-0123456789ab/old/m.onnx")
    kept.parent.mkdir(parents=True)
    kept.touch()
    convert("joint")
    assert kept.exists()


@pytest.mark.parametrize(("refusals", "content"), [(2, "new"), (99, "old")])
def test_a_file_that_another_program_holds(refusals, content, on_windows, monkeypatch):
    def replace(source, target):
        if next(tries) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        return real_replace(source, target)

    on_windows("disk.staging")
    tries, real_replace, problem = iter(range(99)), Path.replace, None
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(staging, "_SECONDS_BETWEEN_TRIES", (0, 0, 0))
    Path("out").write_text("old")
    try:
        with staging.replacing(Path("out")) as path:
            path.write_text("new")
    except Mil2OnnxError as error:
        problem = str(error)
    assert (Path("out").read_text(), names()) == (content, ["out"])
    assert content == "new" or problem.endswith("close any program that has it open")


def test_a_staged_file_inherits_its_folder_s_access_list(on_windows, monkeypatch):
    """Python gives a folder of mode 0o700 an access list of its own, and ignores any other mode."""
    modes, mkdir = [], Path.mkdir

    def watched(path, mode=0o777, **keywords):
        modes.append(mode)
        mkdir(path, mode, **keywords)

    on_windows("disk.staging")
    monkeypatch.setattr(Path, "mkdir", watched)
    convert("joint")
    assert set(modes) == {0o777}
