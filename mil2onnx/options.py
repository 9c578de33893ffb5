"""The choices that decide what a conversion gives."""

import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias, TypedDict

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.spelling import choice_of

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]  # What is being done, how much is, and of how much.

# Each names a file, in `targets` or in `runtime/providers`. They are listed here so that --help loads none.
TARGETS = ("portable", "cpu", "cuda", "coreml", "webgpu")
# Best first. The last is always there, and the others fall back on it.
PROVIDERS = ("cuda", "coreml", "webgpu", "cpu")
ENGINE_TARGETS = ("genai", "ultralytics")  # These write for another engine, and take only some models.
FOLDER_TARGETS = ("genai",)  # These write a folder, and not one model.

ALL_TARGETS = (*TARGETS, *ENGINE_TARGETS)
DEFAULT_TARGET = TARGETS[0]
PRECISIONS = ("fp32", "source")
QUANTIZATIONS = ("int8",)
ANY_BATCH = "any"
IO_TYPES = ("float32",)
FITS = ("letterbox", "crop", "stretch")
ARCHITECTURES = ("x86", "arm")
COMPUTE_UNITS = ("ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine")

# The options that take one of a few words: what a message calls each, and the words.
_CHOICES = {
    "target": ("target", ALL_TARGETS),
    "precision": ("precision", PRECISIONS),
    "io_type": ("type for inputs and outputs", IO_TYPES),
    "quantize": ("quantization", QUANTIZATIONS),
    "arch": ("architecture", ARCHITECTURES),
}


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
    batch: int | str | None
    outputs: Mapping[str, str] | Sequence[str] | None
    io_type: str | None
    default: Mapping[str, float] | None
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
    """Those that are not None, in our own spelling. An unknown one is an error whatever its value."""
    if unknown := keywords.keys() - OptionKeywords.__annotations__.keys():
        known = listing(OptionKeywords.__annotations__, most=40)
        raise TypeError(f"there is no option {listing(sorted(unknown))}; the options are {known}")
    given = {name: value for name, value in keywords.items() if value is not None}
    for name, (what, choices) in _CHOICES.items():
        if name in given:
            given[name] = choice_of(what, given[name], choices)
    return given


def _this_architecture() -> str:
    return "arm" if platform.machine().lower().startswith(("arm", "aarch")) else "x86"


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str = DEFAULT_TARGET
    precision: str | None = None  # None is the target's own.
    function: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    batch: int | str | None = None  # A number of samples, or `ANY_BATCH`.
    outputs: Mapping[str, str] = field(default_factory=dict)  # Their new names, by the values' own.
    io_type: str | None = None
    default: Mapping[str, float] = field(default_factory=dict)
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
        if self.weights is not None and self.synthetic_weights:
            raise Mil2OnnxError("--weights and --synthetic-weights exclude each other")
        for name in ("int8_activations", "keep_compressed", "quantize"):
            if self.expand_weights and getattr(self, name):
                raise Mil2OnnxError(f"{flag_of(name)} and --expand-weights exclude each other")

    @classmethod
    def from_keywords(cls, keywords: OptionKeywords, default_target: str = DEFAULT_TARGET) -> Self:
        """Equal choices give equal options, however they were spelt."""
        given = {"target": default_target, **given_options(keywords)}
        rules = given.get("without", ())
        names = [rules] if isinstance(rules, str) else rules
        given["without"] = tuple(sorted({name.lower().replace("-", "_") for name in names}))
        given["shapes"] = _pinned_shapes(given.get("shapes", {}))
        if "batch" in given:
            given["batch"] = batch_size(given["batch"])
        given["outputs"] = _output_names(given.get("outputs", ()))
        given["default"] = _default_values(given.get("default", {}))
        return cls(**given)

    def for_reference(self) -> "Options":
        """The same inputs and outputs and no other choice, so that it shares none with what it checks."""
        return Options(
            function=self.function,
            shapes=self.shapes,
            batch=self.batch,
            outputs=self.outputs,
            io_type=self.io_type,
            default=self.default,
            is_for_running=True,
        )


def _pinned_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    try:
        return {name: tuple(map(int, shape)) for name, shape in sorted(shapes.items())}
    except (AttributeError, TypeError, ValueError):
        raise Mil2OnnxError(
            "a pinned shape is a list of integers by an input's name: {'x': (1, 128)}"
        ) from None


def batch_size(value: object) -> int | str:
    text = str(value).strip().lower()
    if text == ANY_BATCH:
        return ANY_BATCH
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise Mil2OnnxError(f"a batch is a number of samples, 1 or more, or '{ANY_BATCH}', and not {value!r}")
    return int(text)


def _output_names(outputs: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    try:
        if isinstance(outputs, Mapping):
            pairs = [(name.strip(), new.strip()) for name, new in outputs.items()]
        else:
            items = outputs.split(",") if isinstance(outputs, str) else outputs
            parts = [item.partition("=") for item in items]
            pairs = [(name.strip(), (new if is_renamed else name).strip()) for name, is_renamed, new in parts]
    except (AttributeError, TypeError):
        raise Mil2OnnxError("the outputs are a list of names, or new names by old: {'y': 'scores'}") from None
    for names in zip(*pairs):
        if "" in names:
            raise Mil2OnnxError("--outputs has an empty name")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise Mil2OnnxError(f"--outputs names {listing(repeated)} twice")
    return dict(pairs)


def _default_values(defaults: Mapping[str, float]) -> dict[str, float]:
    try:
        return {name: float(value) for name, value in sorted(defaults.items())}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise Mil2OnnxError("a default is one number by an input's name: {'threshold': 0.5}") from None
