import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, build
from mil2onnx.cache import locations, records
from mil2onnx.disk import snapshot
from mil2onnx.output import writer
from mil2onnx.runtime import engine
from tests.examples import cli, example
from tests.programs import Input, Weight, program, single_op, write_program

ONES = np.ones((1, 64), np.float32)
needs_replacing = pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a file that is in use")


def adding(folder, amount):
    return write_program(folder, program("x[1]", "y", f"y[1] = add(x=x, y={amount})"))


def result(source, **options):
    with mil2onnx.Session(source, "cpu", **options) as session:
        return session.run({"x": [1]})["y"].item()


def dense(folder, weight):
    """It gives 64 times `weight`, and its entry takes about 20 KB."""
    matrix = Weight(np.full((64, 64), weight, np.float32))
    function, weights, _ = single_op("linear", [ONES], {"x": Input(ONES), "weight": matrix})
    return write_program(folder, [function], weights)


def weight_of(source, **options):
    session = mil2onnx.Session(source, "cpu", external_data=True, **options)
    return session.run({"x": ONES})["out0"].max() / 64


def entries():
    return [path for path in (mil2onnx.cache_dir() / "models").glob("*") if path.is_dir()]


def at_first(step, action):
    """A `progress` that acts once."""
    actions = [action]
    return lambda what, *_: what == step and actions and actions.pop()()


@pytest.fixture
def conversions(monkeypatch):
    calls, real = [], build.publish
    monkeypatch.setattr(build, "publish", lambda *a, **k: calls.append(a) or real(*a, **k))
    return calls


def test_converted_once_and_again_for_any_change(conversions, tmp_path, monkeypatch):
    source = adding(tmp_path, 1.0)
    assert [result(source), result(source), len(conversions)] == [2, 2, 1]
    assert [result(adding(tmp_path, 2.0)), len(conversions)] == [3, 2]
    assert [result(source, precision="source"), len(conversions)] == [3, 3]
    monkeypatch.setattr(records, "__version__", "99")
    assert [result(source), len(conversions)] == [3, 4]
    assert len(entries()) == 2


def test_a_specification_in_memory_is_never_cached(fake):
    from coremltools.proto import Model_pb2

    specification = Model_pb2.Model(specificationVersion=1)
    for port, name in (specification.description.input, "x"), (specification.description.output, "y"):
        array = port.add(name=name).type.multiArrayType
        array.shape[:], array.dataType = [1], array.DOUBLE
    specification.scaler.shiftValue.append(1)
    for scale in 2, 3:
        specification.scaler.scaleValue[:] = [scale]
        assert mil2onnx.Session(specification, "cuda").run({"x": [1]})["y"] == 2 * scale
    assert entries() == []


def test_a_program_that_changes_while_it_is_read_is_not_cached(tmp_path):
    source = adding(tmp_path, 1.0)
    with pytest.warns(Mil2OnnxWarning, match="changed"):
        result(source, progress=at_first("Converting", lambda: adding(tmp_path, 2.0)))
    assert entries() == []
    assert result(source) == 3


@needs_replacing
def test_nor_are_weights_beside_a_program(tmp_path):
    folder, newer = dense(tmp_path / "a", 1), dense(tmp_path / "b", 2)
    text = (folder / "model.mil").rename(folder / "loose.mil")

    def swap():
        (folder / "weights").rename(tmp_path / "old")
        (newer / "weights").rename(folder / "weights")

    with pytest.warns(Mil2OnnxWarning, match="changed"):
        weight_of(text, progress=at_first("Checking", swap))
    assert weight_of(text) == 2


def test_a_session_says_when_it_goes_on_with_a_changed_source(fake, tmp_path):
    def write(amount):
        return write_program(
            tmp_path, program("x[?]", "y", "a[?] = sin(x=x)", f"y[?] = add(x=a, y={amount})")
        )

    mil2onnx.Session(write(1.0), "coreml")
    session = mil2onnx.Session(write(1.0), "coreml", no_check=True)
    write(2.0)
    with pytest.warns(Mil2OnnxWarning, match="changed"):
        session.run({"x": [0]})


@pytest.mark.parametrize("read_whole", [1 << 20, 8192], ids=["small", "large"])
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "record"])
def test_damage_that_keeps_size_and_time_is_mended(name, read_whole, conversions, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_READ_WHOLE", read_whole)
    source = dense(tmp_path, 3)
    assert [weight_of(source), weight_of(source), len(conversions)] == [3, 3, 1]
    (file,) = mil2onnx.cache_dir().rglob(name)
    before, data = file.stat(), bytearray(file.read_bytes())
    data[-10] ^= 0x41
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [weight_of(source), len(conversions), len(entries())] == [3, 2, 1]


def test_a_truncated_entry_is_replaced(tmp_path):
    source = adding(tmp_path, 1.0)
    result(source)
    (file,) = mil2onnx.cache_dir().rglob("*.onnx")
    file.write_bytes(file.read_bytes()[:20])
    assert result(source) == 2


def test_what_was_used_least_recently_goes_first(conversions, tmp_path, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_LIMIT", "50KB")
    a, b, c = (dense(tmp_path / name, 1) for name in "abc")
    for source in a, b, a, c:
        for entry in entries():  # Coarse clocks could not tell these uses apart.
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        weight_of(source)
    assert [len(conversions), len(entries())] == [3, 2]
    assert [weight_of(a), weight_of(c), len(conversions)] == [1, 1, 3]


def test_a_model_over_the_limit_runs_and_evicts_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_LIMIT", "10k")
    result(adding(tmp_path / "small", 1.0))
    small = entries()
    with pytest.warns(Mil2OnnxWarning, match="raise MIL2ONNX_CACHE_LIMIT"):
        assert weight_of(dense(tmp_path, 3)) == 3
    assert entries() == small != []


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("123", 123), ("2k", 2048), ("500 MB", 500_000_000), ("1.5GiB", 3 << 29)]
)
def test_spellings_of_the_limit(text, size, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_LIMIT", text)
    assert locations.cache_limit() == size


def test_a_bad_limit_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_LIMIT", "lots")
    with pytest.raises(Mil2OnnxError, match="MIL2ONNX_CACHE_LIMIT is 'lots'"):
        result(adding(tmp_path, 1.0))


def test_a_cached_run_sweeps_what_a_killed_run_left_and_entries_of_lost_sources(tmp_path):
    kept, lost = adding(tmp_path / "kept", 1.0), adding(tmp_path / "lost", 1.0)
    result(kept)
    before = entries()
    result(lost)
    code = """import mil2onnx, os, sys
die = lambda what, *_: what == "Checking" and os._exit(9)
mil2onnx.Session(sys.argv[1], "cpu", target="portable", progress=die)"""
    subprocess.run([sys.executable, "-c", code, kept], check=False)
    assert len(entries()) == 3
    shutil.rmtree(lost)
    result(kept)
    assert entries() == before


def test_runs_at_the_same_time():
    command = [sys.executable, "-m", "mil2onnx", "run", example("tagger"), "--random-inputs", "--ep", "cpu"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({run.communicate()[0] for run in runs}) == 1
    assert [run.returncode for run in runs] == [0] * 4
    assert len(entries()) == 1


def test_clearing_removes_only_what_is_ours(tmp_path):
    session = mil2onnx.Session(adding(tmp_path, 1.0), "cpu")
    (mil2onnx.cache_dir() / "notes.txt").write_text("mine")
    assert cli("cache", "dir").stdout.strip() == str(mil2onnx.cache_dir())
    cli("cache", "clear")
    assert [path.name for path in mil2onnx.cache_dir().iterdir()] == ["notes.txt"]
    assert session.run({"x": [1]})["y"] == 2


def test_clearing_while_a_run_writes(tmp_path):
    assert weight_of(dense(tmp_path, 3), progress=lambda *_: mil2onnx.clear_cache()) == 3


def test_clearing_between_finding_and_loading(tmp_path, monkeypatch):
    source, real = adding(tmp_path, 1.0), engine._session_options
    result(source)
    monkeypatch.setattr(engine, "_session_options", lambda *given: (mil2onnx.clear_cache(), real(*given))[1])
    assert result(source) == 2
    assert entries() == []


def test_clearing_before_the_first_run_on_a_provider(fake, tmp_path):
    source = write_program(tmp_path, program("x[1]", "y", "a[1] = sin(x=x)", "y[1] = exp(x=a)"))
    session = mil2onnx.Session(source, "coreml")
    mil2onnx.clear_cache()
    assert Path(fake.loads[0].options["ModelCacheDirectory"]).is_dir()
    assert session.run({"x": [0]})["y"] == 1


@needs_replacing
def test_deleting_the_folder_while_a_run_writes(tmp_path):
    deleting = at_first("Checking", lambda: shutil.rmtree(mil2onnx.cache_dir()))
    with pytest.warns(Mil2OnnxWarning, match="cannot use the cache"):
        assert weight_of(dense(tmp_path, 3), progress=deleting) == 3


def test_a_full_disk(tmp_path, monkeypatch):
    source, real, full = adding(tmp_path, 1.0), writer._save, [mil2onnx.cache_dir()]
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))

    def save(model, path, *others):
        real(model, path, *others)
        if any(map(path.is_relative_to, full)):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "_save", save)
    with pytest.warns(Mil2OnnxWarning, match="No space left.*MIL2ONNX_CACHE_DIR"):
        assert result(source) == 2
    full.append(tmp_path / "tmp")
    with pytest.raises(Mil2OnnxError, match=r"No space left.*'mil2onnx cache clear'"):
        result(source)
    assert entries() == list((tmp_path / "tmp").iterdir()) == []


def test_a_cache_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path / "file"))
    with pytest.warns(Mil2OnnxWarning, match="cannot use the cache"):
        assert result(adding(tmp_path, 1.0)) == 2
