"""Each command parses its source at most once, and lowers it at most once for each set of options."""

import gc
import hashlib
import shutil
import zipfile
from collections import Counter
from types import SimpleNamespace

import pytest

import mil2onnx
from mil2onnx.batching import lowering
from mil2onnx.evaluation import sides
from mil2onnx.sources import opening
from tests.examples import cli, copy_of, example


@pytest.fixture
def work(monkeypatch, tmp_path):
    done = SimpleNamespace(parses=0, lowerings=Counter())
    read, lower = opening.read_model, lowering.lower_model

    def counted_read(*arguments):
        done.parses += 1
        return read(*arguments)

    def counted_lower(model, function, options, *choices):
        assert gc.isenabled()
        done.lowerings[repr((function, options.shapes, *choices))] += 1
        return lower(model, function, options, *choices)

    monkeypatch.setattr(opening, "read_model", counted_read)
    monkeypatch.setattr(lowering, "lower_model", counted_lower)
    monkeypatch.chdir(tmp_path)
    return done


@pytest.mark.parametrize(
    ("command", "lowerings"),
    [
        ("convert", 1),
        ("convert --verify", 1),
        ("convert --verify --all-functions --target cuda", 2),  # In fp16, and the reference in fp32.
        ("verify --ep cpu --against lowering", 1),
        ("inspect", 1),
        ("inspect --ep cpu", 1),
        ("inspect --ep coreml", 2),  # Flexible, and with the shapes pinned.
        ("bench --ep cpu --runs 1", 1),
        ("run --ep cpu --random-inputs", 1),
    ],
)
def test_a_command_does_its_work_once(command, lowerings, work):
    cli(*command.split(), example("embedder"))
    assert (work.parses, list(work.lowerings.values())) == (1, [1] * lowerings)


def test_inspect_parses_once_without_weights(work, tmp_path):
    model = copy_of("tagger", tmp_path)
    shutil.rmtree(model / "weights")
    assert mil2onnx.inspect(model).weights_problem
    assert work.parses == 1


def test_a_cache_hit_parses_nothing(work, tmp_path):
    with zipfile.ZipFile(tmp_path / "joint.zip", "w") as archive:
        for file in example("joint").rglob("*"):
            archive.write(file, file.relative_to(example("joint").parent))
    for source in (example("detector"), tmp_path / "joint.zip"):
        first = cli("run", source, "--ep", "cpu", "--random-inputs").stdout
        work.parses = 0
        assert cli("run", source, "--ep", "cpu", "--random-inputs").stdout == first
        assert work.parses == 0


def test_convert_verifies_the_very_file_that_it_publishes(monkeypatch, tmp_path):
    loaded, engine = [], sides.Engine

    def watched(file, *arguments):
        loaded.append(hashlib.sha256(file.path.read_bytes()).digest())
        return engine(file, *arguments)

    monkeypatch.setattr(sides, "Engine", watched)
    cli("convert", example("embedder"), "--target", "coreml", "--verify", "-o", tmp_path / "out.onnx")
    assert hashlib.sha256((tmp_path / "out.onnx").read_bytes()).digest() in loaded


@pytest.mark.parametrize("call", [mil2onnx.inspect, mil2onnx.verify, mil2onnx.bench, mil2onnx.Session])
def test_a_misspelt_option_is_always_an_error(call, tmp_path):
    for model in (example("joint"), mil2onnx.convert(example("joint"), tmp_path).path):
        with pytest.raises(TypeError, match="no option percision"):
            call(model, percision=None)
