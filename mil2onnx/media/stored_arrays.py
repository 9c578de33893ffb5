"""Arrays in .npy and .npz files. Nothing is ever unpickled, and a large one is read only when it is used."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from numpy.lib import format as npy

from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array

MAGIC = (npy.MAGIC_PREFIX, b"PK\x03\x04", b"PK\x05\x06")
_MOST_READ_AT_ONCE = 1 << 22  # In elements.
_DAMAGE = (ValueError, EOFError, OverflowError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError)


@dataclass(frozen=True)
class Unread:
    """An array of which only the header has been read, so that a wrong shape is refused quickly."""

    file: InputFile
    member: str | None  # Of an .npz.
    shape: tuple[int, ...]

    @cached_property
    def array(self) -> Array:
        with _reading(self.file) as stream:
            return npy.read_array(zipfile.ZipFile(stream).open(self.member) if self.member else stream)

    def __array__(self, *_: Any, **__: Any) -> Array:
        return self.array


def read(file: InputFile) -> Any:
    """The array of an .npy, or those of an .npz by name."""
    with _reading(file) as stream:
        if file.head().startswith(npy.MAGIC_PREFIX):
            return _array(file, None, stream)
        archive = zipfile.ZipFile(stream)
        return {
            name.removesuffix(".npy"): _array(file, name, archive.open(name)) for name in archive.namelist()
        }


def _array(file: InputFile, member: str | None, stream: IO[bytes]) -> Array | Unread:
    if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise Mil2OnnxError(f"cannot read {file}: it is a zip, but no .npz (save a spreadsheet as CSV)")
    read_header = npy.read_array_header_1_0 if stream.read(2) == b"\1\0" else npy.read_array_header_2_0
    shape = read_header(stream)[0]
    if _MOST_READ_AT_ONCE < math.prod(shape) < 1 << 56 and min(shape) > 0:
        return Unread(file, member, shape)
    stream.seek(0)
    return npy.read_array(stream)


@contextmanager
def _reading(file: InputFile) -> Iterator[IO[bytes]]:
    with system_errors(), file.open() as stream:
        try:
            yield stream
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
            raise Mil2OnnxError(f"cannot read {file} as .npy or .npz: {printable(str(error))}") from None
