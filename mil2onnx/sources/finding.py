"""Finds the model in whatever a user points at, by what it holds and not by its name."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, SeveralModelsError, listing, system_errors
from mil2onnx.options import PathLike
from mil2onnx.readers import compression
from mil2onnx.readers.folder import without_controls
from mil2onnx.sources import archive, hub, search

_PARTS_OF_COMPILED = ("model.mil", "coremldata.bin", "model.espresso.net")
# The first byte of a Core ML or an ONNX protobuf, which is the tag of its version. No text starts with it.
_VERSION_TAG = b"\x08"


@dataclass(frozen=True)
class Source:
    kind: str  # "package", "compiled", "specification" or "text".
    path: Path  # A folder for "package" and "compiled", and otherwise a file.
    archive: Path | None = None  # What it was unpacked from.


def local_path(source: PathLike) -> Path:
    """Downloads a model from a hub, if that is where it is."""
    text = os.fspath(source)
    path = hub.download(text) if hub.is_address(text) else Path(text)
    if not text or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on long names)
        raise Mil2OnnxError(f"'{text}' does not exist: no such file or folder")
    return path


def model_name(path: Path) -> str:
    """What the files made from the model at `path` are called."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (it folds "..", and leaves a link its own name)
    if path.suffix.lower() in compression.SUFFIXES:
        path = path.with_suffix("")
    return without_controls((path.parent if path.name == "model.mil" else path).stem) or "model"


def is_onnx(path: Path) -> bool:
    """Whether this is an ONNX file, by its name or by its first fields."""
    if path.suffix.lower() == ".onnx":
        return not path.is_dir()
    if not path.is_file():
        return False
    with system_errors(), path.open("rb") as file:
        head = file.read(512)
    # Both formats have a version in field 1. Field 2 is a short name in ONNX, which goes on with one of
    # the fields 3 to 8. Core ML has none of those.
    rest = head[2:]
    if len(rest) > 1 and rest[0] >> 3 == 2 and rest[1] < 128:
        rest = rest[2 + rest[1] :]
    return head.startswith(_VERSION_TAG) and bool(rest) and 3 <= rest[0] >> 3 <= 8


def model_path(path: Path) -> Path:
    """The model that `path` holds or is part of, or the archive that it is in. No program is read."""
    with system_errors():
        path = _only_model(path) if path.is_dir() else path
        return path if path.is_dir() or archive.is_archive(path) else _of_file(path).path


def onnx_path(path: Path) -> Path | None:
    """The ONNX file that `path` is, or that is the only model in that folder."""
    with system_errors():
        found = _only_model(path) if path.is_dir() and search.converted_in(path) else path
    return found if is_onnx(found) else None


@contextmanager
def find_source(path: Path) -> Iterator[Source]:
    """An archive stays unpacked until the block ends."""
    path = _only_model(path) if path.is_dir() else path
    if path.is_dir() or not archive.is_archive(path):
        yield _identified(path)
        return
    with archive.unpacked(path) as folder:
        yield replace(_identified(_only_model(folder, packed_in=path)), archive=path)


def no_model_error(path: Path) -> Mil2OnnxError:
    return Mil2OnnxError(
        f"{path} holds no Core ML model: no .mlpackage, .mlmodelc, .mlmodel or .mil is in it"
    )


def _only_model(folder: Path, packed_in: Path | None = None) -> Path:
    found = search.models_in(folder, opens_archives=packed_in is None)
    if not found and packed_in is None:
        found = search.converted_in(folder)
    if not found:
        raise no_model_error(packed_in or folder)
    if len(found) > 1:
        names = listing(model.relative_to(folder) for model in found)
        cure = "unpack it and name one of them" if packed_in else "name one of them"
        raise SeveralModelsError(f"{packed_in or folder} holds {len(found)} models, so {cure}: {names}")
    return found[0]


def _identified(path: Path) -> Source:
    if not path.is_dir():
        return _of_file(path)
    if kind := search.bundle_kind(path):
        return Source(kind, path)
    raise Mil2OnnxError(f"{path} is incomplete: it has neither Manifest.json nor a compiled model's files")


def _of_file(path: Path) -> Source:
    folder = path.absolute().parent
    if path.name == "Manifest.json":
        return Source("package", path.parent)
    is_in_bundle = folder.suffix.lower() == ".mlmodelc" or any(
        (folder / name).exists() for name in ("coremldata.bin", "metadata.json")
    )
    if path.name in _PARTS_OF_COMPILED and is_in_bundle:
        return Source("compiled", path.parent)
    if is_onnx(path):
        raise Mil2OnnxError(f"{path} is an ONNX model already; this needs the Core ML source")
    head = compression.head(path)
    looks_like_text = b"program(" in head or json.detect_encoding(head) != "utf-8"
    is_text = not head.startswith(_VERSION_TAG) and (looks_like_text or path.suffix.lower() != ".mlmodel")
    if not is_text and folder.parent.name == "Data" and (folder.parents[1] / "Manifest.json").exists():
        return Source("package", folder.parents[1])
    # A link to a program has left its weights behind, unless it has some of its own.
    target = Path(os.path.realpath(path))
    if path.is_symlink() and not (folder / "weights").exists() and (target.parent / "weights").is_dir():
        return _of_file(target)
    return Source("text" if is_text else "specification", path)
