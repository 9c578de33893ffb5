"""An ML Program: functions of blocks of operations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import Array, DType, TensorType, Type


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A value written in the program. Sub-byte elements are unpacked; a list is one array."""

    type: TensorType
    data: Array


def literal(value: object, dtype: DType) -> Literal:
    data = np.asarray(value, dtype.numpy)
    return Literal(TensorType(dtype, data.shape), data)


@dataclass(frozen=True, slots=True)
class Blob:
    """A value in a weight file. `offset` is that of its record, not of its data."""

    type: TensorType
    path: str
    offset: int


Operand: TypeAlias = str | Literal | Blob  # A string names a variable.
Arguments: TypeAlias = dict[str, tuple[Operand, ...]]


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    type: Type


@dataclass(slots=True, eq=False)
class Operation:
    """One statement. Attributes other than `name` count as arguments, as ios16 constexpr ops use them."""

    kind: str
    arguments: Arguments
    outputs: list[Variable]
    blocks: list[Block] = field(default_factory=list)
    _: KW_ONLY
    name: str = ""
    place: str = ""  # "model.mil:12" in text, "model.mlmodel, op 12" in a package.
    opset: int | None = None  # Set where the op overrides its function's.
    params: Any = None  # Apple's message, for an op that stands for a layer or for a classic model.

    @property
    def label(self) -> str:
        return self.name or (self.outputs[0].name if self.outputs else self.kind)

    @property
    def is_mil(self) -> bool:
        return is_mil_op(self.kind)

    def names_read(self) -> set[str]:
        """The variables that it reads, those that its blocks read or return included."""
        names = {x for operands in self.arguments.values() for x in operands if isinstance(x, str)}
        for block in self.blocks:
            names.update(block.outputs, *(inner.names_read() for inner in block.operations))
        return names


@dataclass(slots=True, eq=False)
class Block:
    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[str]

    def walk(self) -> Iterator[Operation]:
        """Every operation, those of nested blocks included, in program order."""
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()

    def blobs(self) -> Iterator[Blob]:
        for operation in self.walk():
            for operands in operation.arguments.values():
                yield from (operand for operand in operands if isinstance(operand, Blob))


@dataclass(slots=True, eq=False)
class Function:
    name: str
    opset: int  # The iOS version: 15, 16, 17, 18 or 26.
    body: Block
    flexible_shapes: dict[str, FlexibleShape] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Program:
    functions: dict[str, Function]


def is_mil_op(kind: str) -> bool:
    """Whether this is a MIL op. One that stands for another part of a model has a dot in its kind."""
    return "." not in kind


SUPPRESSION_STAGE = "pipeline.suppression"
ROLL_SHIFT = "roll.shift"
VGGISH_SPECTROGRAM = "sound.vggish"
VGGISH_RATE = 16000  # Samples a second.

NO_OPSET = 0  # Of a function that stands for a stage that is not a program.
# ios19 is the name that the ios26 opset had before its release.
OPSETS = {"ios15": 15, "ios16": 16, "ios17": 17, "ios18": 18, "ios19": 26, "ios26": 26}
