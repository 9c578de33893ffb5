"""Puts finished files in place, so that a failure leaves what was there before."""

import os
import re
import secrets
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mil2onnx import stopping
from mil2onnx.disk.names import as_disks_compare, is_within
from mil2onnx.errors import Mil2OnnxError, printable, warn

_SCRATCH_PREFIX = ".mil2onnx-"
# A file of this name marks a scratch folder whose old files have been replaced, and may be deleted.
_REPLACED = "replaced"
# On Windows, a virus scanner or an indexer holds a new file for a moment.
_SECONDS_BETWEEN_TRIES = (0.05, 0.1, 0.2, 0.4, 0.8)


class Staging:
    """New files, written under their final names in `folder`, which is inside the destination."""

    def __init__(self, destination: Path, scratch: Path) -> None:
        self.destination, self.folder, self._old = destination, scratch / "new", scratch / "old"
        self.folder.mkdir()
        self._old.mkdir()

    def publish(self, files: Sequence[str], data: str | None = None, outdated: Sequence[str] = ()) -> None:
        """Moves `files` into place, with the `data` file that they may refer to.

        `outdated` is data that only the files they replace referred to.
        """
        with stopping.uninterrupted(publishes=True):
            self._move(files, data, outdated)
            shutil.rmtree(self._old, ignore_errors=True)
            if self._old.exists():  # Windows can move a file that is mapped, but not delete it.
                self._leave_old_files()

    def _leave_old_files(self) -> None:
        with suppress(OSError):
            self._old.with_name(_REPLACED).touch()
        warn(
            f"the files that were replaced are still in use, so they stay in {self._old.parent}; "
            "a later conversion to the same folder deletes them"
        )

    def _move(self, files: Sequence[str], data: str | None, outdated: Sequence[str]) -> None:
        data_files = [data] if data else []
        if len(files) == 1 and not data and not outdated:
            _rename(self.folder / files[0], self.destination / files[0])
            return
        # Old models leave first and new ones come last: at no moment is a model beside the wrong data.
        moves = [
            (self.destination / name, self._old / name)
            for name in (*files, *data_files, *outdated)
            if os.path.lexists(self.destination / name)
        ]
        moves += [(self.folder / name, self.destination / name) for name in (*data_files, *files)]
        started = []
        try:
            for source, target in moves:
                started.append((source, target))
                _rename(source, target)
        except BaseException:
            for source, target in reversed(started):
                if not os.path.lexists(source):
                    _rename(target, source)
            raise


def _rename(source: Path, target: Path) -> None:
    for seconds in _SECONDS_BETWEEN_TRIES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


@contextmanager
def staged(*paths: Path) -> Iterator[Staging]:
    """Yields a `Staging` for files that go to one folder, which is made if need be."""
    for path in paths:
        if path.is_dir() or (path.exists() and not path.is_file()):
            raise Mil2OnnxError(f"cannot write {path}: it is a folder or a device; name a file")
    destination = paths[0].parent
    scratch = destination / f"{_SCRATCH_PREFIX}{secrets.token_hex(6)}"
    try:
        _make_scratch(scratch)
        yield Staging(destination, scratch)
    except OSError as error:
        may_be_open = sys.platform == "win32" and isinstance(error, PermissionError)
        cure = "; close any program that has it open" if may_be_open else ""
        raise Mil2OnnxError(f"cannot write {paths[0]}: {error.strerror or error}{cure}") from error
    finally:
        with stopping.uninterrupted(), suppress(OSError):
            # If even putting the old files back failed, they stay in the scratch folder.
            if not any((scratch / "old").glob("*")):
                shutil.rmtree(scratch, ignore_errors=True)


def _make_scratch(scratch: Path) -> None:
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        # On Windows, 0o700 is an access list for the owner alone, which a file keeps when it is moved out.
        scratch.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)
    except OSError as error:
        raise Mil2OnnxError(f"cannot write in {scratch.parent}: {error.strerror}") from error


def delete_replaced_files(destination: Path) -> None:
    """Deletes what earlier conversions to this folder had to leave, unless it is still in use."""
    with suppress(OSError):
        for mark in list(destination.glob(f"{_SCRATCH_PREFIX}{'[0-9a-f]' * 12}/{_REPLACED}")):
            scratch = mark.parent
            if not scratch.is_symlink():
                shutil.rmtree(scratch, ignore_errors=True)
                if scratch.exists():
                    mark.touch()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, whose file takes the place of `path` once the block has ended well."""
    with staged(path) as staging:
        yield staging.folder / path.name
        staging.publish([path.name])


def file_names(stem: str, names: Sequence[str], suffix: str) -> dict[str, str]:
    """A file name for each name from a model, which must not steer where its file goes."""
    files: dict[str, str] = {}
    taken: set[str] = set()
    clashes: Counter[str] = Counter()
    for name in names:
        safe = unique = re.sub(r"[^\w-]", "_", name)[:48]
        while as_disks_compare(unique) in taken:
            clashes[as_disks_compare(safe)] += 1
            count = clashes[as_disks_compare(safe)]
            unique = f"{safe}_" if count == 1 else f"{safe}_{count}"
        taken.add(as_disks_compare(unique))
        files[f"{stem}.{unique}{suffix}"] = name
    return files


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise Mil2OnnxError(
            f"the path {printable(str(path))} is not valid UTF-8, which ONNX needs: use another"
        ) from None


def require_outside(sources: Sequence[Path], *outputs: Path) -> None:
    for output in outputs:
        places = {Path(os.path.realpath(output)), Path(os.path.realpath(output.parent), output.name)}
        for source in sources:
            if any(is_within(place, Path(os.path.realpath(source))) for place in places):
                raise Mil2OnnxError(
                    f"{output} would be written into the source, {source}: choose another place"
                )
