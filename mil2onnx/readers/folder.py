"""Access to a model's files that cannot lead outside its folder."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.readers import compression

_LFS_POINTER = b"version https://git-lfs"
# Control characters, the marks that reorder text, and the stand-ins for bytes that are no text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Folder:
    """A folder within a model. `root` is the model's own, which bounds every path."""

    def __init__(self, path: Path, root: Path | None = None) -> None:
        self.path, self.root = path, root or path

    def locate(self, relative: str) -> Path:
        """Where a file named by the model is, whether or not it exists."""
        name = PureWindowsPath(relative)  # Knows both separators, and drives.
        if name.anchor or ".." in name.parts or "\0" in relative:
            raise Mil2OnnxError(f"the path '{printable(relative)}' leads outside the model's folder")
        path = self.path.joinpath(*name.parts)
        target, root = Path(os.path.realpath(path)), Path(os.path.realpath(self.root))
        if not target.is_relative_to(root) and not _is_hub_blob(path, target, root):
            raise Mil2OnnxError(f"{printable(str(path))} is a link that leads outside the model's folder")
        return path

    def child(self, relative: str) -> "Folder":
        return Folder(self.locate(relative), self.root)

    def has(self, relative: str) -> bool:
        return os.path.isfile(self.locate(relative))  # noqa: PTH113 (Path.is_file raises on long names)

    def read(self, relative: str, limit: int) -> bytes:
        return read_file(self.locate(relative), limit)

    def read_json(self, relative: str) -> Any:
        try:
            return json.loads(self.read(relative, limits.JSON_BYTES))
        except json.JSONDecodeError as error:
            excerpt = error.doc[error.pos : error.pos + 32].split("\n")[0]
            found = f"at '{printable(excerpt)}'" if excerpt else "but the text ends here: is it cut short?"
            reason = f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}, {found}"
        except (ValueError, RecursionError) as error:
            reason = str(error)
        raise Mil2OnnxError(f"{self.path / relative} is not valid JSON: {reason}")


def _is_hub_blob(link: Path, target: Path, root: Path) -> bool:
    """Hugging Face's cache links CACHE/REPO/snapshots/REVISION/... to files in CACHE/REPO/blobs.

    A large one of those is in turn a link into CACHE/blobs/XX, which all repositories share.
    A model reaches that store only through its own repository's blobs.
    """
    own_blobs = [folder.with_name("blobs") for folder in root.parents if folder.name == "snapshots"]
    if target.parent in own_blobs:
        return True
    if not link.is_symlink():
        return False
    first_stop = Path(os.path.realpath((link.parent / link.readlink()).parent))
    return first_stop in own_blobs and target.parent.parent == first_stop.parent.parent / "blobs"


def without_controls(name: str) -> str:
    """A name that is safe to give a file, as listing it cannot drive a terminal."""
    return _CONTROLS.sub("_", name)


def check_file(path: Path) -> int:
    """The size of `path`, which must be an ordinary file and not a stand-in for one."""
    shown = printable(str(path))
    if not os.path.isfile(path):  # noqa: PTH113
        raise Mil2OnnxError(f"{shown} is not a file" if os.path.exists(path) else f"{shown} is missing")  # noqa: PTH110
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Mil2OnnxError(
                f"{shown} is a Git LFS pointer, not the file itself: "
                "run 'git lfs pull' in that repository, or download the model again"
            )
    return path.stat().st_size


def read_file(path: Path, limit: int) -> bytes:
    """Reads a file of at most `limit` bytes. A compressed one is expanded, under the same limit."""
    if (size := check_file(path)) > limit:
        raise Mil2OnnxError(f"{path} is {limits.excess(size, limit)}")
    if not compression.is_compressed(path):
        return path.read_bytes()
    limit = min(limit, compression.most_unpacked(path))
    with compression.open_content(path) as content:
        data = content.read(limit + 1)
    if len(data) > limit:
        raise Mil2OnnxError(f"{path}: {compression.too_large(limit)}")
    return data
