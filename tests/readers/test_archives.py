"""Archives as people make them, and damaged or hostile ones."""

import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, limits
from tests.programs import program

TEXT = program("x[2]", "y", "y[2] = relu(x=x)").encode()


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files):
    """A file's content is its bytes, or else the fields of its header."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member, is_file = tarfile.TarInfo(name), isinstance(content, bytes)
            for field, value in ({"size": len(content)} if is_file else content).items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content) if is_file else None)
    return data.getvalue()


def header_only(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf()


GOOD = {
    "backslashes": (
        "m.zip",
        zipped({"a\\": b"", "a\\n.mlmodelc\\": b"", "a\\n.mlmodelc\\model.mil": TEXT}),
        "n",
    ),
    "a Mac's unmarked UTF-8": ("m.zip", zipped({"cafXX.mil": TEXT}).replace(b"XX", b"\xc3\xa9"), "caf\u00e9"),
    "control characters": ("m.zip", zipped({"a\x1b[2J\n\u202eb.mil": TEXT}), "a_[2J__b"),
    "tar under any name": ("download", tarred({"./n.mil": TEXT, "./._n.mil": b"\0"}), "n"),
    "a tar's contents": ("n.TAR.GZ", gzip.compress(tarred({"model.mil": TEXT})), "n"),
    "hard link": ("m.tar", tarred({"a": TEXT, "n.mil": {"type": tarfile.LNKTYPE, "linkname": "a"}}), "n"),
    "one compressed file": ("n.mil.xz", lzma.compress(TEXT), "n"),
}


@pytest.mark.parametrize("case", GOOD)
def test_the_model_is_found_and_named(case, tmp_path):
    name, data, stem = GOOD[case]
    (tmp_path / name).write_bytes(data)
    report = mil2onnx.convert(tmp_path / name, f"{tmp_path}/out/")
    assert (report.path.name, report.models[0].nodes) == (f"{stem}.onnx", 1)


def test_a_folder_whose_only_model_is_packed(tmp_path):
    (tmp_path / "N.ZIP").write_bytes(zipped({"n.mil": TEXT}))
    (tmp_path / "photos.zip").write_bytes(zipped({"cat.jpg": b""}))
    assert mil2onnx.convert(tmp_path, tmp_path).path.name == "n.onnx"


TWO = tarred({"a.txt": b"text", "n.mil": TEXT})
BAD = {
    "parent": (tarred({"../n.mil": TEXT}), "outside"),
    "absolute": (tarred({"/n.mil": TEXT}), "outside"),
    "symbolic link": (tarred({"n.mil": {"type": tarfile.SYMTYPE, "linkname": "a"}}), "symbolic link"),
    "hard link": (tarred({"n.mil": {"type": tarfile.LNKTYPE, "linkname": "../../download"}}), "outside"),
    "pipe": (tarred({"n.mil": {"type": tarfile.FIFOTYPE}}), "not an ordinary file"),
    "declared size": (header_only("n.mil", 1 << 32), "over the limit"),
    "huge header": (gzip.compress(tarred({"n" * (2 << 20): b""})), "impossible size"),
    "many files": (tarred({str(number): b"" for number in range(21)}), "over the limit of 20"),
    "padding": (gzip.compress(TWO + bytes(8 << 20)), "over the limit"),
    "compressed file": (gzip.compress(TEXT + b" " * (8 << 20)), "over the limit"),
    "deep zip": (zipped({"a/" * 1500 + "n.mil": TEXT}), "nested deeper"),
    "two names for one file": (zipped({"n\x01.mil": TEXT, "n\x02.mil": TEXT}), "take the place of another"),
    "a file as a folder": (zipped({"a": b"", "a/n.mil": TEXT}), "take the place of another"),
    "cut at a header": (TWO[:1024], "cut short"),
    "broken header": (TWO.replace(b"n.mil", b"m.mil"), "header is broken"),
    "wrong checksum": (gzip.compress(TWO, 0).replace(b"relu", b"tanh"), "damaged"),
    "cut xz": (lzma.compress(TWO)[:-20], "cut short"),
}


@pytest.mark.parametrize("case", BAD)
def test_refusals(case, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ZIP_ENTRIES", 20)
    monkeypatch.setattr(limits, "ZIP_BYTES_AT_ANY_RATIO", 4 << 20)
    data, message = BAD[case]
    (tmp_path / "download").write_bytes(data)
    with pytest.raises(Mil2OnnxError, match=message):
        mil2onnx.convert(tmp_path / "download", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["download"]
