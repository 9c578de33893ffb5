"""Numbers as tables spell them, with a decimal point or a decimal comma."""

import re
from collections import Counter
from collections.abc import Iterable

from mil2onnx.media.literals import TYPOGRAPHY, number

_TRUTHS = {"true": 1, "false": 0}
_OTHER_MARK = {".": ",", ",": "."}


def _pattern(decimal_mark: str) -> re.Pattern[str]:
    mark, other = re.escape(decimal_mark), _OTHER_MARK[decimal_mark]
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+"
    return re.compile(
        rf"[-+]?(?:inf(?:inity)?|nan|(?:(?:{whole})(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:e[-+]?[0-9]+)?)"
    )


_PATTERNS = {mark: _pattern(mark) for mark in _OTHER_MARK}


def value_of(cell: str, decimal_mark: str) -> int | float | None:
    """None if it is no number. The other mark, a space or an apostrophe may group thousands."""
    text = (cell if cell.isascii() else cell.translate(TYPOGRAPHY)).strip().lower()
    if not _PATTERNS[decimal_mark].fullmatch(text):
        return _TRUTHS.get(text)
    for grouping in (_OTHER_MARK[decimal_mark], " ", "'"):
        text = text.replace(grouping, "")
    return number(text.replace(",", "."))


def is_number(cell: str) -> bool:
    return any(value_of(cell, mark) is not None for mark in _PATTERNS)


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """None if no cell shows it: 0,5 does, but 1,234 could be read either way."""
    votes: Counter[str] = Counter()
    for cell in cells:
        marks = [mark for mark in _PATTERNS if value_of(cell, mark) is not None]
        if len(marks) == 1:
            votes[marks[0]] += 1
            if votes[marks[0]] > 100:
                break
    return max(_PATTERNS, key=votes.__getitem__) if votes else None
