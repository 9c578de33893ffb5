"""Converts a source once for each set of options, and again when anything that matters has changed."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mil2onnx import limits, opsets
from mil2onnx.conversion import write_conversion
from mil2onnx.errors import Mil2OnnxWarning
from mil2onnx.locations import cache_dir
from mil2onnx.lowering.problems import require_lowerings
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.opsets.registry import has_custom_lowering
from mil2onnx.options import Options, PathLike, Progress
from mil2onnx.readers.opening import OpenModel, open_model
from mil2onnx.version import __version__

_HASHED_WHOLE = 32 * limits.MIB  # A larger file is known by its size and time stamps.
_MODEL = "model.onnx"


def cached_conversion(
    source: PathLike, options: Options, scratch: Path, progress: Progress | None = None
) -> tuple[Path, OpenModel]:
    """The ONNX file and the source as it was read. What cannot be cached goes in `scratch`."""
    with open_model(source, options) as opened:
        model = opened.model
        name = model.choose_function(options.function)
        functions = [function for _, function in model.steps(name)]
        require_lowerings(model.operations(name))
        for stage, function in zip(model.stages, functions):
            for blob in function.body.blobs():
                stage.weights.open(blob)
        # A user's lowering can change without a trace that we could see.
        kinds = {as_named_op(operation).kind for operation in model.operations(name)}
        folder = None if has_custom_lowering(kinds) else _writable_cache()
        if folder is None:
            return write_conversion(
                opened, Path(tempfile.mkdtemp(dir=scratch), _MODEL), options, progress=progress
            ).path, opened
        slot, content = _key(opened, replace(options, function=name))
        entry = folder / f"{slot}-{content}"
        if not _is_whole(entry):
            _fill(entry, opened, options, progress)
            for outdated in set(folder.glob(f"{slot}-*")) - {entry}:
                shutil.rmtree(outdated, ignore_errors=True)
        return entry / _MODEL, opened


def _writable_cache() -> Path | None:
    folder = cache_dir() / "models"
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"cannot use the cache in {folder} ({error.strerror}): set MIL2ONNX_CACHE_DIR", Mil2OnnxWarning, 2
        )
        return None
    return folder


def _sizes(entry: Path) -> str:
    return repr(sorted((file.name, file.stat().st_size) for file in entry.glob(f"{_MODEL}*")))


def _is_whole(entry: Path) -> bool:
    """Cleaners and full disks damage caches."""
    try:
        return (entry / "sizes").read_bytes() == _sizes(entry).encode()
    except OSError:
        return False


def _fill(entry: Path, opened: OpenModel, options: Options, progress: Progress | None) -> None:
    """An entry appears whole, by one rename, so runs at the same time need no lock."""
    with tempfile.TemporaryDirectory(prefix=".", dir=entry.parent, ignore_cleanup_errors=True) as scratch:
        new = Path(scratch, "new")
        write_conversion(opened, new / _MODEL, options, progress=progress)
        (new / "sizes").write_bytes(_sizes(new).encode())
        try:
            if entry.exists() and not _is_whole(entry):
                entry.rename(Path(scratch, "damaged"))
            new.rename(entry)
        except OSError:
            if not _is_whole(entry):  # Otherwise another run was first, with the same bytes.
                raise


def _key(opened: OpenModel, options: Options) -> tuple[str, str]:
    """One digest for what was asked, and one for the model and the converter as they are now."""
    settled = replace(
        options,
        precision=options.chosen_precision,
        arch=options.chosen_arch,
        shapes={name: tuple(shape) for name, shape in sorted(options.shapes.items())},
        weights=options.weights and os.path.realpath(options.weights),
    )
    slot = hashlib.sha256(ascii((os.path.realpath(opened.paths[0]), settled)).encode())
    content = hashlib.sha256(__version__.encode())
    # Two installs from git may share a version.
    for folder in (Path(__file__).parent, Path(opsets.__file__).parent):
        content.update(repr([file.stat().st_mtime_ns for file in sorted(folder.rglob("*.py"))]).encode())
    for file in dict.fromkeys(file for path in opened.paths for file in _files(path)):
        status = file.stat()
        content.update(ascii((file.name, status.st_size)).encode())
        if (
            status.st_size > _HASHED_WHOLE or file.is_symlink()
        ):  # A link may lead anywhere, so it stays unread.
            content.update(repr((status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode())
        else:
            content.update(file.read_bytes())
    return slot.hexdigest()[:20], content.hexdigest()[:20]


def _files(path: Path) -> Iterator[Path]:
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (file for file in paths if file.is_file())
