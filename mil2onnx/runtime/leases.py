"""Keeps a folder from being deleted while a run uses it. A lease ends with its process, however that ends.

A lease is an open file in the folder. Windows refuses to delete such a file. Elsewhere it is locked.
"""

import os
import shutil
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LEASE_FILE = "lease"
_ABANDONED_AFTER_SECONDS = 24 * 3600

if sys.platform == "win32":

    def _lock(descriptor: int, exclusively: bool) -> None:
        pass

else:
    import fcntl

    def _lock(descriptor: int, exclusively: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusively else fcntl.LOCK_SH)


class Lease:
    """Lasts until `release` is called or the object is dropped. Any number of runs may lease one folder."""

    def __init__(self, folder: Path, afterwards: Callable[[Path], object] | None = None) -> None:
        """Raises FileNotFoundError if the folder is being deleted."""
        self.folder = folder
        descriptor = os.open(folder / LEASE_FILE, os.O_RDONLY)
        self.release = weakref.finalize(self, _release, descriptor, folder, afterwards)
        with suppress(OSError):  # Some network drives have no locks.
            _lock(descriptor, exclusively=False)
        (folder / LEASE_FILE).stat()


def make_leasable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    (folder / LEASE_FILE).touch()


def remove_unless_leased(folder: Path) -> None:
    if not _is_leased(folder, when_unknown=False):
        shutil.rmtree(folder, ignore_errors=True)


def remove_if_abandoned(folder: Path) -> None:
    """For a folder that a run may have only just made, or that a release with no leases is using."""
    with suppress(OSError):
        is_recent = time.time() - folder.stat().st_mtime < _ABANDONED_AFTER_SECONDS
        if not _is_leased(folder, when_unknown=is_recent):
            shutil.rmtree(folder, ignore_errors=True)


def _is_leased(folder: Path, when_unknown: bool) -> bool:
    """If it is not, its lease file is deleted, so that nobody leases it from now on."""
    if folder.is_symlink():
        return True
    try:
        if sys.platform == "win32":
            (folder / LEASE_FILE).unlink()
        else:
            with (folder / LEASE_FILE).open("r+b") as file:
                _lock(file.fileno(), exclusively=True)
                (folder / LEASE_FILE).unlink()
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return when_unknown
    return False


def _release(descriptor: int, folder: Path, afterwards: Callable[[Path], object] | None) -> None:
    os.close(descriptor)
    if afterwards:
        afterwards(folder)
