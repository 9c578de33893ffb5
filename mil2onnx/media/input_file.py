"""A file or a pipe that holds an input."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.options import PathLike

_HEAD_BYTES = 64


@dataclass(frozen=True)
class InputFile:
    """It can be read any number of times. A pipe cannot, so what came through it is kept."""

    path: Path
    piped: bytes | None = field(default=None, repr=False)

    @classmethod
    def at(cls, place: PathLike) -> Self:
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

    def head(self) -> bytes:
        """Enough of its start to tell the format."""
        with system_errors(), self.open() as stream:
            return stream.read(_HEAD_BYTES)
