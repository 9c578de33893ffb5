"""Tables as text: CSV with any usual separator, or columns with spaces between them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from mil2onnx.errors import Mil2OnnxError, counted, warn
from mil2onnx.media import numerals
from mil2onnx.mil.types import Array

SUFFIXES = (".csv", ".tsv", ".txt")
ONE_COLUMN = "\x1f"  # As a separator, it splits no line of text.
_SPACES = " "
_SEPARATORS = ("\t", ";", ",", "|", _SPACES)
_SAMPLED_ROWS = 50
MISSING = ("", "na", "n/a", "#n/a", "null", "none", "?")  # What stands for no value, in lower case.
_SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"  # As in #DIV/0!
_COMMENT = re.compile(rf"(?!{_SPREADSHEET_ERROR})#")
_WORD = re.compile(rf"(?!{_SPREADSHEET_ERROR})[^\d.,+-]")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r?$', re.IGNORECASE | re.MULTILINE)


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    name: str
    text: str
    separator: str

    @classmethod
    def from_text(cls, name: str, text: str) -> "Table":
        if hint := _EXCEL_HINT.match(text):
            return cls(name, text[hint.end() :], hint[1])
        return max((cls(name, text, separator) for separator in _SEPARATORS), key=cls._plausibility)

    def _plausibility(self) -> tuple[float, float]:
        """The right separator gives rows of one width, and leaves the numbers whole."""
        try:
            rows = [row.cells for row in itertools.islice(self._split(), _SAMPLED_ROWS) if any(row.cells)]
        except Mil2OnnxError:
            return 0, 0
        filled = [cell for cells in rows for cell in cells if cell]
        numbers = sum(map(numerals.is_number, filled)) / max(len(filled), 1)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not widths or (self.separator == _SPACES and numbers < 1 / 3):  # Spaces are also in sentences.
            return 0, 0
        return max(widths.values()) / len(rows), numbers

    def _split(self) -> Iterator[Row]:
        lines = io.StringIO(self.text, newline=None)
        if self.separator == _SPACES:
            yield from (
                Row(number, re.findall("[^ \t\n]+", line))
                for number, line in enumerate(lines, 1)
                if line.strip()
            )
            return
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        try:
            for cells in reader:
                yield Row(reader.line_num, [cell.strip() for cell in cells])
        except csv.Error as error:
            self.fail(reader.line_num, str(error))

    @cached_property
    def rows(self) -> list[Row]:
        """Without empty rows, and the empty columns that a spreadsheet leaves on either side."""
        rows = [row for row in self._split() if any(row.cells)]
        used = {index for row in rows for index, cell in enumerate(row.cells) if cell}
        if not used:
            raise Mil2OnnxError(f"{self.name} is empty")
        return [Row(row.line, row.cells[min(used) : max(used) + 1]) for row in rows]

    def empty_rows(self, width: int) -> list[Row]:
        """Lines such as `,,` that have this many cells or more, all empty."""
        found = (row for row in self._split() if len(row.cells) >= width and not any(row.cells))
        return [Row(row.line, [""] * width) for row in found]

    @cached_property
    def _decimal_mark(self) -> str | None:
        return numerals.decimal_mark_of(cell for row in self.rows for cell in row.cells)

    def number(self, row: Row, column: int) -> int | float:
        cell, mark = row.cells[column], self._decimal_mark
        value = numerals.value_of(cell, mark or ".")
        if value is None:
            decimals = f" with a decimal {'comma' if mark == ',' else 'point'}, as the others have"
            what = f"{cell[:40]!r} is not a number{decimals if numerals.is_number(cell) else ''}"
            self.fail(row.line, f"in column {column + 1}, {what if cell else 'a number is missing'}")
        if mark is None and "," in cell:
            choices = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
            self.fail(row.line, f"{cell!r} could mean {choices}: write it in one of those ways")
        if mark is None and "." in cell and self.separator == ";":
            warn(f"{self.name}: points are read as decimal points, and not as marks of thousands")
        return value

    def body(self) -> tuple[list[str], list[Row]]:
        """The names of the columns, if it has any, and the rows of numbers under them.

        Comments, a title and the index that pandas and R write are left out.
        """
        rows = [row for row in self.rows if not _COMMENT.match(row.cells[0])]
        width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 0
        above = list(itertools.takewhile(lambda row: _is_heading(row.cells, width), rows))
        rows = rows[len(above) :]
        if not rows:
            raise Mil2OnnxError(f"{self.name} has no row of numbers")
        self.require_width(rows, len(rows[0].cells))
        header = above[-1].cells if above and len(above[-1].cells) == len(rows[0].cells) else []
        counting = list(map(str, range(width)))
        if not header and width > 1 and rows[0].cells == counting:
            warn(f"{self.name}: line {rows[0].line} is read as numbers; remove it if it is a header")
        if header and not header[0] and _counts_up(rows):
            return header[1:], [Row(row.line, row.cells[1:]) for row in rows]
        if header and not header[0] and any(map(numerals.is_number, header)):
            self.fail(above[-1].line, "in column 1, a number is missing")
        return header, rows

    def numbers(self) -> Array:
        _, rows = self.body()
        return np.array([[self.number(row, column) for column in range(len(row.cells))] for row in rows])

    def require_width(self, rows: Sequence[Row], width: int) -> None:
        for row in rows:
            if len(row.cells) != width:
                self.fail(row.line, f"it has {counted(len(row.cells), 'column')}, and those above {width}")

    def fail(self, line: int, problem: str) -> NoReturn:
        raise Mil2OnnxError(f"cannot read {self.name}: line {line}: {problem}")


def _is_heading(cells: Sequence[str], width: int) -> bool:
    """Whether a row is a heading. A row of numbers with a typo in it is not, as it must not vanish."""
    filled = [cell for cell in cells if cell]
    words = [cell for cell in filled if _WORD.match(cell) and not numerals.is_number(cell)]
    if all(word.lower() in MISSING for word in words):
        words = []
    is_title = bool(words) and words[0] == cells[0] and len(cells) != width
    return len(words) == len(filled) or is_title or (not cells[0] and len(filled) == width - 1)


def _counts_up(rows: Sequence[Row]) -> bool:
    firsts = [row.cells[0] for row in rows]
    return any(firsts == [str(start + index) for index in range(len(rows))] for start in (0, 1))
