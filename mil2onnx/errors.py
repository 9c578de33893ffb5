"""The errors and warnings that users can cause."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Mil2OnnxError(Exception):
    """Base of every error a user can cause."""


class RunError(Mil2OnnxError):
    """The model failed on the inputs that it was given."""


class OptionError(Mil2OnnxError):
    """The options do not go together, whatever the model is."""


class SeveralModelsError(Mil2OnnxError):
    """One model was wanted, and the source holds more."""


class VerificationError(Mil2OnnxError):
    """A converted file failed `verify`. `verifications` has the figures for each function."""

    def __init__(self, verifications: Sequence[Any]) -> None:
        super().__init__("the verification failed, so nothing was written")
        self.verifications = verifications


class Mil2OnnxWarning(UserWarning):
    """Something to know about a result that was produced all the same."""


def warn(message: str) -> None:
    """Gives a `Mil2OnnxWarning` at the line of the user's program that called us."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(("mil2onnx", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Mil2OnnxWarning, stacklevel=level)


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
    """A count with its noun, as in "1 op" and "3 ops"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
