"""The choices that decide what a conversion gives."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypedDict

from mil2onnx.errors import Mil2OnnxError, listing

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]  # What is being done, how much is, and of how much.

# Each names a file, in `targets` or in `runtime/providers`. They are listed here so that --help loads none.
TARGETS = ("portable", "cpu", "cuda", "coreml", "webgpu")
# Best first. The last is always there, and the others fall back on it.
PROVIDERS = ("cuda", "coreml", "webgpu", "cpu")
FOLDER_TARGETS = ("genai",)  # These write a folder for another engine, and take only some models.

ALL_TARGETS = (*TARGETS, *FOLDER_TARGETS)
DEFAULT_TARGET = TARGETS[0]
PRECISIONS = ("fp32", "source")
QUANTIZATIONS = ("int8",)
ARCHITECTURES = ("x86", "arm")
COMPUTE_UNITS = ("ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine")


def require_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Mil2OnnxError(f"unknown {what} {value!r} (choose from {listing(choices)})")


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments. None leaves an option at its default."""

    target: str | None
    precision: str | None
    function: str | None
    shapes: Mapping[str, Sequence[int]] | None
    weights: PathLike | None
    synthetic_weights: bool | None
    external_data: bool | None
    expand_weights: bool | None
    keep_compressed: bool | None
    quantize: str | None
    arch: str | None
    int8_activations: bool | None
    without: Sequence[str] | None
    tune: bool | None
    tokenizer: PathLike | None


def given_options(keywords: OptionKeywords) -> dict[str, Any]:
    """Those that are not None. A misspelt one is an error whatever its value."""
    if unknown := keywords.keys() - OptionKeywords.__annotations__.keys():
        known = listing(OptionKeywords.__annotations__, most=40)
        raise TypeError(f"there is no option {listing(sorted(unknown))}; the options are {known}")
    return {name: value for name, value in keywords.items() if value is not None}


def _this_architecture() -> str:
    return "arm" if platform.machine().lower().startswith(("arm", "aarch")) else "x86"


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str = DEFAULT_TARGET
    precision: str | None = None  # None is the target's own.
    function: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    weights: PathLike | None = None
    synthetic_weights: bool = False
    external_data: bool | None = None
    expand_weights: bool = False
    keep_compressed: bool = False
    quantize: str | None = None
    arch: str = field(default_factory=_this_architecture)
    int8_activations: bool = False
    without: Sequence[str] = ()  # The names of rules to leave out.
    tune: bool = False
    tokenizer: PathLike | None = None
    is_for_running: bool = False  # The file is ours to run, so its size matters less than its loading.
    layers_caches: bool = False  # What runs the file can take each layer of a cache as an input of its own.

    def __post_init__(self) -> None:
        require_choice("target", self.target, ALL_TARGETS)
        require_choice("architecture", self.arch, ARCHITECTURES)
        if self.precision is not None:
            require_choice("precision", self.precision, PRECISIONS)
        if self.weights is not None and self.synthetic_weights:
            raise Mil2OnnxError("--weights and --synthetic-weights exclude each other")
        if self.quantize is not None:
            require_choice("quantization", self.quantize, QUANTIZATIONS)
        for name in ("int8_activations", "keep_compressed", "quantize"):
            if self.expand_weights and getattr(self, name):
                raise Mil2OnnxError(f"{flag_of(name)} and --expand-weights exclude each other")

    @classmethod
    def from_keywords(cls, keywords: OptionKeywords, default_target: str = DEFAULT_TARGET) -> Self:
        """Equal choices give equal options, however they were spelt."""
        given = {"target": default_target, **given_options(keywords)}
        rules = given.get("without", ())
        names = [rules] if isinstance(rules, str) else rules
        given["without"] = tuple(sorted({name.replace("-", "_") for name in names}))
        given["shapes"] = _pinned_shapes(given.get("shapes", {}))
        return cls(**given)


def _pinned_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    try:
        return {name: tuple(map(int, shape)) for name, shape in sorted(shapes.items())}
    except (AttributeError, TypeError, ValueError):
        raise Mil2OnnxError(
            "a pinned shape is a list of integers by an input's name: {'x': (1, 128)}"
        ) from None
