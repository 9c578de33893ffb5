"""One function as values and calls, which hold what is known of the types so far."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.program import Blob, Function, Literal, Operand, Operation, Variable
from mil2onnx.mil.types import DType
from mil2onnx.readers.stripped.parser import LOST
from mil2onnx.readers.stripped.solver import Solver, Unknown

_STEPS_PER_OPERAND = 1000  # Real models need under a fifth of this.
_SPARE_STEPS = 200_000


def refusal(place: str, problem: str, remedy: str = "") -> Mil2OnnxError:
    return Mil2OnnxError(
        f"{place}: every <...> was stripped from this text, as HTML would be, and {printable(problem)}. "
        f"Get the original file (download it rather than copy it from a web page){remedy}"
    )


@dataclass(eq=False)
class Value:
    name: str
    place: str
    solver: Solver
    constant: Literal | Blob | None = None
    producer: Call | None = None
    from_input: bool = False
    declared: DType | None = None  # Program 1.3 spells the types of scalars without brackets.
    dtype: DType = DType.fp32

    def __post_init__(self) -> None:
        self.reset(self.constant.type.shape if isinstance(self.constant, Literal) else None)

    def reset(self, shape: Sequence[int | None] | None) -> None:
        """Forget everything but `shape`, even which sizes were found equal to those of other values."""
        s = self.solver
        self.rank = s.unknown(0, limits.RANK) if shape is None else s.known(len(shape))
        self._dims = [s.unknown() if dim is None else s.known(dim) for dim in shape or ()]

    @property
    def dims(self) -> list[Unknown]:
        """An unknown for each axis. Raises Pending until the rank is known."""
        for _ in range(len(self._dims), self.rank.require()):
            self._dims.append(self.solver.unknown())
            self._dims[-1].in_weight = isinstance(self.constant, Blob)
        return self._dims

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return None if self.rank.number is None else tuple(dim.number for dim in self.dims)

    @property
    def is_fixed(self) -> bool:
        shape = self.shape
        return shape is not None and None not in shape

    @property
    def weight(self) -> Value | None:
        """The weight that this is, or is a cast of."""
        value = self.producer.one("x") if self.producer and self.producer.kind == "cast" else self
        return value if isinstance(value.constant, Blob) else None


@dataclass(eq=False)
class Call:
    operation: Operation
    arguments: dict[str, list[Value]]
    outputs: list[Value] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.operation.kind

    @property
    def operands(self) -> list[Value]:
        return [value for values in self.arguments.values() for value in values]

    @property
    def out(self) -> Value:
        return self.outputs[0]

    def refusal(self, problem: str) -> Mil2OnnxError:
        return refusal(self.operation.place, f"{self.kind} '{self.operation.label}' {problem}")

    def given(self, *names: str) -> list[Value]:
        return [value for name in names for value in self.arguments.get(name, ())]

    def one(self, name: str) -> Value:
        if len(values := self.given(name)) != 1:
            raise self.refusal(f"needs one '{name}'")
        return values[0]

    def literals(self, name: str, kinds: str, default: list[Any] | None = None) -> list[Any]:
        """The elements of a constant argument, whose numpy kind must be among `kinds`."""
        if default is not None and name not in self.arguments:
            return default
        constant = self.one(name).constant
        if not isinstance(constant, Literal) or constant.data.dtype.kind not in kinds:
            raise self.refusal(f"needs a literal of the right type for '{name}'")
        if constant.data.size > 2 * limits.RANK + len(self.outputs):
            raise self.refusal(f"has too many elements in '{name}'")
        return list(constant.data.reshape(-1).tolist())

    def literal(self, name: str, kinds: str, default: object = None) -> Any:
        elements = self.literals(name, kinds, None if default is None else [default])
        if len(elements) != 1:
            raise self.refusal(f"needs a scalar for '{name}'")
        return elements[0]


class Network:
    def __init__(self, function: Function, filename: str) -> None:
        self.function = function
        operations = function.body.operations
        size = len(function.body.inputs) + sum(
            len(op.outputs) + sum(map(len, op.arguments.values())) for op in operations
        )
        self.solver = Solver(_SPARE_STEPS + _STEPS_PER_OPERAND * size)
        self.values: list[Value] = []
        self.named: dict[str, Value] = {}
        self.inputs = [
            self._define(variable, self._add(variable.name, filename, from_input=True))
            for variable in function.body.inputs
        ]
        self.calls = [self._call(operation) for operation in operations]
        self.weights = [value for value in self.values if isinstance(value.constant, Blob)]

    def _add(self, name: str, place: str, **known: Any) -> Value:
        self.values.append(Value(name, place, self.solver, **known))
        return self.values[-1]

    def _define(self, variable: Variable, value: Value) -> Value:
        if variable.name in self.named:
            raise Mil2OnnxError(f"{value.place}: '{variable.name}' is defined twice")
        if variable.type is not LOST:
            value.declared = getattr(variable.type, "dtype", None)
            if value.rank.number is None:
                value.rank.fix(0)
        self.named[variable.name] = value
        return value

    def _operand(self, operand: Operand, name: str, place: str) -> Value:
        if not isinstance(operand, str):
            return self._add(name, place, constant=operand)
        if operand not in self.named:
            raise Mil2OnnxError(f"{place}: '{operand}' is used but not defined")
        return self.named[operand]

    def _call(self, operation: Operation) -> Call:
        call, place = Call(operation, {}), operation.place
        count = len(operation.outputs)
        if operation.blocks or not count or (count > 1 and operation.kind != "split"):
            raise call.refusal("has results or blocks that this op does not take")
        for argument, operands in operation.arguments.items():
            name = operation.outputs[0].name + ("" if operation.kind == "const" else f".{argument}")
            call.arguments[argument] = [self._operand(operand, name, place) for operand in operands]
        from_input = any(value.from_input for value in call.operands)
        for variable in operation.outputs:
            if operation.kind == "const":
                value = call.one("val")
            else:
                value = self._add(variable.name, place, producer=call, from_input=from_input)
            call.outputs.append(self._define(variable, value))
        return call
