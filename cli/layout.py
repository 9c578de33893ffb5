"""Fits text and tables to a terminal's width. Nothing is cut off, and what may be copied stays whole."""

import re
from collections.abc import Sequence
from itertools import accumulate

_GAP = "  "
_NARROWEST_LAST_COLUMN = 24

# Spaces within one of these do not end a line.
_WHOLE = (
    r"\bpip (?:un)?install .*?(?=; |, | \(|$)",  # A command, which ends its clause.
    r"'mil2onnx [^']*'",
    r"\[[^\[\]]{0,60}\]",  # A shape.
    r"\d (?:[KMGT]i?B|bytes?|m?s|dB|Hz)\b",
    r"\d x \d",
    r"\w \d+(?=,|$)",  # A count in a list: "conv 64, add 8".
    r"--[a-z-]+ [A-Z]{2,}",  # An option and its placeholder.
)
_WORD = re.compile(rf"(\s*)((?:{'|'.join(_WHOLE)}|\S)+)")
_FIGURE = re.compile(r"[-+]?\d[\d,.]*(?:%| [A-Za-z]{1,5})?")


def _length(text: str) -> int:
    """In a terminal's columns, of which some letters take two."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrapped(text: str, width: int | None, first_column: int = 0, hang: int | None = None) -> str:
    """A line that starts at `first_column`. It goes on at `hang`, or else a little further in."""
    if width is None:
        return text
    hang = len(text) - len(text.lstrip()) + len(_GAP) if hang is None else hang
    pieces: list[str] = []
    column = first_column
    for space, word in _WORD.findall(text.rstrip()):
        if pieces and column + _length(space + word) > width:
            # The terminal folds a word that is too long, and still copies it whole.
            column = hang if hang + _length(word) <= width else min(hang, len(_GAP))
            space = "\n" + " " * column
        else:
            column += len(space)
        pieces += space, word
        column += _length(word)
    return "".join(pieces)


def table_lines(rows: Sequence[Sequence[str]], width: int | None, indent: str) -> list[str]:
    """The text of each row. As many columns are aligned as fit, and the cells after them are wrapped."""
    columns = [column for column in zip(*rows) if any(column)]
    widths = [max(map(_length, column)) for column in columns]
    ends = accumulate((len(_GAP) + size for size in widths), initial=len(indent) - len(_GAP))
    count = sum(width is None or end <= width for end in list(ends)[1:])
    padded = [_padded(column, size) for column, size in zip(columns[:count], widths)]
    lines = []
    for index in range(len(rows)):
        start = indent + "".join(column[index] + _GAP for column in padded)
        rest = [column[index] for column in columns[count:] if column[index]]
        lines.append(_continued(start, rest, width, indent) if rest and width else start.rstrip())
    return lines


def _continued(start: str, cells: list[str], width: int, indent: str) -> str:
    """The cells go beside the row's start if there is room, and otherwise below it."""
    column = _length(start)
    if column + _length(_GAP.join(cells)) <= width:
        return start + _GAP.join(cells)
    if width - column < _NARROWEST_LAST_COLUMN:
        column = len(indent + 2 * _GAP)
        start = start.rstrip() + "\n" + " " * column
    return start + ("\n" + " " * column).join(wrapped(cell, width, column, column) for cell in cells)


def _padded(column: Sequence[str], width: int) -> list[str]:
    """Figures line up on the right. The first cell may be their heading."""
    cells = [cell for cell in (column[1:] or column) if cell]
    is_figures = bool(cells) and all(map(_FIGURE.fullmatch, cells))
    fills = [" " * (width - _length(cell)) for cell in column]
    return [fill + cell if is_figures else cell + fill for cell, fill in zip(column, fills)]
