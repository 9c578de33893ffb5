"""Reads a file of texts, one a line, without holding it."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable

# No text has a zero, and a byte that does not decode is read as a surrogate.
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def count_lines(file: Any, encoding: str | None) -> int | None:
    """Reads the file through, so that a fault shows before the model runs. None for a pipe."""
    if hasattr(file, "read") or (os.path.exists(file) and not os.path.isfile(file)):  # noqa: PTH110, PTH113
        return None
    return sum(1 for _ in read_lines(file, encoding))


def read_lines(file: Any, encoding: str | None) -> Iterator[str]:
    """The lines of a path or a binary stream, without their ends. An empty line is a text too."""
    name = "the pipe" if hasattr(file, "read") else printable(os.fspath(file))
    with ExitStack() as stack:
        raw = file if hasattr(file, "read") else stack.enter_context(Path(file).open("rb", buffering=0))
        stream = io.BufferedReader(raw)
        encoding = encoding or json.detect_encoding(stream.peek(4))
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        stack.callback(stream.detach)  # Or these wrappers would close a stream that is the caller's.
        stack.callback(text.detach)
        number = 0
        try:
            while line := text.readline(limits.TEXT_CHARACTERS + 1):
                number, line = number + 1, line.removesuffix("\n")
                if len(line) > limits.TEXT_CHARACTERS:
                    raise Mil2OnnxError(
                        f"line {number} of {name} has over {limits.TEXT_CHARACTERS:,} characters"
                    )
                if _NOT_TEXT.search(line):
                    raise _not_text(f"line {number} of {name}", encoding)
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise _not_text(name, encoding) from None


def _not_text(place: str, encoding: str) -> Mil2OnnxError:
    return Mil2OnnxError(f"{place} is not text in {encoding}: give its `encoding`, such as cp1252")
