"""The columns of a table that are read as numbers. Only they decide its decimal mark."""

from collections.abc import Collection, Sequence

import numpy as np

from mil2onnx.errors import listing, warn
from mil2onnx.media import numerals
from mil2onnx.media.table_files import Row, Table
from mil2onnx.mil.types import Array

_TOTALS = ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totale", "totaal", "合計"]
_LABELS = {x + end for w in _TOTALS for x in (w, w.upper(), w.title(), w.capitalize()) for end in ("", ":")}


class Numbers:
    def __init__(self, table: Table, rows: list[Row], columns: Collection[int]) -> None:
        self._table, self.rows = table, rows
        self._mark = numerals.decimal_mark_of([row.cells[column] for row in rows] for column in columns)
        if columns and (labelled := [i for i, row in enumerate(rows) if not _LABELS.isdisjoint(row.cells)]):
            self._leave_out_totals(labelled, columns)

    def _leave_out_totals(self, labelled: list[int], columns: Collection[int]) -> None:
        """Drops the rows called totals if each adds up those above, as "Total" may also be a name."""
        values = [[numerals.value_of(row.cells[c], self._mark or ".") for c in columns] for row in self.rows]
        numbers, sum_of_all = np.nan_to_num(np.array(values, float), posinf=0, neginf=0), 0
        name, lines = self._table.name, {self.rows[index].line: index for index in labelled}
        for start, index in zip([0, *(index + 1 for index in labelled)], labelled):
            own, sum_of_group = numbers[index], numbers[start:index].sum(axis=0)
            sum_of_all += sum_of_group
            adds_up = (np.isclose(sum_of_group, own, 1e-3) | np.isclose(sum_of_all, own, 1e-3))[own != 0]
            if index < 2 or not adds_up.size or adds_up.mean() < 0.5:  # Some columns may have an average.
                return warn(f"{name}: remove line {listing(lines)} if it has totals; it counts as a row")
        warn(f"{name}: totals are left out, on line {listing(lines)}")
        self.rows = [row for row in self.rows if row.line not in lines]

    def read(self, columns: Sequence[int], dtype: str, missing: float | None = None) -> Array:
        """A matrix of these columns, for an input of this type. `missing` stands in for absent values."""
        kind = float if "float" in dtype else np.int64
        return np.stack([self._column(column, kind, missing) for column in columns], axis=1)

    def _column(self, column: int, dtype: type, missing: float | None) -> Array:
        cells = [row.cells[column] for row in self.rows]
        # Where semicolons part the cells, a point may well group thousands.
        doubtful = "" if self._mark else ",." if self._table.separator == ";" else ","
        mark, is_doubtful = self._mark or ".", any(each in "".join(cells) for each in doubtful)
        if missing is not None:
            stand_in = f"{missing:.17g}".replace(".", mark)
            cells = [stand_in if cell.strip().lower() in numerals.MISSING else cell for cell in cells]
        if not is_doubtful and (plain := numerals.plain_values(cells, mark, dtype)) is not None:
            return plain
        values = [self._number(row, column, cell, doubtful) for row, cell in zip(self.rows, cells)]
        is_whole = dtype is not float and all(abs(x) < 2**63 and x == int(x) for x in values)
        return np.array(values, dtype if is_whole else float)

    def _number(self, row: Row, column: int, cell: str, doubtful: str) -> float:
        value = numerals.value_of(cell, self._mark or ".")
        if value is None:
            decimals = f" with a decimal {'comma' if self._mark == ',' else 'point'}, as the others have"
            what = f"{cell[:40]!r} is not a number{decimals if numerals.is_number(cell) else ''}"
            self._table.fail(row.line, f"in column {column + 1}, {what if cell else 'a number is missing'}")
        if any(mark in row.cells[column] for mark in doubtful):
            meanings = f"{cell.replace(',', '.')} or {cell.replace(',', '').replace('.', '')}"
            spellings = f"{cell}0 or {cell}{'.' if ',' in cell else ','}0"
            self._table.fail(row.line, f"{cell!r} could mean {meanings}: write {spellings}")
        return value
