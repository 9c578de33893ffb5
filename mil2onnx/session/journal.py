"""The reports of a run over many files, kept on disk as they come, so that a stopped run can go on."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mil2onnx.display import json_ready
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.media.input_file import InputFile

_KEY = "fingerprint"
_LINE_START = f'{{"{_KEY}": "'.encode()


class Journal:
    """A file of JSON lines. Each has a report, and the fingerprint of all that its result depends on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts: dict[str, int] = {}  # Where the latest line of each fingerprint is.
        self._is_cut_short = False
        if os.path.lexists(path):
            with path.open("rb") as file:
                if path.is_symlink() or not _LINE_START.startswith(file.read(len(_LINE_START))):
                    raise Mil2OnnxError(
                        f"{path} exists, and no run wrote it: move it, or choose another `output`"
                    )
            self._index()

    def _index(self) -> None:
        with self.path.open("rb") as file:
            start = 0
            for line in file:
                with suppress(LookupError, TypeError, ValueError):  # A full disk may have cut it short.
                    self._starts[json.loads(line)[_KEY]] = start
                start, self._is_cut_short = start + len(line), not line.endswith(b"\n")

    def add(self, fingerprint: str, report: Mapping[str, Any]) -> None:
        line = json.dumps({_KEY: fingerprint, **json_ready(report)})
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.write(b"\n" * self._is_cut_short + line.encode() + b"\n")
        self._is_cut_short = False

    def earlier(self, fingerprint: str) -> dict[str, Any] | None:
        """The report that a run before this one has left, as plain JSON."""
        if fingerprint not in self._starts:
            return None
        with self.path.open("rb") as file:
            file.seek(self._starts[fingerprint])
            report: dict[str, Any] = json.loads(file.readline())
        del report[_KEY]
        return report

    def reports(self, fingerprints: Iterable[str]) -> Iterator[dict[str, Any]]:
        """The reports of this run and of earlier ones, one at a time."""
        self._index()
        for fingerprint in fingerprints:
            if (report := self.earlier(fingerprint)) is None:
                raise Mil2OnnxError(f"{self.path} was changed during the run: run it again")
            yield report


def fingerprint_of(*values: Any) -> str:
    """A digest of values, and of the size and time of the files that they name."""
    return xxhash.xxh3_128_hexdigest(ascii(_essence(values)).encode())


def _essence(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _essence(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return [_essence(each) for each in value]
    if isinstance(value, InputFile):
        return _essence(value.path) if value.piped is None else xxhash.xxh3_128_digest(value.piped)
    if isinstance(value, str | os.PathLike):
        with suppress(OSError, ValueError):
            if (path := Path(os.path.expanduser(value))).is_file():  # noqa: PTH111
                return str(value), str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns
        return str(value)
    if isinstance(value, int | float | None):
        return value
    array = np.asarray(value)
    content = ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, array.dtype.str, xxhash.xxh3_128_digest(content)
