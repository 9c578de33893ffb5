"""Unpacks a zip or a tar that cannot be trusted."""

import atexit
import re
import shutil
import stat
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path, PureWindowsPath
from typing import IO, cast

from mil2onnx import limits
from mil2onnx.disk.names import allowed_on_windows
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.readers import compression
from mil2onnx.readers.folder import Folder, check_file, without_controls

SUFFIXES = (".zip", ".tar", ".tgz", ".txz", *(f".tar{suffix}" for suffix in compression.SUFFIXES))
_ENCRYPTED, _NAME_IS_UTF8 = 0x1, 0x800  # Flags of a zip's entry.
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    EOFError,
    IndexError,
    NotImplementedError,
    OverflowError,
    RecursionError,
    ValueError,
)


class _RefusalError(Exception):
    """Why an archive is not unpacked."""


def is_archive(path: Path) -> bool:
    check_file(path)
    return _is_zip(path) or _is_tar(path)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(4) in (b"PK\x03\x04", b"PK\x05\x06"):
            return True
        return path.suffix.lower() == ".zip" and zipfile.is_zipfile(file)


def _is_tar(path: Path) -> bool:
    try:
        tarfile.TarInfo.frombuf(compression.head(path), "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


@contextmanager
def unpacked(path: Path, names_only: bool = False) -> Iterator[Path]:
    """A folder of the archive's files, until the block ends. With `names_only` the files are empty."""
    scratch = Path(tempfile.mkdtemp(prefix="mil2onnx-"))
    try:
        # A model at the top of the archive takes this folder's name, less one suffix.
        folder = scratch / re.sub(r"(?i)(?<=\.tar)\.\w+$", "", path.name)
        folder.mkdir()
        _extract(path, _Destination(folder, compression.most_unpacked(path), names_only))
        yield folder
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if scratch.exists():  # Windows cannot delete the weights while the caller keeps an array of them.
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)


class _Destination:
    """Takes the files of any kind of archive, under one set of limits and path checks."""

    def __init__(self, folder: Path, most_bytes: int, names_only: bool) -> None:
        self.most_bytes = most_bytes
        self._folder, self._names_only = Folder(folder), names_only
        self._files = self._bytes = 0
        self._names: dict[Path, tuple[str, ...]] = {}  # What the archive calls each file that was written.

    def reserve(self, files: int, size: int) -> None:
        """Counts files and bytes against the limits and the free space, before they are written."""
        self._files += files
        self._bytes += size
        if self._files > limits.ZIP_ENTRIES:
            raise _RefusalError(f"its entries are over the limit of {limits.ZIP_ENTRIES:,} in an archive")
        if self._bytes > self.most_bytes:
            raise _RefusalError(compression.too_large(self.most_bytes))
        if not self._names_only and size > shutil.disk_usage(self._folder.path).free:
            place = self._folder.path.parents[1]
            raise _RefusalError(f"there is no room for {limits.size_text(size)} of it in {place}")

    def place(self, name: str) -> Path:
        if len(PureWindowsPath(name).parts) > limits.NESTING:
            raise _RefusalError(f"its folders are nested deeper than the limit of {limits.NESTING}")
        try:
            return self._folder.locate(_name_on_disk(name))
        except Mil2OnnxError as error:
            raise _RefusalError(str(error)) from None

    def write(self, name: str, content: IO[bytes]) -> None:
        target, parts = self.place(name), PureWindowsPath(name).parts
        # An archive may update a file, but two names must not become one, as on a disk that ignores case.
        clash = _RefusalError(f"'{printable(name)}' would take the place of another of its files")
        if target.exists() and self._names.get(target) != parts:
            raise clash
        self._names[target] = parts
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise clash from None
        with target.open("wb") as file:
            if not self._names_only:
                shutil.copyfileobj(content, file, limits.MIB)


def _name_on_disk(name: str) -> str:
    """An entry's name, as this system allows it. One that leads outside stays so, to be refused."""
    name = without_controls(name)
    path = PureWindowsPath(name)
    if sys.platform != "win32" or path.anchor or ".." in path.parts:
        return name
    return "/".join(map(allowed_on_windows, path.parts))


def _extract(path: Path, destination: _Destination) -> None:
    kind, extract = ("zip", _extract_zip) if _is_zip(path) else ("tar", _extract_tar)
    try:
        extract(path, destination)
    except _RefusalError as error:
        raise Mil2OnnxError(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise Mil2OnnxError(f"{path} is a damaged or unsupported {kind}: {printable(str(error))}") from None
    except OSError as error:
        raise Mil2OnnxError(f"cannot unpack {path}: {error.strerror or error}") from None


def _link_refusal(name: str) -> _RefusalError:
    return _RefusalError(
        f"'{printable(name)}' is a symbolic link, which could lead outside the model's folder"
    )


def _extract_zip(path: Path, destination: _Destination) -> None:
    with zipfile.ZipFile(path) as archive:
        # Windows PowerShell separates folders with backslashes.
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
        destination.reserve(len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            _check_zip_entry(entry)
            # zipfile stops at the size that the entry declares, which was checked.
            with archive.open(entry) as content:
                destination.write(_zip_name(entry), content)


def _check_zip_entry(entry: zipfile.ZipInfo) -> None:
    name = printable(entry.filename)
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise _link_refusal(entry.filename)
    if entry.flag_bits & _ENCRYPTED:
        raise _RefusalError(f"'{name}' is encrypted with a password; unpack the zip yourself")
    # The other methods decompress a block whole, however large, before its size is checked.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _RefusalError(f"'{name}' uses an unusual compression method; unpack the zip yourself")


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """An entry's name. macOS writes UTF-8 without saying so, which zipfile takes for DOS's code page."""
    if not entry.flag_bits & _NAME_IS_UTF8:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


class _TarStream:
    """Bounds what tarfile reads, as it takes a header of any declared size into memory."""

    def __init__(self, content: BufferedIOBase, most_bytes: int) -> None:
        self._content, self._most_bytes = content, most_bytes
        self.tell = content.tell
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= limits.MIB:
            raise tarfile.ReadError("a header has an impossible size")
        self.last_read = self._content.read(size)
        if self.tell() > self._most_bytes:
            raise _RefusalError(compression.too_large(self._most_bytes))
        return self.last_read

    def seek(self, position: int) -> int:
        if not self.tell() <= position <= self._most_bytes:
            raise tarfile.ReadError("a file has an impossible size")
        return self._content.seek(position)

    def seekable(self) -> bool:
        return True


def _extract_tar(path: Path, destination: _Destination) -> None:
    with compression.open_content(path) as content:
        stream = _TarStream(content, destination.most_bytes)
        with tarfile.TarFile(fileobj=cast("IO[bytes]", stream), encoding="utf-8") as archive:
            for member in archive:
                _extract_tar_member(archive, member, destination)
        # tarfile ends without a word at a broken header, where a whole tar has a block of zeros.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short, or a header is broken")
        while stream.read(limits.MIB):  # A compressed file's checksum is at its very end.
            pass


def _extract_tar_member(archive: tarfile.TarFile, member: tarfile.TarInfo, destination: _Destination) -> None:
    if member.isdir():
        return destination.reserve(1, 0)  # tarfile keeps every entry in memory, so folders count too.
    if member.issym():
        raise _link_refusal(member.name)
    if member.islnk():  # How tar stores a file that it has met before.
        earlier = destination.place(member.linkname)
        if earlier == destination.place(member.name):
            return
        destination.reserve(1, earlier.stat().st_size)
        with earlier.open("rb") as copied:
            return destination.write(member.name, copied)
    content = archive.extractfile(member) if member.isfile() and member.size >= 0 else None
    if content is None:
        raise _RefusalError(f"'{printable(member.name)}' is not an ordinary file")
    destination.reserve(1, member.size)
    destination.write(member.name, content)
