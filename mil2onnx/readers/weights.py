"""Lazy, memory-mapped reading of weight files."""

import functools
import mmap
import os
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import numpy as np

from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.program import Blob
from mil2onnx.mil.types import Array, DType
from mil2onnx.readers.folder import Folder, check_file

T = TypeVar("T")
ALIGNMENT = 64  # Also the size of the file's header and of each record.
SENTINEL = 0xDEADBEEF
DTYPE_CODES = {
    1: DType.fp16,
    2: DType.fp32,
    3: DType.uint8,
    4: DType.int8,
    6: DType.int16,
    7: DType.uint16,
    8: DType.int4,
    9: DType.uint1,
    10: DType.uint2,
    11: DType.uint4,
    12: DType.uint3,
    13: DType.uint6,
    14: DType.int32,
    15: DType.uint32,
}
_MODEL_PATH = "@model_path/"
_OTHER_MODEL = "the file is damaged, or belongs to another model"


@dataclass(frozen=True)
class Record:
    dtype: DType
    size: int  # Bytes.
    start: int


class WeightFile:
    def __init__(self, data: bytes | mmap.mmap, name: str) -> None:
        self._data, self._name = data, name
        if len(data) < ALIGNMENT or struct.unpack_from("<I", data, 4) != (2,):
            raise Mil2OnnxError(f"{name} is not a Core ML weight file: it lacks the version 2 header")

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        if not check_file(path):
            raise Mil2OnnxError(f"the weight file {printable(str(path))} is empty")
        with path.open("rb") as file:
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), printable(str(path)))

    def release(self) -> "weakref.ref[mmap.mmap] | None":
        """Lets go of the file. It stays mapped while a view lives, which the weak reference tells."""
        data = self._data
        del self._data
        return weakref.ref(data) if isinstance(data, mmap.mmap) else None

    def record(self, offset: int) -> Record:
        where, end = f"{self._name}: the blob at offset {offset}", len(self._data)
        truncated = (
            f"past the end of the file ({end} bytes): the file is truncated, or belongs to another model"
        )
        if offset + ALIGNMENT > end:
            raise Mil2OnnxError(f"{where} lies {truncated}")
        sentinel, code, size, start = struct.unpack_from("<IIQQ", self._data, offset)
        if sentinel != SENTINEL:
            raise Mil2OnnxError(f"{where} has the sentinel {sentinel:#010x}, not 0xdeadbeef: {_OTHER_MODEL}")
        if code not in DTYPE_CODES:
            raise Mil2OnnxError(f"{where} has the unsupported type code {code}")
        if start < offset + ALIGNMENT:
            raise Mil2OnnxError(f"{where} has its data at {start}, before its record ends: {_OTHER_MODEL}")
        if start + size > end:
            raise Mil2OnnxError(f"{where} runs {truncated}")
        return Record(DTYPE_CODES[code], size, start)

    def view(self, blob: Blob) -> Array:
        record, dtype = self.record(blob.offset), blob.type.dtype
        if (record.dtype, record.size) != (dtype, blob.type.nbytes):
            raise Mil2OnnxError(
                f"{self._name}: the blob at offset {blob.offset} holds {record.size} bytes of "
                f"{record.dtype.name}, but the program's {blob.type} needs a size of "
                f"{blob.type.nbytes} bytes of {dtype.name}: {_OTHER_MODEL}"
            )
        data = np.frombuffer(self._data, np.uint8, record.size, record.start)
        return data if dtype.bits < 8 else data.view(dtype.numpy).reshape(blob.type.static_shape)


class StoredWeights:
    """The weight files that one program names. `elsewhere` is a file or folder to use instead."""

    is_synthetic = False

    def __init__(self, folder: Folder, elsewhere: Path | None, opened: dict[Path, Snapshot]) -> None:
        self._folder, self._elsewhere, self._opened = folder, elsewhere, opened
        self._files: dict[str, WeightFile] = {}

    def open(self, blob: Blob) -> Callable[[], Array]:
        load = functools.partial(self.file(blob.path).view, blob)
        load()  # Checks it. A view that was kept would keep the file mapped after its release.
        return load

    def release(self) -> "list[weakref.ref[mmap.mmap]]":
        return [mapping for file in self._files.values() if (mapping := file.release())]

    def file(self, name: str) -> WeightFile:
        if name not in self._files:
            if self._files and self._elsewhere and not self._elsewhere.is_dir():
                raise Mil2OnnxError(
                    "the program has several weight files, so `weights` must name their folder"
                )
            self._files[name] = self.read(name, WeightFile.at)
        return self._files[name]

    def read(self, name: str, reader: Callable[[Path], T]) -> T:
        """Finds a weight file and gives it to `reader`, noting how the file was before."""
        path = self.locate(name)
        if not os.path.lexists(path):
            raise Mil2OnnxError(
                f"the weight file {printable(str(path))} is missing. Give its place with `weights`, "
                "or use `synthetic_weights` for random stand-ins that serve to inspect and benchmark"
            )
        check_file(path)
        before_reading = Snapshot.of(path)
        contents = reader(path)
        self._opened.setdefault(path, before_reading)
        return contents

    def locate(self, name: str) -> Path:
        relative = name.removeprefix(_MODEL_PATH)
        if self._elsewhere is None:
            return self._folder.locate(relative)
        if not self._elsewhere.is_dir():
            return self._elsewhere
        folder = Folder(self._elsewhere)
        places = (relative, f"Data/com.apple.CoreML/{relative}", PureWindowsPath(relative).name)
        return folder.locate(next((place for place in places if folder.has(place)), places[-1]))
