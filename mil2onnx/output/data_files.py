"""Decides which files of weights a conversion may replace or delete, as other models may read them."""

import mmap
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.onnx_format import seal

_MODEL_START = b"\x08"  # The tag of an ONNX model's first field, its IR version.
# The entry by which a tensor names its data file, up to the name. The group is the name's length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x00-\x7f]|[\x80-\xff][\x01-\x7f])")
_SHORT_DIGEST = 12


class DataFiles:
    """The data files beside `path`, as they are before a conversion replaces the `models` there.

    One may go only if those models read it, and no other file in the folder does. One that they do not read
    may belong to a model that was moved away, so it stays too.
    """

    def __init__(self, path: Path, models: Sequence[Path], is_shared: bool) -> None:
        self._path, self._models, self._is_shared = path, models, is_shared
        self.usual = path.with_name(f"{path.name}.data")

    def name_for(self, digest: str, size: int) -> str:
        """The name for new weights: the usual one if that harms no model, or else one with their digest."""
        stem = self._path.name.removesuffix(".onnx")
        names = [f"{stem}.{digest[:_SHORT_DIGEST]}.onnx.data", f"{stem}.{digest}.onnx.data"]
        if not self._is_shared:
            names.insert(0, self.usual.name)
        for file in map(self._path.with_name, names):
            if not file.exists() or _holds(file, digest, size) or self._may_go(file):
                return file.name
        raise Mil2OnnxError(f"cannot write the weights, as other models may read {listing(names)}")

    def outdated(self, new_name: str | None) -> list[str]:
        """The data files that nothing will read once the models are replaced."""
        new = self._path.with_name(new_name) if new_name else None
        return [
            file.name
            for file in self._read_by_replaced
            if not (new and _is_among(new, [file]))
            and (file == self.usual or seal.sealed_digest(file))  # A model can name any file.
            and self._may_go(file)
        ]

    def notices(self, new_name: str | None) -> list[str]:
        """Says why the new weights do not have the usual name, if they do not."""
        if self._is_shared or new_name in (None, self.usual.name):
            return []
        readers = self._other_readers(self.usual)
        reason = f"{listing(readers)} may read it" if readers else "it may belong to a model that was moved"
        return [printable(f"the weights are in {new_name}, and {self.usual.name} is left alone: {reason}")]

    def _may_go(self, file: Path) -> bool:
        return _is_among(file, self._read_by_replaced) and not self._other_readers(file)

    @cached_property
    def _read_by_replaced(self) -> list[Path]:
        read = {file for model in self._models for file in _data_read_by(model) or ()}
        return sorted(file for file in read if file.parent == self._path.parent)

    def _other_readers(self, file: Path) -> list[str]:
        return [name for name, read in self._read_by_others.items() if read is None or _is_among(file, read)]

    @cached_property
    def _read_by_others(self) -> dict[str, list[Path] | None]:
        """The data files that each other file in the folder reads, but for links to the replaced models."""
        replaced = {Path(os.path.realpath(model.parent), model.name) for model in self._models}
        files = sorted(self._path.parent.iterdir())
        return {x.name: _data_read_by(x) for x in files if Path(os.path.realpath(x)) not in replaced}


def _holds(file: Path, digest: str, size: int) -> bool:
    """Whether it has these very weights, or the start of them. A longer file has had others added."""
    return file.is_file() and seal.sealed_digest(file) == digest and file.stat().st_size <= size


def _is_among(file: Path, others: Sequence[Path]) -> bool:
    return file.exists() and any(map(file.samefile, others))


def _data_read_by(file: Path) -> list[Path] | None:
    """The data files of an ONNX model under any name. None for a likely model that cannot be read.

    It is searched and not parsed, as a model may hold 2 GB of weights itself.
    """
    names = set()
    try:
        if not file.is_file():
            return []
        with file.open("rb") as stream:
            if stream.read(1) != _MODEL_START:
                return []
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                for match in _LOCATION.finditer(content):
                    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
                    names.add(content[match.end() : match.end() + length].decode(errors="replace"))
    except OSError:
        return None if ".onnx" in file.name.lower() else []
    # Path.is_file would raise on a name that is too long.
    return [file.parent / name for name in names if os.path.isfile(file.parent / name)]  # noqa: PTH113
