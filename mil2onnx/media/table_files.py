"""Tables as text: CSV with any usual separator, or columns with spaces between them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

from mil2onnx.errors import Mil2OnnxError, counted
from mil2onnx.media import numerals

SUFFIXES = (".csv", ".tsv", ".txt")
ONE_COLUMN = "\x1f"  # As a separator, it splits no line of text.
UNDECODED = re.compile("[\udc80-\udcff]")  # What decoding leaves of a byte that is not in the encoding.
ENCODING_CURE = "the file is not UTF-8: name its `encoding`, such as cp1252"
_SPACES = " "
_SAMPLED_LINES = 60
_SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?]|##+$)"  # As in #DIV/0! and ####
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
    keeps_spaces: bool = False  # Around cells that have no quotes.

    @classmethod
    def from_text(cls, name: str, text: str) -> "Table":
        text = text.replace("\r\r\n", "\r\n")  # Python's csv module often ends lines so on Windows.
        if hint := _EXCEL_HINT.match(text):
            return cls(name, text[hint.end() :], hint[1])
        return max((cls(name, text, separator) for separator in f"\t;,|{_SPACES}"), key=cls._plausibility)

    def _plausibility(self) -> tuple[float, float]:
        """The right separator gives rows of one width, and leaves the numbers whole."""
        rows = [row.cells for row in self.first_rows()]
        filled = [cell for cells in rows for cell in cells if cell]
        numbers = sum(map(numerals.is_number, filled)) / max(len(filled), 1)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        if not widths or (self.separator == _SPACES and numbers < 1 / 3):  # Spaces are also in sentences.
            return 0, 0
        return max(widths.values()) / len(rows), numbers

    def first_rows(self) -> list[Row]:
        """The filled rows at the top, as far as they can be read."""
        top = itertools.islice(re.finditer(r"[^\r\n]+[\r\n]*|[\r\n]+", self.text), _SAMPLED_LINES)
        rows: list[Row] = []
        with suppress(Mil2OnnxError):
            rows.extend(row for row in self._split("".join(line[0] for line in top)) if any(row.cells))
        return rows

    def _split(self, text: str) -> Iterator[Row]:
        if self.separator == _SPACES:
            lines = enumerate(io.StringIO(text, newline=None), 1)
            yield from (Row(number, re.findall("[^ \t\n]+", line)) for number, line in lines)
            return
        ends = rf"\r\n{re.escape(self.separator)}"
        space, start, end = rf"[^\S{ends}]", f"(?<![^{ends}])", f"(?![^{ends}])"
        if not self.keeps_spaces and re.search(space, text):  # csv cannot tell which cells had quotes.
            padding = f'{start}{space}*+("(?:[^"]++|"")*+")?{space}*+|(?<!{space}){space}++{end}'
            text = re.sub(padding, lambda found: found[1] or "", text)
        reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=self.separator, strict=True), 1
        try:
            for cells in reader:
                yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            self.fail(line, f"a quote is not closed at the end of its cell, or a cell is too long ({error})")

    @cached_property
    def rows(self) -> list[Row]:
        """Every row, without the empty columns that a spreadsheet leaves on either side."""
        rows = list(self._split(self.text))
        width = max((len(row.cells) for row in rows), default=0)
        used = [i for i in range(width) if any(i < len(row.cells) and row.cells[i] for row in rows)]
        if not used:
            raise Mil2OnnxError(f"{self.name} is empty")
        is_whole = (used[0], used[-1]) == (0, width - 1)
        return rows if is_whole else [Row(row.line, row.cells[used[0] : used[-1] + 1]) for row in rows]

    def samples(self, rows: Sequence[Row], width: int) -> list[Row]:
        """The rows of data among these. One of empty cells counts, unless no filled one follows it."""
        found = [row for row in rows if any(row.cells) or len(row.cells) >= width or width == 1]
        while found and not any(found[-1].cells):
            found.pop()
        for row in found:
            if len(row.cells) != width and any(row.cells):
                self.fail(row.line, f"it has {counted(len(row.cells), 'column')}, and those above {width}")
        return [row if len(row.cells) == width else Row(row.line, [""] * width) for row in found]

    def body(self) -> tuple[list[Row], range]:
        """The rows and columns of a table of numbers, less its comments, title, header and index."""
        rows = [row for row in self.rows if not (row.cells and _COMMENT.match(row.cells[0]))]
        filled = [row for row in rows if any(row.cells)]
        width = Counter(len(row.cells) for row in reversed(filled)).most_common(1)[0][0] if filled else 0
        above = list(itertools.takewhile(lambda row: _is_heading(row.cells, width), filled))
        if len(above) == len(filled):
            raise Mil2OnnxError(f"{self.name} has no row of numbers")
        first, width = filled[len(above)], len(filled[len(above)].cells)
        header = next((row for row in above if len(row.cells) == width and all(row.cells[1:])), None)
        rows = self.samples(rows[rows.index(header) + 1 if header else rows.index(first) :], width)
        may_be_header = len(rows) > 1 and (width > 1 or all("." in row.cells[0] for row in rows[1:]))
        if not header and may_be_header and first.cells == list(map(str, range(width))):
            self.fail(first.line, "it may be pandas' header: remove it, or write its 0 as 0.0 if it is a row")
        has_index = header is not None and header.cells[0] in ("", "Unnamed: 0")
        return rows, range(1 if has_index else 0, width)

    def fail(self, line: int, problem: str) -> NoReturn:
        cure = f"; {ENCODING_CURE}" if "\\udc" in ascii(problem) else ""
        raise Mil2OnnxError(f"cannot read {self.name}: line {line}: {problem}{cure}")


def _is_heading(cells: Sequence[str], width: int) -> bool:
    """Whether a row is a heading. A row of numbers with a typo in it is not, as it must not vanish."""
    filled = [cell for cell in cells if cell]
    words = [cell for cell in filled if _WORD.match(cell) and not numerals.is_number(cell)]
    if all(word.lower() in numerals.MISSING for word in words):
        words = []
    is_title = bool(words) and words[0] == cells[0] and len(cells) != width
    return len(words) == len(filled) or is_title or list(cells) == ["", *map(str, range(width - 1))]
