"""Keeps the cache within its limits, and empties it. What a run is using stays until that run ends."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mil2onnx import limits
from mil2onnx.cache.locations import cache_dir, cache_limit, models_dir
from mil2onnx.errors import system_errors
from mil2onnx.options import PROVIDERS
from mil2onnx.runtime import entries, leases

_MOST_ENTRIES = 1000  # Each run reads the records of all.


def tidy() -> None:
    """Sweeps what is of no use any more, and then evicts what was used least recently."""
    sizes = _useful_entries() | {folder: entries.size_of(folder) for folder in _compiled_folders()}
    limit, total, count = cache_limit(), 0, 0
    for folder in _latest_first(sizes):
        if sizes[folder] <= limit:  # One that could never fit pushes no other out.
            total, count = total + sizes[folder], count + 1
        if sizes[folder] > limit or total > limit or count > _MOST_ENTRIES:
            entries.discard(folder)


def keep_latest(parent: Path, count: int) -> None:
    """Evicts all but `count` of the folders in `parent`."""
    for folder in _latest_first(_folders_in(parent))[count:]:
        entries.discard(folder)


def mark_used(folder: Path) -> None:
    with suppress(OSError):  # A cache that cannot be written to can still be read.
        os.utime(folder)


def clear_cache() -> int:
    """Empty the cache, leaving anything else in its folder. Returns the bytes freed."""
    freed = 0
    for folder in _folders_in(models_dir()) + _compiled_folders():
        size = entries.size_of(folder)
        with system_errors():
            entries.delete_record(folder)
        leases.remove_unless_leased(folder)
        freed += max(size - entries.size_of(folder), 0)
    for part in (models_dir(), *(cache_dir() / provider for provider in PROVIDERS)):
        for folder in (*_folders_in(part), part):  # Only those that are empty go.
            with suppress(OSError):
                folder.rmdir()
    return freed


def _useful_entries() -> dict[Path, int]:
    """With their sizes. The others are deleted."""
    records = {}
    slots: set[str] = set()
    for folder in sorted(_folders_in(models_dir())):  # Runs that sweep at once must pick the same twin.
        record, slot = entries.read_record(folder), folder.name.partition("-")[0]
        if record is None:
            leases.remove_if_abandoned(folder)
        elif slot in slots or not all(map(os.path.exists, record.findings.digests)):
            entries.discard(folder)
        else:
            slots.add(slot)
            records[folder] = record
    pinned: Counter[frozenset[str]] = Counter()
    for folder in _latest_first(folder for folder, record in records.items() if record.is_pinned):
        source = frozenset(records[folder].findings.digests)
        pinned[source] += 1
        if pinned[source] > limits.PINNED_SHAPES:
            entries.discard(folder)
            del records[folder]
    return {folder: record.size for folder, record in records.items()}


def _compiled_folders() -> list[Path]:
    """A provider keeps what it compiles under its own name, by the version of ONNX Runtime."""
    versions = (version for provider in PROVIDERS for version in _folders_in(cache_dir() / provider))
    return [folder for version in versions for folder in _folders_in(version)]


def _folders_in(parent: Path) -> list[Path]:
    try:
        with os.scandir(parent) as found:
            return [parent / each.name for each in found if each.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _latest_first(folders: Iterable[Path]) -> list[Path]:
    last_uses = {}
    for folder in folders:
        with suppress(OSError):
            last_uses[folder] = folder.stat().st_mtime_ns
    return sorted(last_uses, key=last_uses.__getitem__, reverse=True)
