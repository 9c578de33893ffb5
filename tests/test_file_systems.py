"""Names that a Mac's disk takes for one file, and names that Windows forbids."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from mil2onnx import Mil2OnnxError
from mil2onnx.disk import names
from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.staging import file_names, require_outside

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
ALIKE = [("Model", "mODEL"), (COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED.upper())]


@pytest.fixture
def _on_a_mac(monkeypatch):
    monkeypatch.setattr(names, "sys", SimpleNamespace(platform="darwin"))


def take_both(first, second):
    reservations = Reservations()
    reservations.note([first], "an input")
    reservations.take([second], "an output")


@pytest.mark.usefixtures("_on_a_mac")
@pytest.mark.parametrize(("name", "alike"), ALIKE)
def test_on_a_mac_another_spelling_is_the_same_file(name, alike, tmp_path):
    (tmp_path / name).mkdir()
    with pytest.raises(Mil2OnnxError, match="into the source"):
        require_outside([tmp_path / name], tmp_path / alike / "weights/weight.bin")
    with pytest.raises(Mil2OnnxError, match="cannot be both"):
        take_both(tmp_path / f"{name}.npz", tmp_path / f"{alike}.npz")
    require_outside([tmp_path / name], tmp_path / f"{alike}.onnx")


@pytest.mark.usefixtures("_on_a_mac")
def test_a_disk_that_tells_cases_apart_has_two_files(tmp_path):
    (tmp_path / "a").mkdir()
    if (tmp_path / "A").exists():
        pytest.skip("this disk ignores case")
    (tmp_path / "A").mkdir()
    require_outside([tmp_path / "a"], tmp_path / "A/m.onnx")
    take_both(tmp_path / "a", tmp_path / "A")


def test_a_disk_that_ignores_case_counts_on_any_system(tmp_path):
    """A hard link stands in for one, as WSL and Docker mount them on Linux."""
    (tmp_path / "m.mil").touch()
    if not (tmp_path / "M.MIL").exists():
        os.link(tmp_path / "m.mil", tmp_path / "M.MIL")
    with pytest.raises(Mil2OnnxError, match="into the source"):
        require_outside([tmp_path / "m.mil"], tmp_path / "M.MIL")
    with pytest.raises(Mil2OnnxError, match="cannot be both"):
        take_both(tmp_path / "m.mil", tmp_path / "M.MIL")


def test_a_path_is_not_within_a_longer_one():
    assert not names.is_within(Path("/a"), Path("/a/b"))


def test_functions_whose_names_a_mac_confuses_get_a_file_each():
    syllable, letters = "\ud55c", "\u1112\u1161\u11ab"
    assert list(file_names("m", [syllable, letters], ".onnx")) == [f"m.{syllable}.onnx", f"m.{letters}_.onnx"]


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ('a<b>:"|?*.txt', "a%3Cb%3E%3A%22%7C%3F%2A.txt"),
        ("notes.", "notes%2E"),
        ("notes ", "notes%20"),
        ("aux", "_aux"),
        ("Com1.tar.gz", "_Com1.tar.gz"),
        ("auxiliary 100%.mil", "auxiliary 100%.mil"),
    ],
)
def test_names_that_windows_forbids(name, allowed):
    assert names.allowed_on_windows(name) == allowed
