"""Keeps a command from writing over what it reads, or writing two things to one file."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError


class Reservations:
    def __init__(self) -> None:
        self._uses: dict[str, str] = {}

    def note(self, paths: Iterable[Path], use: str) -> None:
        self._uses |= {_identity(path): use for path in paths}

    def take(self, paths: Iterable[Path], use: str) -> None:
        """A file can be taken again for the same use."""
        for path in paths:
            if (other := self._uses.setdefault(_identity(path), use)) != use:
                raise Mil2OnnxError(f"{path} cannot be both {other} and {use}: choose another name")


def _identity(path: Path) -> str:
    """The same for every spelling of one file, whether or not it exists yet."""
    place = os.path.realpath(path)
    return place.casefold() if sys.platform in ("darwin", "win32") else place
