"""Unpacks a zip that cannot be trusted."""

import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.readers.folder import Folder


def extract(path: Path, destination: Path) -> None:
    destination.mkdir()
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            _check_size(entries, path, destination)
            targets = [_target(entry, Folder(destination)) for entry in entries]
            for entry, target in zip(entries, targets):
                target.parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the size that the entry declares, which was checked.
                with archive.open(entry) as packed, target.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked, limits.MIB)
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
        raise Mil2OnnxError(f"{path} is a damaged or unsupported zip: {printable(str(error))}") from None


def _check_size(entries: list[zipfile.ZipInfo], path: Path, destination: Path) -> None:
    if len(entries) > limits.ZIP_ENTRIES:
        raise Mil2OnnxError(f"{len(entries)} files are over the limit of {limits.ZIP_ENTRIES} in a zip")
    total = sum(entry.file_size for entry in entries)
    limit = min(max(path.stat().st_size * limits.ZIP_RATIO, limits.ZIP_BYTES_AT_ANY_RATIO), limits.ZIP_BYTES)
    if total > limit:
        raise Mil2OnnxError(
            f"it expands to {limits.excess(total, limit)} for a zip of its size; "
            "if you trust it, unpack it yourself"
        )
    if total > shutil.disk_usage(destination).free:
        raise Mil2OnnxError(f"there is no room for its {limits.size_text(total)} in {destination.parents[1]}")


def _target(entry: zipfile.ZipInfo, folder: Folder) -> Path:
    name = printable(entry.filename)
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise Mil2OnnxError(f"'{name}' is a symbolic link, which could lead outside the model's folder")
    if entry.flag_bits & 1:
        raise Mil2OnnxError(f"'{name}' is encrypted with a password; unpack the zip yourself")
    # The other methods decompress a block whole, however large, before its size is checked.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Mil2OnnxError(f"'{name}' uses an unusual compression method; unpack the zip yourself")
    return folder.locate(entry.filename)
