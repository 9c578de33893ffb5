"""The record that makes a folder an entry of the cache.

It is written last and deleted first, so nobody finds an entry that is not whole.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from mil2onnx.disk.held_folders import delete_unless_held
from mil2onnx.disk.snapshot import ABSENT, Snapshot
from mil2onnx.version import __version__

_RECORD = "record"


@dataclass(frozen=True, kw_only=True)
class Record:
    sources: dict[str, str]  # The digests of the user's files and folders that it was made from, by path.
    facts: Any
    converter: str
    files: dict[str, str]  # The digests of the entry's own files, by name.
    size: int

    @classmethod
    def of(cls, folder: Path, sources: dict[str, str], facts: Any) -> "Record":
        files, size = _file_digests(folder), size_of(folder)
        return cls(sources=sources, facts=facts, converter=_converter(), files=files, size=size)

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        """The folder's record, or None if it is missing or damaged, or has another release's fields."""
        with suppress(OSError, TypeError):
            checksum, _, text = (folder / _RECORD).read_bytes().partition(b"\n")
            if checksum == xxhash.xxh3_64_hexdigest(text).encode():
                return cls(**json.loads(text))
        return None

    def write(self, folder: Path) -> None:
        text = json.dumps(asdict(self)).encode()
        unfinished = folder / f"{_RECORD}.part"
        unfinished.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        unfinished.rename(folder / _RECORD)

    def has_its_sources(self) -> bool:
        """Whether they still exist. Some never did, and are listed so that it shows if they appear."""
        return all(os.path.exists(path) or digest == ABSENT for path, digest in self.sources.items())  # noqa: PTH110

    def is_current(self, folder: Path) -> bool:
        """Whether mil2onnx, the sources and the entry's files are all as they were."""
        return (
            self.converter == _converter()
            and all(Snapshot.of(Path(path)).digest == digest for path, digest in self.sources.items())
            and self.files == _file_digests(folder)
        )


def is_recorded(folder: Path) -> bool:
    return os.path.lexists(folder / _RECORD)


def discard(folder: Path) -> None:
    """Takes an entry out of the cache. If runs are using it, the last of them deletes it."""
    (folder / _RECORD).unlink(missing_ok=True)
    delete_unless_held(folder, is_recorded)


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # Another run may be deleting it.
                size += Path(parent, name).lstat().st_size
    return size


def _file_digests(folder: Path) -> dict[str, str]:
    """The digest of each file in an entry, but not of subfolders, which a provider manages itself."""
    return {x.name: Snapshot.of(x).digest for x in folder.iterdir() if x.is_file() and x.name != _RECORD}


def _converter() -> str:
    return f"{__version__} {_code_stamp()}"


@cache
def _code_stamp() -> str:
    """A digest of the code's time stamps, as two installs from git may share a version."""
    folders = [Path(__file__).parents[1]]
    if not (folders[0] / "opsets").is_dir():  # In a checkout it lies beside the package.
        folders.append(folders[0].parent / "opsets")
    stamps = [stamp for folder in folders for stamp in _stamps_in(folder)]
    return hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()[:20]


def _stamps_in(folder: str | Path) -> Iterator[int]:
    """Walks the code with scandir, as Path.rglob would add a twentieth to a small model's run."""
    for each in list(os.scandir(folder)):
        if each.name.endswith(".py"):
            yield each.stat().st_mtime_ns
        elif each.is_dir() and each.name != "__pycache__":
            yield from _stamps_in(each.path)
