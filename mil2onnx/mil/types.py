"""The types of MIL values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """An element type, under its name in MIL text."""

    bool = ("bool", 8)
    string = ("object", 8)
    fp16 = ("float16", 16)
    fp32 = ("float32", 32)
    fp64 = ("float64", 64)
    int4 = ("int8", 4)
    int8 = ("int8", 8)
    int16 = ("int16", 16)
    int32 = ("int32", 32)
    int64 = ("int64", 64)
    uint1 = ("uint8", 1)
    uint2 = ("uint8", 2)
    uint3 = ("uint8", 3)
    uint4 = ("uint8", 4)
    uint6 = ("uint8", 6)
    uint8 = ("uint8", 8)
    uint16 = ("uint16", 16)
    uint32 = ("uint32", 32)
    uint64 = ("uint64", 64)

    def __init__(self, holder: str, bits: int) -> None:
        self.numpy: np.dtype[Any] = np.dtype(holder)  # Holds one element, unpacked.
        self.bits = bits

    @classmethod
    def named(cls, name: str) -> DType:
        if name not in cls.__members__:
            raise Mil2OnnxError(f"unsupported element type {name[:40]!r}")
        return cls[name]

    def bounds(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self.numpy.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: tuple[int | None, ...] = ()
    variadic: bool = False  # The rank is unknown, and `shape` says nothing.

    def __post_init__(self) -> None:
        if len(self.shape) > limits.RANK:
            raise Mil2OnnxError(f"rank {len(self.shape)} is over the limit of {limits.RANK}")
        for dim in self.shape:
            if dim is not None and not 0 <= dim <= limits.DIMENSION:
                raise Mil2OnnxError(f"dimension {dim} is outside the limits of 0 to {limits.DIMENSION}")

    def __str__(self) -> str:
        dims = "*" if self.variadic else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"tensor<{self.dtype.name}, [{dims}]>"

    @property
    def static_shape(self) -> tuple[int, ...]:
        if self.variadic or None in self.shape:
            raise Mil2OnnxError(f"{self} needs a fixed shape here")
        return tuple(d for d in self.shape if d is not None)

    @property
    def size(self) -> int:
        return math.prod(self.static_shape)

    @property
    def nbytes(self) -> int:
        """Bytes in a weight file, where sub-byte elements are packed."""
        return (self.size * self.dtype.bits + 7) // 8


@dataclass(frozen=True, slots=True)
class ListType:
    element: Type
    length: int | None = None

    def __str__(self) -> str:
        return f"list<{self.element}, {'?' if self.length is None else self.length}>"


@dataclass(frozen=True, slots=True)
class StateType:
    wrapped: TensorType

    def __str__(self) -> str:
        return f"state<{self.wrapped}>"


@dataclass(frozen=True, slots=True)
class DictType:
    key: Type
    value: Type

    def __str__(self) -> str:
        return f"dict<{self.key}, {self.value}>"


@dataclass(frozen=True, slots=True)
class TupleType:
    items: tuple[Type, ...]

    def __str__(self) -> str:
        return f"tuple<{', '.join(map(str, self.items))}>"


@dataclass(frozen=True, slots=True)
class Undeclared:
    """The type of a value whose model does not state one. It is whatever the op gives."""

    def __str__(self) -> str:
        return "undeclared"


Type: TypeAlias = TensorType | ListType | StateType | DictType | TupleType | Undeclared


def held_type(declared: Type) -> TensorType:
    """The tensor that stands for a value of any type in the graph."""
    match declared:
        case TensorType():
            return declared
        case StateType(wrapped):
            return wrapped
        case ListType(TensorType() as element):
            # A list may grow past its declared length.
            return TensorType(element.dtype, (None, *element.shape), element.variadic)
        case DictType(value=TensorType() as value):
            return TensorType(value.dtype, variadic=True)
    raise Mil2OnnxError(f"values of type {declared} are not supported")
