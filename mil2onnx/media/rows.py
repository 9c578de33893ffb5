"""A table with a row for each prediction, whose columns are a model's inputs."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from mil2onnx.errors import listing, printable, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.media import dictionaries, literals, table_inputs
from mil2onnx.media.table_files import ENCODING_CURE, ONE_COLUMN, UNDECODED, Row, Table
from mil2onnx.media.table_numbers import Numbers
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

_MOST_TOP_ROWS = 20


class Rows:
    """The line of each row, and each input's values: an array whose first axis is the rows, or a list."""

    def __init__(self, interface: Interface, table: Table, given: Collection[str]) -> None:
        self._ports = {port.name: port for port in interface.inputs if port.name not in given}
        # A model that was trained on a file with "a, b" knows its categories with their spaces.
        known = [each for port in self._ports.values() for each in port.categories if isinstance(each, str)]
        self._table = replace(table, keeps_spaces=any(each != each.strip() for each in known))
        self._header, self._is_decoded = Row(0, []), not UNDECODED.search(table.text)
        rows, columns = self._by_name() or self._whole_rows()
        used = {column for found in columns.values() for column in found}
        if unused := [name for column, name in enumerate(self._header.cells) if name and column not in used]:
            warn(f"{table.name}: unused columns: {listing(unused)}")
        if empty := [row.line for row in rows if not any(row.cells)]:
            warn(f"{table.name}: an empty line counts as a row of missing values: {listing(empty)}")
        numeric = [c for name, found in columns.items() if self._ports[name].dtype != "object" for c in found]
        self._numbers = Numbers(self._table, rows, numeric)
        self.lines = [row.line for row in self._numbers.rows]
        self.values = {name: self._values(self._ports[name], found) for name, found in columns.items()}

    def _by_name(self) -> tuple[list[Row], dict[str, list[int]]] | None:
        """Finds the header, which is the row that names the most inputs, and each input's columns."""
        one_column = replace(self._table, separator=ONE_COLUMN)
        candidates = self._table.first_rows()[:_MOST_TOP_ROWS] + one_column.first_rows()[:_MOST_TOP_ROWS]
        line, names = max(candidates, key=lambda row: len(self._named(row.cells)), default=self._header)
        if not self._named(names):
            return None
        if len(names) == 1:  # Then a comma is part of a sentence or of a number.
            self._table = one_column
        rows, columns = self._rows_under(line), self._named(self._header.cells)
        absent = [port for port in self._ports.values() if port.name not in columns]
        if missing := [port.name for port in absent if port.default is None]:
            self._table.fail(line, f"no column is named {listing(missing)}; there are {listing(names, 30)}")
        self._require_decoded(self._header, "".join(port.name for port in absent))
        return rows, columns

    def _rows_under(self, line: int) -> list[Row]:
        """Takes this line for the header, which files that were joined have more than once."""
        self._header, *rest = (row for row in self._table.rows if row.line >= line)
        names = self._header.cells
        rows = self._table.samples([row for row in rest if row.cells != names or len(names) == 1], len(names))
        return rows or self._table.fail(line, "no row follows the header")

    def _named(self, header: list[str]) -> dict[str, list[int]]:
        """Each input's columns, which have its name in any case. An array may have x_0, x_1 and so on."""
        loose: dict[str, list[int]] = {}
        numbered: dict[str, list[tuple[int, int]]] = {}
        for column, name in enumerate(map(_loosely, header)):
            loose.setdefault(name, []).append(column)
            if match := re.fullmatch(r"(.+?)[_\[]?([0-9]{1,9})\]?", name):
                numbered.setdefault(match[1], []).append((int(match[2]), column))
        exact = {name: column for column, name in enumerate(header)}
        columns = {}
        for name, port in self._ports.items():
            if name in exact or len(loose.get(_loosely(name), [])) == 1:
                columns[name] = [exact[name]] if name in exact else loose[_loosely(name)]
            elif _loosely(name) in numbered and port.shape != (1,) and not port.keys:
                columns[name] = [column for _, column in sorted(numbered[_loosely(name)])]
        return columns

    def _whole_rows(self) -> tuple[list[Row], dict[str, list[int]]]:
        """Gives whole rows to a model's only input: in order for an array, and by name for a dictionary."""
        first = next(row for row in self._table.rows if any(row.cells))
        required = [port for port in self._ports.values() if port.default is None]
        if len(required) != 1 or required[0].dtype == "object" or required[0].keys:
            self._require_decoded(first, "".join(first.cells))
        if len(required) != 1 or required[0].dtype == "object":
            self._table.fail(first.line, f"it needs a header that names the inputs: {listing(self._ports)}")
        name, keys = required[0].name, dictionaries.places(required[0].keys)
        if not keys:
            rows, columns = self._table.body()
            return rows, {name: list(columns)}
        if not (found := [column for column, key in enumerate(first.cells) if key in keys]):
            self._table.fail(first.line, f"it needs a header with keys of {name!r}, then rows")
        return self._rows_under(first.line), {name: found}

    def _values(self, port: Port, columns: list[int]) -> Array | list[Any]:
        rows, names = self._numbers.rows, [self._header.cells[c] for c in columns if self._header.cells]
        if twice := [name for name, n in Counter(self._header.cells).items() if n > 1 and name in names]:
            self._table.fail(self._header.line, f"two columns are named {twice[0]!r}")
        if port.keys and names[0] in dictionaries.places(port.keys):
            return dictionaries.to_vectors(port, names, self._numbers.read(columns, "float", np.nan))
        takes_list = len(columns) == 1 and any(size != 1 for size in port.shape)
        if port.keys or (takes_list and any(literals.looks_nested(row.cells[columns[0]]) for row in rows)):
            return [self._nested(port, row, columns[0]) for row in rows]
        if (shape := table_inputs.shape_for(port, (1, len(columns)))) is None:
            takes = f"input '{printable(port.name)}' takes {shape_text(port.shape)}"
            self._table.fail(rows[0].line, f"{takes}, and the row has {len(columns)} for it")
        values = (self._texts if port.dtype == "object" else self._figures)(port, columns).reshape(-1, *shape)
        if takes_list and port.default is not None:  # Its default may have another length.
            return [value if row.cells[columns[0]] else None for row, value in zip(rows, values)]
        return values

    def _texts(self, port: Port, columns: list[int]) -> Array:
        cells = [self._require_decoded(row, row.cells[c]) for row in self._numbers.rows for c in columns]
        if port.categories and (unknown := sorted(set(cells).difference(port.categories))):
            warn(f"{self._table.name}: input {port.name!r} does not know {listing(map(repr, unknown), 5)}")
        return np.array(cells, object)

    def _figures(self, port: Port, columns: list[int]) -> Array:
        """Reads columns of numbers. A missing one is NaN, for which trees and imputers have a rule."""
        missing = np.nan if port.default is None and "float" in port.dtype else port.default
        values = self._numbers.read(columns, port.dtype, missing)
        if port.default is None and np.isnan(values).any():
            warn(f"{self._table.name}: missing values go in as NaN")
        return values

    def _nested(self, port: Port, row: Row, column: int) -> Any:
        """The list or the dictionary in a cell. None leaves an optional input at its default."""
        cell = self._require_decoded(row, row.cells[column])
        if not literals.looks_nested(cell) and (cell or port.default is None):
            self._table.fail(row.line, f"column {column + 1} needs a list or an object, in brackets")
        try:
            return literals.parse(cell) if cell else None
        except ValueError as error:
            self._table.fail(row.line, f"in column {column + 1}, at its {error}")

    def _require_decoded(self, row: Row, text: str) -> str:
        """Refuses text that may be misread: in a file of an unknown encoding, all but ASCII."""
        return text if self._is_decoded or text.isascii() else self._table.fail(row.line, ENCODING_CURE)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold().strip("# "))
