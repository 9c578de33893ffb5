"""Remembers which files of a folder mil2onnx wrote, so that a later run replaces only those."""

import json
import os
from contextlib import suppress
from pathlib import Path

from mil2onnx.disk.staging import replacing
from mil2onnx.errors import Mil2OnnxError

RECORD_NAME = ".mil2onnx-written"


class OwnFiles:
    """A record of each written file's size and time. A file that was edited since is no longer ours."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._record = folder, folder / RECORD_NAME
        self._lines: set[bytes] = set()
        if self._record.is_symlink():
            raise Mil2OnnxError(f"{self._record} is a link, and mil2onnx needs that name: remove it")
        with suppress(FileNotFoundError, NotADirectoryError):
            self._lines = set(self._record.read_bytes().splitlines())

    def has(self, path: Path) -> bool:
        return os.path.lexists(path) and self._line(path, path) in self._lines

    def require_replaceable(self, path: Path) -> None:
        """Refuses a file that we did not write, unless it is empty."""
        if os.path.lexists(path) and path.lstat().st_size and not self.has(path):
            raise Mil2OnnxError(
                f"{path} exists, and is not as an earlier run wrote it: move it, or choose another `output`"
            )

    def claim(self, path: Path, finished: Path) -> None:
        """Records a file before it moves to `path`, so that no crash leaves one of ours unrecorded."""
        self.require_replaceable(path)
        line = self._line(path, finished)
        with self._record.open("ab") as record:
            record.write(b"\n" + line)  # The line before may have been cut short.
        self._lines.add(line)

    def forget_replaced(self) -> None:
        """Drops the lines of files that are gone or replaced, so that the record does not grow."""
        lines = self._record.read_bytes().splitlines()
        with replacing(self._record) as scratch:
            scratch.write_bytes(b"\n".join(line for line in lines if self._is_current(line)))

    def _is_current(self, line: bytes) -> bool:
        with suppress(LookupError, OSError, TypeError, ValueError):
            path = self._folder / json.loads(line)[0]
            return self._line(path, path) == line
        return False

    def _line(self, path: Path, content: Path) -> bytes:
        status = content.lstat()
        return json.dumps(
            [path.relative_to(self._folder).as_posix(), status.st_size, status.st_mtime_ns]
        ).encode()
