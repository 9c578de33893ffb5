"""A whole Core ML model: what it computes, and the description that apps see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from mil2onnx.mil.program import Blob, Program
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import Array, DType


class Weights(Protocol):
    def open(self, blob: Blob) -> Callable[[], Array]:
        """Check the blob, and return what loads it: shaped, or as packed bytes if it is sub-byte."""


@dataclass(frozen=True)
class Feature:
    """An input, output or state as the description has it."""

    name: str
    dtype: DType | None = None
    shape: FlexibleShape = field(default_factory=FlexibleShape)
    color: str | None = None  # "RGB", "BGR" or "GRAY" for an image.
    optional: bool = False
    default: float = 0.0  # What fills an optional input that is left out.
    description: str = ""


@dataclass
class Signature:
    inputs: list[Feature] = field(default_factory=list)
    outputs: list[Feature] = field(default_factory=list)


@dataclass
class Description:
    signatures: dict[str, Signature] = field(default_factory=dict)  # By function.
    default_function: str | None = None
    about: dict[str, str] = field(default_factory=dict)  # author, license, version, description
    user_metadata: dict[str, str] = field(default_factory=dict)

    def signature(self, function: str) -> Signature:
        return self.signatures.get(function) or self.signatures.get("") or Signature()


@dataclass
class ProgramStage:
    program: Program
    weights: Weights
    description: Description


@dataclass
class SuppressionStage:
    """The non-maximum-suppression model that ends a detector's pipeline."""

    description: Description
    confidence_input: str
    coordinates_input: str
    iou_threshold_input: str
    confidence_threshold_input: str
    confidence_output: str
    coordinates_output: str
    iou_threshold: float
    confidence_threshold: float
    per_class: bool
    labels: list[str] | list[int]


@dataclass
class Model:
    """Stages run in order, wired by feature name. Anything but a pipeline has one."""

    stages: list[ProgramStage | SuppressionStage]
    description: Description
    is_pipeline: bool = False
    notices: list[str] = field(default_factory=list)

    def programs(self) -> Iterator[ProgramStage]:
        return (stage for stage in self.stages if isinstance(stage, ProgramStage))

    @property
    def functions(self) -> list[str]:
        only = self.stages[0]
        if self.is_pipeline or isinstance(only, SuppressionStage):
            return ["main"]
        return list(only.program.functions)

    @property
    def default_function(self) -> str | None:
        """None where there are several and nothing says which."""
        names = self.functions
        for name in (self.description.default_function, "main"):
            if name in names:
                return name
        return names[0] if len(names) == 1 else None
