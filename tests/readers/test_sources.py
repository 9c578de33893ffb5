import os
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.readers.schema import message_class
from mil2onnx.sources.finding import local_path
from tests.examples import cli, copy_of, coremldata, example, needs_links
from tests.programs import program

INNER = {"embedder": "model.mil", "classifier": "Data/com.apple.CoreML/model.mlmodel"}
Model = message_class("Model")
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


def converted(source, folder):
    return mil2onnx.convert(source, folder / "out.onnx").path.read_bytes()


def as_snapshot(model, repository, wanted=lambda name: True):
    """Hugging Face's cache layout."""
    (repository / "blobs").mkdir(parents=True)
    for index, file in enumerate(path for path in model.rglob("*") if path.is_file()):
        link = repository / "snapshots/0123" / file.relative_to(model.parent)
        if wanted(file.relative_to(model.parent).as_posix()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(shutil.copy(file, repository / f"blobs/{index}"), link.parent))
    return repository / "snapshots/0123"


FORMS = {
    "trailing slash": lambda model, _: f"{model}/",
    "renamed": lambda model, _: model.rename(model.with_name("mod\u00e8le (1)")),
    "folder around it": lambda model, _: model.parent,
    "file inside": lambda model, inner: model / inner,
    "zip": lambda model, _: shutil.make_archive(model.parents[1] / "m", "zip", model.parent),
    "zip of its contents": lambda model, _: shutil.make_archive(model.parents[1] / "m", "zip", model),
    "tar.gz": lambda model, _: shutil.make_archive(model.parents[1] / "m", "gztar", model.parent),
    "tar.xz of its contents": lambda model, _: shutil.make_archive(model.parents[1] / "m", "xztar", model),
    "snapshot": lambda model, _: as_snapshot(model, model.parents[1] / "models--a--b") / model.name,
    "file in a snapshot": lambda model, inner: (
        as_snapshot(model, model.parents[1] / "b") / model.name / inner
    ),
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.parametrize("form", [pytest.param(f, marks=[needs_links] * ("snapshot" in f)) for f in FORMS])
def test_every_form_gives_the_same_file(form, name, tmp_path):
    source = FORMS[form](copy_of(name, tmp_path / "download"), INNER[name])
    assert converted(source, tmp_path) == converted(example(name), tmp_path)


def test_a_folder_must_hold_exactly_one_model(tmp_path):
    assert "holds no Core ML model" in cli("convert", tmp_path, status=1).stderr
    copy_of("joint", tmp_path), copy_of("llm", tmp_path)
    assert "name one of them: joint.mlmodelc, llm.mlpackage" in cli("run", tmp_path, status=1).stderr


def test_extensions_in_upper_case(tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "NET.MIL").write_text(program("x[2]", "y", "y[2] = relu(x=x)"))
    assert mil2onnx.convert(folder, tmp_path).path.name == "NET.onnx"
    (folder / "NET.MIL").unlink()
    shutil.copy(example("classifier") / INNER["classifier"], folder / "NET.MLMODEL")
    assert mil2onnx.inspect(folder).format == "specification"


@needs_links
@pytest.mark.parametrize("inner", ["", "model.mil"])
def test_a_link_to_a_model_in_a_folder(inner, tmp_path):
    (folder := tmp_path / "links").mkdir()
    (folder / f"current{'.mil' if inner else ''}").symlink_to(example("embedder") / inner)
    assert converted(folder, tmp_path) == converted(example("embedder"), tmp_path)


@needs_links
def test_a_link_or_a_zip_beside_its_model_is_no_second_model(tmp_path):
    model = copy_of("joint", tmp_path / "models")
    model.with_name("latest").symlink_to(model)
    shutil.make_archive(model, "zip", model)
    assert mil2onnx.convert(model.parent, tmp_path).path.name == "joint.onnx"


@pytest.mark.parametrize("name", ["model", "model.mlmodel", "model.json", "MODEL.ONNX"])
def test_our_own_output_under_any_name(name, tmp_path):
    (tmp_path / "m.mil").write_text(program("x[2]", "y", "y[2] = relu(x=x)"))
    file = mil2onnx.convert(tmp_path / "m.mil", tmp_path / name).path
    assert mil2onnx.Session(file, "cpu").run({"x": [-1, 2]})["y"].tolist() == [0, 2]
    assert "is an ONNX model already" in cli("convert", file, status=1).stderr


def move_to_the_shared_store(blob, cache):
    stored = cache / "blobs/ab" / f"ab{blob.name}"
    stored.parent.mkdir(parents=True, exist_ok=True)
    blob.symlink_to(os.path.relpath(blob.rename(stored), blob.parent))


@needs_links
def test_a_snapshot_reaches_the_shared_store_only_through_its_own_blobs(tmp_path):
    model = as_snapshot(example("joint"), tmp_path / "hub/models--a--b") / "joint.mlmodelc"
    weights = model / "weights/weight.bin"
    blob = weights.resolve()
    move_to_the_shared_store(blob, tmp_path / "hub")
    assert converted(model, tmp_path) == converted(example("joint"), tmp_path)
    stored, private = blob.resolve(), shutil.copy(blob, tmp_path / "hub/token")
    for link, target in ((blob, private), (weights, stored)):
        link.unlink()
        link.symlink_to(target)
        assert "is a link that leads outside" in cli("convert", model, "-o", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("hf://models/a/b/joint.mlmodelc/", {"revision": None}),
        ("hf://a/b@refs/pr/3//joint.mlmodelc", {"revision": "refs/pr/3"}),
        ("hf://spaces/a/b@fp16%2Fsmall", {"revision": "fp16/small", "repo_type": "space"}),
        ("https://huggingface.co/a/b/tree/main/joint.mlmodelc", {"revision": "main"}),
    ],
)
def test_hub_addresses(address, expected, monkeypatch):
    def snapshot_download(allow_patterns, **given):
        assert given == {"repo_id": "a/b", **expected}
        assert any(fnmatch("joint.mlmodelc/model.mil", pattern) for pattern in allow_patterns)
        return example("joint").parent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert local_path(address) == (example("joint") if "joint" in address else example("joint").parent)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3"])
def test_an_old_hub_library_takes_the_plain_address(revision, monkeypatch):
    folders = {("a/b", revision): example("joint").parent}
    library = SimpleNamespace(snapshot_download=lambda repo_id, revision, **_: folders[repo_id, revision])
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    assert local_path(f"hf://a/b@{revision}/joint.mlmodelc") == example("joint")


@needs_links
@pytest.mark.parametrize("path", ["", "/embedder.mlmodelc", "/embedder.mlmodelc/model.mil"])
def test_a_model_on_the_hub(path, tmp_path, monkeypatch):
    def snapshot_download(repo_id, revision, allow_patterns):
        assert (repo_id, revision) == ("owner/repo", "v2")
        return as_snapshot(
            example("embedder"), tmp_path / "hub", lambda n: any(fnmatch(n, p) for p in allow_patterns)
        )

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert converted(f"hf://owner/repo@v2{path}", tmp_path) == converted(example("embedder"), tmp_path)


def test_hub_failures_say_what_to_do(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda **_: 1 / 0)
    assert "cannot download hf://a/b" in cli("convert", "hf://a/b", status=1).stderr
    for address in ("hf://a", "hf://a/b/../c", "hf://buckets/a/b"):
        assert "not of the form" in cli("convert", address, status=1).stderr
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in cli("convert", "hf://a/b", status=1).stderr


def specification(kind):
    return Model(specificationVersion=4, **{kind: {}})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"m.mlmodel": specification("visionFeaturePrint").SerializeToString()},
            "Create ML.*operating system",
        ),
        ({"m.mlmodel": specification("customModel").SerializeToString()}, "code in the app"),
        ({"m.mlmodelc/coremldata.bin": coremldata(404, Model().description)}, "NeighborsClassifier compiled"),
        ({"m.mlmodelc/coremldata.bin": coremldata(2001, specification("wordTagger"))}, "Create ML"),
        ({"m.mlmodelc/coremldata.bin": coremldata(300, Model())}, "damaged: it lacks its glmRegressor"),
        ({"m.mlmodelc/model.mil": np.random.default_rng(0).bytes(4096)}, "is encrypted"),
        ({"m.mlmodelc/model.mil": LFS.encode()}, "Git LFS pointer.*git lfs pull"),
        ({"m.mil": b"main[CoreML5](%x: (1, fp32)(Tensor)) {\n  block0() {\n  } -> (%x)\n}"}, "coremltools"),
    ],
)
def test_what_cannot_convert_gets_one_sentence(files, message, tmp_path):
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with pytest.raises(Mil2OnnxError, match=message) as caught:
        converted(tmp_path, tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's maps as Linux lists them")
def test_a_zip_is_cleaned_up_where_mapped_files_cannot_be_deleted(tmp_path, monkeypatch):
    archive, unlink = shutil.make_archive(tmp_path / "m", "zip", example("joint")), os.unlink
    (scratch := tmp_path / "scratch").mkdir()

    def unlink_as_on_windows(path, **keywords):
        if str(path).endswith("weight.bin") and str(scratch) in Path("/proc/self/maps").read_text():
            raise PermissionError(path)
        unlink(path, **keywords)

    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(os, "unlink", unlink_as_on_windows)
    mil2onnx.convert(archive, tmp_path / "out.onnx")
    assert not list(scratch.iterdir())
