"""Folders that nobody deletes while a run uses them. A hold ends with its process, however that ends.

Each hold is a lock file of its own beside the folder, so any number of runs may hold one folder.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

_SCRATCH_PREFIX = "mil2onnx-tmp"


def _never(_: Path) -> bool:
    return False


class HeldFolder:
    """Holds a folder until it is released or dropped. The last holder deletes it, unless it `is_kept`."""

    def __init__(self, path: Path, is_kept: Callable[[Path], bool] = _never) -> None:
        self.path = path
        lock = FileLock(f"{path}.{os.urandom(8).hex()}.lock", thread_local=False)
        self.release = weakref.finalize(self, _release, lock, path, is_kept)
        with suppress(OSError):  # The folder may be on a disk that is read-only, or that has no locks.
            lock.acquire(timeout=0)

    @classmethod
    def create(cls, parent: Path, prefix: str, is_kept: Callable[[Path], bool] = _never) -> "HeldFolder":
        """Makes a new folder. It is held before it exists, so that no other run takes it for abandoned."""
        held = cls(parent / f"{prefix}-{os.urandom(8).hex()}", is_kept)
        held.path.mkdir(mode=0o700)
        return held


def scratch_folder() -> HeldFolder:
    """A temporary folder. Those that killed runs have left are deleted first."""
    parent = Path(tempfile.gettempdir())
    for folder in parent.glob(f"{_SCRATCH_PREFIX}-{'[0-9a-f]' * 16}"):
        delete_unless_held(folder)
    return HeldFolder.create(parent, _SCRATCH_PREFIX)


def delete_unless_held(folder: Path, is_kept: Callable[[Path], bool] = _never) -> None:
    for file in folder.parent.glob(f"{folder.name}.*.lock"):
        try:
            with FileLock(file, timeout=0):
                pass
            file.unlink(missing_ok=True)
        except OSError:  # The lock's Timeout is an OSError too.
            return
    if not is_kept(folder):  # Its maker may have finished it meanwhile.
        shutil.rmtree(folder, ignore_errors=True)


def release_and_delete(lock: BaseFileLock) -> None:
    with suppress(OSError):
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _release(lock: BaseFileLock, folder: Path, is_kept: Callable[[Path], bool]) -> None:
    release_and_delete(lock)
    if not is_kept(folder):
        delete_unless_held(folder, is_kept)
