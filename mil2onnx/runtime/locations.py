"""Where mil2onnx keeps files between runs."""

import contextlib
import os
import shutil
from pathlib import Path

import platformdirs

from mil2onnx.errors import system_errors
from mil2onnx.options import PROVIDERS

_CACHE_PARTS = ("models", *PROVIDERS)  # A provider keeps what it compiles under its own name.


def cache_dir() -> Path:
    """The folder of converted models, and of those that providers have compiled."""
    return Path(
        os.environ.get("MIL2ONNX_CACHE_DIR") or platformdirs.user_cache_dir("mil2onnx", appauthor=False)
    )


def mark_used(entry: Path, most_kept: int) -> None:
    """Deletes the entries beside it that were used least recently. Names with a dot are not entries yet."""
    with contextlib.suppress(OSError):  # Another run may be doing the same.
        os.utime(entry)
        others = [each for each in entry.parent.iterdir() if each != entry and not each.name.startswith(".")]
        for stale in sorted(others, key=lambda each: each.stat().st_mtime_ns, reverse=True)[most_kept - 1 :]:
            shutil.rmtree(stale, ignore_errors=True)


def clear_cache() -> int:
    """Empty the cache, leaving anything else in its folder. Returns the bytes freed."""
    freed = 0
    with system_errors():
        for folder in (cache_dir() / part for part in _CACHE_PARTS):
            if folder.is_dir():
                freed += sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
                shutil.rmtree(folder)
    return freed
