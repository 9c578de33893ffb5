"""How a file or a folder is at one moment, so that a later change shows."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import xxhash

from mil2onnx import limits

ABSENT = xxhash.xxh3_128_hexdigest(b"")  # The digest of a path that does not exist.
_READ_WHOLE = 32 * limits.MIB
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # A larger file is sampled in this many places, of this size.


@dataclass(frozen=True)
class Snapshot:
    digest: str  # Of the content of small files, and of the time stamps and samples of large ones.
    stamps: str  # A digest of the time stamps, which differs even after a change that was undone.

    @classmethod
    def of(cls, path: Path) -> "Snapshot":
        """Takes a snapshot. A path that does not exist has that of an empty folder."""
        content, stamps = xxhash.xxh3_128(), xxhash.xxh3_128()
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            try:
                if file.is_file():
                    status = file.stat()
                    stamp = repr((status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode()
                    stamps.update(stamp)
                    content.update(ascii((file.relative_to(path).parts, status.st_size)).encode())
                    content.update(_bytes_to_hash(file, status, stamp))
            except (FileNotFoundError, PermissionError):
                continue  # If the model needs this file, its reader will say so.
        return cls(content.hexdigest(), stamps.hexdigest())


def _bytes_to_hash(file: Path, status: os.stat_result, stamp: bytes) -> bytes:
    if file.is_symlink():  # A link may lead anywhere, so it stays unread.
        return stamp
    with file.open("rb") as stream:
        if status.st_size <= _READ_WHOLE:
            return hashlib.file_digest(stream, xxhash.xxh3_128).digest()
        samples = [stamp]
        for index in range(_SAMPLES):
            stream.seek((status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1))
            samples.append(stream.read(_SAMPLE_BYTES))
    return b"".join(samples)


def identity(path: Path) -> str:
    """The path that tells a source from others. Two links to one program may lie beside different weights."""
    return os.path.realpath(path) if path.is_dir() else str(Path(os.path.realpath(path.parent), path.name))
