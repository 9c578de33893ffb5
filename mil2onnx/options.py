"""The choices that decide what a conversion gives."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from mil2onnx.errors import Mil2OnnxError, listing

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]  # What is being done, how much is, and of how much.

TARGETS = ("portable", "cpu", "cuda", "coreml")
PRECISIONS = ("fp32", "source")
ARCHITECTURES = ("x86", "arm")
PROVIDERS = ("cpu", "cuda", "coreml")
REFERENCES = ("auto", "lowering", "coreml")
COMPUTE_UNITS = ("ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine")


def require_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Mil2OnnxError(f"unknown {what} {value!r} (choose from {listing(choices)})")


@dataclass(frozen=True)
class Options:
    target: str = "portable"
    precision: str | None = None
    function: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    weights: PathLike | None = None
    synthetic_weights: bool = False
    external_data: bool | None = None
    expand_weights: bool = False
    arch: str | None = None
    int8_activations: bool = False

    def __post_init__(self) -> None:
        require_choice("target", self.target, TARGETS)
        require_choice("precision", self.chosen_precision, PRECISIONS)
        require_choice("architecture", self.chosen_arch, ARCHITECTURES)
        if self.weights is not None and self.synthetic_weights:
            raise Mil2OnnxError("--weights and --synthetic-weights exclude each other")
        if self.int8_activations and self.target != "cpu":
            raise Mil2OnnxError("--int8-activations needs the cpu target")
        if self.int8_activations and self.expand_weights:
            raise Mil2OnnxError("--int8-activations and --expand-weights exclude each other")

    @classmethod
    def for_provider(cls, ep: str, given: Mapping[str, Any]) -> Self:
        """What a provider runs is made for it, unless the user names another target."""
        return cls(**{"target": ep, **{name: value for name, value in given.items() if value is not None}})

    @property
    def chosen_precision(self) -> str:
        return self.precision or ("source" if self.target in ("cuda", "coreml") else "fp32")

    @property
    def chosen_arch(self) -> str:
        return self.arch or ("arm" if platform.machine().lower().startswith(("arm", "aarch")) else "x86")
