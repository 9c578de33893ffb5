"""Keeps a command from writing over what it reads, or writing two things to one file."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from mil2onnx.disk.names import as_disks_compare, is_same_place
from mil2onnx.errors import Mil2OnnxError


class Reservations:
    def __init__(self) -> None:
        # The use of each real path. Those that a disk might take for one file are together.
        self._uses: dict[str, dict[str, str]] = defaultdict(dict)

    def note(self, paths: Iterable[Path], use: str) -> None:
        for path in paths:
            place, alike = self._find(path)
            alike[place] = use

    def take(self, paths: Iterable[Path], use: str) -> None:
        """Reserves files for one use, and refuses those reserved for another. The same use may repeat."""
        for path in paths:
            place, alike = self._find(path)
            for taken, other in alike.items():
                if other != use and is_same_place(Path(place), Path(taken)):
                    raise Mil2OnnxError(f"{path} cannot be both {other} and {use}: choose another name")
            alike[place] = use

    def _find(self, path: Path) -> tuple[str, dict[str, str]]:
        """Its real path, and the uses of the paths that differ from that at most in case and accents."""
        place = os.path.realpath(path)
        return place, self._uses[as_disks_compare(place)]
