"""Keeps what was made from a source, until the source or the converter changes.

An entry records which files it was made from, so that finding it again needs no parsing.
"""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from mil2onnx.cache.locations import cache_dir, cache_limit, models_dir
from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.limits import size_text
from mil2onnx.runtime import entries, eviction
from mil2onnx.runtime.entries import Findings, Record
from mil2onnx.runtime.leases import LEASE_FILE, Lease
from mil2onnx.version import __version__

CURE = "free some space, as 'mil2onnx cache clear' does, or set MIL2ONNX_CACHE_DIR to another folder"


class CacheError(Mil2OnnxError):
    """The cache cannot take an entry, where another folder might."""


def identity(path: Path) -> str:
    """A file keeps its own folder, as two links to one program may lie beside different weights."""
    return os.path.realpath(path) if path.is_dir() else str(Path(os.path.realpath(path.parent), path.name))


def system_cause(error: BaseException) -> OSError | None:
    """The system's own error, if that is what lies behind this one."""
    cause: BaseException | None = error
    while isinstance(cause, Mil2OnnxError):
        cause = cause.__cause__
    return cause if isinstance(cause, OSError) else None


class Slot:
    """The place for one request of one source. It holds an entry for the source as it last was."""

    def __init__(self, source: Path, request: object, is_pinned: bool = False) -> None:
        self._name = hashlib.sha256(ascii((identity(source), request)).encode()).hexdigest()[:20]
        self._is_pinned = is_pinned

    def find(self) -> tuple[Lease, Findings] | None:
        """An entry that is outdated or damaged is discarded."""
        with suppress(OSError):
            for folder in sorted(models_dir().glob(f"{self._name}-*")):
                if entries.is_recorded(folder):
                    if found := _if_valid(folder):
                        eviction.mark_used(folder)
                        return found
                    entries.discard(folder)
        return None

    def fill(self, make: Callable[[Path], Findings | None]) -> Lease:
        """`make` writes into a folder. If it returns None, that folder lasts only as long as its lease."""
        lease = None
        try:
            models_dir().mkdir(parents=True, exist_ok=True, mode=0o700)
            lease = entries.create(models_dir(), self._name)
            if findings := make(lease.folder):
                self._record(lease.folder, findings)
        except BaseException as error:
            is_deleted = lease is not None and not os.path.lexists(lease.folder / LEASE_FILE)
            if lease:
                lease.release()
            if reason := _reason_for(error, is_deleted):
                raise CacheError(f"cannot use the cache in {cache_dir()} ({reason})") from error
            raise
        eviction.tidy()
        return lease

    def _record(self, folder: Path, findings: Findings) -> None:
        size, limit = entries.size_of(folder), cache_limit()
        if size <= limit:
            record = Record(
                findings=findings,
                converter=_converter(),
                files=entries.file_digests(folder),
                size=size,
                is_pinned=self._is_pinned,
            )
            entries.write_record(folder, record)
        elif limit:
            warnings.warn(
                f"the converted model takes {size_text(size)}, more than the cache's limit of "
                f"{size_text(limit)}, so every run converts it again: raise MIL2ONNX_CACHE_LIMIT",
                Mil2OnnxWarning,
                stacklevel=2,
            )


def _reason_for(error: BaseException, is_deleted: bool) -> str | None:
    """None if making the entry would have failed in any folder."""
    if cause := system_cause(error):
        return cause.strerror or str(cause)
    return "it was deleted" if is_deleted and isinstance(error, Mil2OnnxError) else None


def _if_valid(folder: Path) -> tuple[Lease, Findings] | None:
    with suppress(OSError):
        lease, record = entries.lease(folder), entries.read_record(folder)
        if (
            record
            and record.converter == _converter()
            and all(Snapshot.of(Path(path)).digest == then for path, then in record.findings.digests.items())
            and record.files == entries.file_digests(folder)
        ):
            return lease, record.findings
        lease.release()
    return None


def _converter() -> str:
    return f"{__version__} {_code_stamp()}"


@cache
def _code_stamp() -> str:
    """Two installs from git may share a version, so the time stamps of the code count too."""
    folders = [Path(__file__).parents[1]]
    if not (folders[0] / "opsets").is_dir():  # In a checkout it lies beside the package.
        folders.append(folders[0].parent / "opsets")
    stamps = [file.stat().st_mtime_ns for folder in folders for file in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:20]
