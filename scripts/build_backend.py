"""Builds with setuptools, and adds a package to an editable install that hands over to the checkout.

setuptools finds an editable package with a hook that Python asks last. A script beside a clone named
`mil2onnx` would get the clone's folder first, as an empty namespace package. A real package outranks that.
Type checkers follow neither, so they get a folder of links that is laid out as the installed package is.
"""

import base64
import compileall
import hashlib
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the other hooks, as they are)

_NAME = "mil2onnx/__init__.py"
_HANDOVER = """\
import importlib.util
import sys

spec = importlib.util.spec_from_file_location(__name__, {path!a})
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
"""


def build_editable(
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    name = build_meta.build_editable(wheel_directory, config_settings, metadata_directory)
    # pip compiles what it installs, but not a checkout. Where Python writes no bytecode, each start would.
    for folder in ("mil2onnx", "opsets", "cli"):
        compileall.compile_dir(folder, quiet=2)
    wheel = Path(wheel_directory, name)
    with zipfile.ZipFile(wheel) as archive:
        files = {member: archive.read(member) for member in archive.namelist()}
    added = {
        _NAME: _HANDOVER.format(path=str(Path(_NAME).resolve())).encode(),
        "mil2onnx-types.pth": f"{_linked_package()}\n".encode(),
    }
    (record,) = (member for member in files if member.endswith(".dist-info/RECORD"))
    for member, data in added.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        files[record] = f"{member},sha256={digest},{len(data)}\n".encode() + files[record]
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in (added | files).items():
            archive.writestr(member, data)
    return name


def _linked_package() -> Path:
    """A folder whose `mil2onnx` holds links to the checkout's parts."""
    package = Path("build/editable/mil2onnx").resolve()
    shutil.rmtree(package, ignore_errors=True)
    package.mkdir(parents=True)
    with suppress(OSError):  # Windows allows links only in its developer mode.
        for part in (*Path("mil2onnx").glob("[!.]*"), Path("opsets"), Path("cli")):
            (package / part.name).symlink_to(part.resolve(), part.is_dir())
    return package.parent
