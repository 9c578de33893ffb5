"""A table with a row for each prediction, whose columns are a model's inputs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mil2onnx.errors import listing, printable, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.media import literals, table_files, table_inputs
from mil2onnx.media.table_files import Row, Table
from mil2onnx.mil.shapes import shape_text

_LINES_ABOVE_HEADER = 20


class Rows:
    """The line and the inputs of each row."""

    def __init__(self, interface: Interface, table: Table, given: Mapping[str, Any]) -> None:
        self._ports = {port.name: port for port in interface.inputs if port.name not in given}
        self._table, self._given = table, given
        self._header: list[str] = []
        self._columns: dict[str, list[int]] = {}  # By input.
        required = [port for port in self._ports.values() if port.default is None]
        if not (
            self._find_header(table) or self._find_header(replace(table, separator=table_files.ONE_COLUMN))
        ):
            self._take_all_columns(required)
        elif missing := [port.name for port in required if port.name not in self._columns]:
            problem = f"no column is named {listing(missing)}; there are {listing(self._header, most=30)}"
            table.fail(self._header_line, problem)
        used = {column for columns in self._columns.values() for column in columns}
        if unused := [name for column, name in enumerate(self._header) if name and column not in used]:
            warn(f"{table.name}: unused columns: {listing(unused)}")

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for row in self._rows:
            values = {name: self._value(self._ports[name], row) for name in self._columns}
            yield row.line, {**self._given, **{name: x for name, x in values.items() if x is not None}}

    def _find_header(self, table: Table) -> bool:
        """It is the row that names the most inputs. A title may stand above it."""
        candidates = [self._named_columns(row.cells) for row in table.rows[:_LINES_ABOVE_HEADER]]
        columns = max(candidates, key=len)
        if not columns:
            return False
        place = candidates.index(columns)
        if len(table.rows[place].cells) == 1:  # Then a comma is part of a sentence or of a number.
            table = replace(table, separator=table_files.ONE_COLUMN)
        self._table, self._columns = table, columns
        self._header_line, self._header = table.rows[place]
        self._rows = [row for row in table.rows[place + 1 :] if row.cells != self._header]
        if not self._rows:
            table.fail(self._header_line, "no row follows the header")
        table.require_width(self._rows, len(self._header))
        self._keep_empty_rows()
        counts = Counter(self._header)
        for name in (self._header[column] for found in columns.values() for column in found):
            if counts[name] > 1:
                table.fail(self._header_line, f"two columns are named {name!r}")
        return True

    def _keep_empty_rows(self) -> None:
        """One above the last row has every value missing. Where that cannot be, it is only a gap."""
        empty = self._table.empty_rows(len(self._header))
        empty = [row for row in empty if self._header_line < row.line < self._rows[-1].line]
        if all(self._ports[name].dtype.startswith("float") for name in self._columns):
            self._rows = sorted(self._rows + empty)
        elif empty:
            message = (
                f"{self._table.name}: empty lines are not counted as rows: {listing(r.line for r in empty)}"
            )
            warn(message)

    def _named_columns(self, header: list[str]) -> dict[str, list[int]]:
        """A column has its input's name, in any case. An array may have x_0, x_1 and so on."""
        loose: dict[str, list[int]] = {}
        numbered: dict[str, list[tuple[int, int]]] = {}
        for column, name in enumerate(map(_loosely, header)):
            loose.setdefault(name, []).append(column)
            if match := re.fullmatch(r"(.+?)[_\[]?([0-9]{1,9})\]?", name):
                numbered.setdefault(match[1], []).append((int(match[2]), column))
        exact = {name: column for column, name in enumerate(header)}
        columns = {}
        for name, port in self._ports.items():
            if name in exact:
                columns[name] = [exact[name]]
            elif len(alike := loose.get(_loosely(name), [])) == 1:
                columns[name] = alike
            elif _loosely(name) in numbered and port.shape != (1,) and not port.keys:
                columns[name] = [column for _, column in sorted(numbered[_loosely(name)])]
        return columns

    def _take_all_columns(self, required: list[Port]) -> None:
        """A model with one input takes the whole row: in order for an array, and by name for a dictionary."""
        table = self._table
        if len(required) != 1:
            names = listing(port.name for port in required or self._ports.values())
            table.fail(table.rows[0].line, f"it needs a header with the names of the inputs: {names}")
        (port,) = required
        if port.dtype == "object":
            table.fail(table.rows[0].line, f"it needs a header with the name {port.name!r}")
        if port.keys:  # Its header may be numbers, and its cells empty.
            (self._header_line, self._header), *self._rows = table.rows
            if not self._rows or not {*self._header} & {*map(str, port.keys)}:
                table.fail(self._header_line, f"it needs a header with keys of {port.name!r}, then rows")
            table.require_width(self._rows, len(self._header))
            self._keep_empty_rows()
        else:
            self._header, self._rows = table.body()
        self._columns = {port.name: list(range(len(self._rows[0].cells)))}

    def _value(self, port: Port, row: Row) -> Any:
        """None leaves an optional input at its default."""
        columns = self._columns[port.name]
        cells = [row.cells[column] for column in columns]
        if port.default is not None and not any(cells):
            return None
        takes_list = bool(port.keys) or any(size != 1 for size in port.shape)
        if len(cells) == 1 and takes_list and literals.looks_nested(cells[0]):
            try:
                return literals.parse(cells[0])
            except ValueError as error:
                self._table.fail(row.line, f"in column {columns[0] + 1}, at its {error}")
        if port.keys:
            return {self._header[c]: self._table.number(row, c) for c in columns if row.cells[c]}
        values = cells if port.dtype == "object" else [self._number(port, row, column) for column in columns]
        shape = table_inputs.shape_for(port, (1, len(values)))
        if shape is None:
            takes = f"input '{printable(port.name)}' takes {shape_text(port.shape)}"
            self._table.fail(row.line, f"{takes}, and the row has {len(values)} for it")
        return np.reshape(values, shape)

    def _number(self, port: Port, row: Row, column: int) -> float:
        """Trees and imputers have a rule for a missing value, which reaches them as NaN."""
        if row.cells[column].lower() not in table_files.MISSING or not port.dtype.startswith("float"):
            return self._table.number(row, column)
        warn(f"{self._table.name}: missing values go in as NaN")
        return np.nan


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold().strip("# "))
