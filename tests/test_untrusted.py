"""Damaged and hostile models get a specific error, and reach nothing outside their folder."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.fuzz_targets import MODELS, TARGETS
from tests.examples import cli, copy_of, example, needs_links
from tests.programs import main_function, program, write_program


def refusal(source, *options):
    return cli("convert", source, "-o", source.parent / "out.onnx", *options, status=1).stderr


def replace_in(path, old, new):
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    "path",
    [
        "@model_path/../weight.bin",
        "weights/../../weight.bin",
        "..\\\\weight.bin",
        "{absolute}",
        "C:/weight.bin",
    ],
)
def test_weight_paths_stay_inside(path, tmp_path):
    model = copy_of("joint", tmp_path)
    outside = shutil.copy(model / "weights/weight.bin", tmp_path / "weight.bin")
    replace_in(
        model / "model.mil", "@model_path/weights/weight.bin", path.format(absolute=outside.as_posix())
    )
    assert "outside the model's folder" in refusal(model)


@needs_links
@pytest.mark.parametrize("name", ["weights", "weights/weight.bin", "model.mil", "metadata.json"])
def test_links_stay_inside(name, tmp_path):
    model = copy_of("joint", tmp_path)
    (model / name).symlink_to((model / name).rename(tmp_path / "outside"))
    assert "is a link that leads outside" in refusal(model)


def test_the_manifest_stays_inside(tmp_path):
    model = copy_of("classifier", tmp_path)
    shutil.copy(model / "Data/com.apple.CoreML/model.mlmodel", tmp_path)
    replace_in(model / "Manifest.json", "com.apple.CoreML/model.mlmodel", "../../model.mlmodel")
    assert "outside the model's folder" in refusal(model)


@pytest.mark.parametrize(
    ("name", "mode", "size", "message"),
    [
        ("../escaped", 0o100644, 1, "outside"),
        ("/escaped", 0o100644, 1, "outside"),
        ("m.mlmodelc/model.mil", 0o120777, 1, "symbolic link"),
        ("m.mlmodelc/model.mil", 0o100644, 80 << 20, "over the limit"),
    ],
)
def test_zip_entries(name, mode, size, message, tmp_path):
    entry = zipfile.ZipInfo(name)
    entry.external_attr, entry.compress_type = mode << 16, zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr(entry, bytes(size))
    assert message in refusal(tmp_path / "m.zip")


def test_names_and_labels_stay_text(tmp_path):
    label, author = "\\x1b]0;title\\x07[red]../x", "\x1b[2J"
    classes = f'list<string, 1>(["{label}"])'
    body = f"string best, dict<string, fp64> all = classify(probabilities = x, classes = {classes});"
    model = write_program(tmp_path, main_function("tensor<fp32, [1]> x", body, "best, all"))
    (model / "metadata.json").write_text(json.dumps([{"author": author}]))
    for command in (["run", model, "-i", "x=1"], ["inspect", model]):
        output = subprocess.check_output(
            [sys.executable, "-m", "mil2onnx", *command], stderr=subprocess.STDOUT
        )
        assert label.encode() in output
        assert b"\x1b" not in output
    assert json.loads(cli("inspect", model, "--json").stdout)["about"]["author"] == author


def test_a_function_s_name_does_not_steer_its_file():
    from mil2onnx.disk.staging import file_names

    assert list(file_names("m", ["../a", "..\\A"], ".onnx")) == ["m.___a.onnx", "m.___A_.onnx"]


def nested(depth):
    inner = "fp32 y = identity(x = x);"
    for _ in range(depth):
        inner = f"fp32 y = cond(pred = bool(true)) () {{ {inner} }} -> (y) () {{ }} -> (x);"
    return main_function("fp32 x", inner, "y")


def huge_weight(size):
    blob = f'tensor<fp16, [{size}, {size}]>(BLOBFILE(path = string("w"), offset = uint64(64)))'
    return main_function("fp16 x", f"tensor<fp16, [{size}, {size}]> y = add(x = x, y = {blob});", "y")


PAST_LIMITS = {
    "blocks": nested(2000),
    "brackets": main_function("fp32 x", f"fp32 y = add(x = x, y = fp32({'[' * 100_000}));", "y"),
    "rank": program(f"x{[1] * 5000}", "x"),
    "dimension": program("x[99999999999]", "x"),
    "fill": program("x[1]", "y", "y[?, ?] = fill(shape=[100000, 100000], value=1.0)"),
    "many fills": program(
        "x[1]", "x", *(f"y{i}[?, ?] = fill(shape=[30000, 30000], value={i}.5)" for i in range(9))
    ),
    "tile": program("x[2, 2]", "y", "y[?, ?] = tile(x=x, reps=[1000000, 1000000])"),
    "range": program("x[1]", "y", "y:int32[?] = range_1d(start=0, end=2000000000, step=1)"),
    "pad": program("x[2]", "y", "y[?] = pad(x=x, pad=[0, 2000000000])"),
    "synthetic weights": huge_weight(1_000_000),
    "state": main_function("state<tensor<fp16, [1000000, 1000000]>> s", "", ""),
    "made-up input": program("x[100000, 100000]", "x"),
    "text": None,
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory cap")
@pytest.mark.parametrize("name", PAST_LIMITS)
def test_limits_hold_under_a_memory_cap(name, tmp_path):
    model = write_program(tmp_path, PAST_LIMITS[name] or "program(1.3)")
    if name == "text":
        os.truncate(model / "model.mil", 3 << 30)
    capped = (
        "import resource as r; r.setrlimit(r.RLIMIT_DATA, (2 << 30,) * 2); import mil2onnx.cli as c; c.main()"
    )
    arguments = ["run", model, "--random-inputs", "--threads", "1"]
    if name == "synthetic weights":
        arguments.append("--synthetic-weights")
    done = subprocess.run([sys.executable, "-c", capped, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (1, "error:")
    assert "limit" in done.stderr.replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["text", "weights", "package"])
@given(data=st.data())
def test_a_file_cut_short_is_refused(name, data, tmp_path_factory):
    target, folder = TARGETS[name], tmp_path_factory.mktemp("cut")
    whole, model = (MODELS / target.model / target.file).read_bytes(), target.prepare(folder)
    (model / target.file).write_bytes(whole[: data.draw(st.integers(0, len(whole) - 8))])
    refusal(model)
    assert not (folder / "out.onnx").exists()


def test_a_path_with_spaces_and_accents(tmp_path):
    model = shutil.copytree(example("joint"), tmp_path / "mes mod\u00e8les" / "\u6a21\u578b 1.mlmodelc")
    cli("convert", model, "--external-data", "-o", model.parent)
    assert "scores" in cli("run", model.with_suffix(".onnx"), "--random-inputs").stdout
