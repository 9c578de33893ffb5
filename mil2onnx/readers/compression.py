"""Files that gzip, xz or bzip2 compressed, which are read as what they hold."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable

SUFFIXES = (".gz", ".xz", ".bz2")
_OPENERS: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    rb"\x1f\x8b\x08": gzip.GzipFile,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
}


def _opener(path: Path) -> Callable[[Path], BufferedIOBase] | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((opener for mark, opener in _OPENERS.items() if re.match(mark, start)), None)


def is_compressed(path: Path) -> bool:
    return _opener(path) is not None


@contextmanager
def open_content(path: Path) -> Iterator[BufferedIOBase]:
    """What the file holds, whether or not it is compressed."""
    opener = _opener(path)
    try:
        with opener(path) if opener else path.open("rb") as content:
            yield content
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno is not None:  # The system failed, and not the data.
            raise
        raise Mil2OnnxError(f"{printable(str(path))} is damaged or cut short: {error}") from None


def head(path: Path) -> bytes:
    """The start of a file's content, which is enough to tell its kind."""
    with open_content(path) as content:
        return content.read(512)


def most_unpacked(path: Path) -> int:
    """How many bytes an archive or a compressed file of this size may expand to."""
    by_ratio = max(path.stat().st_size * limits.ZIP_RATIO, limits.ZIP_BYTES_AT_ANY_RATIO)
    return min(by_ratio, limits.ZIP_BYTES)


def too_large(limit: int) -> str:
    return (
        f"it expands to over the limit of {limits.size_text(limit)} for a file of its kind and size; "
        "if you trust it, unpack it yourself"
    )
