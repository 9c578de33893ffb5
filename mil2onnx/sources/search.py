"""Finds the models that a folder holds, by the names of its files."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TypeVar

from mil2onnx.disk.snapshot import identity
from mil2onnx.errors import Mil2OnnxError, warn
from mil2onnx.readers import compression
from mil2onnx.sources import archive

BUNDLE_SUFFIXES = (".mlpackage", ".mlmodelc")
FILE_SUFFIXES = tuple(
    own + packing for own in (".mlmodel", ".mil") for packing in ("", *compression.SUFFIXES)
)
# They may say how inputs are prepared. The first that does counts.
CONFIGURATIONS = ("preprocessor_config.json", "processor_config.json", "config.json")
_COMPILED_MARKS = ("coremldata.bin", "model.mil", "model.espresso.net", "model0/model.mil")
_MOST_DEPTH, _MOST_FOLDERS = 6, 5000
_AnyPath = TypeVar("_AnyPath", bound=PurePath)


def bundle_kind(folder: Path) -> str | None:
    """Whether the folder is itself a model: a "package", a "compiled" one, or neither."""
    names = set(os.listdir(folder))  # noqa: PTH208 (exact case: a web app's manifest.json is no package)
    if "Manifest.json" in names or (folder.suffix.lower() == ".mlpackage" and "Data" in names):
        return "package"
    if any(os.path.lexists(folder / mark) for mark in _COMPILED_MARKS):
        return "compiled"
    return None


def models_in(top: Path, opens_archives: bool = True) -> list[Path]:
    """Models, archives of models, and what has a model's name but lacks its files.

    Where just one is a plain, whole model, it is the only one: its zip often lies beside it.
    """
    if bundle_kind(top):
        return [top]
    whole, named, archives = [], [], []
    for path, is_whole in _entries(top):
        if is_whole:
            whole.append(path)
        elif _has_suffix(path, BUNDLE_SUFFIXES + FILE_SUFFIXES):
            named.append(path)
        elif opens_archives and _has_suffix(path, archive.SUFFIXES) and path.is_file():
            archives.append(path)
    # A link such as "latest" only repeats a model that lies here too.
    originals = {os.path.realpath(path) for path in whole if not path.is_symlink()}
    whole = [path for path in whole if not (path.is_symlink() and os.path.realpath(path) in originals)]
    if len(whole) == 1:
        return whole
    found = whole + [path for path in archives if _may_hold_a_model(path)]
    # Unpacking often puts x.mlpackage inside a folder of the same name.
    wrappers = {parent for path in found + named for parent in path.parents}
    return sorted(found + [path for path in named if path not in wrappers])


def converted_in(folder: Path) -> list[Path]:
    """The ONNX files that lie directly in a folder, as `convert` leaves them."""
    return sorted(path for path in folder.glob("[!.]*.onnx") if path.is_file())


def _entries(top: Path) -> Iterator[tuple[Path, bool]]:
    """What is in the folder, and whether each is a model. Links and models are not looked into."""
    for count, (parent, folders, files) in enumerate(os.walk(top)):
        here = Path(parent)
        if count >= _MOST_FOLDERS:
            advice = f"only the first {_MOST_FOLDERS:,} folders of {top} were searched for models"
            warn(advice)
            return
        for path in _visible(here, files):
            yield path, _has_suffix(path, FILE_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113
        subfolders = _visible(here, folders) if len(here.relative_to(top).parts) < _MOST_DEPTH else []
        folders.clear()
        for path in subfolders:
            is_model = os.access(path, os.R_OK) and bundle_kind(path) is not None
            yield path, is_model
            if not is_model:
                folders.append(path.name)


def _visible(folder: Path, names: list[str]) -> list[Path]:
    return [folder / name for name in sorted(names) if name[0] != "." and name != "__MACOSX"]


def _has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def models_in_archive(path: Path) -> list[Path]:
    """The paths of an archive's models, under a top folder of its name. No content is unpacked."""
    with archive.unpacked(path, names_only=True) as folder:
        return [model.relative_to(folder.parent) for model in models_in(folder, opens_archives=False)]


def _may_hold_a_model(path: Path) -> bool:
    try:
        return bool(models_in_archive(path))
    except Mil2OnnxError:
        return True  # So that it is reported, and not passed over.


def configuration_folders(folder: _AnyPath) -> list[_AnyPath]:
    """Where a model in this folder has its configuration. Hugging Face's exporters write to coreml/TASK."""
    return [folder, folder.parents[1]] if folder.parent.name == "coreml" else [folder]


def configuration_files(model: Path) -> list[Path]:
    """The places of the files that may say how a model's inputs are prepared, whether or not they exist."""
    folder = Path(identity(model)).parent
    return [each / name for each in configuration_folders(folder) for name in CONFIGURATIONS]
