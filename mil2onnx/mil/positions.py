"""Where a call writes to a state, in terms of the call's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mil2onnx.mil.types import Array


@dataclass(frozen=True)
class Term:
    factor: int
    input: str
    of: str  # "shape" or "values".
    index: int

    def value(self, inputs: Mapping[str, Array]) -> int:
        array = inputs[self.input]
        return self.factor * int(array.shape[self.index] if self.of == "shape" else array.flat[self.index])


@dataclass(frozen=True)
class Position:
    constant: int
    terms: tuple[Term, ...]

    def value(self, inputs: Mapping[str, Array]) -> int:
        return self.constant + sum(term.value(inputs) for term in self.terms)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        terms = (
            Term(int(t["factor"]), str(t["input"]), str(t["of"]), int(t["index"])) for t in data["terms"]
        )
        return cls(int(data["constant"]), tuple(terms))


@dataclass(frozen=True)
class StateWrite:
    state: str
    axis: int
    start: Position
    end: Position

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        start, end = Position.from_json(data["start"]), Position.from_json(data["end"])
        return cls(str(data["state"]), int(data["axis"]), start, end)
