import errno
import os
from pathlib import Path

import onnx
import pytest

from mil2onnx.output import writer
from tests.examples import cli, copy_of, example, needs_links


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def convert(name, folder, status=0):
    return cli("convert", example(name), "--external-data", "-o", folder / "m.onnx", status=status)


@pytest.mark.parametrize(
    ("owner", "step", "error", "message"),
    [
        (writer._DataFile, "append", OSError(errno.ENOSPC, "No space left on device"), "No space left"),
        (writer._DataFile, "append", KeyboardInterrupt(), "interrupted"),
        (onnx.checker, "check_model", onnx.checker.ValidationError("no"), "fails onnx.checker"),
    ],
)
def test_a_failure_leaves_the_earlier_output(owner, step, error, message, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    convert("embedder", tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(owner, step, fail)
    assert message in convert("tagger", tmp_path, status=1).stderr
    assert contents(tmp_path) == before
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("interrupted_at", [0, 1, 2, 3, None])
def test_no_moment_has_a_model_beside_the_wrong_data(interrupted_at, tmp_path, monkeypatch):
    """A kill leaves the folder as one of the renames did."""
    convert("tagger", tmp_path)
    new = contents(tmp_path)
    convert("embedder", tmp_path)
    old, moments, rename = contents(tmp_path), [], Path.replace

    def watched(source, target):
        rename(source, target)
        moments.append(contents(tmp_path))
        if len(moments) - 1 == interrupted_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", watched)
    convert("tagger", tmp_path, status=0 if interrupted_at is None else 1)
    assert all(moment in (old, new) or "m.onnx" not in moment for moment in moments)
    assert contents(tmp_path) == (new if interrupted_at is None else old)


@pytest.mark.parametrize("output", ["model.mil", "weights/weight.bin", "new.onnx", "."])
def test_the_source_is_never_written_to(output, tmp_path):
    model = copy_of("joint", tmp_path)
    before = contents(model), contents(model / "weights")
    assert "into the source" in cli("convert", model, "-o", model / output, status=1).stderr
    cli("run", model, "--random-inputs", "-o", model / "out.npz", status=1)
    assert (contents(model), contents(model / "weights")) == before


@needs_links
def test_nor_through_a_link(tmp_path):
    model = copy_of("joint", tmp_path)
    (tmp_path / "soft.onnx").symlink_to(model / "model.mil")
    os.link(model / "model.mil", tmp_path / "hard.onnx")
    cli("convert", model, "-o", tmp_path / "soft.onnx", status=1)
    cli("convert", model, "-o", tmp_path / "hard.onnx")
    assert contents(model) == contents(example("joint"))
