"""The contents of values in MIL text: tensors, and the nested data of header attributes."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array, DType, TensorType
from mil2onnx.readers.scanner import Scanner

_WORD = re.compile(r"[-+\w.]++")
_ROW = re.compile(r"\[\s*+((?:[-+\w.]++\s*+,\s*+)*+[-+\w.]++)\s*+\]")
_FLOAT = re.compile(
    r"[-+]?(?:0x[0-9a-f]*\.?[0-9a-f]*(?:p[-+]?[0-9]+)?|[0-9]*\.?[0-9]*(?:e[-+]?[0-9]+)?|inf(?:inity)?|nan)",
    re.IGNORECASE,
)
_TYPE = re.compile(r"\w[\w\s<>\[\],?*]*+")
_NO_BRACKET_OR_STRING = re.compile(r'[^()";]++')
_BOOLEANS = {"true": True, "false": False}


def read_words(scanner: Scanner, quoted: bool) -> tuple[list[str], tuple[int, ...]]:
    """A scalar or nested lists, as the elements' text and the shape they are written in."""
    if not scanner.at("["):
        return [scanner.string() if quoted else scanner.require(_WORD, "a value")[0]], ()
    start = scanner.position
    if not quoted and (row := scanner.match(_ROW)):
        words = row[1].replace(",", " ").split()
        return words, (len(words),)
    rows = scanner.sequence("[", lambda: read_words(scanner, quoted), "]")
    shapes = {shape for _, shape in rows}
    if len(shapes) > 1:
        raise scanner.error("rows of different lengths", start)
    return [word for words, _ in rows for word in words], (len(rows), *next(iter(shapes), ()))


def read_tensor(scanner: Scanner, declared: TensorType) -> Array:
    start = scanner.position
    words, written = read_words(scanner, declared.dtype is DType.string)
    try:
        shape = declared.static_shape
        if len(words) != math.prod(shape) or (len(written) > 1 and words and written != shape):
            raise Mil2OnnxError(f"a value of shape {shape_text(written)} does not fit {declared}")
        return to_array(words, declared.dtype).reshape(shape)
    except (Mil2OnnxError, ValueError) as error:
        raise scanner.error(str(error), start) from None


def to_array(words: Sequence[str], dtype: DType) -> Array:
    kind = dtype.numpy.kind
    if kind == "O":
        return np.array(words, object)
    converters: dict[str, Callable[[str], Any]] = {"b": _BOOLEANS.__getitem__, "f": _to_float}
    convert = converters.get(kind, int)
    values = []
    for word in words:
        try:
            values.append(convert(word))
        except (KeyError, ValueError, OverflowError):
            raise Mil2OnnxError(f"'{printable(word[:40])}' is not a value of type {dtype.name}") from None
    if kind == "f":
        with np.errstate(over="ignore"):  # Too large for the type means infinity, as in C.
            return np.array(values, np.float64).astype(dtype.numpy)
    if kind != "b" and values:
        low, high = dtype.bounds()
        if not low <= min(values) <= max(values) <= high:
            raise Mil2OnnxError(f"a value is outside {dtype.name}'s range of {low} to {high}")
    return np.array(values, dtype.numpy)


def _to_float(word: str) -> float:
    if len(word) > 400 or not _FLOAT.fullmatch(word):
        raise ValueError(word)
    return float.fromhex(word) if "x" in word or "X" in word else float(word)


def read_data(scanner: Scanner) -> object:
    """Tuples, lists and dictionaries as nested lists of strings and integers."""
    for opening, closing in ("()", "[]", "{}"):
        if scanner.at(opening):
            return scanner.sequence(opening, lambda: read_data(scanner), closing)
    if scanner.at('"'):
        return scanner.string()
    if scanner.accept("?"):
        return None
    word = scanner.require(_WORD, "a value")[0]
    return int(word) if re.fullmatch(r"-?[0-9]{1,20}", word) else word


def skip_value(scanner: Scanner) -> None:
    """Passes over `TYPE(...)`, whatever the type."""
    scanner.require(_TYPE, "a type")
    scanner.expect("(")
    depth = 1
    while depth:
        if scanner.accept("("):
            depth += 1
        elif scanner.accept(")"):
            depth -= 1
        elif scanner.at('"'):
            scanner.string()
        else:
            scanner.require(_NO_BRACKET_OR_STRING, "')'")
