"""Keeps the cache within its limits, and empties it. What a run is using stays until that run ends."""

import os
from contextlib import suppress
from pathlib import Path

from mil2onnx.cache.locations import cache_limit, entries_dir
from mil2onnx.cache.records import Record, discard, is_recorded, size_of
from mil2onnx.disk.held_folders import delete_unless_held

_MOST_ENTRIES = 1000  # Kept small, as each run reads the record of every entry.


def tidy() -> None:
    """Deletes what is of no use any more, and then what was used least recently."""
    limit, total, count = cache_limit(), 0, 0
    for folder in _latest_first():
        with suppress(OSError):
            if not is_recorded(folder):  # It is being made, or its run was killed.
                delete_unless_held(folder, is_recorded)
                continue
            record = Record.read(folder)
            if record and record.size <= limit and record.has_its_sources():
                total, count = total + record.size, count + 1
                if total <= limit and count <= _MOST_ENTRIES:
                    continue
            discard(folder)


def clear() -> int:
    """Empties the cache, and returns the bytes freed."""
    freed = 0
    for folder in _latest_first():
        size = size_of(folder)
        discard(folder)
        freed += max(size - size_of(folder), 0)
    with suppress(OSError):
        entries_dir().rmdir()
    return freed


def _latest_first() -> list[Path]:
    last_uses = {}
    with suppress(OSError), os.scandir(entries_dir()) as found:
        for each in found:
            with suppress(OSError):  # Another run may be deleting it.
                if each.is_dir(follow_symlinks=False):
                    last_uses[Path(each)] = each.stat().st_mtime_ns
    return sorted(last_uses, key=last_uses.__getitem__, reverse=True)
