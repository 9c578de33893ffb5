"""Finds the model in whatever a user points at, by what it holds and not by its name."""

import atexit
import gc
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, listing, system_errors
from mil2onnx.mil.model import Model
from mil2onnx.options import PathLike
from mil2onnx.readers import archive, compiled, hub, package
from mil2onnx.readers.encoding import detect_encoding
from mil2onnx.readers.folder import Folder, check_file
from mil2onnx.readers.weight_choice import WeightChoice

_COMPILED_MARKS = ("coremldata.bin", "model.mil", "model.espresso.net", "model0/model.mil")
_SEARCH_DEPTH, _SEARCH_FOLDERS = 6, 5000


@dataclass(frozen=True)
class Source:
    kind: str  # "package", "compiled", "specification" or "text".
    path: Path  # The folder for the first two, the file for the others.
    archive: Path | None = None  # The zip that it was unpacked from.

    def read(self, weights: WeightChoice) -> Model:
        if self.kind == "compiled":
            return compiled.read_compiled(Folder(self.path), weights)
        if self.kind == "text":
            return compiled.read_text(self.path, Folder(self.path.parent), weights)
        if self.kind == "package":
            return package.read_specification(
                package.specification_path(Folder(self.path)), self.path, weights
            )
        return package.read_specification(self.path, self.path.parent, weights)


def local_path(source: PathLike) -> Path:
    """Downloads a model from a hub, if that is where it is."""
    text = os.fspath(source)
    path = hub.download(text) if text.startswith(hub.SCHEME) else Path(text)
    if not text or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on long names)
        raise Mil2OnnxError(f"'{text}' does not exist: no such file or folder")
    return path


def model_path(path: Path) -> Path:
    """The model that `path` holds or is part of, or `path` itself if it is a zip. No program is read."""
    with system_errors():
        if path.is_dir():
            return _in_folder(path, path).path
        return path if _is_zip(path) else _of_file(path).path


@contextmanager
def find_source(path: Path) -> Iterator[Source]:
    """A zip stays unpacked until the block ends."""
    if path.is_dir() or not _is_zip(path):
        yield _in_folder(path, path) if path.is_dir() else _of_file(path)
        return
    scratch = Path(tempfile.mkdtemp(prefix="mil2onnx-"))
    try:
        archive.extract(path, scratch / path.name)
        yield replace(_in_folder(scratch / path.name, path), archive=path)
    finally:
        if not _removed(scratch):  # Something still holds the weights, such as an exception's traceback.
            atexit.register(_removed, scratch)


def _removed(folder: Path) -> bool:
    """Windows cannot delete a file that is mapped, and a graph's cycles keep its weights mapped."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        gc.collect()
        shutil.rmtree(folder, ignore_errors=True)
    return not folder.exists()


def _is_zip(path: Path) -> bool:
    check_file(path)
    with path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06") or (
            path.suffix == ".zip" and zipfile.is_zipfile(file)
        )


def _bundle(folder: Path) -> Source | None:
    names = set(os.listdir(folder))  # noqa: PTH208 (exact case: a web app's manifest.json is no package)
    if "Manifest.json" in names or (folder.suffix == ".mlpackage" and "Data" in names):
        return Source("package", folder)
    if any(os.path.lexists(folder / mark) for mark in _COMPILED_MARKS):
        return Source("compiled", folder)
    return None


def _of_file(path: Path) -> Source:
    folder = path.absolute().parent
    if path.name == "Manifest.json":
        return Source("package", path.parent)
    is_in_bundle = folder.suffix == ".mlmodelc" or any(
        (folder / n).exists() for n in ("coremldata.bin", "metadata.json")
    )
    if path.name in ("model.mil", "coremldata.bin", "model.espresso.net") and is_in_bundle:
        return Source("compiled", path.parent)
    with path.open("rb") as file:
        head = file.read(512)
    if path.suffix == ".onnx":
        raise Mil2OnnxError(f"{path} is an ONNX model already; this needs the Core ML source")
    # A Model message opens with the byte 8, the tag of its version. No text starts with that byte.
    is_message = head.startswith(b"\x08")
    looks_like_text = b"program(" in head or detect_encoding(head) != "utf-8"
    if not is_message and (looks_like_text or path.suffix != ".mlmodel"):
        return Source("text", path)
    if folder.parent.name == "Data" and (folder.parents[1] / "Manifest.json").exists():
        return Source("package", folder.parents[1])
    return Source("specification", path)


def _in_folder(top: Path, shown: Path) -> Source:
    if bundle := _bundle(top):
        return bundle
    found: list[Source] = []
    for count, (parent, folders, files) in enumerate(os.walk(top)):
        here = Path(parent)
        if bundle := _bundle(here):
            found.append(bundle)
        else:
            names = [name for name in sorted(files) if name.endswith((".mlmodel", ".mil")) and name[0] != "."]
            found += [_of_file(Folder(here, top).locate(name)) for name in names]
        is_deep = len(here.relative_to(top).parts) >= _SEARCH_DEPTH or count > _SEARCH_FOLDERS
        folders[:] = (
            [] if bundle or is_deep else sorted(f for f in folders if f[0] != "." and f != "__MACOSX")
        )
    if not found:
        raise Mil2OnnxError(
            f"{shown} holds no Core ML model: no .mlpackage, .mlmodelc, .mlmodel or .mil is in it"
        )
    if len(found) > 1:
        names = [os.path.relpath(source.path, top) for source in found]
        raise Mil2OnnxError(f"{shown} holds {len(found)} models, so name one of them: {listing(names)}")
    return found[0]
