"""How the disks of macOS and Windows treat the names of files."""

import re
import sys
import unicodedata
from pathlib import Path

_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$')
_DEVICE_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\..*)?")


def as_disks_compare(name: str) -> str:
    """A name as Mac and Windows disks compare it: without case, and (on a Mac) an accent's encoding."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def is_same_place(first: Path, second: Path) -> bool:
    """Whether two real paths are spellings of one file, which need not exist yet."""
    if first == second:  # On Windows this ignores case.
        return True
    if as_disks_compare(str(first)) != as_disks_compare(str(second)):
        return False
    try:
        # Only the disk knows: a Mac's may tell cases apart, and Linux may have mounted one that does not.
        return first.samefile(second)
    except OSError:
        return sys.platform == "darwin"


def is_within(path: Path, top: Path) -> bool:
    """Whether one real path is another, or lies below it."""
    return is_same_place(Path(*path.parts[: len(top.parts)]), top)


def allowed_on_windows(name: str) -> str:
    """A file's name, changed only if Windows forbids it. "why?" becomes "why%3F", and "aux" "_aux"."""
    name = _FORBIDDEN_ON_WINDOWS.sub(lambda found: f"%{ord(found[0]):02X}", name)
    return f"_{name}" if _DEVICE_ON_WINDOWS.fullmatch(name) else name
