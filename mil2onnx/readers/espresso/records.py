"""Checked access to Espresso's JSON objects and binary files."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Record:
    """A JSON object that knows which of its keys have been read. A key that is absent is 0."""

    def __init__(self, value: Any, what: str) -> None:
        if not isinstance(value, dict):
            raise Mil2OnnxError(f"{what} is missing, or is not a JSON object")
        self._values, self._unread = value, set(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def take(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def ignore(self, *keys: str) -> None:
        self._unread.difference_update(keys)

    def text(self, key: str) -> str:
        value = self.take(key, "")
        if not isinstance(value, str):
            raise Mil2OnnxError(f"{key} is not text")
        return value.encode(errors="replace").decode()  # JSON can hold lone surrogates, and UTF-8 cannot.

    def number(self, key: str, default: float = 0) -> float:
        value = self.take(key, default)
        if not isinstance(value, int | float) or not abs(value) <= _LARGEST_FLOAT:
            raise Mil2OnnxError(f"{key} is not a number that fits a float")
        return float(value)

    def integer(self, key: str, default: int = 0, least: int = 0) -> int:
        value = self.take(key, default)
        if not isinstance(value, int) or not least <= value <= limits.DIMENSION:
            raise Mil2OnnxError(f"{key} is not an integer from {least} to {limits.DIMENSION}")
        return int(value)

    def choice(self, key: str, *understood: int, default: int = 0) -> int:
        value = self.take(key, default)
        if value not in understood:
            raise Mil2OnnxError(f"{key} {_shown(value)} is not understood (only {listing(understood)})")
        return int(value)

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, 0, 1))

    def require_all_read(self) -> None:
        if left := [
            f"{key} {_shown(self._values[key])}" for key in sorted(self._unread) if self._values[key]
        ]:
            raise Mil2OnnxError(f"{listing(left)} {'is' if len(left) == 1 else 'are'} not understood")


def _shown(value: Any) -> str:
    return (
        listing(value)
        if isinstance(value, dict)
        else "[...]"
        if isinstance(value, list)
        else printable(str(value)[:40])
    )


class Cursor:
    """Reads little-endian values, one after another."""

    def __init__(self, data: bytes, filename: str) -> None:
        self._rest, self._filename = memoryview(data), filename

    def take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise Mil2OnnxError(f"{self._filename} is damaged, or cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def count(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def integer(self) -> int:
        return int.from_bytes(self.take(8), "little", signed=True)

    def number(self) -> float:
        return float(struct.unpack("<f", self.take(4))[0])

    def text(self) -> str:
        return bytes(self.take(self.count())).decode(errors="replace")
