"""A folder of files that were made for a run. With a record, it is an entry of the cache.

The record is written last and deleted first, so nobody finds an entry that is not whole.
"""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.runtime import leases
from mil2onnx.runtime.leases import Lease

_RECORD = "record"
_TEMPORARY_PREFIX = "mil2onnx-run"


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What making an entry found out about its source."""

    digests: dict[str, str]  # Of the files and folders that were read, as they were then, by path.
    ops: list[str]
    notices: list[str]


@dataclass(frozen=True, kw_only=True)
class Record:
    findings: Findings
    converter: str
    files: dict[str, str]  # The entry's own, and their digests.
    size: int
    is_pinned: bool  # Made for the shapes of one call, of which there may be any number.


def create(parent: Path, prefix: str) -> Lease:
    """A new folder, which is deleted when its lease ends unless it has got a record."""
    folder = parent / f"{prefix}-{secrets.token_hex(8)}"
    try:
        leases.make_leasable(folder)
        return lease(folder)
    except BaseException:
        leases.remove_unless_leased(folder)
        raise


def temporary() -> Lease:
    """A folder outside the cache. Those that killed runs left are swept first."""
    parent = Path(tempfile.gettempdir())
    for folder in parent.glob(f"{_TEMPORARY_PREFIX}-{'[0-9a-f]' * 16}"):
        leases.remove_if_abandoned(folder)
    return create(parent, _TEMPORARY_PREFIX)


def lease(folder: Path) -> Lease:
    return Lease(folder, _remove_unless_recorded)


def is_recorded(folder: Path) -> bool:
    return os.path.lexists(folder / _RECORD)


def discard(folder: Path) -> None:
    """Nobody finds it from now on. If runs are using it, the last of them deletes it."""
    with suppress(OSError):
        delete_record(folder)
    leases.remove_unless_leased(folder)


def delete_record(folder: Path) -> None:
    (folder / _RECORD).unlink(missing_ok=True)


def write_record(folder: Path, record: Record) -> None:
    text = json.dumps(asdict(record)).encode()
    unfinished = folder / f"{_RECORD}.part"
    unfinished.write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
    unfinished.rename(folder / _RECORD)


def read_record(folder: Path) -> Record | None:
    """None if it is missing or damaged, or if a release with other fields wrote it."""
    try:
        checksum, _, text = (folder / _RECORD).read_bytes().partition(b"\n")
        if checksum != xxhash.xxh3_64_hexdigest(text).encode():
            return None
        fields = json.loads(text)
        return Record(findings=Findings(**fields.pop("findings")), **fields)
    except (OSError, LookupError, TypeError):
        return None


def file_digests(folder: Path) -> dict[str, str]:
    own = (file for file in folder.iterdir() if file.name not in (_RECORD, leases.LEASE_FILE))
    return {file.name: Snapshot.of(file).digest for file in own}


def size_of(folder: Path) -> int:
    return sum(_file_sizes(folder))


def _file_sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # Another run may be deleting it.
                yield Path(parent, name).lstat().st_size


def _remove_unless_recorded(folder: Path) -> None:
    if not is_recorded(folder):
        leases.remove_unless_leased(folder)
