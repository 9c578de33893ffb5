"""`convert` and `inspect` with several models."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import mil2onnx
from mil2onnx.evaluation import verification
from mil2onnx.sources import archive
from mil2onnx.sources.collection import Member, output_names
from tests.examples import cli
from tests.programs import program


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_model(path, added=1.0, op="add"):
    """It adds a number, by which its file can be told from the others."""
    file = Path(path, "model.mil") if path.endswith(".mlmodelc") else Path(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(program("x[1]", "y", f"y[1] = {op}(x=x, y={added})"))


def added_by_file(folder):
    return {
        file.name: mil2onnx.Session(file, "cpu").run({"x": [0]})["y"].item()
        for file in Path(folder).iterdir()
    }


def table(result):
    return [line.split() for line in result.stdout.splitlines()]


def test_a_failure_does_not_stop_the_rest():
    write_model("in/a.mil", op="warp"), write_model("in/b.mlmodelc", 2.0), write_model("c.mil", 3.0)
    Path("in/empty.mlpackage").mkdir()
    Path("in/cut.zip").write_bytes(b"PK\x03\x04")
    result = cli("convert", "in", "absent", "c.mil", "./in/b.mlmodelc", "-o", "out", status=1)
    assert added_by_file("out") == {"b.onnx": 2, "c.onnx": 3}
    assert [row[:2] for row in table(result)[1:]] == [
        ["in/a.mil", "failed"],
        ["in/b.mlmodelc", "converted"],
        ["in/cut.zip", "failed"],
        ["in/empty.mlpackage", "failed"],
        ["absent", "failed"],
        ["c.mil", "converted"],
    ]
    assert "error: in/a.mil: cannot convert 1 op" in result.stderr
    assert result.stderr.endswith("error: 4 of 6 models failed\n")


@pytest.mark.parametrize("form", ["folder", "zip", "gztar", "hub"])
def test_one_source_that_holds_several(form, monkeypatch):
    write_model("in/tiny/net.mlmodelc", 1.0), write_model("in/base/net.mlmodelc", 2.0)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda **_: "in")
    source = {"folder": "in", "hub": "hf://a/b"}.get(form) or shutil.make_archive("all", form, "in")
    printed = json.loads(cli("convert", source, "-o", "out", "--json").stdout)
    assert added_by_file("out") == {"base-net.onnx": 2, "tiny-net.onnx": 1}
    assert list(printed) == ["results"]
    assert [(each["source"], Path(each["models"][0]["path"])) for each in printed["results"]] == [
        (f"{source}/{size}/net.mlmodelc", Path(f"out/{size}-net.onnx")) for size in ("base", "tiny")
    ]


def test_an_archive_is_unpacked_once_and_errors_name_it(monkeypatch):
    write_model("in/a.mil"), write_model("in/b.mil"), write_model("c.mil")
    Path("in/b.mil").write_text("not a program")
    shutil.make_archive("all", "zip", "in")
    copies, copy = [], shutil.copyfileobj
    monkeypatch.setattr(archive.shutil, "copyfileobj", lambda *given: copies.append(copy(*given)))
    printed = json.loads(cli("inspect", "all.zip", "c.mil", "--json", status=1).stdout)
    assert len(copies) == 2
    assert printed["error"] == "1 of 3 models failed"
    assert printed["results"][0]["functions"][0]["ops"] == {"add": 1}
    assert printed["results"][1]["error"].startswith("all.zip/b.mil is not a Core ML model")


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("x.mlpackage x.mlmodelc y.mil", "x-mlpackage x-mlmodelc y"),
        ("a/coreml/x.mil b/coreml/x.mil x/model.mil", "a-coreml-x b-coreml-x x-x"),
        ("Net.mil net.mil", "Net-mil net-mil-2"),
        ("\u00e9.mil e\u0301.mil", "\u00e9-mil e\u0301-mil-2"),
        ("a/x.mil b/x.mil a-x.mlpackage", "a-x-mil b-x a-x-mlpackage"),
    ],
)
def test_names_that_would_collide(paths, names):
    assert output_names([Member(path, Path(path)) for path in paths.split()]) == names.split()


def test_inspect_sums_up_and_fails_only_on_what_it_cannot_read():
    write_model("a.mil"), write_model("b.mil", op="warp")
    cli("convert", "a.mil")
    result = cli("inspect", "a.mil", "b.mil", "a.onnx")
    assert "== b.mil" in result.stdout
    assert [" ".join(row[:-3]) for row in table(result)[-3:]] == [
        "a.mil will convert",
        "b.mil will not convert",
        "a.onnx is ONNX",
    ]


def test_a_failed_verification_is_one_failure(monkeypatch):
    write_model("a.mil"), write_model("b.mil")
    real = verification.convert_verified

    def failing_for_a(source, *arguments, **options):
        if source.name == "a.mil":
            raise verification.VerificationError([])
        return real(source, *arguments, **options)

    monkeypatch.setattr(verification, "convert_verified", failing_for_a)
    result = cli("convert", "a.mil", "b.mil", "--verify", "-o", "out", status=1)
    assert [row[1] for row in table(result)[1:]] == ["failed", "verified"]
    assert added_by_file("out") == {"b.onnx": 1}


def test_what_cannot_serve_several_models():
    write_model("a.mlmodelc"), write_model("b.mil")
    both = ("convert", "a.mlmodelc", "b.mil")
    assert "must name a folder" in cli(*both, "-o", "out.onnx", status=2).stderr
    assert "belongs to one model" in cli(*both, "--weights", "b.mil", status=2).stderr
    assert "into the source" in cli(*both, "-o", "a.mlmodelc", status=1).stderr
    assert not list(Path().rglob("*.onnx"))
