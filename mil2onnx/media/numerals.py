"""Numbers as tables spell them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from mil2onnx.media.literals import TYPOGRAPHY, number
from mil2onnx.mil.types import Array

MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?"))  # These stand for no value, in any case.
_TRUTHS = {"true": 1, "false": 0}


def _pattern(mark: str, other: str) -> str:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+"
    return rf"[-+]?(?:inf(?:inity)?|nan|(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?)"


_POINT, _COMMA = _pattern(".", ","), _pattern(",", ".")
_PATTERNS = {".": re.compile(_POINT), ",": re.compile(_COMMA)}
_WITH_ONE_READING = re.compile(f"(?im)^ *+(?:(?!{_COMMA} *$)({_POINT})|(?!{_POINT} *$){_COMMA}) *$")


def value_of(cell: str, mark: str) -> int | float | None:
    """The number, or None if it is none. The other mark, a space or an apostrophe may group thousands."""
    text = (cell if cell.isascii() else cell.translate(TYPOGRAPHY)).strip().lower()
    if not _PATTERNS[mark].fullmatch(text):
        return _TRUTHS.get(text)
    return number(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(value_of(cell, mark) is not None for mark in _PATTERNS)


def decimal_mark_of(columns: Iterable[list[str]]) -> str | None:
    """The mark of the first cell that shows one: 0,5 does, but 1,234 could be read either way."""
    for text in map("\n".join, columns):
        if ("." in text or "," in text) and (found := _WITH_ONE_READING.search(text.translate(TYPOGRAPHY))):
            return "." if found[1] else ","
    return None


def plain_values(cells: list[str], mark: str, dtype: type) -> Array | None:
    """Reads a whole column at once, or gives None if a cell needs `value_of`."""
    with suppress(ValueError, OverflowError):
        if re.fullmatch(f"[-+0-9eEna {mark}]*", "".join(cells)):
            return np.array([cell.replace(",", ".") for cell in cells] if mark == "," else cells, dtype)
    return None
