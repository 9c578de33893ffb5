"""The errors and warnings that users can cause."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Mil2OnnxError(Exception):
    """Base of every error a user can cause."""


class RunError(Mil2OnnxError):
    """The model failed on the inputs that it was given."""


class Mil2OnnxWarning(UserWarning):
    """Something to know about a result that was produced all the same."""


@contextmanager
def system_errors() -> Iterator[None]:
    """Report a full disk, a missing permission or a lack of memory as our own error."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise Mil2OnnxError(f"{place}{error.strerror or error}") from error
    except MemoryError as error:
        raise Mil2OnnxError("out of memory") from error


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listing(names: Iterable[object], most: int = 12) -> str:
    """The names, comma-separated, for a message."""
    words = [printable(str(name)) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest if words else "none"


def counted(count: int, noun: str) -> str:
    """As in "1 op" and "3 ops"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
