"""Parses stripped text into a program whose lost types are stand-ins."""

import re
from typing import Any

from mil2onnx.mil.program import Blob, Literal
from mil2onnx.mil.types import DType, TensorType
from mil2onnx.readers.literals import read_tensor, read_words, to_array
from mil2onnx.readers.text import Parser

# The widest types hold any literal exactly, and no Core ML op computes in them.
SOME_FLOAT, SOME_INTEGER = DType.fp64, DType.int64
LOST = TensorType(SOME_FLOAT, variadic=True)

_HEADER_TYPE_REMAINS = re.compile(r"[\w\s,>?]*+")
_STRING_FOLLOWS = re.compile(r'[\s\[]*+"')
_INTEGER = re.compile(r"[-+]?[0-9]++")


class StrippedParser(Parser):
    _in_header = False

    def opset(self) -> int:
        return 0

    def header_attributes(self) -> dict[str, Any]:
        self._in_header = True
        attributes = super().header_attributes()
        self._in_header = False
        return attributes

    def type(self) -> TensorType:
        s = self.scanner
        if self._in_header:
            s.match(_HEADER_TYPE_REMAINS)
            return LOST
        start, name = s.position, s.name("a type")
        if name in DType.__members__:
            return TensorType(DType[name])
        if name != "tensor" or s.at("<"):
            raise s.error(
                "every <...> was stripped from this text, and only plain tensor types can be recovered: "
                "get the original file",
                start,
            )
        return LOST

    def value(self) -> Literal | Blob:
        s = self.scanner
        declared = self.type()
        s.expect("(")
        value: Literal | Blob
        if s.at("BLOBFILE"):
            value = self.blob(TensorType(declared.dtype))
        else:
            value = self._literal() if declared is LOST else Literal(declared, read_tensor(s, declared))
        s.expect(")")
        return value

    def _literal(self) -> Literal:
        s = self.scanner
        start, quoted = s.position, bool(s.peek(_STRING_FOLLOWS))
        words, shape = read_words(s, quoted)
        if quoted:
            dtype = DType.string
        elif all(map(_INTEGER.fullmatch, words)):  # The compiler spells every float in hex.
            dtype = SOME_INTEGER
        else:
            dtype = DType.bool if words[0] in ("true", "false") else SOME_FLOAT
        with s.blaming(start):
            return Literal(TensorType(dtype, shape), to_array(words, dtype).reshape(shape))
