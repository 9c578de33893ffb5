"""Finds the files that a folder or a pattern stands for, and pairs those of several inputs."""

import glob
import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx.disk.names import as_disks_compare
from mil2onnx.errors import Mil2OnnxError, listing, printable, warn
from mil2onnx.interface import Interface, Port


@dataclass(frozen=True)
class Item:
    """The files of one run."""

    name: str  # What its outputs are saved as, less their suffix. No other item has it.
    files: dict[str, Path]  # By input.
    problem: str | None = None

    @property
    def path(self) -> Path:
        return next(iter(self.files.values()))


def find_items(interface: Interface, inputs: Mapping[str, Any]) -> list[Item]:
    """The files of each run, if an input is a folder or a pattern. Those of several match by name."""
    found = {
        port.name: by_short_name(paths)
        for port in interface.inputs
        if (paths := _expanded(port, inputs.get(port.name)))
    }
    if not found:
        return []
    items = []
    for name in dict.fromkeys(name for paths in found.values() for name in paths):
        lacking = [input_name for input_name, paths in found.items() if name not in paths]
        problem = f"input {listing(lacking)} has no file of this name" if lacking else None
        items.append(Item(name, {key: paths[name] for key, paths in found.items() if name in paths}, problem))
    return items


def batch_size(interface: Interface, items: list[Item]) -> int:
    """How many of the files go into one run: more than one only for photos, where the model insists."""
    names = {name for item in items for name in item.files}
    sizes = {
        port.shape[0] if port.color and port.shape else 1 for port in interface.inputs if port.name in names
    }
    size = sizes.pop() if len(sizes) == 1 else 1
    return max(size, 1) if isinstance(size, int) else 1


def _expanded(port: Port, value: Any) -> list[Path]:
    if isinstance(value, os.PathLike):
        return _in_folder(port, Path(value)) if os.path.isdir(value) else []  # noqa: PTH112
    if not isinstance(value, str) or port.dtype == "object":
        return []
    from mil2onnx.media import literals

    with suppress(ValueError):
        literals.parse(value)
        return []  # It is a value.
    if literals.looks_nested(value) and not glob.glob(value):  # noqa: PTH207
        return []
    value = os.path.expanduser(value)  # noqa: PTH111
    if os.path.isdir(value):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _in_folder(port, Path(value))
    if os.path.lexists(value) or not re.search(r"[*?[]", value):
        return []
    matches = [Path(match) for match in glob.glob(value, recursive=True)]  # noqa: PTH207 (it may be absolute)
    if not (paths := [path for path in matches if not path.is_dir()]):
        raise Mil2OnnxError(f"no file matches {printable(value)}")
    return paths


def _in_folder(port: Port, folder: Path) -> list[Path]:
    from mil2onnx.media.kinds import KINDS

    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    by_kind = (
        {x for x in visible if x.suffix.lower() in kind.suffixes(port) and not x.is_dir()} for kind in KINDS
    )
    paths = next(
        filter(None, by_kind), None
    )  # One kind: the text files beside recordings are their transcripts.
    if not paths:
        pattern = folder / "**" / ("*.jpg" if port.color else "*.wav")
        raise Mil2OnnxError(
            f"{folder} has no file for input '{printable(port.name)}'; "
            f'a pattern such as "{pattern}" also looks in its folders'
        )
    if skipped := sorted(path.name for path in visible if path not in paths):
        warn(f"skipped in {folder}: {listing(skipped, most=3)}")
    return list(paths)


def by_short_name(paths: list[Path]) -> dict[str, Path]:
    """A file's place below the folder that all share, without its suffix unless that tells two apart."""
    paths = sorted(paths, key=_natural_order)
    places = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their names)
    top = os.path.commonpath([place.parent for place in places])
    relative = [place.relative_to(top) for place in places]
    stems = Counter(as_disks_compare(str(place.with_suffix(""))) for place in relative)
    named: dict[str, Path] = {}
    taken: set[str] = set()
    for path, place in zip(paths, relative):
        stem = str(place.with_suffix(""))
        name = stem if stems[as_disks_compare(stem)] == 1 else str(place)
        while as_disks_compare(name) in taken:
            name += "_"
        taken.add(as_disks_compare(name))
        named[name] = path
    return named


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    """A sort key by which 2.jpg comes before 10.jpg."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
