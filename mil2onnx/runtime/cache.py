"""Keeps what was made from a source, until the source or the converter changes.

An entry records which files it was made from, so that finding it again needs no parsing.
"""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxWarning
from mil2onnx.runtime.locations import cache_dir, mark_used
from mil2onnx.version import __version__

_HASHED_WHOLE = 32 * limits.MIB  # A larger file is known by its size and time stamps.
_RECORD = "record.json"


@dataclass(frozen=True)
class Record:
    """What making an entry found out about its source."""

    paths: list[str]  # The files and folders that were read.
    ops: list[str]
    notices: list[str]


def identity(path: Path) -> str:
    """A file keeps its own folder, as two links to one program may lie beside different weights."""
    return os.path.realpath(path) if path.is_dir() else str(Path(os.path.realpath(path.parent), path.name))


class Slot:
    """The place for one request of one source. It holds an entry for the source as it last was."""

    def __init__(self, source: Path, request: object, most_kept: int | None = None) -> None:
        """With `most_kept`, a source keeps only that many of its entries that were made with a limit."""
        self._folder, self._most_kept = cache_dir() / "models", most_kept
        if most_kept:
            self._folder /= f"limited.{_digest(identity(source))}"
        self._name = _digest((identity(source), request))

    def find(self) -> tuple[Path, Record] | None:
        for entry in self._folder.glob(f"{self._name}-*"):
            if (record := _whole_record(entry)) and entry == self._entry_for(record):
                return self._used(entry), record
        return None

    def is_writable(self) -> bool:
        try:
            (cache_dir() / "models").mkdir(parents=True, exist_ok=True, mode=0o700)
            self._folder.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            advice = f"cannot use the cache in {self._folder} ({error.strerror}): set MIL2ONNX_CACHE_DIR"
            warnings.warn(advice, Mil2OnnxWarning, 2)
            return False
        return True

    def fill(self, make: Callable[[Path], Record]) -> Path:
        """`make` writes into a folder. That appears whole, by one rename, so runs at once need no lock."""
        with tempfile.TemporaryDirectory(prefix=".", dir=self._folder, ignore_cleanup_errors=True) as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            record = make(new)
            (new / _RECORD).write_text(json.dumps({**asdict(record), "sizes": _sizes(new)}), encoding="ascii")
            entry = self._entry_for(record)
            try:
                if entry.exists() and not _whole_record(entry):
                    entry.rename(Path(scratch, "damaged"))
                new.rename(entry)
            except OSError:
                if not _whole_record(entry):  # Otherwise another run was first, with the same bytes.
                    raise
        for outdated in set(self._folder.glob(f"{self._name}-*")) - {entry}:
            shutil.rmtree(outdated, ignore_errors=True)
        return self._used(entry)

    def _used(self, entry: Path) -> Path:
        if self._most_kept:
            mark_used(entry, self._most_kept)
        return entry

    def _entry_for(self, record: Record) -> Path:
        return self._folder / f"{self._name}-{_content_key(record.paths)}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def _sizes(entry: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in entry.iterdir() if file.name != _RECORD}


def _whole_record(entry: Path) -> Record | None:
    """None if the entry is damaged, as cleaners and full disks leave them."""
    try:
        fields = json.loads((entry / _RECORD).read_bytes())
        return Record(**fields) if fields.pop("sizes") == _sizes(entry) else None
    except (OSError, AttributeError, LookupError, TypeError, ValueError):
        return None


@cache
def _converter_stamp() -> str:
    """Two installs from git may share a version, so the time stamps of the code count too."""
    folders = [Path(__file__).parents[1]]
    if not (folders[0] / "opsets").is_dir():  # In a checkout it lies beside the package.
        folders.append(folders[0].parent / "opsets")
    return repr([file.stat().st_mtime_ns for folder in folders for file in sorted(folder.rglob("*.py"))])


def _content_key(paths: Sequence[str]) -> str:
    content = hashlib.sha256(f"{__version__} {_converter_stamp()}".encode())
    for file in dict.fromkeys(file for path in paths for file in _files(Path(path))):
        status = file.stat()
        content.update(ascii((file.name, status.st_size)).encode())
        # A link may lead anywhere, so it stays unread.
        if status.st_size > _HASHED_WHOLE or file.is_symlink():
            content.update(repr((status.st_ino, status.st_mtime_ns, status.st_ctime_ns)).encode())
        else:
            content.update(file.read_bytes())
    return content.hexdigest()[:20]


def _files(path: Path) -> Iterator[Path]:
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (file for file in paths if file.is_file())
