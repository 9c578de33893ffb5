"""The parser for MIL text, `program(1.0)` and `program(1.3)`."""

import re
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.mil.program import OPSETS, Blob, Block, Function, Literal, Operand, Operation, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DictType, DType, ListType, StateType, TensorType, TupleType, Type
from mil2onnx.readers.annotations import is_annotation
from mil2onnx.readers.literals import read_data, read_tensor, skip_value
from mil2onnx.readers.scanner import Scanner

_FLEXIBLE_SHAPES = "FlexibleShapeInformation"
_VERSION = re.compile(r"1\.[0-9]+")
_PLAIN_TENSOR = re.compile(r"tensor<\w++, ?\[[0-9?, ]*+\]>")
_NAME_ATTRIBUTE = re.compile(r'name ?= ?(?:string|tensor<string, ?\[\]>)\("([^"\\\n]*+)"\)')
_VARIABLE_OPERAND = re.compile(r"([^\W\d][\w@]*+)(?=\s*+[,)\]])")
_SHORT_LITERAL = re.compile(r'(?:tensor<\w++, ?\[[0-9]?\]>|\w++)\((?:"\w*+"|[-+\w., \[\]]{1,80}+)\)')
_NAMED = re.compile(r"([^\W\d][\w@]*+) ?=")
_ATTRIBUTE_START = re.compile(r"([^\W\d][\w@]*+)\s*+=\s*+((?:list|tuple|dict)\s*+[<(,])?")
_CALL = re.compile(r"[^\W\d]\w*+\s*+(?:<\s*+ios[0-9]++\s*+>\s*+)?\(")


def parse_program(text: str, filename: str) -> Program:
    return Parser(text, filename).program()


class Parser:
    def __init__(self, text: str, filename: str) -> None:
        self.scanner = Scanner(text, filename)
        self._tensor_types: dict[str, Type] = {}
        self._literals: dict[str, Literal | Blob] = {}  # Programs repeat a few short ones endlessly.
        self._block_depth = 0

    def program(self) -> Program:
        s = self.scanner
        s.expect("program")
        s.expect("(")
        s.require(_VERSION, "a program version such as 1.0 or 1.3")
        s.expect(")")
        self.header_attributes()
        s.expect("{")
        functions: dict[str, Function] = {}
        while not functions or not s.accept("}"):
            start = s.position
            function = self.function()
            if functions.setdefault(function.name, function) is not function:
                raise s.error(f"function '{function.name}' is defined twice", start)
        if not s.at_end():
            raise s.error("expected the end of the program")
        return Program(functions)

    def function(self) -> Function:
        s = self.scanner
        s.expect("func")
        name, opset = s.name("a function name"), self.opset()
        inputs = s.sequence("(", self.variable, ")")
        start = s.position
        information = self.header_attributes().get(_FLEXIBLE_SHAPES, [])
        try:
            flexible = _flexible_shapes(information)
        except (TypeError, ValueError):
            raise s.error("malformed FlexibleShapeInformation", start) from None
        body = self.block(inputs)
        s.expect(";")
        return Function(name, opset, body, flexible)

    def opset(self) -> int:
        s = self.scanner
        s.expect("<")
        start = s.position
        name = s.name("an opset")
        if name not in OPSETS:
            raise s.error(f"unknown opset '{name}' (known: {listing(OPSETS)})", start)
        s.expect(">")
        return OPSETS[name]

    def header_attributes(self) -> dict[str, Any]:
        s = self.scanner

        def attribute() -> tuple[str, object]:
            name = s.name()
            s.expect("=")
            if name != _FLEXIBLE_SHAPES:
                skip_value(s)
                return name, None
            self.type()
            s.expect("(")
            data = read_data(s)
            s.expect(")")
            return name, data

        return dict(s.sequence("[", attribute, "]")) if s.at("[") else {}

    def block(self, inputs: list[Variable]) -> Block:
        s = self.scanner
        if self._block_depth > limits.NESTING:
            raise s.error(f"blocks nested deeper than the limit of {limits.NESTING}")
        self._block_depth += 1
        s.expect("{")
        operations = []
        while not s.accept("}"):
            operations.append(self.operation())
        s.expect("->")
        self._block_depth -= 1
        return Block(inputs, operations, s.sequence("(", s.name, ")"))

    def operation(self) -> Operation:
        s = self.scanner
        place, outputs = s.place(), []
        if not s.peek(_CALL):
            outputs.append(self.variable())
            while s.accept(","):
                outputs.append(self.variable())
            s.expect("=")
        operation = Operation(s.name("an op"), {}, outputs, place=place)
        if s.at("<"):
            operation.opset = self.opset()
        s.sequence("(", lambda: self._argument(operation), ")")
        if s.at("["):
            s.sequence("[", lambda: self._attribute(operation), "]")
        while s.at("("):
            operation.blocks.append(self.block(s.sequence("(", self.variable, ")")))
        s.expect(";")
        return operation

    def _attribute(self, operation: Operation) -> None:
        s = self.scanner
        if plain := s.match(_NAME_ATTRIBUTE):
            operation.name = plain[1]
            return
        start = s.peek(_ATTRIBUTE_START)
        if start and is_annotation(operation.kind, start[1], is_container=bool(start[2])):
            s.name()
            s.expect("=")
            skip_value(s)
        elif self._argument(operation) == "name":
            match operation.arguments.pop("name"):
                case (Literal(data=data),) if data.dtype == object and data.size == 1:
                    operation.name = data.item()
                case _:
                    raise s.error("an op's name must be a string")

    def _argument(self, operation: Operation) -> str:
        s = self.scanner
        start, named = s.position, s.match(_NAMED)
        name = named[1] if named else s.name("an argument name")
        if name in operation.arguments:
            raise s.error(f"argument '{name}' is given twice", start)
        if not named:
            s.expect("=")
        operands = s.sequence("(", self.operand, ")") if s.at("(") else [self.operand()]
        operation.arguments[name] = tuple(operands)
        return name

    def operand(self) -> Operand:
        if variable := self.scanner.match(_VARIABLE_OPERAND):
            return variable[1]
        return self.value()

    def value(self) -> Literal | Blob:
        s = self.scanner
        if not (short := s.peek(_SHORT_LITERAL)):
            return self._spelled_value()
        if short[0] not in self._literals:
            self._literals[short[0]] = self._spelled_value()
        s.move_to(short.end())
        return self._literals[short[0]]

    def _spelled_value(self) -> Literal | Blob:
        s = self.scanner
        start, declared = s.position, self.type()
        if isinstance(declared, ListType) and isinstance(declared.element, TensorType):
            return self._list(declared.element, declared.length)
        if not isinstance(declared, TensorType):
            raise s.error(f"a value of type {declared} cannot be an operand", start)
        s.expect("(")
        value = self.blob(declared) if s.at("BLOBFILE") else Literal(declared, read_tensor(s, declared))
        s.expect(")")
        return value

    def _list(self, element: TensorType, length: int | None) -> Literal:
        """A list of scalars, such as a classifier's labels."""
        s = self.scanner
        start = s.position
        s.expect("(")
        items = s.sequence("[", lambda: read_tensor(s, element), "]")
        s.expect(")")
        if length not in (None, len(items)):
            raise s.error(f"{len(items)} items in a list of {length}", start)
        data = np.array([item.tolist() for item in items], element.dtype.numpy)
        with s.blaming(start):
            return Literal(TensorType(element.dtype, data.shape), data)

    def blob(self, declared: TensorType) -> Blob:
        s = self.scanner
        start, call = s.position, Operation("BLOBFILE", {}, [])
        s.expect("BLOBFILE")
        s.sequence("(", lambda: self._argument(call), ")")
        fields = {
            name: operands[0].data.item()
            for name, operands in call.arguments.items()
            if len(operands) == 1 and isinstance(operands[0], Literal) and operands[0].data.size == 1
        }
        match fields:
            case {"path": str(path), "offset": int(offset)} if len(call.arguments) == 2 and offset >= 0:
                with s.blaming(start):
                    return Blob(TensorType(declared.dtype, declared.static_shape), path, offset)
        raise s.error("BLOBFILE takes a path and an offset", start)

    def variable(self) -> Variable:
        declared = self.type()
        return Variable(self.scanner.name("a variable name"), declared)

    def type(self) -> Type:
        s = self.scanner
        plain = s.peek(_PLAIN_TENSOR)
        if plain and (known := self._tensor_types.get(plain[0])):
            s.move_to(plain.end())
            return known
        start = s.position
        try:
            parsed = self._spelled_type()
        except Mil2OnnxError:
            with s.blaming(start):
                raise
        if plain:
            self._tensor_types[plain[0]] = parsed
        return parsed

    def _spelled_type(self) -> Type:
        s = self.scanner
        start, name = s.position, s.name("a type")
        if name in DType.__members__:
            return TensorType(DType[name])
        if name == "tuple":
            return TupleType(tuple(s.sequence("<", self.type, ">")))
        if name not in ("tensor", "tensor_buffer", "list", "dict", "state"):
            raise s.error(f"unknown or unsupported type '{name[:40]}'", start)
        s.expect("<")
        s.descend()
        parsed = self._tensor_type(name) if name.startswith("tensor") else self._container_type(name)
        s.ascend()
        s.expect(">")
        return parsed

    def _container_type(self, name: str) -> Type:
        s = self.scanner
        first = self.type()
        if name == "state":
            if not isinstance(first, TensorType):
                raise Mil2OnnxError("a state must hold a tensor")
            return StateType(first)
        s.expect(",")
        return DictType(first, self.type()) if name == "dict" else ListType(first, self._dimension())

    def _tensor_type(self, name: str) -> TensorType:
        s = self.scanner
        dtype = DType.named(s.name("an element type"))
        s.expect(",")
        if name == "tensor_buffer":
            s.expect("shape")
            s.expect("=")
        shape = tuple(s.sequence("[", self._dimension, "]"))
        # A buffer's strides and interleaving place its elements in memory; the values are the same.
        while name == "tensor_buffer" and s.accept(","):
            s.name()
            s.expect("=")
            read_data(s)
        return TensorType(dtype, shape)

    def _dimension(self) -> int | None:
        return None if self.scanner.accept("?") else self.scanner.integer()


def _flexible_shapes(information: Any) -> dict[str, FlexibleShape]:
    def shape(dims: Any) -> tuple[int, ...]:
        if not isinstance(dims, list) or not all(isinstance(d, int) and d >= 0 for d in dims):
            raise ValueError(dims)
        return tuple(dims)

    sections = dict(information)
    defaults = {name: shape(dims) for name, dims in sections.get("DefaultShapes", [])}
    ranges = {
        name: tuple((int(low), None if int(high) < 0 else int(high)) for low, high in pairs)
        for name, pairs in sections.get("RangeDims", [])
    }
    enumerated: dict[str, list[tuple[int, ...]]] = {}
    for _, choice in sections.get("EnumeratedShapes", []):
        for name, dims in choice:
            enumerated.setdefault(name, []).append(shape(dims))
    return {
        name: FlexibleShape(defaults.get(name), ranges.get(name, ()), tuple(enumerated.get(name, ())))
        for name in {**defaults, **ranges, **enumerated}
    }
