"""A whole table as the value of one input."""

import itertools
import math
import re
from dataclasses import replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.interface import Port
from mil2onnx.media.table_files import ENCODING_CURE, ONE_COLUMN, UNDECODED, Table
from mil2onnx.media.table_numbers import Numbers
from mil2onnx.mil.types import Array

_DECIMAL_COMMA_COLUMN = re.compile(r"(?:[^\d,\n]*\n)?(?:\s*-?\d+(?:,\d+)?[ \t]*(?:[\r\n]|\Z))++\s*")


def to_array(port: Port, table: Table) -> Array:
    """A table as an input's array, in the input's shape where it is clear how the two match."""
    if port.dtype == "object":
        if found := UNDECODED.search(table.text):
            table.fail(table.text.count("\n", 0, found.start()) + 1, ENCODING_CURE)
        lines = np.array(table.text.strip("\r\n").splitlines())
        return lines if port.objection(lines.shape) is None else np.array(table.text.strip("\r\n"))
    # Lines such as 0,5 are two columns, unless only one column makes sense.
    may_be_one_column = "," in table.text and _DECIMAL_COMMA_COLUMN.fullmatch(table.text)
    column, is_vector = replace(table, separator=ONE_COLUMN), sum(size != 1 for size in port.shape) <= 1
    if may_be_one_column and is_vector and not _fits(port, table) and _fits(port, column):
        warn(f"{table.name} is read as one column, with decimal commas")
        table = column
    numbers = numbers_of(port, table)
    if port.step and numbers.shape[1] == math.prod(port.step):  # A row for each step.
        return numbers.reshape(-1, *port.step[1:])
    shape = shape_for(port, numbers.shape)
    if shape is None and shape_for(port, (1, numbers.shape[1])) is not None:
        raise Mil2OnnxError(
            f"{table.name} has {len(numbers):,} rows, and input '{printable(port.name)}' takes one: "
            "give it as `inputs_file` to run each row"
        )
    return numbers.reshape(numbers.shape if shape is None else shape)


def numbers_of(port: Port, table: Table) -> Array:
    rows, columns = table.body()
    return Numbers(table, rows, columns).read(columns, port.dtype)


def _fits(port: Port, table: Table) -> bool:
    try:
        return shape_for(port, numbers_of(port, table).shape) is not None
    except Mil2OnnxError:
        return False


def shape_for(port: Port, table_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The input's shape that differs from the table's only by sizes of 1, or by rows being grouped."""
    rank, (rows, columns) = len(port.shape), table_shape
    candidates = []
    for sizes in ([rows, columns], [size for size in table_shape if size != 1]):
        for axes in reversed(list(itertools.combinations(range(rank), len(sizes)))):
            placed = dict(zip(axes, sizes))
            candidates.append(tuple(placed.get(axis, 1) for axis in range(rank)))
    fixed = tuple(size for size in port.shape if isinstance(size, int))
    if len(fixed) == rank and math.prod(fixed) == rows * columns and (rows == 1 or fixed[-1:] == (columns,)):
        candidates.append(fixed)
    return next((shape for shape in candidates if port.objection(shape) is None), None)
