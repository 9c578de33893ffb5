"""One store for all that is kept between runs: converted files, what providers compile, and verdicts.

An entry records which of the user's files it was made from, so that finding it again needs no parsing.
"""

import errno
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from mil2onnx.cache import eviction
from mil2onnx.cache.locations import cache_dir, cache_limit, entries_dir
from mil2onnx.cache.records import Record, discard, is_recorded
from mil2onnx.disk.held_folders import HeldFolder, release_and_delete, scratch_folder
from mil2onnx.errors import Mil2OnnxError, warn
from mil2onnx.limits import size_text

_CURE = "free some space, as 'mil2onnx cache clear' does, or set MIL2ONNX_CACHE_DIR to another folder"
# ENOENT is what `tempfile` reports if it can write in none of the usual folders.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT)


@dataclass(frozen=True)
class Findings:
    """What making an entry found out."""

    sources: dict[str, str] | None  # The digests of what was read, by path. None keeps it out of the cache.
    facts: Any = None  # Anything that JSON holds.


@dataclass(frozen=True)
class Entry:
    folder: HeldFolder
    findings: Findings


Maker = Callable[[Path], Findings]  # It writes the entry's files into the folder.


def find(key: object) -> Entry | None:
    """The entry for a key, if there is one. One that is outdated or damaged is discarded."""
    with suppress(OSError):
        for path in filter(is_recorded, sorted(entries_dir().glob(f"{_name(key)}-{'[0-9a-f]' * 16}"))):
            folder, record = HeldFolder(path, is_recorded), Record.read(path)
            if record and record.is_current(path):
                with suppress(OSError):  # A cache that cannot be written to can still be read.
                    os.utime(path)
                return Entry(folder, Findings(record.sources, record.facts))
            discard(path)
    return None


def fetch(key: object, make: Maker) -> Entry:
    """The entry for a key, which is made if need be. If the cache cannot take it, it is a temporary one."""
    try:
        entry = find(key) or _add(key, make)
    except (Mil2OnnxError, OSError) as error:
        if not (cause := _system_cause(error)):
            raise
        refusal = f"cannot use the cache in {cache_dir()} ({cause.strerror or cause})"
        del cause  # It would form a cycle with this frame, and keep the temporary folder for longer.
        return _without_cache(make, refusal)
    eviction.tidy()
    return entry


def temporary(make: Maker) -> Entry:
    """An entry outside the cache, whose folder lasts for as long as it is held."""
    return _filled(scratch_folder(), make)


def _add(key: object, make: Maker) -> Entry:
    entries_dir().mkdir(parents=True, exist_ok=True, mode=0o700)
    with _only_maker(key):
        if entry := find(key):
            return entry
        entry = _filled(HeldFolder.create(entries_dir(), _name(key), is_recorded), make)
        if entry.findings.sources is not None:
            record, limit = Record.of(entry.folder.path, **vars(entry.findings)), cache_limit()
            if record.size <= limit > 0:
                record.write(entry.folder.path)
            elif limit:
                warn(
                    f"the converted model takes {size_text(record.size)}, more than the cache's limit of "
                    f"{size_text(limit)}, so every run converts it again: raise MIL2ONNX_CACHE_LIMIT"
                )
        return entry


@contextmanager
def _only_maker(key: object) -> Iterator[None]:
    """Waits for any other run that is making this entry."""
    lock = FileLock(entries_dir() / f"{_name(key)}.lock")
    try:
        with suppress(OSError):  # Without locks, the work is only done twice.
            lock.acquire()
        yield
    finally:
        release_and_delete(lock)


def _filled(folder: HeldFolder, make: Maker) -> Entry:
    try:
        return Entry(folder, make(folder.path))
    except BaseException as error:
        was_deleted = isinstance(error, Mil2OnnxError) and not folder.path.exists()
        folder.release()  # Or the error's traceback would keep the folder held.
        if was_deleted:
            raise FileNotFoundError(errno.ENOENT, "its folder was deleted") from error
        raise


def _without_cache(make: Maker, refusal: str) -> Entry:
    try:
        entry = temporary(make)
    except (Mil2OnnxError, OSError) as error:
        if (cause := _system_cause(error)) and cause.errno in _NO_ROOM:
            raise Mil2OnnxError(f"{refusal}, nor the temporary folder ({cause.strerror}): {_CURE}") from error
        raise
    warn(f"{refusal}, so this run does without it: {_CURE}")
    return entry


def _system_cause(error: BaseException | None) -> OSError | None:
    """The system's own error, if that is what lies behind this one."""
    while isinstance(error, Mil2OnnxError):
        error = error.__cause__
    return error if isinstance(error, OSError) else None


def _name(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:20]
