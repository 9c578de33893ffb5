"""A file or a pipe that holds an input."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, system_errors

_HEAD_BYTES = 64


@dataclass(frozen=True)
class InputFile:
    """An input's file, which can be read many times. What came through a pipe is kept for that."""

    path: Path
    piped: bytes | None = field(default=None, repr=False)

    @classmethod
    def at(cls, place: Any) -> Self:
        """The file at a path, or what a binary stream holds."""
        if isinstance(place, cls):
            return place
        if hasattr(place, "read"):
            return cls.from_stream(
                Path("standard input" if place is getattr(sys.stdin, "buffer", None) else "a stream"), place
            )
        path = Path(place)
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return cls(path)
        with system_errors(), path.open("rb") as stream:
            return cls.from_stream(path, stream)

    @classmethod
    def from_stream(cls, path: Path, stream: BinaryIO) -> Self:
        data = stream.read(limits.PIPED_BYTES + 1)
        if len(data) > limits.PIPED_BYTES:
            raise Mil2OnnxError(f"{path} gives over {limits.size_text(limits.PIPED_BYTES)}: use a file")
        return cls(path, data)

    def __str__(self) -> str:
        return printable(str(self.path))

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.piped is None else io.BytesIO(self.piped)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path for a C library, which would swallow errors and Ctrl-C if it read a Python stream."""
        if self.piped is None:
            yield self.path
            return
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "piped").write_bytes(self.piped)
            yield Path(folder, "piped")

    def head(self) -> bytes:
        """The start of the file, which is enough to tell its format."""
        with system_errors(), self.open() as stream:
            return stream.read(_HEAD_BYTES)


def is_pipe(value: object) -> bool:
    """Whether it is a stream, or the path of something that is neither a file nor a folder."""
    if not isinstance(value, str | os.PathLike):
        return hasattr(value, "read")
    return os.path.exists(value) and not (os.path.isfile(value) or os.path.isdir(value))  # noqa: PTH110, PTH112, PTH113
